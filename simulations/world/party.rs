//! A device or a node, which stops and boots again.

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
use crate::faults::Stop;
use crate::net::Place;
use crate::node::Cvm;
use crate::station::Station;
use crate::{device, node, owed, trace};

/// By place. The people's devices come first.
static ALL: Mutex<Vec<Arc<Party>>> = Mutex::new(Vec::new());

pub(crate) struct Party {
    pub(crate) place: Place,
    pub(crate) name: String,
    pub(crate) team: TeamId,
    pub(crate) key: SigningKey,
    /// A node's.
    pub(crate) cvm: Option<Cvm>,
    pub(crate) character: Character,
    pub(crate) computer: Arc<Mutex<Computer>>,
    pub(crate) backup: Mutex<Option<Disk>>,
    /// How its boot is about to end.
    pub(crate) stop: Mutex<Option<Stop>>,
    over: Mutex<CancellationToken>,
    dismissed: CancellationToken,
    running: Mutex<Option<Arc<Running>>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Character {
    /// Honest, and in the team to the end.
    Steady,
    /// Honest, but it may be terminated.
    Passing,
    Dishonest,
}

/// One boot of a party.
pub(crate) struct Running {
    pub(crate) replica: Arc<Replica>,
    /// A node's.
    pub(crate) log: Option<Arc<AuditLog>>,
    pub(crate) station: Arc<Station>,
    pub(crate) over: CancellationToken,
    /// Its links to nodes.
    pub(crate) links: tokio::sync::watch::Receiver<Vec<umbra_mesh::Link>>,
    /// Takes the places with which a device is to sync.
    pub(crate) errands: Option<tokio::sync::mpsc::UnboundedSender<Option<Place>>>,
}

pub(crate) fn all() -> impl Iterator<Item = Arc<Party>> {
    ALL.lock().clone().into_iter()
}

pub(crate) fn at(place: Place) -> Option<Arc<Party>> {
    ALL.lock().get(place).cloned()
}

pub(crate) fn nodes() -> impl Iterator<Item = Arc<Party>> {
    all().filter(|it| it.cvm.is_some())
}

impl Party {
    /// Puts it on the network, and keeps it running.
    pub(crate) fn start(
        (name, character): (&str, Character),
        (team, key): (TeamId, SigningKey),
        cvm: Option<Cvm>,
        disk: Disk,
    ) {
        let place = ALL.lock().len();
        let name = name.to_owned();
        let computer = Arc::new(Mutex::new(Computer { disk, ..Computer::default() }));
        let (backup, stop, over, dismissed, running) = Default::default();
        let party = Self {
            place,
            name,
            team,
            key,
            cvm,
            character,
            computer,
            backup,
            stop,
            over,
            dismissed,
            running,
        };
        let party = Arc::new(party);
        ALL.lock().push(party.clone());
        tokio::spawn(party.live());
    }

    pub(crate) fn running(&self) -> Option<Arc<Running>> {
        self.running.lock().clone().filter(|it| !it.over.is_cancelled())
    }

    pub(crate) fn role(&self) -> Option<CvmRole> {
        self.cvm.as_ref().map(|cvm| cvm.role)
    }

    pub(crate) fn team(&self) -> Option<Arc<Team>> {
        self.running()?.replica.team()
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.dismissed.is_cancelled()
    }

    /// Ends its boot, if it is in one.
    pub(crate) fn halt(&self) {
        self.over.lock().cancel();
    }

    /// Tells that it has booted.
    pub(crate) fn is_up(&self, running: Running) -> Arc<Running> {
        owed::booted(self, &running);
        self.running.lock().insert(Arc::new(running)).clone()
    }

    async fn live(self: Arc<Self>) {
        loop {
            let boot = Boot { computer: self.computer.clone(), over: CancellationToken::new() };
            *self.over.lock() = boot.over.clone();
            let ended = boot.over.run_until_cancelled(self.run(&boot)).await;
            if let Some(Err(error)) = ended.as_ref().filter(|_| !boot.over.is_cancelled()) {
                let is_full = self.computer.lock().full_until.is_some_and(|it| Instant::now() < it);
                assert!(is_full, "{} cannot start: {error}", self.name);
            }
            boot.over.cancel();
            self.computer.lock().fuse = None;
            let last = self.running.lock().take();
            let stop = self.stop.lock().take();
            if let Some(Ok(())) = ended {
                self.dismissed.cancel();
                return trace::say(format_args!("{} has been dismissed", self.name));
            }
            let down = stop.map(|stop| stop.befall(&self, last));
            sleep(down.unwrap_or(Duration::from_secs(1))).await;
        }
    }

    async fn run(self: &Arc<Self>, boot: &Boot) -> Result<(), MeshError> {
        let holder = if self.cvm.is_some() { ReplicaOwner::Node } else { ReplicaOwner::Device };
        let replica = Arc::new(Replica::open_on(Arc::new(boot.clone()), self.team, holder)?);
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
    Replica::open_on(Arc::new(boot.clone()), team, ReplicaOwner::Node)
        .unwrap()
        .ingest(records)
        .unwrap();
    boot.computer.lock().disk.copy()
}
