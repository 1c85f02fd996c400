//! A replica of the ledger, in redb.
//!
//! Several processes may share one. Each opens the database briefly under a file lock, and before
//! it writes, takes in what the others have written.

mod outbox;
mod rows;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use redb::{Database, ReadTransaction, ReadableDatabase, WriteTransaction};
use rows::{Loaded, Snapshot};
use tokio::sync::watch;
use umbra_attest::Judge;
use umbra_ledger::{
    Act, Hash, Ledger, LedgerError, RawRecord, Record, SigningKey, Summary, Team, TeamId, Time,
};

use crate::database::DatabaseFile;
use crate::machine::Folder;
use crate::{AtPath, CollateralFile, Fallible, LastContact, Machine, StoreError};

const DATABASE: &str = "ledger.redb";
const LOCK: &str = "ledger.lock";

/// One team's ledger on this machine.
///
/// On a device, reading the team needs only a cached snapshot. The records are checked and folded
/// the first time that something needs them.
pub struct Replica {
    id: TeamId,
    holder: Holder,
    machine: Arc<dyn Machine>,
    database: DatabaseFile,
    loaded: Mutex<Option<Loaded>>,
    summary: Mutex<Summary>,
    queued: Mutex<Vec<Hash>>,
    damage: Mutex<Vec<StoreError>>,
    team: watch::Sender<Option<Arc<Team>>>,
    shown: watch::Sender<Option<Arc<Team>>>,
    freshness: LastContact,
    collateral: CollateralFile,
    judge: Judge,
}

/// Whose replica it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// A device queues what it signs, and believes its cached team.
    Device,
    /// A node checks every record at once. A cached team is signed by nobody, and whoever keeps a
    /// node's disk key could write one.
    Node,
}

impl Replica {
    /// Opens a device's replica in `folder`, which may be empty.
    pub fn open(folder: &Path, id: TeamId, clock: crate::Clock) -> Result<Self, StoreError> {
        Self::open_on(Arc::new(Folder(folder.into(), clock)), id, Holder::Device)
    }

    /// Opens a node's.
    pub fn open_checked(
        folder: &Path,
        id: TeamId,
        clock: crate::Clock,
    ) -> Result<Self, StoreError> {
        Self::open_on(Arc::new(Folder(folder.into(), clock)), id, Holder::Node)
    }

    /// Opens a replica on any machine. A damaged one is set aside whole, and this one is then empty:
    /// the part before the damage would be an older policy.
    #[doc(hidden)]
    pub fn open_on(
        machine: Arc<dyn Machine>,
        id: TeamId,
        holder: Holder,
    ) -> Result<Self, StoreError> {
        let replica = Self {
            id,
            holder,
            database: DatabaseFile::new(machine.clone(), DATABASE, rows::prepare),
            loaded: Mutex::default(),
            summary: Mutex::default(),
            queued: Mutex::default(),
            damage: Mutex::default(),
            team: watch::Sender::new(None),
            shown: watch::Sender::new(None),
            freshness: LastContact::default(),
            collateral: CollateralFile::open(machine.clone())?,
            judge: Judge::new(id),
            machine,
        };
        if outbox::exists(&*replica.machine) {
            let _lock = replica.lock()?;
            replica.outbox()?;
        }
        replica.or_afresh(|| {
            let cached =
                if holder == Holder::Device { replica.read(Snapshot::read)? } else { None };
            match cached.flatten().filter(|snapshot| snapshot.team.id == id) {
                Some(snapshot) => replica.publish(snapshot),
                None => drop(replica.loaded()?),
            }
            Ok(())
        })?;
        Ok(replica)
    }

    /// The team's id.
    pub fn id(&self) -> TeamId {
        self.id
    }

    /// The wall clock of its machine.
    pub fn now(&self) -> Time {
        self.machine.now()
    }

    /// The same clock, to pass on.
    pub fn clock(&self) -> crate::Clock {
        let machine = self.machine.clone();
        crate::Clock::new(move || machine.now())
    }

    /// The team as it stands, or `None` while the replica is empty.
    pub fn team(&self) -> Option<Arc<Team>> {
        self.team.borrow().clone()
    }

    /// The team, as it changes.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Team>>> {
        self.team.subscribe()
    }

    /// Notes the team by records that a peer has shown in a handshake, which are not stored.
    pub fn note_shown(&self, team: Option<Arc<Team>>) {
        self.shown.send_replace(team);
    }

    /// The last such team, as it changes.
    pub fn watch_shown(&self) -> watch::Receiver<Option<Arc<Team>>> {
        self.shown.subscribe()
    }

    /// When the replica was last known to hold all that some admin's device did.
    pub fn freshness(&self) -> &LastContact {
        &self.freshness
    }

    /// The team's collateral.
    pub fn collateral(&self) -> &CollateralFile {
        &self.collateral
    }

    /// The judge of the team's quotes.
    pub fn judge(&self) -> &Judge {
        &self.judge
    }

    /// The damage that has been found and got round since the last call.
    pub fn take_damage(&self) -> Vec<StoreError> {
        std::mem::take(&mut self.damage.lock())
    }

    /// Whether it is empty because its database has been set aside.
    pub fn is_emptied(&self) -> bool {
        self.team().is_none() && self.machine.first_set_aside(DATABASE).is_some()
    }

    /// Where an outbox has been set aside as damaged, perhaps by a process whose warning nobody saw.
    pub fn damaged_outbox(&self) -> Option<std::path::PathBuf> {
        outbox::set_aside(&*self.machine)
    }

    /// What someone who holds `held` lacks of the charter. Other records' headers only link that up.
    pub fn redacted_beyond(&self, held: &[Hash]) -> Result<Vec<RawRecord>, StoreError> {
        let mut records = self.beyond(held)?;
        records.truncate(
            records.iter().rposition(|record| record.is_public()).map_or(0, |last| last + 1),
        );
        Ok(records.iter().map(|record| record.redacted()).collect())
    }

    /// What to tell a peer, so that it can send what is missing here.
    pub fn summary(&self) -> Summary {
        self.summary.lock().clone()
    }

    /// The records that no node is known to have.
    pub fn queued(&self) -> Vec<Hash> {
        self.queued.lock().clone()
    }

    /// Those of them that a sync would deliver. The others wait for parents that were lost to damage.
    pub fn deliverable(&self) -> Result<Vec<Hash>, StoreError> {
        let mut queued = self.queued();
        if !queued.is_empty() {
            let ledger = self.ledger()?;
            queued.retain(|record| ledger.get(record).is_some());
        }
        Ok(queued)
    }

    /// The records that someone who holds `held` may lack, parents first.
    pub fn beyond(&self, held: &[Hash]) -> Result<Vec<Arc<Record>>, StoreError> {
        match self.team().is_none_or(|team| team.heads.iter().all(|head| held.contains(head))) {
            true => Ok(Vec::new()),
            false => Ok(self.ledger()?.beyond(held)),
        }
    }

    /// The records, checked and folded. Other threads wait until the guard is dropped.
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
            Snapshot::of(&loaded.ledger).into_iter().for_each(|it| self.publish(it));
            *slot = Some(loaded);
        }
        Ok(MutexGuard::map(slot, |slot| slot.get_or_insert_with(|| Loaded::empty(self.id))))
    }

    /// Checks and stores records that a node holds, and says how many were new. Those before a
    /// bad one are kept.
    pub fn absorb(&self, records: Vec<RawRecord>) -> Result<usize, StoreError> {
        self.add(records, false)
    }

    /// Like [`Replica::absorb`], for records that no node may have yet.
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

    /// Signs an act on top of everything here, and stores it. `act` sees the latest state, and no
    /// other process can write until it has been stored.
    pub fn sign<E: From<StoreError>>(
        &self,
        key: &SigningKey,
        act: impl FnOnce(&Ledger) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        self.write(self.holder == Holder::Device, |ledger| {
            let act = match act(ledger) {
                Ok(act) => act,
                Err(refused) => return Ok(Err(refused)),
            };
            let record = Arc::new(ledger.sign(key, self.now(), &act)?);
            ledger.extend([record.clone()]).map(|()| Ok(record.hash()))
        })?
    }

    /// Takes the side of `chosen` in a dispute, as if those records had come first.
    pub fn choose_side(&self, chosen: &BTreeSet<Hash>) -> Result<(), StoreError> {
        let mut loaded = self.loaded()?;
        let _lock = self.lock()?;
        let (database, transaction) = self.or_afresh(|| self.begin(&mut loaded))?;
        let stored = self.database.attempt(|| {
            let _open = database;
            loaded.reorder(&transaction, self.id, chosen)?;
            loaded.store(transaction, self.holder == Holder::Device)
        });
        stored.map_err(|fault| self.database.deal_with(fault))?;
        Snapshot::of(&loaded.ledger).into_iter().for_each(|it| self.publish(it));
        Ok(())
    }

    /// Notes that a node has these records.
    pub fn delivered(&self, records: &[Hash]) -> Result<(), StoreError> {
        if records.is_empty() {
            return Ok(());
        }
        let _lock = self.lock()?;
        let records = HashSet::<&Hash>::from_iter(records);
        let mut waiting = self.outbox()?;
        waiting.retain(|raw| !records.contains(&raw.hash()));
        outbox::install(&*self.machine, &outbox::draft(&*self.machine, &waiting)?)?;
        self.note_queued(&waiting);
        Ok(())
    }

    fn write<T>(
        &self,
        queue: bool,
        change: impl FnOnce(&mut Ledger) -> Result<T, LedgerError>,
    ) -> Result<T, StoreError> {
        let mut loaded = self.loaded()?;
        let _lock = self.lock()?;
        // A node enforces what it has been told even if its disk is failing.
        let begun = self.or_afresh(|| self.begin(&mut loaded));
        let mut waiting = self.outbox()?;
        let (outcome, added) = loaded.change(change);
        loaded.restore(&waiting);
        Snapshot::of(&loaded.ledger).into_iter().for_each(|it| self.publish(it));
        let (database, transaction) = begun?;
        let queue = queue && !added.is_empty();
        waiting.extend(added.iter().filter(|_| queue).map(|record| record.raw().clone()));
        let draft = queue.then(|| outbox::draft(&*self.machine, &waiting)).transpose()?;
        let stored = self.database.attempt(|| {
            let _open = database;
            loaded.store(transaction, self.holder == Holder::Device)
        });
        stored.map_err(|fault| self.database.deal_with(fault))?;
        draft.iter().try_for_each(|draft| outbox::install(&*self.machine, draft))?;
        self.note_queued(&waiting);
        Ok(outcome?)
    }

    fn begin(&self, loaded: &mut Loaded) -> Result<(Database, WriteTransaction), StoreError> {
        let begun = self.database.attempt(|| {
            let database = self.database.open()?;
            let transaction = database.begin_write()?;
            loaded.catch_up(&transaction).map(|()| (database, transaction))
        });
        begun.map_err(|fault| self.database.deal_with(fault))
    }

    /// `None` if there is no database yet.
    fn read<T>(
        &self,
        read: impl FnOnce(&ReadTransaction) -> Fallible<T>,
    ) -> Result<Option<T>, StoreError> {
        // Taking the lock would leave a file behind, and whoever held it may have set the database aside.
        let lock = self.machine.exists(DATABASE).then(|| self.lock()).transpose()?;
        if lock.is_none() || !self.machine.exists(DATABASE) {
            return Ok(None);
        }
        let outcome = self.database.attempt(|| match self.database.open_read_only() {
            Ok(database) => read(&database.begin_read()?),
            Err(_) => read(&self.database.open()?.begin_read()?),
        });
        outcome.map(Some).map_err(|fault| self.database.deal_with(fault))
    }

    /// Does `work`, and once more if that has set the database aside.
    fn or_afresh<T>(
        &self,
        mut work: impl FnMut() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        work().or_else(|error| match error {
            StoreError::Damaged { .. } => {
                self.note_damage(error);
                work()
            }
            error => Err(error),
        })
    }

    /// The caller holds the lock.
    fn outbox(&self) -> Result<Vec<RawRecord>, StoreError> {
        outbox::read(&*self.machine, |damage| self.note_damage(damage))
            .inspect(|it| self.note_queued(it))
    }

    fn note_queued(&self, waiting: &[RawRecord]) {
        *self.queued.lock() = waiting.iter().map(RawRecord::hash).collect();
    }

    fn note_damage(&self, damage: StoreError) {
        tracing::error!("{damage}");
        self.damage.lock().push(damage);
    }

    fn lock(&self) -> Result<Box<dyn Send>, StoreError> {
        self.machine.lock(LOCK).at(&self.machine.path(LOCK))
    }

    fn publish(&self, Snapshot { team, summary }: Snapshot) {
        *self.summary.lock() = summary;
        // The same heads mean the same state, but a folded one is better evidence than a cached one.
        self.team.send_if_modified(|current| {
            let heads = team.heads.clone();
            current.replace(team).is_none_or(|old| old.heads != heads)
        });
    }
}
