//! The part of a repository's configuration that may be shared: no credentials and no commands.

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::Repository;

/// These are shared from every scope, not only the repository's.
const ALWAYS_SHARED: [&str; 4] = ["core.autocrlf", "core.eol", "user.name", "user.email"];
/// `*` stands for the name of a remote, a branch or a submodule.
const SHARED_KEYS: [&str; 19] = [
    "core.filemode",
    "core.symlinks",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "pull.rebase",
    "push.default",
    "remote.pushdefault",
    "remote.*.fetch",
    "remote.*.push",
    "remote.*.mirror",
    "remote.*.tagopt",
    "remote.*.promisor",
    "remote.*.partialclonefilter",
    "branch.*.merge",
    "branch.*.rebase",
    "submodule.active",
    "submodule.*.active",
    "submodule.*.branch",
    "submodule.*.ignore",
];
const URL_KEYS: [&str; 7] = [
    "remote.*.url",
    "remote.*.pushurl",
    "branch.*.remote",
    "branch.*.pushremote",
    "submodule.*.url",
    "lfs.url",
    "remote.*.lfsurl",
];

/// Keys and their values, in git's order.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Settings(pub(crate) Vec<(BString, BString)>);

impl Settings {
    /// Collects the settings that may be shared, except values for which `is_secret` is true.
    pub(crate) fn shareable(repository: &Repository, is_secret: impl Fn(&[u8]) -> bool) -> Self {
        let mut shared = Vec::new();
        for entry in &repository.config {
            let Key { section, subsection, name } = split_key(&entry.key);
            let pattern = [section, subsection.map_or(b".", |_| b".*."), name].concat();
            let is_in = |keys: &[&str]| keys.iter().any(|key| key.as_bytes() == pattern);
            let value = match entry.is_local {
                _ if is_in(&ALWAYS_SHARED) => Some(entry.value.clone()),
                true if is_in(&SHARED_KEYS) => Some(entry.value.clone()),
                true if is_in(&URL_KEYS) => without_credentials(&entry.value),
                _ => None,
            };
            // Fetching from a bare URL can put that URL, with its credentials, into a key.
            let is_named_by_url = entry.key.contains_str("://");
            let value = value.filter(|it| !is_named_by_url && !is_secret(it));
            shared.extend(value.map(|value| (entry.key.clone(), value)));
        }
        Self(shared)
    }

    pub(crate) fn add(&mut self, key: &str, value: impl ToString) {
        self.0.push((key.into(), value.to_string().into()));
    }

    /// Formats the settings as a git configuration file.
    pub(crate) fn to_text(&self) -> Vec<u8> {
        let quoted = |text: &[u8]| {
            let escaped = text.replace("\\", "\\\\").replace("\"", "\\\"").replace("\n", "\\n");
            [b"\"", &escaped[..], b"\""].concat()
        };
        let mut text = Vec::new();
        let mut last_header = Vec::new();
        for (key, value) in &self.0 {
            let Key { section, subsection, name } = split_key(key);
            let subsection = subsection.map(|it| [b" ", &quoted(it)[..]].concat());
            let header = [b"[", section, &subsection.unwrap_or_default(), b"]\n"].concat();
            if header != last_header {
                text.extend(&header);
                last_header = header;
            }
            text.extend([b"\t", name, b" = ", &quoted(value), b"\n"].concat());
        }
        text
    }
}

/// The parts of a key such as `remote.origin.url`. Only the subsection may contain dots.
struct Key<'a> {
    section: &'a [u8],
    subsection: Option<&'a [u8]>,
    name: &'a [u8],
}

fn split_key(key: &[u8]) -> Key<'_> {
    let (section, rest) = key.split_once_str(".").unwrap_or((key, b""));
    match rest.rsplit_once_str(".") {
        Some((subsection, name)) => Key { section, subsection: Some(subsection), name },
        None => Key { section, subsection: None, name: rest },
    }
}

/// Strips any password, token and query from a remote's URL. Returns `None` for an `ext::` command.
fn without_credentials(url: &[u8]) -> Option<BString> {
    if url.starts_with(b"ext::") {
        return None;
    }
    let Some((scheme, rest)) = url.split_once_str("://") else { return Some(url.into()) };
    // A pasted password may contain `/` or `@`, so the host begins after the last `@`.
    let has_user = rest.split_str("/").next().is_some_and(|it| it.find_byteset(":@").is_some());
    let (user, address) = rest.rsplit_once_str("@").filter(|_| has_user).unwrap_or((b"", rest));
    let address = &address[..address.find_byteset("?#").unwrap_or(address.len())];
    // Over HTTP the user name is often a token, so it is kept only for ssh.
    let user = user.split_str(":").next().filter(|it| scheme.contains_str("ssh") && !it.is_empty());
    let user = user.map(|name| [name, b"@"].concat()).unwrap_or_default();
    Some([scheme, b"://", &user, address].concat().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_loses_its_credentials_and_nothing_else() {
        for (url, shared) in [
            ("https://me:secret@host.test/a.git", Some("https://host.test/a.git")),
            ("https://secret@host.test:8443/a", Some("https://host.test:8443/a")),
            ("https://me:se/cr@et@host.test/a", Some("https://host.test/a")),
            ("https://host.test/a?private_token=secret#x", Some("https://host.test/a")),
            ("hg::https://me:secret@host.test/a", Some("hg::https://host.test/a")),
            ("ssh://git:secret@host.test/a", Some("ssh://git@host.test/a")),
            ("https://host.test/@scope/a", Some("https://host.test/@scope/a")),
            ("git@host.test:acme/a.git", Some("git@host.test:acme/a.git")),
            ("../library", Some("../library")),
            ("ext::curl -u me:secret %S", None),
        ] {
            assert_eq!(without_credentials(url.as_bytes()), shared.map(Into::into), "{url}");
        }
    }
}
