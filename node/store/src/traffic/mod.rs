//! A gateway's traffic log.
//!
//! An entry is first written to a journal, which is one system call and outlives a killed process.
//! Shortly after, a thread signs what has gathered into segments and commits them to redb.

mod journal;
mod query;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use journal::{Batch, Journal};
use parking_lot::Mutex;
pub use query::{Page, Query};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use umbra_ledger::audit::{Chain, Entry, Segment, Tip};
use umbra_ledger::{CvmId, SigningKey, TeamId, cbor};

use crate::{AtPath, Fallible, StoreError, files};

/// Segments in the order in which they were signed.
const SEGMENTS: TableDefinition<u64, &[u8]> = TableDefinition::new("segments/1");
/// By a chain and the number of a segment's first entry, that segment's row.
const PLACES: TableDefinition<(&[u8; 32], u64), u64> = TableDefinition::new("places/1");
/// By chain, where its next segment goes.
const TIPS: TableDefinition<&[u8; 32], &[u8]> = TableDefinition::new("tips/1");

const GATHER: Duration = Duration::from_millis(50);
const MAX_SEGMENT_ENTRIES: usize = 1000;

/// The chains that one node writes.
pub struct TrafficLog {
    path: PathBuf,
    team: TeamId,
    key: SigningKey,
    /// `None` after a failure, since redb then refuses all work until it is opened again.
    database: Mutex<Option<Arc<Database>>>,
    journal: Mutex<Journal>,
    /// What has left the journal and is not committed yet. Whoever holds it is committing.
    batch: Mutex<Batch>,
    wake: SyncSender<()>,
}

impl TrafficLog {
    /// Opens the log in `folder`, and signs what the last boot left in its journal.
    pub fn open(folder: &Path, team: TeamId, key: SigningKey) -> Result<Arc<Self>, StoreError> {
        let path = folder.join("traffic.redb");
        let (journal, leftover) = Journal::open(folder)?;
        let (wake, woken) = mpsc::sync_channel(1);
        let (journal, batch, database) = (Mutex::new(journal), Mutex::default(), Mutex::default());
        let log = Arc::new(Self { path, team, key, database, journal, batch, wake });
        log.commit(&leftover).at(&log.path)?;
        log.journal.lock().clear().at(&log.path)?;
        let weak = Arc::downgrade(&log);
        let signer = std::thread::Builder::new().name("traffic-log".into());
        signer.spawn(move || keep_signing(&weak, &woken)).at(&log.path)?;
        Ok(log)
    }

    /// Writes an entry about `cvm`, and gives its number. If this fails, nothing may be forwarded.
    pub fn append(&self, cvm: CvmId, entry: Entry) -> std::io::Result<u64> {
        let number = self.journal.lock().append(cvm, entry);
        // A full channel means that the signer has been woken already.
        let _ = self.wake.try_send(());
        number
    }

    /// Signs and commits every entry so far.
    pub fn flush(&self) -> Result<(), StoreError> {
        let mut batch = self.batch.lock();
        // A batch that failed last time goes first: its half of the journal is not free yet.
        for _ in 0..if batch.is_empty() { 1 } else { 2 } {
            if batch.is_empty() {
                *batch = self.journal.lock().turn();
            }
            if !batch.is_empty() {
                let committed = self.commit(&batch).inspect_err(|_| *self.database.lock() = None);
                self.journal.lock().settle(committed.is_ok()).at(&self.path)?;
                committed.at(&self.path)?;
                batch.clear();
            }
        }
        Ok(())
    }

    fn database(&self) -> Fallible<Arc<Database>> {
        let mut open = self.database.lock();
        if let Some(database) = &*open {
            return Ok(database.clone());
        }
        let database = files::database(&self.path, |transaction| {
            transaction.open_table(SEGMENTS)?;
            transaction.open_table(PLACES)?;
            transaction.open_table(TIPS)?;
            Ok(())
        });
        Ok(open.insert(Arc::new(database?)).clone())
    }

    fn commit(&self, batch: &Batch) -> Fallible<()> {
        let database = self.database()?;
        let transaction = database.begin_write()?;
        {
            let mut segments = transaction.open_table(SEGMENTS)?;
            let (mut places, mut tips) =
                (transaction.open_table(PLACES)?, transaction.open_table(TIPS)?);
            let mut row = segments.last()?.map_or(0, |(row, _)| row.value() + 1);
            for ((boot, subject), entries) in batch {
                let chain = Chain {
                    team: self.team,
                    node: self.key.public(),
                    boot: *boot,
                    subject: *subject,
                };
                let id = chain.id();
                let stored = tips.get(&id.0)?.map(|tip| cbor::decode::<Tip>(tip.value()));
                let mut tip = stored.transpose()?.unwrap_or_default();
                // After a crash the journal may repeat what was committed, or have lost some.
                let fresh =
                    entries.range(tip.next..).zip(tip.next..).take_while(|((n, _), due)| *n == due);
                let fresh: Vec<Entry> = fresh.map(|((_, entry), _)| entry.clone()).collect();
                for entries in fresh.chunks(MAX_SEGMENT_ENTRIES) {
                    places.insert((&id.0, tip.next), row)?;
                    let segment = Segment::sign(&self.key, chain, &mut tip, entries);
                    segments.insert(row, cbor::encode(&segment).as_slice())?;
                    row += 1;
                }
                tips.insert(&id.0, cbor::encode(&tip).as_slice())?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// About a mebibyte of segments from row `first` on, and the row that follows them.
    pub fn segments(&self, first: u64) -> Result<(Vec<Segment>, u64), StoreError> {
        let read = || -> Fallible<_> {
            let (mut page, mut size, mut next) = (Vec::new(), 0, first);
            let database = self.database()?;
            for stored in database.begin_read()?.open_table(SEGMENTS)?.range(first..)? {
                let (row, bytes) = stored?;
                page.push(cbor::decode(bytes.value())?);
                (size, next) = (size + bytes.value().len(), row.value() + 1);
                if size > 1 << 20 {
                    break;
                }
            }
            Ok((page, next))
        };
        read().at(&self.path)
    }
}

fn keep_signing(log: &std::sync::Weak<TrafficLog>, woken: &Receiver<()>) {
    while woken.recv().is_ok() {
        std::thread::sleep(GATHER);
        if let Some(Err(error)) = log.upgrade().map(|log| log.flush()) {
            tracing::error!(
                "the traffic log cannot be committed, so nothing is forwarded: {error}"
            );
        }
    }
}

/// The next number of each chain of this boot.
type Counters = HashMap<CvmId, u64>;

#[cfg(test)]
mod tests;
