//! What a secret is called, and where it may go.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use umbra_rules::{Certificates, HeaderName, HostPattern, Id, Variable};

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
}

impl Binding {
    /// The first version of the formats that knows every field that it uses.
    pub(crate) fn version(&self) -> u8 {
        1
    }
}
