//! A simulated device or node, which can stop and boot again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Hash, SigningKey, Team, TeamId};
use umbra_mesh::MeshError;
use umbra_store::{AuditLog, Replica, ReplicaOwner};

use crate::computer::{Boot, Computer};
use crate::disk::Disk;
use crate::endpoint::Endpoint;
use crate::faults::Stop;
use crate::net::Addr;
use crate::node::Cvm;
use crate::{device, durability, node, trace};

/// Indexed by address. The people's devices come first.
static ALL: Mutex<Vec<Arc<Actor>>> = Mutex::new(Vec::new());

pub(crate) struct Actor {
    pub(crate) addr: Addr,
    pub(crate) name: String,
    pub(crate) team: TeamId,
    pub(crate) key: SigningKey,
    /// `None` for a device.
    pub(crate) cvm: Option<Cvm>,
    pub(crate) behaviour: Behaviour,
    pub(crate) computer: Arc<Mutex<Computer>>,
    pub(crate) backup: Mutex<Option<Disk>>,
    /// The fault that will end the current boot.
    pub(crate) stop: Mutex<Option<Stop>>,
    ended: Mutex<CancellationToken>,
    cvm_gone: CancellationToken,
    running: Mutex<Option<Arc<Running>>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Behaviour {
    /// Honest, and in the team to the end.
    Stable,
    /// Honest, but may be terminated.
    Transient,
    Byzantine,
}

/// One boot of an actor.
pub(crate) struct Running {
    pub(crate) replica: Arc<Replica>,
    /// `None` for a device.
    pub(crate) log: Option<Arc<AuditLog>>,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) ended: CancellationToken,
    /// A node's links to other nodes.
    pub(crate) links: tokio::sync::watch::Receiver<Vec<umbra_mesh::Link>>,
    /// Makes a device sync with the node at this address or, for `None`, with its previous node.
    pub(crate) sync_requests: Option<tokio::sync::mpsc::UnboundedSender<Option<Addr>>>,
}

pub(crate) fn all() -> impl Iterator<Item = Arc<Actor>> {
    ALL.lock().clone().into_iter()
}

pub(crate) fn at(addr: Addr) -> Option<Arc<Actor>> {
    ALL.lock().get(addr).cloned()
}

pub(crate) fn nodes() -> impl Iterator<Item = Arc<Actor>> {
    all().filter(|it| it.cvm.is_some())
}

impl Actor {
    /// Adds an actor to the network, and reboots it whenever it stops.
    pub(crate) fn start(
        name: &str,
        behaviour: Behaviour,
        team: TeamId,
        key: SigningKey,
        cvm: Option<Cvm>,
        disk: Disk,
    ) {
        let actor = Arc::new(Self {
            addr: ALL.lock().len(),
            name: name.to_owned(),
            team,
            key,
            cvm,
            behaviour,
            computer: Arc::new(Mutex::new(Computer { disk, ..Computer::default() })),
            backup: Mutex::default(),
            stop: Mutex::default(),
            ended: Mutex::default(),
            cvm_gone: CancellationToken::new(),
            running: Mutex::default(),
        });
        ALL.lock().push(actor.clone());
        tokio::spawn(actor.keep_rebooting());
    }

    pub(crate) fn running(&self) -> Option<Arc<Running>> {
        self.running.lock().clone().filter(|it| !it.ended.is_cancelled())
    }

    pub(crate) fn role(&self) -> Option<CvmRole> {
        self.cvm.as_ref().map(|cvm| cvm.role)
    }

    pub(crate) fn team(&self) -> Option<Arc<Team>> {
        self.running()?.replica.team()
    }

    pub(crate) fn has_gateway(&self) -> bool {
        self.running().is_some_and(|it| it.links.borrow().iter().any(|it| it.peer().is_gateway()))
    }

    pub(crate) fn is_cvm_gone(&self) -> bool {
        self.cvm_gone.is_cancelled()
    }

    /// Ends the current boot, if there is one.
    pub(crate) fn halt(&self) {
        self.ended.lock().cancel();
    }

    /// Records that the actor has booted, and checks what its disk has kept.
    pub(crate) fn booted(&self, running: Running) -> Arc<Running> {
        durability::booted(self, &running);
        self.running.lock().insert(Arc::new(running)).clone()
    }

    async fn keep_rebooting(self: Arc<Self>) {
        loop {
            let boot = Boot { computer: self.computer.clone(), ended: CancellationToken::new() };
            *self.ended.lock() = boot.ended.clone();
            let outcome = boot.ended.run_until_cancelled(self.run(&boot)).await;
            if let Some(Err(error)) = outcome.as_ref().filter(|_| !boot.ended.is_cancelled()) {
                let is_full = self.computer.lock().full_until.is_some_and(|it| Instant::now() < it);
                assert!(is_full, "{} cannot start: {error}", self.name);
            }
            boot.ended.cancel();
            self.computer.lock().writes_left = None;
            let last = self.running.lock().take();
            let stop = self.stop.lock().take();
            if let Some(Ok(())) = outcome {
                self.cvm_gone.cancel();
                return trace::log(format_args!("{} has left the team", self.name));
            }
            let down = stop.map(|stop| stop.apply(&self, last));
            sleep(down.unwrap_or(Duration::from_secs(1))).await;
        }
    }

    async fn run(self: &Arc<Self>, boot: &Boot) -> Result<(), MeshError> {
        let holder = if self.cvm.is_some() { ReplicaOwner::Node } else { ReplicaOwner::Device };
        let replica = boot.replica(self.team, holder)?;
        replica.ledger().map(drop)?;
        match &self.cvm {
            Some(cvm) => node::run(self, cvm, boot, replica).await,
            None => device::run(self, boot, replica).await,
        }
    }
}

impl Running {
    pub(crate) fn held(&self) -> BTreeSet<Hash> {
        self.replica.ledger().unwrap().records().map(|record| record.hash()).collect()
    }
}

/// A disk with these records on it.
pub(crate) fn disk_with(team: TeamId, records: Vec<umbra_ledger::RawRecord>) -> Disk {
    let boot = Boot::default();
    boot.replica(team, ReplicaOwner::Node).unwrap().ingest(records).unwrap();
    boot.computer.lock().disk.copy()
}
