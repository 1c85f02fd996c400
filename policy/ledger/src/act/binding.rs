//! What a secret is called, and where it may go.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use umbra_rules::{
    Certificates, GithubScope, HeaderName, HostPattern, Id, PathPattern, Refusal, Target, Variable,
};

use crate::{ProfileId, TokenSource};

/// A secret's name and the limits on its use. Each seal is bound to these, so that nobody can copy
/// a seal into a record with wider limits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    /// The secret's name.
    pub name: Id,
    /// The profile that shares it, or `None` if it is personal.
    pub profile: Option<ProfileId>,
    /// The only hosts that may receive it.
    pub hosts: BTreeSet<HostPattern>,
    /// The only headers that may carry it.
    pub headers: BTreeSet<HeaderName>,
    /// The only CA trusted for those hosts. `None` means the public roots.
    pub ca: Option<Certificates>,
    /// Placeholders and settings that a sandbox gets while its policy injects the secret.
    pub environment: BTreeMap<Variable, String>,
    /// For each host, the only paths that may receive the secret, with everything below them. An
    /// empty map allows every path.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub paths: BTreeMap<HostPattern, BTreeSet<PathPattern>>,
    /// For a GitHub token, the only repositories, branches and actions that it may be used for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub github: Option<GithubScope>,
    /// Where a gateway exchanges the secret for the tokens that it injects in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokenSource>,
}

impl Binding {
    /// Whether the request's path is one that the secret may go to. Fails if that depends on how the
    /// server reads the path.
    pub fn covers_path(&self, target: &Target) -> Result<bool, Refusal> {
        let Some((_, path)) = &target.request else { return Ok(false) };
        let on_host = self.paths.iter().filter(|(host, _)| host.matches(&target.endpoint.host));
        let mut patterns = on_host.flat_map(|(_, paths)| paths);
        if self.paths.is_empty() || patterns.clone().any(|it| it.covers(path)) {
            Ok(self.github.as_ref().is_none_or(|scope| scope.operation(target).is_some()))
        } else if patterns.any(|it| it.might_cover_odd(path)) {
            Err(path.ambiguous(format_args!("the secret {}", self.name)))
        } else {
            Ok(false)
        }
    }

    /// Where the secret may go, for display: each `HOST`, or each `HOST/PATH` if paths are limited.
    pub fn destinations(&self) -> Vec<String> {
        if let Some(GithubScope { host, repositories }) = &self.github {
            return repositories
                .iter()
                .map(|(name, grant)| format!("{host}/{name} ({grant})"))
                .collect();
        } else if self.paths.is_empty() {
            return self.hosts.iter().map(ToString::to_string).collect();
        }
        let paths = self.paths.iter();
        paths.flat_map(|(host, paths)| paths.iter().map(move |it| format!("{host}{it}"))).collect()
    }

    /// The lowest format version that knows every field that this binding uses.
    pub fn version(&self) -> u8 {
        if self.paths.is_empty() && self.github.is_none() && self.tokens.is_none() { 1 } else { 2 }
    }
}
