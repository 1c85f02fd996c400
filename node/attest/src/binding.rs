//! What ties a quote to a team, a CVM and a purpose.

use sha2::{Digest, Sha384, Sha512};
use umbra_ledger::{CvmId, PublicKey, Register48, SealingKey, TeamId};

/// The 64 bytes that a quote carries for whoever asked for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReportData(pub [u8; 64]);

impl ReportData {
    /// SHA-512 over a domain tag and `parts`, each of which must have a fixed length.
    pub fn over(tag: &str, parts: &[&[u8]]) -> Self {
        let start = Sha512::new().chain_update(tag).chain_update([0]);
        Self(parts.iter().fold(start, Sha512::chain_update).finalize().into())
    }
}

/// What the quote in an enrolment carries: the keys that the node has made.
pub fn enrolment_report_data(
    team: &TeamId,
    key: &PublicKey,
    sealing: Option<&SealingKey>,
) -> ReportData {
    let sealing = sealing.map_or([0; 32], |sealing| sealing.0);
    ReportData::over("umbra/1/enrolment", &[&team.0, &key.0, &sealing])
}

/// RTMR3 once the boot has extended it with the ids of the team and the CVM.
pub(crate) fn boot_register(team: &TeamId, cvm: &CvmId) -> Register48 {
    let event = Sha384::digest([b"umbra/1/boot\0".as_slice(), &team.0, &cvm.0].concat());
    Register48(Sha384::new().chain_update([0; 48]).chain_update(event).finalize().into())
}
