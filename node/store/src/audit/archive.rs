//! What the ledger has dropped. A gateway logs it, so it stays for the retention period.

use std::collections::BTreeSet;
use std::sync::Arc;

use redb::ReadableTable;
use umbra_ledger::audit::{EndedCvm, Entry, RetiredRecord};
use umbra_ledger::{CvmId, Hash, MemberId, Record, Time, cbor};

use super::AuditLog;
use super::pushes::{rows_with, segment_at};
use super::tables::{ENDED, OWNED, Row, Tag, ended_cvm};
use crate::StoreError;

/// The journal refuses entries while too many are unsigned.
const ENTRIES_PER_FLUSH: usize = 2000;

impl AuditLog {
    /// Logs records and CVMs that the ledger has dropped.
    pub(crate) fn archive(&self, entries: Vec<Entry>) {
        let mut waiting = self.unarchived.lock();
        waiting.extend(entries);
        let mut count = 0;
        // On a full disk the rest waits for the ledger's next change.
        while let Some(entry) = waiting.front()
            && self.write_ahead(None, entry.clone()).is_ok()
        {
            waiting.pop_front();
            count += 1;
            if count % ENTRIES_PER_FLUSH == 0 {
                let _ = self.flush();
            }
        }
        waiting.shrink_to_fit();
    }

    /// The ended CVMs that satisfy `is_wanted`.
    pub fn ended_cvms(
        &self,
        is_wanted: impl Fn(&EndedCvm) -> bool,
    ) -> Result<Vec<EndedCvm>, StoreError> {
        self.read(|transaction| {
            let mut found = Vec::new();
            for row in transaction.open_table(ENDED)?.iter()? {
                let (key, value) = row?;
                let cvm: EndedCvm = cbor::decode(value.value().1)?;
                found.extend((cvm.id.0 == *key.value() && is_wanted(&cvm)).then_some(cvm));
            }
            Ok(found)
        })
    }

    /// The ended CVMs with these ids or nodes' keys.
    pub fn ended_cvms_with(&self, keys: &BTreeSet<Hash>) -> Result<Vec<EndedCvm>, StoreError> {
        self.read(|transaction| {
            let ended = transaction.open_table(ENDED)?;
            keys.iter().filter_map(|key| ended_cvm(&ended, &key.0).transpose()).collect()
        })
    }

    /// The ended CVMs of `owner`.
    pub fn ended_cvms_of(&self, owner: &MemberId) -> Result<Vec<CvmId>, StoreError> {
        self.read(|transaction| {
            let owned = transaction.open_table(OWNED)?;
            let range = owned.range((&owner.0, &[0; 32])..=(&owner.0, &[0xff; 32]))?;
            range.map(|row| Ok(CvmId(*row?.0.value().1))).collect()
        })
    }

    /// The segments that may have the record `about` or edits of the profile `about`, or else any
    /// dropped record. The newest come first.
    pub fn retired_rows(&self, about: Option<&Hash>) -> Result<Vec<Row>, StoreError> {
        let tag = about.map_or(Tag::Records, Tag::About);
        let mut rows = self.read(|transaction| rows_with(transaction, tag))?;
        rows.reverse();
        Ok(rows)
    }

    /// The records in one of [`Self::retired_rows`], and the time at which they were logged.
    pub fn retired_at(&self, row: Row) -> Result<(Vec<RetiredRecord>, Time), StoreError> {
        let segment = self.read(|transaction| segment_at(transaction, row))?;
        let entries = segment.iter().flat_map(|segment| segment.entries().unwrap_or_default());
        let records = entries.filter_map(|entry| match entry {
            Entry::Record(record) => Some(*record),
            _ => None,
        });
        Ok((records.collect(), segment.map_or(0, |segment| segment.heading.time)))
    }

    /// Finds dropped records by their hashes, for `Ledger::as_of`.
    pub fn retired_records(&self) -> impl FnMut(&Hash) -> Option<Arc<Record>> {
        let _ = self.flush();
        // Records that are wanted together were mostly dropped together.
        let mut last = Vec::<(Hash, RetiredRecord)>::new();
        move |hash| {
            let position = |last: &[(Hash, _)]| last.iter().position(|(it, _)| it == hash);
            if position(&last).is_none() {
                for row in self.retired_rows(Some(hash)).ok()? {
                    let (records, _) = self.retired_at(row).ok()?;
                    last = records.into_iter().map(|it| (it.raw.hash(), it)).collect();
                    if position(&last).is_some() {
                        break;
                    }
                }
            }
            Record::verify(last[position(&last)?].1.raw.clone()).ok().map(Arc::new)
        }
    }
}
