//! Verifying that evidence comes from the CVM that the ledger describes.

use std::sync::OnceLock;

use sha2::{Digest, Sha256};
use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, EnrolledNode, Evidence, Measurements, Platform, Team, TeamId, Time};

use crate::binding::Boot;
use crate::{
    Collateral, EventLog, Firmware, Rejection, Replayed, Report, ReportData, Root, check_compose,
    emulator, enrolment_report_data,
};

/// Proof that a quote came from a given CVM, running a trusted image on an accepted platform.
#[derive(Debug, Clone)]
pub struct Attested {
    report: Report,
    log: Option<Replayed>,
    firmware: Firmware,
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
        let firmware = Firmware::of(&report.claims.boot, evidence, now);
        let attested = Attested { report, log, firmware, evidence: evidence.clone() };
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

    /// The platform that the node runs on.
    pub fn platform(&self) -> Platform {
        self.firmware.platform()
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
        let trusted = team.trusted(&cvm.image).ok_or_else(|| Rejection::UntrustedImage(image()))?;
        let is_trusted = match trusted {
            Measurements::Emulated => {
                team.attestation == Attestation::Emulated
                    && claims.boot == emulator::measure(cvm.role, &cvm.image)
            }
            Measurements::Registers(roles) => {
                roles.get(&cvm.role).is_some_and(|all| all.contains(&claims.boot))
            }
            Measurements::Platforms { platforms, .. } => {
                self.runs(trusted, cvm) && platforms.iter().any(|it| self.firmware.is_of(it))
            }
            Measurements::Dstack { os, compose, key_provider } => {
                let expected = compose.get(&cvm.role).and_then(|it| boot.compose(it));
                let expected = expected.ok_or_else(|| Rejection::OtherImage(image()))?;
                if !os.contains(&claims.boot) {
                    return Err(Rejection::OtherOs(image(), claims.boot.into()));
                }
                return self.check_dstack_app(cvm, &expected, key_provider);
            }
        };
        if !boot.is_in(claims) {
            Err(Rejection::OtherCvm)
        } else if is_trusted {
            Ok(())
        } else if self.runs(trusted, cvm) {
            Err(Rejection::UnknownPlatform(image(), self.firmware.platform().into()))
        } else {
            Err(Rejection::OtherImage(image()))
        }
    }

    /// Whether the quote shows the image in the CVM's role, on any platform.
    fn runs(&self, image: &Measurements, cvm: &Cvm) -> bool {
        let registers = image.roles().and_then(|mut roles| roles.remove(&cvm.role));
        registers.is_some_and(|all| all.contains(&self.report.claims.boot.image()))
    }

    fn check_dstack_app(
        &self,
        cvm: &Cvm,
        compose: &str,
        key_provider: &str,
    ) -> Result<(), Rejection> {
        let image = || cvm.image.clone();
        let logged = |event| self.log.as_ref()?.at_boot(event);
        let is_measured = |text: &str| logged("compose-hash") == Some(&Sha256::digest(text));
        let actual = &self.evidence.compose;
        if is_measured(actual) && actual != compose {
            check_compose(compose, actual).map_err(|why| Rejection::OtherCompose(image(), why))?;
        } else if !is_measured(compose) {
            return Err(Rejection::OtherImage(image()));
        }
        match logged("key-provider") {
            Some(found) if found == key_provider.as_bytes() => Ok(()),
            found => {
                let found =
                    String::from_utf8_lossy(found.unwrap_or_default()).chars().take(400).collect();
                Err(Rejection::OtherKeyService(image(), found))
            }
        }
    }
}
