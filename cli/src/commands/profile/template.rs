//! Ready-made rules. They are worked out when a profile is made, and then are ordinary rules.

use std::net::ToSocketAddrs;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use serde_json::json;
use umbra_rules::{Endpoint, HostPattern, Item, PrivateHost, ProfileFile, Rule, Scheme, is_public};

use crate::context::Context;
use crate::output;

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Template {
    /// Downloads from this machine's own apt sources
    Apt,
    /// Claude Code, with each member's own credential
    Claude,
    /// Codex, with each member's own credential
    Codex,
    /// HTTP and HTTPS to every public host
    Internet,
}

pub(super) fn list(context: &Context) {
    let entries = Template::value_variants().iter().filter_map(ValueEnum::to_possible_value).map(
        |template| {
            let (name, description) =
                (template.get_name().to_owned(), output::list(template.get_help()));
            (json!({"name": name, "description": description}), [name, description])
        },
    );
    context.list(["NAME", "ALLOWS"], entries, "");
}

impl Template {
    pub(crate) fn rules(self) -> Result<ProfileFile> {
        let mut file = ProfileFile::default();
        self.add_to(&mut file).map(|()| file)
    }

    pub(super) fn add_to(self, file: &mut ProfileFile) -> Result<()> {
        let mut fixed = |text: &str| {
            Ok(ProfileFile::parse(text.as_bytes())?
                .items
                .into_values()
                .try_for_each(|item| file.add(item))?)
        };
        match self {
            Self::Claude => fixed(include_str!("templates/claude.toml")),
            Self::Codex => fixed(include_str!("templates/codex.toml")),
            Self::Apt => umbra_images::host_sources(None)?
                .iter()
                .try_for_each(|source| downloads(&source.url, file)),
            Self::Internet => [Scheme::Https, Scheme::Http].into_iter().try_for_each(|scheme| {
                let mut rule = Rule::for_host(HostPattern::Any);
                (rule.id, rule.scheme) = (format!("internet-{scheme}").parse()?, Some(scheme));
                Ok(file.add(Item::Allow(rule.into_allow()?))?)
            }),
        }
    }
}

/// Allows downloads from `archive`, also where it is a mirror on a private network.
fn downloads(archive: &url::Url, file: &mut ProfileFile) -> Result<()> {
    let Endpoint { scheme, host, port } =
        Endpoint::from_authority(archive.scheme().parse()?, archive.authority())
            .with_context(|| archive.to_string())?;
    let mut rule = Rule::for_host(HostPattern::Exact(host.clone()));
    rule.scheme = Some(scheme);
    rule.ports.extend(archive.port().and_then(std::num::NonZeroU16::new));
    rule.methods.extend(["GET".parse()?, "HEAD".parse()?]);
    rule.paths.insert(archive.path().parse()?);
    file.add(Item::Allow(rule.into_allow()?))?;

    let private = Item::PrivateHost(PrivateHost {
        host: HostPattern::Exact(host.clone()),
        address: None,
        ca: None,
    });
    let mut addresses = (host.bare(), port).to_socket_addrs().into_iter().flatten();
    if !file.items.contains_key(&private.key()) && addresses.any(|address| !is_public(address.ip()))
    {
        output::note(format_args!(
            "{host} has an address that is not public, so it is listed under private_hosts."
        ));
        file.add(private)?;
    }
    Ok(())
}
