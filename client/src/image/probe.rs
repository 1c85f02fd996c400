//! Learning the registers that depend on the kind of machine, by booting an image on one.

use std::time::Duration;

use tokio::time::{Instant, timeout};
use umbra_attest::{Firmware, INTEL_PCS, Model, Rejection, Report, ReportData, Root};
use umbra_fleet::{MachineName, MachineSpec, Provider};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Size};
use umbra_ledger::{
    BootRegisters, CvmId, Measurements, Pccs, Platform, Purpose, SigningKey, TcbPolicy, TeamId,
    Ticket, Time,
};
use umbra_mesh::unlock::{KeyRequest, Locked, report_data};
use umbra_rules::Name;

use crate::cvm::{Location, back_off};
use crate::{Client, Config, Error, Result};

const BOOT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The machine to boot.
pub struct Probe {
    /// The id of a built image.
    pub image: Name,
    /// QEMU or Google Cloud.
    pub location: Location,
    /// The role whose disk is booted.
    pub role: CvmRole,
    /// The machine's size, on which its registers depend.
    pub size: Size,
}

/// Boots a machine until it offers a quote, deletes it, and returns the registers and the platform of that
/// quote, once it has passed Intel's signatures and the team's TCB policy. If `interrupted` completes first, the machine is still deleted.
pub async fn probe(
    config: &Config,
    probe: &Probe,
    interrupted: impl Future,
) -> Result<(BootRegisters, Platform)> {
    let Probe { image, location, role, size } = probe;
    let team = match Client::open(config).await {
        // A server has no team. It needs none, because a QEMU guest that is left behind costs nothing.
        Err(_) if *location == Location::Qemu => None,
        client => Some(client?.team()),
    };
    let team_id = team.as_ref().map_or(TeamId([0; 32]), |team| team.id);
    // No launch has this id, so nobody can unlock or enrol the machine.
    let cvm = CvmId(umbra_ledger::random());
    let purpose = Purpose::Boot {
        cvm,
        role: *role,
        image: image.clone(),
        attestation: Attestation::Tdx,
        pccs: None,
        pccs_ca: None,
    };
    let ticket = &Ticket {
        team: team_id,
        purpose,
        key: SigningKey::generate(),
        peers: vec![],
        side: vec![],
    };
    let measurements = &Measurements::Registers([].into());
    let order = MachineSpec {
        role: *role,
        revision: cvm.record(),
        image,
        measurements,
        size: *size,
        ticket,
    };
    let disk = CvmImage::find(&config.cache, image)?.disk(*role);
    let machine =
        location.machine(config, &team_id, MachineName::of(&team_id, &cvm), Some(disk))?;

    let booted = tokio::select! {
        booted = timeout(BOOT_TIMEOUT, boot(&*machine, &order)) => booted.unwrap_or(Err(Error::NotReady(BOOT_TIMEOUT))),
        _ = interrupted => Err(Error::Interrupted),
    };
    let left =
        |error| Error::MachineLeft { cvm: image.clone(), source: Error::Fleet(error).into() };
    machine.delete().await.map_err(left)?;

    // The offer came over a plain socket, so nothing in it counts until its quote is verified.
    let KeyRequest { key, evidence } = booted?;
    let intel = Pccs { url: INTEL_PCS.into(), ca: None };
    let source = team.as_ref().and_then(|team| team.pccs.clone()).unwrap_or(intel);
    let policy = team.as_ref().map(|team| team.tcb.clone()).unwrap_or_default();
    let model = Model::of_quote(&evidence.quote).map_err(Error::ProbeRefused)?;
    let collateral =
        umbra_attest::fetch(&Root::INTEL, &source, model, policy.least_evaluation).await?;
    let now = config.home.clock.now();
    let report = Root::INTEL.verify(&evidence.quote, &collateral, now);
    let expected = report_data(&team_id, &key);
    let boot =
        report.and_then(|it| judge(&it, &expected, &policy, now)).map_err(Error::ProbeRefused)?;
    Ok((boot, Firmware::of(&boot, &evidence, now).platform()))
}

/// Makes the checks that a node on this machine would have to pass, besides those of its image.
fn judge(
    report: &Report,
    expected: &ReportData,
    policy: &TcbPolicy,
    now: Time,
) -> Result<BootRegisters, Rejection> {
    report.tcb.meets(policy, now)?;
    (report.claims.report_data == *expected)
        .then_some(report.claims.boot)
        .ok_or(Rejection::NotBound)
}

async fn boot(machine: &dyn Provider, order: &MachineSpec<'_>) -> Result<KeyRequest> {
    let addresses = machine.start(order).await?;
    let started = Instant::now();
    loop {
        if let Some(locked) = Locked::find(&addresses).await {
            return Ok(locked.offer);
        } else if let Some(fault) = machine.fault().await {
            return Err(Error::Fault(fault));
        }
        back_off(started).await;
    }
}

#[cfg(test)]
mod tests {
    use umbra_attest::{Collateral, Defect, Emulator};
    use umbra_ledger::TcbStatus;

    use super::*;

    #[test]
    fn a_machine_that_the_tcb_policy_would_refuse_fails_the_probe_and_the_setting_is_named() {
        let team = TeamId([1; 32]);
        let data = ReportData([2; 64]);
        let now = 1 << 41;
        let image = "umbra".parse().unwrap();
        let machine =
            Emulator::boot(&team, &CvmId([3; 32]), CvmRole::Dev, &image, Some(Defect::OutOfDate));
        let quote = machine.evidence(&data).quote;
        let report = Root::emulated(&team).verify(&quote, &Collateral::default(), now).unwrap();
        let mut policy = TcbPolicy::default();
        let refusal = judge(&report, &data, &policy, now).unwrap_err().to_string();
        assert!(refusal.contains("tcb-statuses"), "{refusal}");
        policy.statuses.insert(TcbStatus::OutOfDate);
        assert_eq!(judge(&report, &data, &policy, now), Ok(report.claims.boot));
    }
}
