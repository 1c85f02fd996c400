//! The ledger in memory, kept in sync with a database that other processes also write.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use umbra_ledger::{Hash, Ledger, LedgerError, RawRecord, Record, Summary, Team, TeamId, cbor};

use crate::Fallible;

/// Records in order of arrival. That order decides which side of a dispute this replica takes.
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records/1");
/// The folded team, cached under the version of the program that folded it.
const SNAPSHOT: TableDefinition<&str, &[u8]> = TableDefinition::new("snapshot/1");
const SNAPSHOT_KEY: &str = crate::VERSION;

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
    /// The last row that has been loaded, and the hash of its record.
    last: Option<(u64, Hash)>,
    /// The ledger's records that are not in the database yet.
    pub(super) unstored: Vec<Arc<Record>>,
}

impl Loaded {
    pub(super) fn empty(team: TeamId) -> Self {
        Self { ledger: Ledger::new(team), last: None, unstored: Vec::new() }
    }

    pub(super) fn read(team: TeamId, transaction: &ReadTransaction) -> Fallible<Self> {
        let mut loaded = Self::empty(team);
        loaded.load_new(&transaction.open_table(RECORDS)?).map(|()| loaded)
    }

    /// Loads the records that other processes have written.
    pub(super) fn catch_up(&mut self, transaction: &WriteTransaction) -> Fallible<()> {
        self.load_new(&transaction.open_table(RECORDS)?)
    }

    fn load_new(&mut self, table: &impl ReadableTable<u64, &'static [u8]>) -> Fallible<()> {
        let from = |first: u64| -> Fallible<Vec<(u64, RawRecord)>> {
            let rows = table.range(first..)?;
            rows.map(|row| row.map(|(at, bytes)| Ok((at.value(), cbor::decode(bytes.value())?)))?)
                .collect()
        };
        let position = |(at, raw): &(u64, RawRecord)| (*at, raw.hash());
        let mut rows = from(self.last.map_or(0, |(at, _)| at))?;
        if self.last.is_some() && rows.first().map(position) != self.last {
            // The file was set aside or replaced by a backup, so any record may be missing from it.
            (self.last, self.unstored) = (None, self.ledger.records().cloned().collect());
            rows = from(0)?;
        }
        let last = rows.last().map(position);
        let stored = HashSet::<Hash>::from_iter(rows.iter().map(|(_, raw)| raw.hash()));
        let new = rows.into_iter().filter(|(_, raw)| self.ledger.get(&raw.hash()).is_none());
        let new: Result<Vec<_>, _> =
            new.map(|(_, raw)| Record::verify(raw).map(Arc::new)).collect();
        self.ledger.extend(new.map_err(LedgerError::from)?)?;
        self.unstored.retain(|record| !stored.contains(&record.hash()));
        self.last = last;
        Ok(())
    }

    /// Applies `change` to the ledger. Returns its result and the records that it added.
    pub(super) fn change<T>(
        &mut self,
        change: impl FnOnce(&mut Ledger) -> T,
    ) -> (T, Vec<Arc<Record>>) {
        let before = self.ledger.records().len();
        let outcome = change(&mut self.ledger);
        let added: Vec<_> = self.ledger.records().skip(before).cloned().collect();
        self.unstored.extend(added.iter().cloned());
        (outcome, added)
    }

    /// Adds those outbox `records` that are missing from the ledger and whose parents it has.
    pub(super) fn restore(&mut self, records: &[RawRecord]) {
        let mut found = HashSet::new();
        let missing = records.iter().filter(|raw| self.ledger.get(&raw.hash()).is_none());
        let attachable =
            missing.filter_map(|raw| Record::verify(raw.clone()).ok()).filter(|record| {
                let is_present = |it: &Hash| found.contains(it) || self.ledger.get(it).is_some();
                record.parents().iter().all(is_present) && found.insert(record.hash())
            });
        let attachable: Vec<_> = attachable.map(Arc::new).collect();
        let _ = self.change(|ledger| ledger.extend(attachable));
    }

    /// Reorders the records to favour `chosen`. The next [`Self::store`] rewrites every row.
    pub(super) fn reorder(
        &mut self,
        transaction: &WriteTransaction,
        team: TeamId,
        chosen: &BTreeSet<Hash>,
    ) -> Fallible<()> {
        let mut reordered = Self::empty(team);
        reordered.change(|ledger| ledger.extend(self.ledger.records_favouring(chosen))).0?;
        transaction.open_table(RECORDS)?.retain(|_, _| false)?;
        *self = reordered;
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        transaction: WriteTransaction,
        with_snapshot: bool,
    ) -> Fallible<()> {
        if self.unstored.is_empty() {
            return Ok(());
        }
        let mut last = self.last;
        {
            let mut records = transaction.open_table(RECORDS)?;
            let mut cache = transaction.open_table(SNAPSHOT)?;
            for (at, record) in (last.map_or(0, |(at, _)| at + 1)..).zip(&self.unstored) {
                records.insert(at, cbor::encode(record.raw()).as_slice())?;
                last = Some((at, record.hash()));
            }
            cache.retain(|_, _| false)?;
            if let Some(snapshot) = Snapshot::of(&self.ledger).filter(|_| with_snapshot) {
                cache.insert(SNAPSHOT_KEY, cbor::encode(&snapshot).as_slice())?;
            }
        }
        transaction.commit()?;
        (self.last, self.unstored) = (last, Vec::new());
        Ok(())
    }
}
