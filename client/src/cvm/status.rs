//! Finding out what state a CVM is in.

use std::path::PathBuf;
use std::time::Duration;

use umbra_fleet::Local;
use umbra_ledger::act::Power;
use umbra_ledger::{Cvm, Termination, Time};
use umbra_mesh::Multiaddr;

use crate::Client;

const DAY: Duration = Duration::from_secs(86_400);

/// What a CVM is doing, as far as this device can tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It is launched, and its node has not enrolled yet.
    Pending,
    /// Its machine is waiting for the disk key.
    Locked,
    /// Its node answers.
    Running,
    /// It is not meant to run.
    Stopped,
    /// It is meant to run, and does not answer.
    Unreachable,
    /// It has ended for good.
    Terminated,
}

/// The status of `cvm`. Unless the client is offline, a node that should be running is dialed.
pub async fn status(client: &Client, cvm: &Cvm) -> Status {
    let device = &client.device;
    let has_crashed = || device.local_home(cvm).is_some_and(|home| Local::at(home).has_crashed());
    if cvm.power == Power::Terminated || cvm.is_deletable(client.now()) {
        Status::Terminated
    } else if !cvm.should_run()
        || cvm.has_expired(client.now())
        || (device.is_local_and_down(cvm) && !has_crashed())
    {
        Status::Stopped
    } else if cvm.node().is_none() {
        Status::Pending
    } else if client.config().offline {
        local_pid(client, cvm).map_or(Status::Unreachable, |_| Status::Running)
    } else if client.link_to(cvm).await.is_ok() {
        Status::Running
    } else if device.is_locked(cvm).await {
        Status::Locked
    } else {
        Status::Unreachable
    }
}

/// Where the node of `cvm` can be dialed now. A local node that is not running has no address.
pub fn addresses(client: &Client, cvm: &Cvm) -> Vec<Multiaddr> {
    client.device.addresses(cvm)
}

/// Whether `cvm` is running, as far as this device can tell without the network.
pub fn is_up(client: &Client, cvm: &Cvm) -> bool {
    cvm.should_be_reachable(client.now()) && !client.device.is_local_and_down(cvm)
}

/// Whether `cvm` is a process of this home's.
pub fn is_local(client: &Client, cvm: &Cvm) -> bool {
    client.device.local_home(cvm).is_some()
}

/// The process id of the node of `cvm`, if that is running in this home.
pub fn local_pid(client: &Client, cvm: &Cvm) -> Option<u32> {
    Some(Local::at(client.device.local_home(cvm)?).running()?.pid)
}

/// A local node that has crashed.
pub struct Crash {
    /// Its CVM.
    pub cvm: Cvm,
    /// Whether it is running again.
    pub is_back: bool,
    /// Whether its supervisor is still there to start it again.
    pub is_supervised: bool,
    /// The node's log.
    pub log: PathBuf,
}

/// The local nodes that should run, and that are down after a crash or have crashed within a day.
pub fn crashes(client: &Client) -> Vec<Crash> {
    let team = client.team();
    let describe = |cvm: &Cvm| {
        let local = Local::at(client.device.local_home(cvm)?);
        let is_recent =
            local.last_crash().and_then(|it| it.elapsed().ok()).is_some_and(|age| age < DAY);
        let is_back = local.running().is_some();
        (local.has_crashed() || (is_back && is_recent)).then(|| Crash {
            cvm: cvm.clone(),
            is_back,
            is_supervised: local.supervisor().is_some(),
            log: local.log(),
        })
    };
    team.live_cvms()
        .filter(|cvm| cvm.should_be_reachable(client.now()))
        .filter_map(describe)
        .collect()
}

/// The local CVMs whose nodes a signal has paused, each with the node's process id.
pub fn paused(client: &Client) -> Vec<(Cvm, u32)> {
    let pid_of = |cvm: &Cvm| Local::at(client.device.local_home(cvm)?).paused();
    let team = client.team();
    team.live_cvms().filter_map(|cvm| Some((cvm.clone(), pid_of(cvm)?))).collect()
}

/// A CVM of this member's that an admin has terminated, and that [`start`](super::start) can restore.
pub struct Restorable {
    /// The CVM.
    pub cvm: Cvm,
    /// A name that finds this CVM and no other: its own, or else the start of its id.
    pub unique_name: String,
    /// The name of the admin who terminated it.
    pub by: String,
    /// When its disk will be deleted.
    pub until: Time,
}

/// The member's CVMs that can still be restored.
pub fn restorable(client: &Client) -> Vec<Restorable> {
    let team = client.team();
    let now = client.now();
    let me = client.member().ok().map(|me| me.id);
    let describe = |cvm: &Cvm| {
        let termination = cvm.termination?;
        let until = Termination::kept_until(arrival_time(client, &termination));
        let is_unique = client.cvm_with_disk(cvm.name.as_str()).is_ok_and(|it| it.id == cvm.id);
        let unique_name = if is_unique { cvm.name.to_string() } else { cvm.id.short() };
        (now < until).then(|| Restorable {
            cvm: cvm.clone(),
            unique_name,
            by: team.name_of(&termination.by),
            until,
        })
    };
    team.cvms
        .values()
        .filter(|cvm| Some(cvm.owner) == me && !cvm.is_deletable(now))
        .filter_map(describe)
        .collect()
}

/// Roughly when this device received `termination`. Its signer may have backdated it, but it cannot
/// have arrived before the record that precedes it in this replica.
fn arrival_time(client: &Client, termination: &Termination) -> Time {
    let previous = client.ledger().ok().and_then(|ledger| {
        let mut earlier = ledger.records().rev().skip_while(|it| it.hash() != termination.record);
        earlier.nth(1).map(|record| record.time())
    });
    termination.time.max(previous.unwrap_or(0))
}
