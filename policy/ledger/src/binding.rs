//! What a secret is called, and where it may go.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use umbra_rules::{Certificates, HeaderName, HostPattern, Id, PathPattern, Target, Variable};

use crate::ProfileId;

/// All that is said about a secret besides its value. It is signed, and bound into each seal.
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
    /// The only CA that may vouch for those hosts. Without one, the public roots do.
    pub ca: Option<Certificates>,
    /// Placeholders and settings that a sandbox gets while its policy injects the secret.
    pub environment: BTreeMap<Variable, String>,
    /// For each of its hosts, the only paths that it goes to, each with all that is below it.
    /// If this is empty, it goes to every path.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub paths: BTreeMap<HostPattern, BTreeSet<PathPattern>>,
}

impl Binding {
    /// Whether the request's path is one that the secret may go to.
    pub fn covers_path(&self, target: &Target) -> bool {
        let Some((_, path)) = &target.request else { return false };
        let on_host = self.paths.iter().filter(|(host, _)| host.matches(&target.endpoint.host));
        self.paths.is_empty() || on_host.flat_map(|(_, paths)| paths).any(|it| it.covers(path))
    }

    /// Each of its hosts, with each of its paths there if it is confined to some.
    pub fn destinations(&self) -> Vec<String> {
        let confined = self
            .paths
            .iter()
            .flat_map(|(host, paths)| paths.iter().map(move |path| format!("{host}{path}")));
        match self.paths.is_empty() {
            true => self.hosts.iter().map(ToString::to_string).collect(),
            false => confined.collect(),
        }
    }

    /// The first version of the formats that knows every field that it uses.
    pub fn version(&self) -> u8 {
        if self.paths.is_empty() { 1 } else { 2 }
    }
}
