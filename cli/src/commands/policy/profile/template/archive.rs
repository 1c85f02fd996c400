//! Allowing downloads from a package index, and from wherever its answers lead.

use std::net::ToSocketAddrs;
use std::num::NonZeroU16;

use anyhow::{Context as _, Result, bail, ensure};
use http::{Method, Request, header};
use umbra_rules::{Endpoint, HostPattern, Item, PrivateHost, ProfileFile, Rule, is_public};
use url::Url;

use crate::{output, web};

const MAX_REDIRECTS: usize = 5;

/// One index, whose rules go into a profile as they are learnt.
pub(super) struct Archive<'a> {
    /// Without credentials, and with a closing slash.
    pub(super) url: Url,
    file: &'a mut ProfileFile,
    is_private: bool,
}

impl<'a> Archive<'a> {
    pub(super) fn at(url: &str, file: &'a mut ProfileFile) -> Result<Self> {
        Self::below(url, &[String::new()], file)
    }

    /// Allows only these `folders` of the index.
    pub(super) fn below(url: &str, folders: &[String], file: &'a mut ProfileFile) -> Result<Self> {
        let url = Url::parse(&format!("{}/", url.trim().trim_end_matches('/')));
        let url = url.ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.context("its index is not an http or https URL")?;
        if !url.username().is_empty() || url.password().is_some() {
            let _ = url.set_username("").and(url.set_password(None));
            output::warn(format_args!(
                "{url} has a password here; a sandbox gets it through `umbra secret set` and an injection"
            ));
        }
        ensure!(
            url.query().is_none() && !url.path().split('/').any(looks_like_a_token),
            "the URL of its index at {} seems to hold a token, which a profile would show to all; write its rule by hand",
            url.authority()
        );
        let mut archive = Self { is_private: is_private(&url), url: url.clone(), file };
        archive
            .allow(&url, folders.iter().map(|folder| format!("{}{folder}", url.path())))
            .map(|()| archive)
    }

    /// Fetches one package's page and asks for the file that `find` sees in it, allowing each step.
    /// An index that does not answer so is still allowed itself.
    pub(super) async fn explore(&mut self, page: &str, find: impl Fn(&str) -> Option<String>) {
        let explored = async {
            let (page, text) = self.visit(Method::GET, self.url.join(page)?).await?;
            let file = find(&text).with_context(|| format!("{page} names no file"))?;
            self.visit(Method::HEAD, page.join(&file)?).await
        };
        if let Err(why) = explored.await {
            output::warn(format_args!(
                "cannot learn where {} keeps its files ({why:#}); if downloads are blocked, see `umbra profile suggest`",
                self.url
            ));
        }
    }

    async fn visit(&mut self, method: Method, mut url: Url) -> Result<(Url, String)> {
        for _ in 0..=MAX_REDIRECTS {
            url.set_fragment(None);
            if !url.as_str().starts_with(self.url.as_str()) {
                ensure!(self.is_private || !is_private(&url), "it leads to a private address");
                self.allow(&url, [self.folder_for(&url)].into_iter())?;
            }
            let request = Request::builder().method(&method).uri(url.as_str()).body(Vec::new())?;
            let response = web::send(request).await?;
            match response.headers().get(header::LOCATION) {
                Some(next) if response.status().is_redirection() => {
                    url = url.join(next.to_str()?)?
                }
                _ if response.status().is_success() || method == Method::HEAD => {
                    return Ok((url, String::from_utf8_lossy(response.body()).into_owned()));
                }
                _ => bail!("it answers {}", response.status()),
            }
        }
        bail!("it redirects more than {MAX_REDIRECTS} times")
    }

    /// On the index's own host, the folder beside the index's that `url` is in. On another, which
    /// may be shared, the first folder, unless that is different for each package.
    fn folder_for(&self, url: &Url) -> String {
        let ours = self.url.path().split('/');
        let theirs = url.path().split('/');
        let shared = ours.zip(theirs.clone()).take_while(|(a, b)| a == b).count();
        match url.origin() == self.url.origin() {
            true => Vec::from_iter(theirs.take(shared + 1)).join("/"),
            false => {
                let is_word = |it: &&str| {
                    it.len() > 4 && it.chars().all(|c| c.is_ascii_alphabetic() || "-_.".contains(c))
                };
                let folder = theirs.clone().nth(1).filter(is_word).filter(|_| theirs.count() > 2);
                format!("/{}", folder.unwrap_or_default())
            }
        }
    }

    fn allow(&mut self, url: &Url, paths: impl Iterator<Item = String>) -> Result<()> {
        let Endpoint { scheme, host, .. } =
            Endpoint::from_authority(url.scheme().parse()?, url.authority())?;
        let host = HostPattern::Exact(host);
        let mut rule = Rule::for_host(host.clone());
        rule.scheme = Some(scheme);
        rule.ports.extend(url.port().and_then(NonZeroU16::new));
        rule.methods.extend(["GET".parse()?, "HEAD".parse()?]);
        rule.paths = paths.map(|path| path.parse()).collect::<Result<_, _>>()?;
        let private = is_private(url).then_some(PrivateHost { host, address: None, ca: None });
        for item in
            [Item::Allow(rule.into_allow()?)].into_iter().chain(private.map(Item::PrivateHost))
        {
            if !self.file.items.contains_key(&item.key()) {
                self.file.add(item)?;
            }
        }
        Ok(())
    }
}

fn is_private(url: &Url) -> bool {
    url.host_str().is_some_and(resolves_privately)
}

/// Whether this machine's DNS gives `host` an address that is not public.
pub(crate) fn resolves_privately(host: &str) -> bool {
    let addresses = (host.trim_matches(['[', ']']), 0).to_socket_addrs();
    addresses.into_iter().flatten().any(|address| !is_public(address.ip()))
}

fn looks_like_a_token(segment: &str) -> bool {
    segment.len() >= 16
        && segment.chars().all(|c| c.is_ascii_alphanumeric())
        && segment.chars().any(|c| !c.is_ascii_lowercase())
}
