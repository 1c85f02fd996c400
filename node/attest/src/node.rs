//! Whether a quote is that of the CVM which the ledger describes.

use std::sync::OnceLock;

use umbra_ledger::act::{Attestation, Measurements};
use umbra_ledger::{Cvm, Enrolled, Team, TeamId, Time};

use crate::binding::boot_register;
use crate::{Emulator, Rejection, Report, ReportData, Verifier, emulator, enrolment_report_data};

/// Proof that a quote came from a given CVM, running a trusted image.
#[derive(Debug, Clone)]
pub struct Attested(Report);

impl Attested {
    /// What the quote said.
    pub fn report(&self) -> &Report {
        &self.0
    }
}

/// Judges the quotes of one team's nodes.
pub struct Judge {
    team: TeamId,
    emulated: OnceLock<Verifier>,
}

impl Judge {
    /// A judge for `team`.
    pub fn new(team: TeamId) -> Self {
        Self { team, emulated: OnceLock::new() }
    }

    /// Checks that `quote` is genuine, carries `expected`, and is of `cvm` running its image.
    pub fn attest(
        &self,
        team: &Team,
        cvm: &Cvm,
        quote: &[u8],
        expected: &ReportData,
        now: Time,
    ) -> Result<Attested, Rejection> {
        let verifier = match team.attestation {
            Attestation::Emulated => self.emulated.get_or_init(|| Emulator::verifier(&self.team)),
            Attestation::Tdx => return Err(Rejection::NoCollateral),
        };
        let report = verifier.verify(quote, now)?;
        let trusted =
            team.trusted(&cvm.image).ok_or_else(|| Rejection::UntrustedImage(cvm.image.clone()))?;
        let runs_it = match trusted {
            Measurements::Emulated => {
                team.attestation == Attestation::Emulated
                    && report.image == emulator::measure(cvm.role, &cvm.image)
            }
            Measurements::Registers(roles) => {
                roles.get(&cvm.role).is_some_and(|all| all.contains(&report.image))
            }
        };
        if report.report_data != *expected {
            Err(Rejection::NotBound)
        } else if report.rtmr3 != boot_register(&self.team, &cvm.id) {
            Err(Rejection::OtherCvm)
        } else if !runs_it {
            Err(Rejection::OtherImage(cvm.image.clone()))
        } else {
            Ok(Attested(report))
        }
    }

    /// Checks that a node's keys were made inside `cvm`.
    pub fn attest_enrolment(
        &self,
        team: &Team,
        cvm: &Cvm,
        node: &Enrolled,
        now: Time,
    ) -> Result<Attested, Rejection> {
        let expected = enrolment_report_data(&self.team, &node.key, node.sealing.as_ref());
        self.attest(team, cvm, &node.quote, &expected, now)
    }
}
