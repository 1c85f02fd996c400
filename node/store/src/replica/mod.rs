//! A replica of the ledger, in redb.
//!
//! Several processes may share a replica. Each opens the database briefly under a file lock, and
//! loads the others' records before it writes.

mod loaded;
mod outbox;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use loaded::{Loaded, Snapshot};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use redb::{Database, ReadTransaction, ReadableDatabase, WriteTransaction};
use tokio::sync::watch;
use umbra_attest::EvidenceVerifier;
use umbra_ledger::{
    Act, Hash, Ledger, LedgerError, RawRecord, Record, SigningKey, Summary, Team, TeamId, Time,
};

use crate::database::DatabaseFile;
use crate::machine::Folder;
use crate::{AtPath, Clock, CollateralFile, Fallible, LastContact, Machine, StoreError};

const DATABASE: &str = "ledger.redb";
const LOCK: &str = "ledger.lock";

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
        let last_public = records.iter().rposition(|record| record.is_public());
        records.truncate(last_public.map_or(0, |last| last + 1));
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
        match self.team().is_none_or(|team| team.heads.iter().all(|head| held.contains(head))) {
            true => Ok(Vec::new()),
            false => Ok(self.ledger()?.beyond(held)),
        }
    }

    /// The verified and folded ledger. Other threads wait until the guard is dropped.
    pub fn ledger(&self) -> Result<MappedMutexGuard<'_, Ledger>, StoreError> {
        Ok(MappedMutexGuard::map(self.loaded()?, |loaded| &mut loaded.ledger))
    }

    fn loaded(&self) -> Result<MappedMutexGuard<'_, Loaded>, StoreError> {
        let mut slot = self.loaded.lock();
        if slot.is_none() {
            let loaded = self.read(|transaction| Loaded::read(self.id, transaction))?;
            let mut loaded = loaded.unwrap_or_else(|| Loaded::empty(self.id));
            if !self.queued.lock().is_empty() {
                let _lock = self.lock()?;
                loaded.restore(&self.outbox()?);
            }
            self.publish(Snapshot::of(&loaded.ledger));
            *slot = Some(loaded);
        }
        Ok(MutexGuard::map(slot, |slot| slot.get_or_insert_with(|| Loaded::empty(self.id))))
    }

    /// Verifies and stores records that a node already has, and returns how many were new. If a
    /// record is invalid, the ones before it are still stored.
    pub fn ingest(&self, records: Vec<RawRecord>) -> Result<usize, StoreError> {
        self.add(records, false)
    }

    /// Like [`Replica::ingest`], but also queues the records, because no node may have them yet.
    pub fn import(&self, records: Vec<RawRecord>) -> Result<usize, StoreError> {
        self.add(records, true)
    }

    fn add(&self, mut records: Vec<RawRecord>, queue: bool) -> Result<usize, StoreError> {
        if !records.is_empty() {
            let ledger = self.ledger()?;
            records.retain(|raw| ledger.get(&raw.hash()).is_none());
        }
        let mut fault = None;
        let verify = |raw| Record::verify(raw).map(Arc::new).map_err(|it| fault = Some(it)).ok();
        let verified: Vec<_> = records.into_iter().map_while(verify).collect();
        let count = verified.len();
        if count > 0 || self.loaded.lock().as_ref().is_some_and(|it| !it.unstored.is_empty()) {
            self.write(queue, |ledger| ledger.extend(verified))?;
        }
        fault.map_or(Ok(count), |fault| Err(LedgerError::from(fault).into()))
    }

    /// Signs an act on top of the current heads, and stores the record. `act` sees the latest
    /// ledger, and no other process can write until the record is stored.
    pub fn sign<E: From<StoreError>>(
        &self,
        key: &SigningKey,
        act: impl FnOnce(&Ledger) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        self.write(self.owner == ReplicaOwner::Device, |ledger| {
            let act = match act(ledger) {
                Ok(act) => act,
                Err(refused) => return Ok(Err(refused)),
            };
            let record = Arc::new(ledger.sign(key, self.now(), &act)?);
            ledger.extend([record.clone()]).map(|()| Ok(record.hash()))
        })?
    }

    /// Takes the side of `chosen` in a dispute, as if those records had arrived first.
    pub fn choose_side(&self, chosen: &BTreeSet<Hash>) -> Result<(), StoreError> {
        let mut loaded = self.loaded()?;
        let _lock = self.lock()?;
        let (database, transaction) = self.retry_after_damage(|| self.begin(&mut loaded))?;
        let stored = self.database.attempt(|| {
            let _open = database;
            loaded.reorder(&transaction, self.id, chosen)?;
            loaded.store(transaction, self.owner == ReplicaOwner::Device)
        });
        stored.map_err(|fault| self.database.handle_fault(fault))?;
        self.publish(Snapshot::of(&loaded.ledger));
        Ok(())
    }

    /// Removes records from the outbox, because a node has them.
    pub fn delivered(&self, records: &[Hash]) -> Result<(), StoreError> {
        if records.is_empty() {
            return Ok(());
        }
        let _lock = self.lock()?;
        let records = HashSet::<&Hash>::from_iter(records);
        let mut unsent = self.outbox()?;
        unsent.retain(|raw| !records.contains(&raw.hash()));
        outbox::install(&*self.machine, &outbox::draft(&*self.machine, &unsent)?)?;
        self.set_queued(&unsent);
        Ok(())
    }

    fn write<T>(
        &self,
        queue: bool,
        change: impl FnOnce(&mut Ledger) -> Result<T, LedgerError>,
    ) -> Result<T, StoreError> {
        let mut loaded = self.loaded()?;
        let _lock = self.lock()?;
        // A disk error is returned only after `publish`, so that a node still enforces the change.
        let begun = self.retry_after_damage(|| self.begin(&mut loaded));
        let mut unsent = self.outbox()?;
        let (outcome, added) = loaded.change(change);
        loaded.restore(&unsent);
        self.publish(Snapshot::of(&loaded.ledger));
        let (database, transaction) = begun?;
        let queue = queue && !added.is_empty();
        unsent.extend(added.iter().filter(|_| queue).map(|record| record.raw().clone()));
        let draft = queue.then(|| outbox::draft(&*self.machine, &unsent)).transpose()?;
        let stored = self.database.attempt(|| {
            let _open = database;
            loaded.store(transaction, self.owner == ReplicaOwner::Device)
        });
        stored.map_err(|fault| self.database.handle_fault(fault))?;
        draft.iter().try_for_each(|draft| outbox::install(&*self.machine, draft))?;
        self.set_queued(&unsent);
        Ok(outcome?)
    }

    fn begin(&self, loaded: &mut Loaded) -> Result<(Database, WriteTransaction), StoreError> {
        let begun = self.database.attempt(|| {
            let database = self.database.open()?;
            let transaction = database.begin_write()?;
            loaded.catch_up(&transaction).map(|()| (database, transaction))
        });
        begun.map_err(|fault| self.database.handle_fault(fault))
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
        // Equal heads mean equal state, so wake nobody. Still replace the team: the old one may
        // have come from the unverified cache.
        self.team.send_if_modified(|current| {
            let heads = team.heads.clone();
            current.replace(team).is_none_or(|old| old.heads != heads)
        });
    }
}
