//! A replica of the ledger, in redb.
//!
//! Several processes may share one. Each opens the database briefly under a file lock, and before
//! it writes, takes in what the others have written.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use redb::{ReadOnlyDatabase, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use umbra_ledger::{
    Act, Hash, Ledger, LedgerError, RawRecord, Record, SigningKey, Summary, Team, TeamId, cbor,
};

use umbra_attest::Judge;

use crate::{AtPath, CollateralFile, Fallible, Freshness, StoreError, files};

/// Records in the order of their arrival, which decides disputes.
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records/1");
/// Records that no node is known to have.
const QUEUED: TableDefinition<&[u8; 32], ()> = TableDefinition::new("queued/1");
/// A cache, under the version of the program that folded it.
const SNAPSHOT: TableDefinition<&str, &[u8]> = TableDefinition::new("snapshot/1");
const FOLDED_BY: &str = env!("CARGO_PKG_VERSION");

/// One team's ledger on this machine.
///
/// Reading the team needs only a cached snapshot. The records are checked and folded the first
/// time that something needs them.
pub struct Replica {
    id: TeamId,
    path: PathBuf,
    loaded: Mutex<Loaded>,
    snapshot: Mutex<(Summary, Vec<Hash>)>,
    team: watch::Sender<Option<Arc<Team>>>,
    freshness: Freshness,
    collateral: CollateralFile,
    judge: Judge,
}

struct Loaded {
    ledger: Ledger,
    /// How many rows of the database the ledger has taken in, or `None` before it is loaded.
    rows: Option<u64>,
    /// How many of the ledger's records are in the database.
    stored: usize,
}

#[derive(Serialize, Deserialize)]
struct Snapshot {
    team: Arc<Team>,
    summary: Summary,
}

impl Replica {
    /// Opens the replica in `folder`, which may be empty.
    pub fn open(folder: &Path, id: TeamId) -> Result<Self, StoreError> {
        Self::open_believing(folder, id, true)
    }

    /// The same, with every record checked at once. The cached team is signed by nobody, and whoever
    /// keeps a node's disk key could write one.
    pub fn open_checked(folder: &Path, id: TeamId) -> Result<Self, StoreError> {
        Self::open_believing(folder, id, false)
    }

    fn open_believing(folder: &Path, id: TeamId, believes_cache: bool) -> Result<Self, StoreError> {
        let replica = Self {
            id,
            path: folder.join("ledger.redb"),
            loaded: Mutex::new(Loaded { ledger: Ledger::new(id), rows: None, stored: 0 }),
            snapshot: Mutex::default(),
            team: watch::Sender::new(None),
            freshness: Freshness::default(),
            collateral: CollateralFile::open(folder)?,
            judge: Judge::new(id),
        };
        let (snapshot, queued) = replica.read(|transaction| {
            let cache = transaction.open_table(SNAPSHOT)?;
            let cached = cache.get(FOLDED_BY)?;
            let snapshot = cached.and_then(|bytes| cbor::decode::<Snapshot>(bytes.value()).ok());
            Ok((snapshot, queued(&transaction.open_table(QUEUED)?)?))
        })?;
        replica.snapshot.lock().1 = queued;
        match snapshot.filter(|snapshot| believes_cache && snapshot.team.id == id) {
            Some(Snapshot { team, summary }) => replica.publish(team, summary),
            None => drop(replica.ledger()?),
        }
        Ok(replica)
    }

    /// The team's id.
    pub fn id(&self) -> TeamId {
        self.id
    }

    /// The team as it stands, or `None` while the replica is empty.
    pub fn team(&self) -> Option<Arc<Team>> {
        self.team.borrow().clone()
    }

    /// The team, as it changes.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Team>>> {
        self.team.subscribe()
    }

    /// When the replica was last known to hold all that some admin's device did.
    pub fn freshness(&self) -> &Freshness {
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

    /// What someone who holds `held` lacks of the charter. Other records' headers only link that up.
    pub fn outline_beyond(&self, held: &[Hash]) -> Result<Vec<RawRecord>, StoreError> {
        let mut records = self.beyond(held)?;
        records.truncate(
            records.iter().rposition(|record| record.is_public()).map_or(0, |last| last + 1),
        );
        Ok(records.iter().map(|record| record.redacted()).collect())
    }

    /// What to tell a peer, so that it can send what is missing here.
    pub fn summary(&self) -> Summary {
        self.snapshot.lock().0.clone()
    }

    /// The records that no node is known to have.
    pub fn queued(&self) -> Vec<Hash> {
        self.snapshot.lock().1.clone()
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
        let mut loaded = self.loaded.lock();
        if loaded.rows.is_none() {
            let rows = self.read(|transaction| rows_from(&transaction.open_table(RECORDS)?, 0))?;
            loaded.take_in(rows).at(&self.path)?;
            self.publish_from(&loaded.ledger);
        }
        Ok(MutexGuard::map(loaded, |loaded| &mut loaded.ledger))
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
        let (verified, fault) = verify_all(records);
        let count = verified.len();
        if count > 0 || self.loaded.lock().has_unstored() {
            self.write(queue, |ledger| ledger.extend(verified))?;
        }
        fault.map_or(Ok(count), |fault| Err(fault.into()))
    }

    /// Signs an act on top of everything here, and stores it. `act` sees the latest state, and no
    /// other process can write until it has been stored.
    pub fn sign<E: From<StoreError>>(
        &self,
        key: &SigningKey,
        act: impl FnOnce(&Ledger) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        drop(self.ledger()?);
        self.write(true, |ledger| {
            let act = match act(ledger) {
                Ok(act) => act,
                Err(refused) => return Ok(Err(refused)),
            };
            let record = Arc::new(ledger.sign(key, crate::now(), &act)?);
            ledger.extend([record.clone()]).map(|()| Ok(record.hash()))
        })?
    }

    /// Notes that a node has these records.
    pub fn delivered(&self, records: &[Hash]) -> Result<(), StoreError> {
        if records.is_empty() {
            return Ok(());
        }
        let _lock = self.lock()?;
        let dequeue = || -> Fallible<()> {
            let database = self.database()?;
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(QUEUED)?;
            records.iter().try_for_each(|record| table.remove(&record.0).map(drop))?;
            self.snapshot.lock().1 = queued(&table)?;
            drop(table);
            Ok(transaction.commit()?)
        };
        dequeue().at(&self.path)
    }

    fn write<T>(
        &self,
        queue: bool,
        change: impl FnOnce(&mut Ledger) -> Result<T, LedgerError>,
    ) -> Result<T, StoreError> {
        let mut loaded = self.loaded.lock();
        let _lock = self.lock()?;
        let database = self.database().at(&self.path)?;
        let transaction = database.begin_write().at(&self.path)?;
        let others =
            rows_from(&transaction.open_table(RECORDS).at(&self.path)?, loaded.rows.unwrap_or(0));
        others.and_then(|rows| loaded.take_in(rows)).at(&self.path)?;
        let outcome = change(&mut loaded.ledger);
        // A node enforces what it has been told even if its disk then fails.
        self.publish_from(&loaded.ledger);
        self.store(transaction, &mut loaded, queue).at(&self.path)?;
        Ok(outcome?)
    }

    fn store(
        &self,
        transaction: redb::WriteTransaction,
        loaded: &mut Loaded,
        queue: bool,
    ) -> Fallible<()> {
        let Some(team) = loaded.ledger.team().filter(|_| loaded.has_unstored()) else {
            return Ok(());
        };
        let mut row = loaded.rows.unwrap_or(0);
        let waiting = {
            let (mut records, mut waiting) =
                (transaction.open_table(RECORDS)?, transaction.open_table(QUEUED)?);
            for record in loaded.ledger.records().skip(loaded.stored) {
                records.insert(row, cbor::encode(record.raw()).as_slice())?;
                row += 1;
                if queue {
                    waiting.insert(&record.hash().0, ())?;
                }
            }
            let snapshot =
                cbor::encode(&Snapshot { team: team.clone(), summary: loaded.ledger.summary() });
            let mut cache = transaction.open_table(SNAPSHOT)?;
            cache.retain(|_, _| false)?;
            cache.insert(FOLDED_BY, snapshot.as_slice())?;
            queued(&waiting)?
        };
        transaction.commit()?;
        self.snapshot.lock().1 = waiting;
        (loaded.rows, loaded.stored) = (Some(row), loaded.ledger.records().len());
        Ok(())
    }

    fn read<T: Default>(
        &self,
        read: impl FnOnce(&ReadTransaction) -> Fallible<T>,
    ) -> Result<T, StoreError> {
        if !self.path.exists() {
            return Ok(T::default());
        }
        let _lock = self.lock()?;
        let attempt = || match ReadOnlyDatabase::open(&self.path) {
            Ok(database) => read(&database.begin_read()?),
            // A writer was killed. Opening the database for writing repairs it.
            Err(_) => read(&self.database()?.begin_read()?),
        };
        attempt().at(&self.path)
    }

    fn lock(&self) -> Result<File, StoreError> {
        files::lock(&self.path.with_extension("lock"))
    }

    fn database(&self) -> Fallible<redb::Database> {
        files::database(&self.path, |transaction| {
            transaction.open_table(RECORDS)?;
            transaction.open_table(QUEUED)?;
            transaction.open_table(SNAPSHOT)?;
            Ok(())
        })
    }

    fn publish_from(&self, ledger: &Ledger) {
        if let Some(team) = ledger.team() {
            self.publish(team.clone(), ledger.summary());
        }
    }

    fn publish(&self, team: Arc<Team>, summary: Summary) {
        self.snapshot.lock().0 = summary;
        // The same heads mean the same state, but a folded one is better evidence than a cached one.
        self.team.send_if_modified(|current| {
            let heads = team.heads.clone();
            current.replace(team).is_none_or(|old| old.heads != heads)
        });
    }
}

impl Loaded {
    fn take_in(&mut self, rows: Vec<RawRecord>) -> Fallible<()> {
        let (count, all_stored) = (rows.len() as u64, !self.has_unstored());
        let (records, fault) = verify_all(rows);
        self.ledger.extend(records)?;
        fault.map_or(Ok(()), Err)?;
        self.rows = Some(self.rows.unwrap_or(0) + count);
        if all_stored {
            self.stored = self.ledger.records().len();
        }
        Ok(())
    }

    fn has_unstored(&self) -> bool {
        self.ledger.records().len() > self.stored
    }
}

/// The records before the first bad one, and what is wrong with that one.
fn verify_all(records: Vec<RawRecord>) -> (Vec<Arc<Record>>, Option<LedgerError>) {
    let mut verified = Vec::with_capacity(records.len());
    for raw in records {
        match Record::verify(raw) {
            Ok(record) => verified.push(Arc::new(record)),
            Err(fault) => return (verified, Some(fault.into())),
        }
    }
    (verified, None)
}

fn rows_from(
    table: &impl ReadableTable<u64, &'static [u8]>,
    first: u64,
) -> Fallible<Vec<RawRecord>> {
    table.range(first..)?.map(|row| Ok(cbor::decode(row?.1.value())?)).collect()
}

fn queued(table: &impl ReadableTable<&'static [u8; 32], ()>) -> Fallible<Vec<Hash>> {
    table.iter()?.map(|row| Ok(Hash(*row?.0.value()))).collect()
}

#[cfg(test)]
mod tests {
    use umbra_ledger::act::{Attestation, Found};

    use super::*;

    #[test]
    fn a_node_does_not_believe_a_cached_team_that_no_record_bears_out() {
        let (folder, key, name) =
            (tempfile::tempdir().unwrap(), SigningKey::generate(), || "a".parse().unwrap());
        let (attestation, recovery, images) =
            (Attestation::Emulated, key.public(), Default::default());
        let found =
            Found { name: name(), attestation, founder: name(), device: name(), recovery, images };
        let first = Record::sign(&key, None, Vec::new(), 0, &found.into()).unwrap();
        Replica::open(folder.path(), first.hash())
            .unwrap()
            .import(vec![first.raw().clone()])
            .unwrap();
        assert!(Replica::open_checked(folder.path(), first.hash()).unwrap().team().is_some());

        let database = redb::Database::open(folder.path().join("ledger.redb")).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(RECORDS).unwrap().retain(|_, _| false).unwrap();
        transaction.commit().map(|()| drop(database)).unwrap();
        assert!(Replica::open(folder.path(), first.hash()).unwrap().team().is_some());
        assert!(Replica::open_checked(folder.path(), first.hash()).unwrap().team().is_none());
    }
}
