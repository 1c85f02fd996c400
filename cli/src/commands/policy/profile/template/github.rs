//! Naming a repository, and the rules that give all access to GitHub or to some of its repositories.

use std::str::FromStr;

use serde_json::{Value, json};
use umbra_rules::{GithubScope, Host, Invalid, Repository};

pub(crate) const GITHUB: &str = "github.com";

/// Entries of `allowed_destinations` for the server of `scope`.
pub(crate) fn rules(scope: &GithubScope, repositories: &[String]) -> Vec<Value> {
    let host = scope.host.to_string();
    let (api, rest) = scope.api();
    let is_cloud = host == GITHUB;
    let mut allowed: Vec<Value> = Vec::new();
    for repository in repositories {
        // GitHub reads names in any case, and rules do not.
        let spellings = [repository.clone(), repository.to_lowercase()];
        let paths = |before: &str, after: &str| {
            spellings.each_ref().map(|name| format!("{before}/{name}{after}"))
        };
        allowed.push(json!({"host": host, "paths": ([paths("", ""), paths("", ".git")].concat())}));
        allowed.push(json!({"host": api, "paths": paths(&format!("{rest}/repos"), "")}));
        allowed.extend(is_cloud.then(
            || json!({"host": "codeload.github.com", "methods": ["GET"], "paths": paths("", "")}),
        ));
    }
    if repositories.is_empty() {
        allowed.extend([host, api].map(|host| json!({"host": host})));
        let downloads =
            ["codeload.github.com", "*.githubusercontent.com"].into_iter().filter(|_| is_cloud);
        allowed.extend(downloads.map(|host| json!({"host": host, "methods": ["GET", "HEAD"]})));
    }
    allowed
}

/// `OWNER/REPO`, also as it is copied from a browser or a git remote.
#[derive(Debug, Clone)]
pub(crate) struct Remote {
    /// The server, if the text named one.
    pub(crate) host: Option<Host>,
    /// In the letter case in which it was given.
    pub(crate) repository: String,
}

impl FromStr for Remote {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim().trim_end_matches('/');
        let text = text.strip_suffix(".git").unwrap_or(text);
        let (authority, repository) = match text.split_once("://") {
            Some((_, url)) => url.split_once('/').unzip(),
            None => text.split_once(':').unzip(),
        };
        let repository = repository.unwrap_or(text);
        // Without a user, a password or a port.
        let host = authority.and_then(|it| it.rsplit('@').next()?.split(':').next());
        let invalid = || Invalid("give a repository such as acme/shop".into());
        repository
            .parse::<Repository>()
            .ok()
            .filter(|it| *it != Repository::all())
            .ok_or_else(invalid)?;
        let host = host.map(str::parse).transpose().map_err(|_| invalid())?;
        Ok(Self { host, repository: repository.into() })
    }
}

/// A repository at github.com.
pub(crate) fn repository(text: &str) -> Result<String, Invalid> {
    let Remote { host, repository } = text.parse()?;
    let is_at_github = host.is_none_or(|host| host.name() == Some(GITHUB));
    is_at_github.then_some(repository).ok_or(Invalid("give a repository at github.com".into()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_repository_reads_the_same_in_every_form_that_people_copy() {
        for text in [
            " Acme/shop ",
            "https://github.com/Acme/shop/",
            "https://bob:token@GitHub.com/Acme/shop.git",
            "git@github.com:Acme/shop.git",
            "ssh://git@github.com:22/Acme/shop",
        ] {
            assert_eq!(super::repository(text).unwrap(), "Acme/shop");
        }
        for text in ["*", "shop", "../shop", "acme/shop/pull/1", "https://gitlab.com/acme/shop"] {
            assert!(super::repository(text).is_err(), "{text}");
        }
    }
}
