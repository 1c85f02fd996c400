//! The ledger in memory, kept in sync with a database that other processes also write.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use redb::{
    CompactionMode, Database, ReadTransaction, ReadableTable, ReadableTableMetadata,
    TableDefinition, TableError, WriteTransaction,
};
use serde::{Deserialize, Serialize};
use umbra_ledger::{
    CvmId, Hash, Ledger, LedgerError, RawRecord, Record, Summary, Team, TeamId, Tombstones, cbor,
};

use super::ReplicaOwner;
use crate::Fallible;

/// Records in order of arrival. That order decides which side of a dispute this replica takes.
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records/1");
/// The tombstones of leases, by their CVMs' ids.
const TOMBSTONES: TableDefinition<&[u8; 32], &[u8]> = TableDefinition::new("tombstones/1");
/// The folded team, cached under the version of the program that folded it.
const SNAPSHOT: TableDefinition<&str, &[u8]> = TableDefinition::new("snapshot/1");
const SNAPSHOT_KEY: &str = crate::VERSION;
/// After dropping this many rows at once, the file is shrunk. Fewer leave room that is soon reused.
const COMPACT_AFTER: u64 = 1000;

pub(super) fn prepare(transaction: &WriteTransaction) -> Fallible<()> {
    transaction.open_table(RECORDS)?;
    transaction.open_table(SNAPSHOT)?;
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub(super) team: Arc<Team>,
    pub(super) summary: Summary,
}

impl Snapshot {
    pub(super) fn of(ledger: &Ledger) -> Option<Self> {
        Some(Self { team: ledger.team()?.clone(), summary: ledger.summary() })
    }

    pub(super) fn read(transaction: &ReadTransaction) -> Fallible<Option<Self>> {
        let cache = transaction.open_table(SNAPSHOT)?;
        Ok(cache.get(SNAPSHOT_KEY)?.and_then(|bytes| cbor::decode(bytes.value()).ok()))
    }
}

pub(super) struct Loaded {
    pub(super) ledger: Ledger,
    team: TeamId,
    owner: ReplicaOwner,
    /// The last row that has been loaded, and the hash of its record.
    last: Option<(u64, Hash)>,
    /// The ledger's revision and its number of records, when the database last had all of them.
    /// `None` if the rows must be written again.
    stored: Option<(u64, usize)>,
    stored_tombstones: Tombstones,
}

impl Loaded {
    pub(super) fn empty(team: TeamId, owner: ReplicaOwner) -> Self {
        let ledger = Ledger::new(team);
        let stored = Some((ledger.revision(), 0));
        Self { ledger, team, owner, last: None, stored, stored_tombstones: Tombstones::default() }
    }

    pub(super) fn read(
        team: TeamId,
        owner: ReplicaOwner,
        transaction: &ReadTransaction,
    ) -> Fallible<Self> {
        let tombstones = match transaction.open_table(TOMBSTONES) {
            Err(TableError::TableDoesNotExist(_)) => Tombstones::default(),
            table => read_tombstones(&table?)?,
        };
        Self::from_rows(team, owner, &transaction.open_table(RECORDS)?, tombstones)
    }

    fn from_rows(
        team: TeamId,
        owner: ReplicaOwner,
        table: &impl ReadableTable<u64, &'static [u8]>,
        tombstones: Tombstones,
    ) -> Fallible<Self> {
        let rows = read_rows(table, 0)?;
        let last = rows.last().map(position);
        let count = rows.len();
        let mut ledger = Ledger::with_tombstones(team, tombstones.clone());
        ledger.restore(parse(rows, owner)?)?;
        let stored = Some((0, count));
        Ok(Self { ledger, team, owner, last, stored, stored_tombstones: tombstones })
    }

    /// Loads the records that other processes have written.
    pub(super) fn catch_up(&mut self, transaction: &WriteTransaction) -> Fallible<()> {
        let table = transaction.open_table(RECORDS)?;
        let rows = read_rows(&table, self.last.map_or(0, |(at, _)| at))?;
        let last = rows.last().map(position);
        if self.last.is_some() && rows.first().map(position) == self.last {
            let was_stored = self.is_stored();
            let revision = self.ledger.revision();
            if last != self.last {
                self.ledger.extend(parse(rows.into_iter().skip(1), self.owner)?)?;
                let is_appended = was_stored && self.ledger.revision() == revision;
                self.stored = is_appended.then(|| (revision, self.ledger.records().len()));
            }
            self.last = last;
        } else if table.is_empty()? {
            // The file is new, or has been set aside.
            self.stored = Some((self.ledger.revision(), 0)).filter(|_| self.last.is_none());
            self.stored_tombstones = Tombstones::default();
            self.last = None;
        } else {
            // Another process has dropped records, or the file has been replaced by a backup.
            let tombstones = read_tombstones(&transaction.open_table(TOMBSTONES)?)?;
            let mut fresh = Self::from_rows(self.team, self.owner, &table, tombstones)?;
            fresh.ledger.add_tombstones(self.ledger.tombstones());
            let _ = fresh.ledger.extend(self.ledger.beyond(&fresh.ledger.summary().0));
            *self = fresh;
        }
        Ok(())
    }

    /// Whether the database has exactly the ledger's records.
    pub(super) fn is_stored(&self) -> bool {
        self.stored == Some((self.ledger.revision(), self.ledger.records().len()))
    }

    /// Adds the outbox's records that are missing from the ledger, and removes from it those that a
    /// checkpoint has dropped. A record whose parents are missing waits.
    pub(super) fn reconcile(&mut self, outbox: &mut Vec<RawRecord>) {
        let ledger = &mut self.ledger;
        ledger.set_unsent(HashSet::from_iter(outbox.iter().map(RawRecord::hash)));
        outbox.retain(|raw| {
            let is_present = |ledger: &Ledger| ledger.get(&raw.hash()).is_some();
            let add = |ledger: &mut Ledger| ledger.extend([Record::verify(raw.clone())?.into()]);
            is_present(ledger) || add(ledger).is_err() || is_present(ledger)
        });
    }

    /// Reorders the records to favour `chosen`. The next [`Self::store`] rewrites every row.
    pub(super) fn reorder(&mut self, chosen: &BTreeSet<Hash>) -> Fallible<()> {
        let mut reordered = Ledger::with_tombstones(self.team, self.ledger.tombstones().clone());
        reordered.restore(self.ledger.records_favouring(chosen))?;
        self.ledger = reordered;
        self.stored = None;
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        mut database: Database,
        transaction: WriteTransaction,
    ) -> Fallible<()> {
        if self.is_stored() {
            drop(transaction);
            return Ok(());
        }
        let (last, dropped) = self.store_records(&transaction)?;
        self.store_tombstones(&transaction)?;
        let mut cache = transaction.open_table(SNAPSHOT)?;
        cache.retain(|_, _| false)?;
        let is_device = self.owner == ReplicaOwner::Device;
        if let Some(snapshot) = Snapshot::of(&self.ledger).filter(|_| is_device) {
            cache.insert(SNAPSHOT_KEY, cbor::encode(&snapshot).as_slice())?;
        }
        drop(cache);
        transaction.commit()?;
        self.last = last;
        self.stored = Some((self.ledger.revision(), self.ledger.records().len()));
        self.stored_tombstones = self.ledger.tombstones().clone();
        if dropped >= COMPACT_AFTER {
            database.compact(CompactionMode::Balanced)?;
        }
        Ok(())
    }

    /// Returns the last row, and by how many rows the table has shrunk.
    fn store_records(
        &self,
        transaction: &WriteTransaction,
    ) -> Fallible<(Option<(u64, Hash)>, u64)> {
        let before = transaction.open_table(RECORDS)?.len()?;
        let records = match self.stored.filter(|(revision, _)| *revision == self.ledger.revision())
        {
            Some((_, count)) if count > 0 => self.ledger.records().skip(count).cloned().collect(),
            _ => {
                transaction.delete_table(RECORDS)?;
                self.ledger.stored_form()
            }
        };
        let mut table = transaction.open_table(RECORDS)?;
        // Row numbers are never used again, so other processes notice that rows were rewritten.
        let mut last = self.last;
        for (at, record) in (last.map_or(0, |(at, _)| at + 1)..).zip(records) {
            table.insert(at, cbor::encode(record.raw()).as_slice())?;
            last = Some((at, record.hash()));
        }
        Ok((last, before.saturating_sub(table.len()?)))
    }

    fn store_tombstones(&self, transaction: &WriteTransaction) -> Fallible<()> {
        let old = &self.stored_tombstones;
        let new = self.ledger.tombstones();
        if !Arc::ptr_eq(old, new) {
            let mut table = transaction.open_table(TOMBSTONES)?;
            for cvm in old.keys().filter(|cvm| !new.contains_key(cvm)) {
                table.remove(&cvm.0)?;
            }
            for (cvm, tombstone) in new.iter().filter(|(cvm, _)| !old.contains_key(cvm)) {
                table.insert(&cvm.0, cbor::encode(tombstone).as_slice())?;
            }
        }
        Ok(())
    }
}

fn position((at, raw): &(u64, RawRecord)) -> (u64, Hash) {
    (*at, raw.hash())
}

fn read_rows(
    table: &impl ReadableTable<u64, &'static [u8]>,
    first: u64,
) -> Fallible<Vec<(u64, RawRecord)>> {
    let rows = table.range(first..)?;
    rows.map(|row| row.map(|(at, bytes)| Ok((at.value(), cbor::decode(bytes.value())?)))?).collect()
}

/// A device trusts its own disk, and so verifies each signature only once, when the record arrives.
fn parse(
    rows: impl IntoIterator<Item = (u64, RawRecord)>,
    owner: ReplicaOwner,
) -> Result<Vec<Arc<Record>>, LedgerError> {
    let parse = match owner {
        ReplicaOwner::Device => Record::verified_earlier,
        ReplicaOwner::Node => Record::verify,
    };
    rows.into_iter().map(|(_, raw)| Ok(Arc::new(parse(raw)?))).collect()
}

fn read_tombstones(
    table: &impl ReadableTable<&'static [u8; 32], &'static [u8]>,
) -> Fallible<Tombstones> {
    let mut tombstones = BTreeMap::new();
    for row in table.iter()? {
        let (cvm, bytes) = row?;
        tombstones.insert(CvmId(*cvm.value()), cbor::decode(bytes.value())?);
    }
    Ok(Arc::new(tombstones))
}
