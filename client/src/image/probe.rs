//! Learning the registers that depend on the kind of machine, by booting an image on one.

use std::time::Duration;

use tokio::time::{Instant, timeout};
use umbra_attest::{INTEL_PCS, Model, Rejection, Root};
use umbra_fleet::{MachineName, MachineSpec, Provider};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Size};
use umbra_ledger::{BootRegisters, CvmId, Measurements, Purpose, SigningKey, TeamId, Ticket};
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

/// Boots a machine until it offers a quote, deletes it, and returns the registers of that quote once
/// Intel's signatures on it are verified. If `interrupted` completes first, the machine is still deleted.
pub async fn probe(
    config: &Config,
    probe: &Probe,
    interrupted: impl Future,
) -> Result<BootRegisters> {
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
    let pccs = team.as_ref().and_then(|team| team.pccs.as_deref()).unwrap_or(INTEL_PCS);
    let model = Model::of_quote(&evidence.quote).map_err(Error::ProbeRefused)?;
    let collateral = umbra_attest::fetch(&Root::INTEL, pccs, model, 0).await?;
    let report = Root::INTEL.verify(&evidence.quote, &collateral, config.home.clock.now());
    let claims = report.map_err(Error::ProbeRefused)?.claims;
    let is_bound = claims.report_data == report_data(&team_id, &key);
    is_bound.then_some(claims.boot).ok_or(Error::ProbeRefused(Rejection::NotBound))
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
