//! Starting, stopping, updating and terminating a CVM that has been launched.

use umbra_fleet::Local;
use umbra_images::{CvmImage, SandboxImage};
use umbra_ledger::act::{CvmRole, Power, SetPower, Size, Update};
use umbra_ledger::{Cvm, Hash};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use super::boot::check_bootable;
use super::hosted::Hosted;
use super::launch::{check_quota, prepare_local_sandbox};
use super::location::find_provider;
use super::{Location, boot, is_up, local, provider, retained};
use crate::{Change, Client, Error, Event, Result, State};

/// Starts a CVM that is stopped, has crashed, is locked, or was terminated by an admin within the last
/// week. `addresses` say where its node listens, if somebody has booted the machine by hand.
pub async fn start(client: &Client, cvm: &Cvm, addresses: &[Multiaddr]) -> Result<Change> {
    if cvm.termination.is_some() {
        check_restorable(client, cvm).await?;
    }
    check_bootable(client, cvm)?;
    retained::extend(client, cvm)?;
    let record = sign_power(client, cvm, Power::Running)?;
    let is_booted = boot(client, cvm.id, addresses).await?;
    let change = client.send(record).await?;
    if !is_booted
        && change.state != State::Proposed
        && Location::of(&client.team(), cvm).is_managed()
    {
        client.report(Event::NoMachineToStart(cvm));
    }
    Ok(change)
}

/// Starts `cvm` and this machine's gateway, unless the CVM is running. It succeeds if the node answers,
/// even if the sandbox is too broken to start.
pub async fn ensure_running(client: &Client, cvm: &Cvm) -> Result<()> {
    if is_up(client, cvm) {
        return Ok(());
    }
    local::up(client, &[CvmRole::Gateway]).await?;
    match start(client, cvm, &[]).await {
        Err(error) if client.dial(cvm).await.is_err() => Err(error),
        _ => Ok(()),
    }
}

/// Does `work` with `cvm` running. A CVM that was stopped is stopped again afterwards.
pub async fn while_running<T, E: From<Error>>(
    client: &Client,
    cvm: &Cvm,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    ensure_running(client, cvm).await?;
    let outcome = work.await;
    if cvm.power == Power::Stopped {
        power_off(client, cvm, Power::Stopped).await?;
    }
    outcome
}

async fn check_restorable(client: &Client, cvm: &Cvm) -> Result<()> {
    let team = client.team();
    if let Some(owner) = team.members.get(&cvm.owner).filter(|_| cvm.role == CvmRole::Dev) {
        check_quota(&team, owner)?;
    }
    match Location::of(&team, cvm) {
        Location::Host(host) if !client.config().offline => {
            let hosted = Hosted { client: client.clone(), host, cvm: cvm.id };
            let deleted =
                Error::DiskDeleted { host: hosted.host.name.clone(), cvm: cvm.name.clone() };
            hosted.report().await?.map(drop).ok_or(deleted)
        }
        location if location.is_managed() && provider(client, cvm).await?.is_none() => {
            Err(Error::NoMachine { cvm: cvm.name.clone(), provider: cvm.provider.clone() })
        }
        _ => Ok(()),
    }
}

/// Stops a CVM, and keeps its disk.
pub async fn stop(client: &Client, cvm: &Cvm) -> Result<Change> {
    let change = client.send(sign_power(client, cvm, Power::Stopped)?).await?;
    if change.state != State::Proposed {
        turn_off(client, cvm, Power::Stopped).await?;
    }
    Ok(change)
}

/// Terminates a CVM. Its disk is deleted at once if the CVM is the member's own or a gateway. Another
/// member's disk is kept for 7 days, unless as many admins as the threshold have terminated the CVM.
pub async fn terminate(client: &Client, cvm: &Cvm) -> Result<Change> {
    let me = client.member()?.id;
    let is_own = cvm.owner == me || cvm.role == CvmRole::Gateway;
    let adds_signature =
        cvm.termination.is_some_and(|it| it.by != me && client.team().threshold > 1);
    let has_effect = cvm.power != Power::Terminated || is_own || adds_signature;
    let act = SetPower { cvm: cvm.id, power: Power::Terminated };
    let change = client.send(has_effect.then(|| client.sign(act)).transpose()?).await?;
    if change.state != State::Proposed {
        let keeps_disk = client.team().cvms.get(&cvm.id).is_some_and(|it| it.termination.is_some());
        turn_off(client, cvm, if keeps_disk { Power::Stopped } else { Power::Terminated }).await?;
        retained::forget(client, cvm)?;
    }
    Ok(change)
}

/// Terminates a CVM that has served its purpose, and deletes its machine even if the record cannot be sent.
pub async fn discard(client: &Client, cvm: &Cvm) -> Result<()> {
    power_off(client, cvm, Power::Terminated).await?;
    retained::forget(client, cvm)
}

pub(super) async fn power_off(client: &Client, cvm: &Cvm, power: Power) -> Result<()> {
    let record = client.sign(SetPower { cvm: cvm.id, power })?;
    let sent = client.send(Some(record)).await;
    turn_off(client, cvm, power).await.and(sent.map(drop))
}

pub(super) fn sign_power(client: &Client, cvm: &Cvm, power: Power) -> Result<Option<Hash>> {
    (cvm.power != power).then(|| client.sign(SetPower { cvm: cvm.id, power })).transpose()
}

/// Stops or deletes the machine of a CVM whose record now has this `power`.
async fn turn_off(client: &Client, cvm: &Cvm, power: Power) -> Result<()> {
    cvm.node().inspect(|node| client.device.quotes().remove(&node.key));
    let is_managed = Location::of(&client.team(), cvm).is_managed();
    let turn_off = async {
        match find_provider(client, cvm, false).await? {
            Some(provider) if power == Power::Terminated => provider.delete().await?,
            Some(provider) => provider.stop().await?,
            None if is_managed => client.report(Event::NoMachineToStop(cvm)),
            None => {}
        }
        Ok(())
    };
    turn_off.await.map_err(|error: Error| match is_managed {
        true => Error::MachineLeft { cvm: cvm.name.clone(), source: error.into() },
        false => error,
    })
}

/// Checks, without the network, that `cvm` can be moved to this image and size.
pub fn check_update(client: &Client, cvm: &Cvm, image: &Name, size: Size) -> Result<()> {
    let team = client.team();
    let is_guest = CvmImage::is_id(&cvm.image) || Location::of(&team, cvm).is_managed();
    if team.trusted(image).is_none() {
        Err(Error::UntrustedImage(image.clone()))
    } else if size.disk < cvm.size.disk {
        Err(Error::DiskShrinks)
    } else if is_guest && size.disk.is_some() && cvm.size.disk.is_none() {
        Err(Error::DiskUnsized)
    } else if cvm.placement.is_some() && CvmImage::is_id(image) != CvmImage::is_id(&cvm.image) {
        Err(Error::DiskCannotMove(cvm.name.clone()))
    } else {
        Ok(())
    }
}

/// Moves a CVM to another image or size, keeps its disk, and restarts it if this device can.
pub async fn update(client: &Client, cvm: &Cvm, image: Name, size: Size) -> Result<Change> {
    check_update(client, cvm, &image, size)?;
    let team = client.team();
    let location = Location::of(&team, cvm);
    let local = client.device.local_home(cvm).map(Local::at);
    if location.is_managed() && provider(client, cvm).await?.is_some() {
        location.check_can_boot(client.config(), &team, &image).await?;
    } else if local.is_some() && cvm.role == CvmRole::Dev {
        prepare_local_sandbox(client, size)?;
    }
    let has_new_image = image != cvm.image;
    let record = client.sign(Update { cvm: cvm.id, image, size })?;
    if client.team().cvms.get(&cvm.id).is_some_and(|it| it.revision == record) {
        // The node that is about to end may be the one that the client is connected to.
        client.set_link(client.link().filter(|link| !link.leads_to(cvm)));
        if let Some(local) = &local {
            local.stop().await?;
            client.reconnect().await;
        }
        if !boot(client, cvm.id, &[]).await? {
            if has_new_image && cvm.should_run() {
                client.report(Event::RestartNeeded);
            }
        } else if let Some(image) = local.and_then(|it| it.sandbox_image())
            && image != SandboxImage::for_host(&client.config().cache, &team.sandbox)?.id()
        {
            client.report(Event::SandboxImageKept);
        }
        if client.link().is_none() && !client.config().offline {
            client.reconnect().await;
        }
    }
    client.send(Some(record)).await
}
