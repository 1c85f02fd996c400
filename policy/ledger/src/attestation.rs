//! What a team accepts as proof: of a platform, and of the image that runs on it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::act::{CvmRole, choices};
use crate::bytes::fixed_bytes;

fixed_bytes!(
    /// The value of one of a trust domain's measurement registers.
    Register48,
    48
);

fixed_bytes!(
    /// A model of platform, as Intel numbers them.
    Fmspc,
    6
);

choices! {
    /// Intel's word on whether a platform has its security updates.
    TcbStatus {
        /// It has them all.
        UpToDate "UpToDate",
        /// It has, and software must guard against some flaws itself.
        SwHardeningNeeded "SWHardeningNeeded",
        /// It has, and a firmware setting leaves a flaw open.
        ConfigurationNeeded "ConfigurationNeeded",
        /// Both of those.
        ConfigurationAndSwHardeningNeeded "ConfigurationAndSWHardeningNeeded",
        /// It has, but lacked one when the trust domain was started.
        TdRelaunchAdvised "TDRelaunchAdvised",
        /// That, and a firmware setting leaves a flaw open.
        TdRelaunchAdvisedConfigurationNeeded "TDRelaunchAdvisedConfigurationNeeded",
        /// It lacks one.
        OutOfDate "OutOfDate",
        /// It lacks one, and a firmware setting leaves a flaw open.
        OutOfDateConfigurationNeeded "OutOfDateConfigurationNeeded",
    }
}

/// Which platforms a team accepts. A revoked one it never does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TcbPolicy {
    /// The statuses that pass.
    pub statuses: BTreeSet<TcbStatus>,
    /// For how many seconds after the date of its TCB level a platform may lack an update.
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
    /// The policy that accepts only what both do.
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

/// What a machine offers as proof of itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    /// The quote.
    #[serde(with = "serde_bytes")]
    pub quote: Vec<u8>,
    /// What was measured into its registers. It is empty where the registers say enough.
    #[serde(with = "serde_bytes")]
    pub event_log: Vec<u8>,
}

/// The registers that a boot fills before any program runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootRegisters {
    /// The firmware.
    pub mrtd: Register48,
    /// Its settings, and so the shape of the machine.
    pub rtmr0: Register48,
    /// The kernel.
    pub rtmr1: Register48,
    /// Its command line and initial file system.
    pub rtmr2: Register48,
}

/// What the quotes of an image show.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Measurements {
    /// What the emulator derives from the role and the image's id.
    Emulated,
    /// For each role, the registers that a boot of it can give.
    Registers(BTreeMap<CvmRole, Vec<BootRegisters>>),
    /// An app on dstack.
    Dstack {
        /// The registers that a boot of dstack's OS image can give.
        os: Vec<BootRegisters>,
        /// For each role its `app-compose.json`, with `@UMBRA_BOOT@` where the ids go.
        compose: BTreeMap<CvmRole, String>,
        /// The key service, as the `key-provider` event names it.
        key_provider: String,
    },
}
