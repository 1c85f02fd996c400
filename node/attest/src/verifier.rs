//! Verifying that evidence comes from the CVM that the ledger describes.

use std::sync::OnceLock;

use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, EnrolledNode, Evidence, Measurements, Team, TeamId, Time};

use crate::binding::Boot;
use crate::{
    Collateral, EventLog, Rejection, Replayed, Report, ReportData, Root, emulator,
    enrolment_report_data,
};

/// Proof that a quote came from a given CVM, running a trusted image on an accepted platform.
#[derive(Debug, Clone)]
pub struct Attested {
    report: Report,
    log: Option<Replayed>,
    evidence: Evidence,
}

/// Verifies the attestation evidence of one team's nodes.
#[derive(Debug)]
pub struct EvidenceVerifier {
    team: TeamId,
    emulated: OnceLock<Root>,
}

impl EvidenceVerifier {
    /// A verifier for `team`.
    pub fn new(team: TeamId) -> Self {
        Self { team, emulated: OnceLock::new() }
    }

    /// The only root that a team with this kind of attestation trusts.
    pub fn root(&self, attestation: Attestation) -> &Root {
        match attestation {
            Attestation::Emulated => self.emulated.get_or_init(|| Root::emulated(&self.team)),
            Attestation::Tdx => &Root::INTEL,
        }
    }

    /// Checks that `evidence` is genuine, carries `expected`, and shows `cvm` running its image.
    pub fn attest(
        &self,
        team: &Team,
        collateral: &Collateral,
        cvm: &Cvm,
        evidence: &Evidence,
        expected: &ReportData,
        now: Time,
    ) -> Result<Attested, Rejection> {
        let report = self.root(team.attestation).verify(&evidence.quote, collateral, now)?;
        if report.claims.report_data != *expected {
            return Err(Rejection::NotBound);
        }
        let log = (!evidence.event_log.is_empty())
            .then(|| EventLog::read(&evidence.event_log)?.replay(&report.claims))
            .transpose()?;
        let attested = Attested { report, log, evidence: evidence.clone() };
        attested.revalidate(team, cvm, now).map(|()| attested)
    }

    /// Checks that a node's keys were generated inside `cvm`.
    pub fn attest_enrolment(
        &self,
        team: &Team,
        collateral: &Collateral,
        cvm: &Cvm,
        node: &EnrolledNode,
        now: Time,
    ) -> Result<Attested, Rejection> {
        let expected = enrolment_report_data(&self.team, &node.key, node.sealing.as_ref());
        self.attest(team, collateral, cvm, &node.evidence, &expected, now)
    }
}

impl Attested {
    /// The verified contents of the quote.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The verified event log, if the evidence had one.
    pub fn log(&self) -> Option<&Replayed> {
        self.log.as_ref()
    }

    /// The raw evidence.
    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// Checks the verified claims against the current charter. It does not repeat signature checks.
    pub fn revalidate(&self, team: &Team, cvm: &Cvm, now: Time) -> Result<(), Rejection> {
        let Report { claims, tcb } = &self.report;
        let image = || cvm.image.clone();
        tcb.meets(&team.tcb, now)?;
        let boot = Boot { team: team.id, cvm: cvm.id };
        let runs_image = match team.trusted(&cvm.image) {
            None => return Err(Rejection::UntrustedImage(image())),
            Some(Measurements::Emulated) => {
                team.attestation == Attestation::Emulated
                    && claims.boot == emulator::measure(cvm.role, &cvm.image)
            }
            Some(Measurements::Registers(roles)) => {
                roles.get(&cvm.role).is_some_and(|all| all.contains(&claims.boot))
            }
            Some(Measurements::Dstack { os, compose, key_provider }) => {
                let logged = |event| self.log.as_ref()?.at_boot(event);
                let expected = compose.get(&cvm.role).and_then(|it| boot.compose_hash(it));
                let is_app = expected.is_some_and(|hash| logged("compose-hash") == Some(&hash));
                return if !os.contains(&claims.boot) || !is_app {
                    Err(Rejection::OtherImage(image()))
                } else if logged("key-provider") != Some(key_provider.as_bytes()) {
                    Err(Rejection::OtherKeyService(image()))
                } else {
                    Ok(())
                };
            }
        };
        if !boot.is_in(claims) {
            Err(Rejection::OtherCvm)
        } else if !runs_image {
            Err(Rejection::OtherImage(image()))
        } else {
            Ok(())
        }
    }
}
