//! A replica of the ledger, in redb.
//!
//! Several processes may share a replica. Each opens the database briefly under a file lock, and
//! loads the others' records before it writes.

mod loaded;
mod outbox;
#[cfg(test)]
mod tests;
mod writing;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use loaded::{Loaded, Snapshot};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use redb::{ReadTransaction, ReadableDatabase};
use tokio::sync::watch;
use umbra_attest::EvidenceVerifier;
use umbra_ledger::{
    Act, Hash, Ledger, PublicKey, RawRecord, Record, Summary, Sweep, Team, TeamId, Time,
};

use crate::database::DatabaseFile;
use crate::machine::Folder;
use crate::{AtPath, AuditLog, Clock, CollateralFile, Fallible, LastContact, Machine, StoreError};

const DATABASE: &str = "ledger.redb";
const LOCK: &str = "ledger.lock";
/// How long an ended lease stays. A node must still know one whose node hands over its log.
const NODE_LINGER: Time = 120_000;
const DEVICE_LINGER: Time = 10_000;
/// What is sent to a peer with a base by a replica that has none: the charter, and this many of the
/// newest records. The peer has dropped nearly all the others.
const RECENT_RECORDS: usize = 2000;

/// One team's ledger on this machine.
///
/// On a device, reading the team needs only a cached snapshot. The records are verified and folded
/// on first use.
pub struct Replica {
    id: TeamId,
    owner: ReplicaOwner,
    machine: Arc<dyn Machine>,
    database: DatabaseFile,
    loaded: Mutex<Option<Loaded>>,
    summary: Mutex<Summary>,
    queued: Mutex<Vec<Hash>>,
    damage: Mutex<Vec<StoreError>>,
    team: watch::Sender<Option<Arc<Team>>>,
    handshake_team: watch::Sender<Option<Arc<Team>>>,
    last_contact: LastContact,
    collateral: CollateralFile,
    verifier: EvidenceVerifier,
    /// On a device, its key.
    device: OnceLock<PublicKey>,
    /// On a gateway, the log that receives what the ledger drops.
    archive: OnceLock<Arc<AuditLog>>,
    chosen: OnceLock<Hash>,
}

/// Whether a replica belongs to a device or to a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplicaOwner {
    /// A device puts the records that it signs in its outbox, and trusts its cached snapshot.
    Device,
    /// A node verifies every record on opening. A snapshot is not signed, so anyone who has the
    /// node's disk key could forge one.
    Node,
}

impl Replica {
    /// Opens a device's replica in `folder`, which may be empty.
    pub fn open(folder: &Path, id: TeamId, clock: Clock) -> Result<Self, StoreError> {
        Self::open_on(Arc::new(Folder { path: folder.into(), clock }), id, ReplicaOwner::Device)
    }

    /// Opens a node's replica, and verifies every record.
    pub fn open_checked(folder: &Path, id: TeamId, clock: Clock) -> Result<Self, StoreError> {
        Self::open_on(Arc::new(Folder { path: folder.into(), clock }), id, ReplicaOwner::Node)
    }

    /// Opens a replica on any machine. A damaged database is set aside whole and the replica starts
    /// empty, because the records before the damage would amount to an older policy.
    #[doc(hidden)]
    pub fn open_on(
        machine: Arc<dyn Machine>,
        id: TeamId,
        owner: ReplicaOwner,
    ) -> Result<Self, StoreError> {
        let replica = Self {
            id,
            owner,
            database: DatabaseFile::new(machine.clone(), DATABASE, loaded::prepare),
            loaded: Mutex::default(),
            summary: Mutex::default(),
            queued: Mutex::default(),
            damage: Mutex::default(),
            team: watch::Sender::new(None),
            handshake_team: watch::Sender::new(None),
            last_contact: LastContact::default(),
            collateral: CollateralFile::open(machine.clone())?,
            verifier: EvidenceVerifier::new(id),
            machine,
            device: OnceLock::new(),
            archive: OnceLock::new(),
            chosen: OnceLock::new(),
        };
        if replica.machine.exists(outbox::NAME) {
            let _lock = replica.lock()?;
            replica.outbox()?;
        }
        replica.retry_after_damage(|| {
            let cached =
                if owner == ReplicaOwner::Device { replica.read(Snapshot::read)? } else { None };
            match cached.flatten().filter(|snapshot| snapshot.team.id == id) {
                None => drop(replica.loaded()?),
                snapshot => replica.publish(snapshot),
            }
            Ok(())
        })?;
        Ok(replica)
    }

    /// Tells a device's replica its key. See [`Sweep::device`].
    pub fn set_device(&self, key: PublicKey) {
        self.device.get_or_init(|| key);
    }

    /// From now on, writes to `log` what the ledger drops.
    pub fn archive_to(&self, log: Arc<AuditLog>) {
        self.archive.get_or_init(|| log);
    }

    /// Accepts `checkpoint` from a peer although this replica has records that void it.
    pub fn choose_checkpoint(&self, checkpoint: Hash) {
        self.chosen.get_or_init(|| checkpoint);
        self.loaded.lock().iter_mut().for_each(|it| it.ledger.choose_checkpoint(checkpoint));
    }

    /// The team's id.
    pub fn id(&self) -> TeamId {
        self.id
    }

    /// The current wall-clock time.
    pub fn now(&self) -> Time {
        self.machine.now()
    }

    /// The replica's clock.
    pub fn clock(&self) -> Clock {
        let machine = self.machine.clone();
        Clock::new(move || machine.now())
    }

    /// The team's current state, or `None` while the replica is empty.
    pub fn team(&self) -> Option<Arc<Team>> {
        self.team.borrow().clone()
    }

    /// Subscribes to changes of the team.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Team>>> {
        self.team.subscribe()
    }

    /// Publishes the team according to a peer's redacted ledger, whose records are not stored.
    pub fn set_handshake_team(&self, team: Option<Arc<Team>>) {
        self.handshake_team.send_replace(team);
    }

    /// Subscribes to [`Self::set_handshake_team`].
    pub fn watch_handshake_team(&self) -> watch::Receiver<Option<Arc<Team>>> {
        self.handshake_team.subscribe()
    }

    /// When the replica was last known to have every record of some admin's device.
    pub fn last_contact(&self) -> &LastContact {
        &self.last_contact
    }

    /// The team's collateral.
    pub fn collateral(&self) -> &CollateralFile {
        &self.collateral
    }

    /// The verifier for the team's attestation evidence.
    pub fn verifier(&self) -> &EvidenceVerifier {
        &self.verifier
    }

    /// The damage that the replica has found and recovered from since the last call.
    pub fn take_damage(&self) -> Vec<StoreError> {
        std::mem::take(&mut self.damage.lock())
    }

    /// Whether the replica is empty because its database was set aside as damaged.
    pub fn was_set_aside(&self) -> bool {
        self.team().is_none() && self.machine.first_set_aside(DATABASE).is_some()
    }

    /// The first outbox that was set aside as damaged, until someone deletes it. The process that
    /// found the damage may have had nobody to warn.
    pub fn damaged_outbox(&self) -> Option<std::path::PathBuf> {
        self.machine.first_set_aside(outbox::NAME)
    }

    /// The redacted ledger for a peer that has `held`: the records that it lacks, up to the last
    /// public one. Other records are reduced to their headers, which connect the DAG.
    pub fn redacted_beyond(&self, held: &[Hash]) -> Result<Vec<RawRecord>, StoreError> {
        let mut records = self.beyond(held)?;
        if !records.first().is_some_and(|it| matches!(it.act(), Act::Checkpoint(_))) {
            let last_public = records.iter().rposition(|record| record.is_public());
            records.truncate(last_public.map_or(0, |last| last + 1));
        }
        Ok(records.iter().map(|record| record.redacted()).collect())
    }

    /// A summary of the ledger, from which a peer can tell which records to send.
    pub fn summary(&self) -> Summary {
        self.summary.lock().clone()
    }

    /// The records in the outbox: those that no node is known to have.
    pub fn queued(&self) -> Vec<Hash> {
        self.queued.lock().clone()
    }

    /// The queued records that a sync would deliver. The rest have lost a parent to damage.
    pub fn deliverable(&self) -> Result<Vec<Hash>, StoreError> {
        let mut queued = self.queued();
        if !queued.is_empty() {
            let ledger = self.ledger()?;
            queued.retain(|record| ledger.get(record).is_some());
        }
        Ok(queued)
    }

    /// The records that a peer may lack if it has `held`, parents first.
    pub fn beyond(&self, held: &[Hash]) -> Result<Vec<Arc<Record>>, StoreError> {
        let has_all = |team: Arc<Team>| team.heads.iter().all(|head| held.contains(head));
        if self.team().is_none_or(|team| has_all(team) && self.loaded.lock().is_none()) {
            return Ok(Vec::new());
        }
        let mut loaded = self.loaded()?;
        self.settle(&mut loaded);
        let mut records = loaded.ledger.beyond(held);
        if loaded.ledger.lacks_base_of(held) {
            let old = records.len().saturating_sub(RECENT_RECORDS);
            records.extract_if(..old, |record| !loaded.ledger.is_in_charter(record)).for_each(drop);
        }
        Ok(records)
    }

    /// Every record, in an order in which another replica can take them.
    pub fn export(&self) -> Result<Vec<RawRecord>, StoreError> {
        Ok(self.ledger()?.stored_form().iter().map(|record| record.raw().clone()).collect())
    }

    /// The verified and folded ledger. Other threads wait until the guard is dropped.
    pub fn ledger(&self) -> Result<MappedMutexGuard<'_, Ledger>, StoreError> {
        Ok(MappedMutexGuard::map(self.loaded()?, |loaded| &mut loaded.ledger))
    }

    fn loaded(&self) -> Result<MappedMutexGuard<'_, Loaded>, StoreError> {
        let mut slot = self.loaded.lock();
        if slot.is_none() {
            let loaded = self.read(|transaction| Loaded::read(self.id, self.owner, transaction))?;
            let mut loaded = loaded.unwrap_or_else(|| Loaded::empty(self.id, self.owner));
            self.configure(&mut loaded.ledger);
            if !self.queued.lock().is_empty() {
                let _lock = self.lock()?;
                loaded.reconcile(&mut self.outbox()?);
            }
            self.publish(Snapshot::of(&loaded.ledger));
            *slot = Some(loaded);
        }
        let empty = || Loaded::empty(self.id, self.owner);
        Ok(MutexGuard::map(slot, |slot| slot.get_or_insert_with(empty)))
    }

    fn configure(&self, ledger: &mut Ledger) {
        self.archive.get().inspect(|_| ledger.start_archiving());
        self.chosen.get().inspect(|checkpoint| ledger.choose_checkpoint(**checkpoint));
    }

    /// Drops the leases that are over, logs what has been dropped, and publishes the team.
    fn settle(&self, loaded: &mut Loaded) {
        let linger = if self.owner == ReplicaOwner::Node { NODE_LINGER } else { DEVICE_LINGER };
        self.configure(&mut loaded.ledger);
        loaded.ledger.sweep(Sweep { now: self.now(), linger, device: self.device.get().copied() });
        if !self.team().zip(loaded.ledger.team()).is_some_and(|(old, new)| Arc::ptr_eq(&old, new)) {
            self.publish(Snapshot::of(&loaded.ledger));
        }
        self.archive.get().inspect(|log| log.archive(loaded.ledger.take_retired()));
    }

    /// Runs `read` in a transaction. Returns `None` if there is no database yet.
    fn read<T>(
        &self,
        read: impl FnOnce(&ReadTransaction) -> Fallible<T>,
    ) -> Result<Option<T>, StoreError> {
        // The first check avoids creating a lock file in an empty folder. The second is needed
        // because the lock's previous holder may have set the database aside.
        let lock = self.machine.exists(DATABASE).then(|| self.lock()).transpose()?;
        if lock.is_none() || !self.machine.exists(DATABASE) {
            return Ok(None);
        }
        let outcome = self.database.attempt(|| match self.database.open_read_only() {
            Ok(database) => read(&database.begin_read()?),
            Err(_) => read(&self.database.open()?.begin_read()?),
        });
        outcome.map(Some).map_err(|fault| self.database.handle_fault(fault))
    }

    /// Runs `work`, and runs it again if the first run set a damaged database aside.
    fn retry_after_damage<T>(
        &self,
        mut work: impl FnMut() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        match work() {
            Err(damage @ StoreError::Damaged { .. }) => self.report_damage(damage),
            result => return result,
        }
        work()
    }

    /// Reads the outbox. The caller must hold the lock.
    fn outbox(&self) -> Result<Vec<RawRecord>, StoreError> {
        outbox::read(&*self.machine, |damage| self.report_damage(damage))
            .inspect(|it| self.set_queued(it))
    }

    fn set_queued(&self, unsent: &[RawRecord]) {
        *self.queued.lock() = unsent.iter().map(RawRecord::hash).collect();
    }

    fn report_damage(&self, damage: StoreError) {
        tracing::error!("{damage}");
        self.damage.lock().push(damage);
    }

    fn lock(&self) -> Result<Box<dyn Send>, StoreError> {
        self.machine.lock(LOCK).at(&self.machine.path(LOCK))
    }

    fn publish(&self, snapshot: Option<Snapshot>) {
        let Some(Snapshot { team, summary }) = snapshot else { return };
        *self.summary.lock() = summary;
        // Wake nobody for an equal state. Still replace the team: the old one may have come from
        // the unverified cache.
        let state = |team: &Team| (team.version(), team.cvms.len());
        self.team.send_if_modified(|current| {
            let new = state(&team);
            current.replace(team).is_none_or(|old| state(&old) != new)
        });
    }
}
