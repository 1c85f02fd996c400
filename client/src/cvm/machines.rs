//! The machines at this device's providers, compared with what the ledger wants.

use umbra_fleet::{ListedMachine, MachineName};
use umbra_ledger::Cvm;

use super::Location;
use crate::{Client, Error, Result};

/// One of the team's machines at a managed provider.
pub struct Machine {
    /// Its provider.
    pub location: Location,
    /// What the provider says of it.
    pub listed: ListedMachine,
    /// Its CVM, if this replica knows of one.
    pub cvm: Option<Cvm>,
    /// Why it costs money for nothing, if it does.
    pub waste: Option<Waste>,
}

/// Why a machine is not wanted as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waste {
    /// This replica knows no CVM for it. Pruning deletes it.
    Orphaned,
    /// Its CVM is terminated. Pruning deletes it.
    Terminated,
    /// It is on, and its CVM is stopped. Pruning turns it off.
    NeedlesslyOn,
}

/// Lists the team's machines at every provider that this device has settings for.
pub async fn list(client: &Client) -> Result<Vec<Machine>> {
    let team = client.team();
    let now = client.now();
    let mut machines = Vec::new();
    for location in Location::MANAGED {
        if !location.is_usable(client.config())? {
            continue;
        }
        for listed in location.machines(client.config(), &team.id).await? {
            let cvm =
                team.cvms.values().find(|cvm| MachineName::of(&team.id, &cvm.id) == listed.name);
            let waste = match cvm {
                None => Some(Waste::Orphaned),
                Some(cvm) if umbra_fleet::is_due_for_deletion(cvm, client.folder(), now) => {
                    Some(Waste::Terminated)
                }
                Some(cvm) if cvm.should_run() && !cvm.has_expired(now) => None,
                Some(_) => listed.is_running.then_some(Waste::NeedlesslyOn),
            };
            machines.push(Machine { location: location.clone(), listed, cvm: cvm.cloned(), waste });
        }
    }
    Ok(machines)
}

/// The machines to [`prune`]. It fails if one looks orphaned but another device may have just launched it.
pub async fn wasted(client: &Client) -> Result<Vec<Machine>> {
    let mut machines = list(client).await?;
    machines.retain(|machine| machine.waste.is_some());
    let may_be_behind = client.link().is_none() && client.team().devices.len() > 1;
    match may_be_behind && machines.iter().any(|it| it.waste == Some(Waste::Orphaned)) {
        true => Err(Error::ReplicaMayBeBehind),
        false => Ok(machines),
    }
}

/// Deletes or turns off each machine, as its [`Waste`] says. One failure does not stop the others.
pub async fn prune(client: &Client, machines: &[Machine]) -> Result<()> {
    let mut failures = Vec::new();
    for Machine { location, listed, waste, .. } in machines {
        let provider =
            location.machine(client.config(), &client.team().id, listed.name.clone(), None)?;
        match waste {
            Some(Waste::Orphaned | Waste::Terminated) => {
                failures.extend(provider.delete().await.err())
            }
            Some(Waste::NeedlesslyOn) => failures.extend(provider.stop().await.err()),
            None => {}
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(Error::Prune(failures)) }
}
