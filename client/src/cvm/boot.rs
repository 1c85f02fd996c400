//! Booting a CVM that the ledger wants running: start its machine, unlock it, and wait until it is usable.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_fleet::{FleetError, Local, MachineSpec, Manual, Provider};
use umbra_images::CvmImage;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, CvmId, SigningKey};
use umbra_mesh::wire::Health;
use umbra_mesh::{Link, MeshError, Multiaddr};

use super::{Location, provider};
use crate::client::CONNECT_TIMEOUT;
use crate::secret::Distribution;
use crate::{Client, Error, ErrorKind, Event, Result, image};

/// How long a node has to answer when only its process has to start.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a node has to answer when its machine has to boot.
const MACHINE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long a node elsewhere has to become usable. A host may first have to build the sandbox image.
const READY_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How long a dev node gets to find a gateway, or a gateway to receive the secrets, before it counts
/// as usable without them.
const GRACE: Duration = Duration::from_secs(3);

/// Boots the CVM, or with `addresses` connects to one that somebody has started by hand. Returns
/// `false`, and does nothing, if the ledger does not want it running or this device cannot start it.
pub(crate) async fn boot(client: &Client, id: CvmId, addresses: &[Multiaddr]) -> Result<bool> {
    let team = client.team();
    let device = &client.device;
    let Some(cvm) = team.cvms.get(&id).filter(|cvm| cvm.should_run()) else { return Ok(false) };
    check_bootable(client, cvm)?;
    if let Some(link) = client.link() {
        // The nodes that it will dial must know its record. If this fails, it brings them the record.
        let _ = device.sync(&link).await;
    }
    let provider = match provider(client, cvm).await? {
        _ if !addresses.is_empty() => Box::new(Manual(addresses.to_vec())),
        Some(provider) => provider,
        None if !client.config().offline && device.is_locked(cvm).await => {
            Box::new(Manual(device.addresses(cvm)))
        }
        None => return Ok(false),
    };
    let link = start_machine(client, &*provider, cvm).await.map_err(|error| {
        let source = Box::new(error);
        match (device.local_home(cvm), team.host_of(cvm)) {
            (Some(home), _) => {
                Error::StartLocal { cvm: cvm.name.clone(), log: Local::at(home).log(), source }
            }
            (_, Some(host)) => {
                Error::StartOnHost { cvm: cvm.name.clone(), host: host.name.clone(), source }
            }
            _ => Error::StartMachine { cvm: client.cvm_name(cvm), source },
        }
    })?;
    match client.link() {
        Some(other) => drop(device.sync(&other).await),
        None => client.set_link(Some(link)),
    }
    Ok(true)
}

/// For a local dev CVM that is not running, checks that this machine can run its sandbox.
pub(super) fn check_bootable(client: &Client, cvm: &Cvm) -> Result<()> {
    match cvm.role == CvmRole::Dev && client.device.is_local_and_down(cvm) {
        true => image::prepare_sandbox(client.config(), &client.team().sandbox),
        false => Ok(()),
    }
}

async fn start_machine(client: &Client, provider: &dyn Provider, cvm: &Cvm) -> Result<Link> {
    let team = client.team();
    let device = &client.device;
    let is_managed = Location::of(&team, cvm).is_managed();
    let key = match device.boot_key(cvm)? {
        Some(key) => key,
        None if is_managed => return Err(Error::NotAKeyHolder),
        // A host or a person already has the real ticket, and never sees this one.
        None => SigningKey::generate(),
    };
    let ticket = device.boot_ticket(cvm.id, cvm.role, cvm.image.clone(), key);
    if is_managed {
        client.report(Event::StartingMachine(cvm));
    }
    let spec = &MachineSpec::of(&team, cvm, &ticket)?;
    if let Some(prerequisite) = provider.prerequisite(spec).await {
        client.report(Event::Prerequisite(&prerequisite));
    }
    let addresses = match provider.start(spec).await {
        Err(FleetError::Mesh(error @ MeshError::Unreachable(_))) if client.link().is_some() => {
            return Err(Error::HostDown(error));
        }
        started => started?,
    };
    let (link, limit) = match device.local_home(cvm) {
        Some(_) => (device.connect(cvm, PROCESS_TIMEOUT).await?.link, PROCESS_TIMEOUT),
        None => match unlock_and_connect(client, provider, cvm, &addresses).await {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let unmet = provider.prerequisite(spec).await;
                return Err(unmet.map_or(error, Error::NeverCameUp));
            }
            connected => (connected?, READY_TIMEOUT),
        },
    };
    wait_until_usable(client, cvm, &link, &addresses, limit).await.map(|()| link)
}

/// A machine that is booting cannot say when it listens, so this dials it with a growing pause.
async fn unlock_and_connect(
    client: &Client,
    provider: &dyn Provider,
    cvm: &Cvm,
    addresses: &[Multiaddr],
) -> Result<Link> {
    let started = Instant::now();
    let is_manual = Location::of(&client.team(), cvm) == Location::Manual;
    let limit = if is_manual { PROCESS_TIMEOUT } else { MACHINE_TIMEOUT };
    loop {
        client.device.unlock(cvm, addresses).await?;
        match client.device.connect_at(addresses.to_vec(), 5 * CONNECT_TIMEOUT).await {
            Ok(connection) if connection.link.leads_to(cvm) => return Ok(connection.link),
            Ok(_) => return Err(Error::WrongNode),
            Err(error) if error.is_refusal() || started.elapsed() > limit => {
                return Err(error.into());
            }
            Err(_) => back_off(started).await,
        }
        if let Some(fault) = provider.fault().await {
            return Err(Error::Fault(fault));
        }
    }
}

async fn wait_until_usable(
    client: &Client,
    cvm: &Cvm,
    link: &Link,
    addresses: &[Multiaddr],
    limit: Duration,
) -> Result<()> {
    let started = Instant::now();
    let mut may_be_building = cvm.placement.is_some() && !CvmImage::is_id(&cvm.image);
    while started.elapsed() < limit {
        client.device.sync(link).await?;
        let health = link.health().await?;
        if let Some(fault) = &health.fault {
            return Err(Error::Fault(fault.clone()));
        }
        let team = client.team();
        let is_past_grace = started.elapsed() > GRACE;
        // Behind a cloud's own proxy, a node does not know the address at which it is reached.
        let is_listed = team.cvms.get(&cvm.id).and_then(Cvm::node).is_some_and(|node| {
            node.addresses.iter().cloned().eq(addresses.iter().map(Multiaddr::to_string))
                || (is_past_grace && !node.addresses.is_empty())
        });
        let has_egress = cvm.role == CvmRole::Gateway || health.gateways > 0;
        let lacks_secret =
            team.secrets.iter().any(|it| Distribution::of(&team, it).is_pending_at(cvm.id));
        let is_complete = has_egress && !lacks_secret;
        let may_improve = !is_past_grace && team.gateways().any(Cvm::should_run);
        if health.ready && is_listed && (is_complete || !may_improve) {
            if !has_egress {
                client.report(Event::NoGateway(cvm));
            }
            return Ok(());
        }
        if started.elapsed() > 3 * GRACE && std::mem::take(&mut may_be_building) {
            client.report(Event::HostMayBeBuilding);
        }
        // Look again when the node's health or the ledger changes, or when the grace period is over.
        let state = |it: &Health| (it.ready, it.gateways > 0, it.fault.is_some());
        tokio::select! {
            changed = link.wait_for_health(|it| state(it) != state(&health)) => drop(changed?),
            synced = client.device.sync_next_change(link) => drop(synced?),
            () = sleep(GRACE.checked_sub(started.elapsed()).unwrap_or(GRACE)) => {}
        }
    }
    Err(Error::NotReady(limit))
}

/// Pauses for a tenth of the time since `started`, so that retrying adds at most that much delay.
pub(crate) async fn back_off(started: Instant) {
    sleep((started.elapsed() / 10).clamp(Duration::from_millis(15), GRACE)).await;
}
