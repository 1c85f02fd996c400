//! Binding a quote to a team, a CVM and a purpose.

use sha2::{Digest, Sha384, Sha512};
use umbra_ledger::{CvmId, PublicKey, Register48, SealingKey, TeamId};

use crate::Claims;
use crate::event_log::{UNUSED, extend};

/// The placeholder for the team and CVM ids in a dstack image's compose file.
pub const BOOT_MARK: &str = "@UMBRA_BOOT@";

/// The 64 caller-chosen bytes that a quote carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReportData(pub [u8; 64]);

impl ReportData {
    /// SHA-512 over a domain tag and `parts`, each of which must have a fixed length.
    pub fn over(tag: &str, parts: &[&[u8]]) -> Self {
        let start = Sha512::new().chain_update(tag).chain_update([0]);
        Self(parts.iter().fold(start, Sha512::chain_update).finalize().into())
    }
}

/// The report data of an enrolment quote, which binds the keys that the node has generated.
pub fn enrolment_report_data(
    team: &TeamId,
    key: &PublicKey,
    sealing: Option<&SealingKey>,
) -> ReportData {
    let sealing = sealing.map_or([0; 32], |sealing| sealing.0);
    ReportData::over("umbra/1/enrolment", &[&team.0, &key.0, &sealing])
}

/// The ids that a machine is booted with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Boot {
    pub(crate) team: TeamId,
    pub(crate) cvm: CvmId,
}

impl Boot {
    /// The digest that a node extends RTMR3 with, or that its host puts in MRCONFIGID.
    pub(crate) fn digest(&self) -> Register48 {
        let event = [b"umbra/1/boot\0".as_slice(), &self.team.0, &self.cvm.0].concat();
        Register48(Sha384::digest(event).into())
    }

    /// The value of RTMR3 after it has been extended with that digest only.
    pub(crate) fn register(&self) -> Register48 {
        extend(UNUSED, &self.digest())
    }

    /// Whether `claims` have these ids. MRCONFIGID counts only while RTMR3 is unused, so that one
    /// machine cannot be two CVMs at once.
    pub(crate) fn is_in(&self, claims: &Claims) -> bool {
        claims.rtmr3 == self.register()
            || (claims.rtmr3 == UNUSED && claims.config_id == self.digest())
    }

    /// The text that replaces [`BOOT_MARK`].
    pub(crate) fn text(&self) -> String {
        format!("{}.{}", self.team, self.cvm)
    }

    /// The compose file of a dstack app made from `template`, or `None` if it has no placeholder.
    pub(crate) fn compose(&self, template: &str) -> Option<String> {
        template.contains(BOOT_MARK).then(|| template.replace(BOOT_MARK, &self.text()))
    }
}
