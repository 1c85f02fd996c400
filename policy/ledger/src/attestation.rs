//! The attestation types that records hold: evidence, and which processors a team accepts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use umbra_rules::Certificates;

use crate::act::keywords;
use crate::bytes::fixed_bytes;

fixed_bytes!(
    /// Intel's id for a model of platform.
    Fmspc,
    6
);

keywords! {
    /// Intel's rating of how well patched a platform's trusted computing base (TCB) is.
    TcbStatus {
        /// The platform has every update.
        UpToDate "UpToDate",
        /// Up to date, but software must mitigate some flaws itself.
        SwHardeningNeeded "SWHardeningNeeded",
        /// Up to date, but a firmware setting leaves a flaw open.
        ConfigurationNeeded "ConfigurationNeeded",
        /// Up to date, but both a mitigation and a firmware setting are needed.
        ConfigurationAndSwHardeningNeeded "ConfigurationAndSWHardeningNeeded",
        /// Up to date now, but not when the trust domain was started.
        TdRelaunchAdvised "TDRelaunchAdvised",
        /// A relaunch is advised, as above, and a firmware setting leaves a flaw open.
        TdRelaunchAdvisedConfigurationNeeded "TDRelaunchAdvisedConfigurationNeeded",
        /// The platform lacks an update.
        OutOfDate "OutOfDate",
        /// The platform lacks an update, and a firmware setting leaves a flaw open.
        OutOfDateConfigurationNeeded "OutOfDateConfigurationNeeded",
    }
}

impl TcbStatus {
    /// Every status of a platform that is not revoked.
    pub const ALL: [Self; 8] = [
        Self::UpToDate,
        Self::SwHardeningNeeded,
        Self::ConfigurationNeeded,
        Self::ConfigurationAndSwHardeningNeeded,
        Self::TdRelaunchAdvised,
        Self::TdRelaunchAdvisedConfigurationNeeded,
        Self::OutOfDate,
        Self::OutOfDateConfigurationNeeded,
    ];
}

/// Which platforms a team accepts. A revoked platform is never accepted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TcbPolicy {
    /// The statuses that pass.
    pub statuses: BTreeSet<TcbStatus>,
    /// How many seconds after the date of its TCB level an out-of-date platform still passes.
    pub grace: u64,
    /// The lowest TCB evaluation number that collateral may have.
    pub least_evaluation: u32,
    /// The only models that pass, or `None` for all.
    pub platforms: Option<BTreeSet<Fmspc>>,
    /// After how many seconds a connection needs a new quote.
    pub interval: u64,
}

impl Default for TcbPolicy {
    fn default() -> Self {
        let statuses = [TcbStatus::UpToDate].into();
        Self { statuses, grace: 0, least_evaluation: 0, platforms: None, interval: 3600 }
    }
}

impl TcbPolicy {
    /// The intersection: a policy that accepts only what both policies accept.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            statuses: &self.statuses & &other.statuses,
            grace: self.grace.min(other.grace),
            least_evaluation: self.least_evaluation.max(other.least_evaluation),
            platforms: self.platforms.into_iter().chain(other.platforms).reduce(|a, b| &a & &b),
            interval: self.interval.min(other.interval),
        }
    }
}

/// A machine's attestation evidence.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    /// The quote.
    #[serde(with = "serde_bytes")]
    pub quote: Vec<u8>,
    /// The events measured into its registers. Empty if the registers alone identify the image.
    #[serde(with = "serde_bytes")]
    pub event_log: Vec<u8>,
    /// At Google Cloud, the firmware's log. It does not have the node's own event in RTMR3.
    #[serde(default, with = "serde_bytes", skip_serializing_if = "Vec::is_empty")]
    pub firmware_log: Vec<u8>,
    /// At Google Cloud, Google's endorsement of the firmware.
    #[serde(default, with = "serde_bytes", skip_serializing_if = "Vec::is_empty")]
    pub endorsement: Vec<u8>,
    /// On dstack, the `app-compose.json` whose hash is in the log.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub compose: String,
}

/// A service that caches Intel's collateral.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pccs {
    /// The service's URL.
    pub url: String,
    /// Its CA or its self-signed certificate, if no public CA has certified it.
    pub ca: Option<Certificates>,
}
