//! What a GitHub token may be used for. A [`GithubScope`] is sealed with the token, so no edit of a
//! profile widens it.
//!
//! Everything here is an allowlist, because GitHub keeps adding to its API.

mod endpoints;
mod fields;
mod graphql;
mod lookup;
mod search;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

pub use endpoints::{GithubOperation, RestWrite};
pub use lookup::Lookup;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::wildcard::check_push;
use crate::{BranchPattern, Host, Invalid, Name, Reason, RefUpdate, Refusal, text_type};

/// The repositories at one GitHub server that a token may be used on, and how.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GithubScope {
    /// `github.com`, or a GitHub Enterprise server.
    pub host: Host,
    /// The grant for each repository.
    pub repositories: BTreeMap<Repository, Grant>,
}

/// What a token may do in one repository, besides reading.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// GitHub's number for the repository, by which it links to the later pages of a list.
    pub id: Option<u64>,
    /// The branches that may be pushed. If there are none, the token may only read.
    pub push_branches: BTreeSet<BranchPattern>,
    /// Whether each push waits for the sandbox's owner.
    pub holds_pushes: bool,
}

impl GithubScope {
    /// The host of the API, and the path at which REST starts there.
    pub fn api(&self) -> (String, &'static str) {
        match self.has_api_subdomain() {
            true => (format!("api.{}", self.host), ""),
            false => (self.host.to_string(), "/api/v3"),
        }
    }

    /// The path of GraphQL at the API's host.
    pub fn graphql_path(&self) -> &'static str {
        if self.has_api_subdomain() { "/graphql" } else { "/api/graphql" }
    }

    /// GitHub's own cloud has a host for its API. A self-hosted server has the API below `/api`.
    fn has_api_subdomain(&self) -> bool {
        self.host.name().is_some_and(|name| name == "github.com" || name.ends_with(".ghe.com"))
    }

    fn grant(&self, owner: &str, name: &str) -> Option<&Grant> {
        self.grant_for(&format!("{owner}/{name}"))
    }

    fn grant_for(&self, repository: &str) -> Option<&Grant> {
        let repository =
            repository.parse::<Repository>().ok().filter(|it| *it != Repository::all())?;
        self.repositories.get(&repository).or(self.repositories.get(&Repository::all()))
    }

    fn refuse_outside(&self) -> Refusal {
        let names = Vec::from_iter(self.repositories.keys().map(Repository::as_str)).join(", ");
        refusal(format!("it reaches outside the repositories that the token is for ({names})"))
    }
}

impl Grant {
    /// Checks the refs of a push by a sandbox of `member`.
    pub fn check_push(&self, member: &Name, updates: &[RefUpdate]) -> Result<(), Refusal> {
        if !updates.is_empty() {
            self.check_writable()?;
        }
        check_push(&self.push_branches, Some(member), updates).map_err(refusal)
    }

    fn check_writable(&self) -> Result<(), Refusal> {
        match self.push_branches.is_empty() {
            true => Err(refusal("the token may only read this repository")),
            false => Ok(()),
        }
    }

    /// Whether `branch` is one that the sandboxes of `member` push to.
    fn is_own_branch(&self, member: &Name, branch: &str) -> bool {
        self.push_branches.iter().any(|pattern| pattern.matches(branch, Some(member)))
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let branches = Vec::from_iter(self.push_branches.iter().map(BranchPattern::as_str));
        match (branches.is_empty(), self.holds_pushes) {
            (true, _) => f.write_str("read only"),
            (false, false) => write!(f, "pushes to {}", branches.join(" and ")),
            (false, true) => {
                write!(f, "pushes to {}, each held for approval", branches.join(" and "))
            }
        }
    }
}

/// `owner/name` in lower case, or `*` for every repository.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Repository(String);
text_type!(Repository);

impl Repository {
    /// Every repository that the token can reach.
    pub fn all() -> Self {
        Self("*".into())
    }
}

impl FromStr for Repository {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_name = |name: &str| {
            name.len() <= 100
                && !name.trim_matches('.').is_empty()
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let is_pair =
            text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
        match is_pair || text == "*" {
            true => Ok(Self(text.to_ascii_lowercase())),
            false => Err(Invalid("give a repository such as acme/shop".into())),
        }
    }
}

fn refusal(detail: impl Into<String>) -> Refusal {
    Refusal::new(Reason::ActionNotAllowed, detail)
}

/// The refusal of a body that cannot be parsed.
impl From<Invalid> for Refusal {
    fn from(why: Invalid) -> Self {
        refusal(format!("the gateway must read what it does, but {why}"))
    }
}
