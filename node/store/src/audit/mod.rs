//! A node's audit log: the chains that it writes, and its copies of others'.
//!
//! An entry is first written to a journal, which is one system call and outlives a killed process.
//! Shortly after, a thread signs what has gathered into segments and commits them to redb.

mod copies;
mod journal;
mod query;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

pub use copies::{Absorbed, Listing};
use journal::{Batch, Journal};
use parking_lot::Mutex;
pub use query::{Logged, Page, Query, Wanted, What};
use redb::{Database, ReadTransaction, ReadableDatabase};
use tables::Tables;
use tokio::sync::watch;
use umbra_ledger::audit::{Chain, Entry, Event, Salvage, Segment};
use umbra_ledger::{CvmId, SigningKey, TeamId};

use crate::{AtPath, Fallible, StoreError, files};

const GATHER: Duration = Duration::from_millis(50);
/// A query decodes a whole segment for one entry of it.
const MAX_SEGMENT_ENTRIES: usize = 200;
/// For how long an event that keeps happening is not logged again, and how many such are followed.
const REPEAT: Duration = Duration::from_secs(300);
const MAX_REPEATING: usize = 4096;

/// The chains that one node holds.
pub struct AuditLog {
    path: PathBuf,
    team: TeamId,
    key: SigningKey,
    /// Tells this run's cursors from those of an earlier one, whose disk may have been another.
    epoch: u64,
    /// `None` after a failure, since redb then refuses all work until it is opened again.
    database: Mutex<Option<Arc<Database>>>,
    journal: Mutex<Journal>,
    /// What has left the journal and is not committed yet. Whoever holds it is committing.
    batch: Mutex<Batch>,
    wake: SyncSender<()>,
    /// When each event that is not logged every time was last logged.
    repeating: Mutex<HashMap<Event, Instant>>,
    grown: watch::Sender<()>,
}

impl AuditLog {
    /// Opens the log in `folder`, and signs what the last boot left in its journal.
    pub fn open(folder: &Path, team: TeamId, key: SigningKey) -> Result<Arc<Self>, StoreError> {
        let ((journal, leftover), (wake, woken)) = (Journal::open(folder)?, mpsc::sync_channel(1));
        let log = Arc::new(Self {
            path: folder.join("audit.redb"),
            team,
            key,
            epoch: u64::from_le_bytes(umbra_ledger::random()),
            database: Mutex::default(),
            journal: Mutex::new(journal),
            batch: Mutex::default(),
            wake,
            repeating: Mutex::default(),
            grown: watch::Sender::default(),
        });
        let boot = log.journal.lock().boot;
        log.commit(&leftover, Some(boot))?;
        log.journal.lock().clear().at(&log.path)?;
        let weak = Arc::downgrade(&log);
        let signer = std::thread::Builder::new().name("audit-log".into());
        signer.spawn(move || keep_signing(&weak, &woken)).at(&log.path)?;
        Ok(log)
    }

    /// Writes an entry about `cvm`, and gives its number. If this fails, nothing may be forwarded.
    pub fn append(&self, cvm: CvmId, entry: Entry) -> std::io::Result<u64> {
        self.write_ahead(Some(cvm), entry)
    }

    /// Writes an event. A node goes on without, so that a full disk does not lock its owner out.
    pub fn record(&self, event: Event) {
        let event = Event { time: crate::now(), ..event };
        if let Err(error) = self.write_ahead(None, Entry::Event(Box::new(event))) {
            tracing::error!("cannot log an event: {error}");
        }
    }

    /// Writes an event, unless the same one was written within five minutes.
    pub fn note(&self, event: Event) {
        let mut repeating = self.repeating.lock();
        if repeating.get(&event).is_none_or(|last| last.elapsed() > REPEAT) {
            if repeating.len() >= MAX_REPEATING {
                repeating.clear();
            }
            repeating.insert(event.clone(), Instant::now());
            self.record(event);
        }
    }

    fn write_ahead(&self, subject: Option<CvmId>, entry: Entry) -> std::io::Result<u64> {
        let number = self.journal.lock().append(subject, entry);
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
                let committed = self.commit(&batch, None);
                self.journal.lock().settle(committed.is_ok()).at(&self.path)?;
                committed?;
                batch.clear();
            }
        }
        Ok(())
    }

    /// Whether the last entry could not be written or committed.
    pub fn is_failing(&self) -> bool {
        self.journal.lock().is_failing()
    }

    /// Tries whether entries can be written again.
    pub fn check(&self) -> Result<(), StoreError> {
        self.flush()?;
        self.journal.lock().probe().at(&self.path)
    }

    /// Changes whenever a segment is added.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.grown.subscribe()
    }

    /// `salvager` is this boot, if the entries are an earlier one's.
    fn commit(&self, batch: &Batch, salvager: Option<u32>) -> Result<(), StoreError> {
        self.write(|tables| {
            for ((boot, subject), entries) in batch {
                let chain = Chain {
                    node: self.key.public(),
                    boot: *boot,
                    subject: *subject,
                    salvage: None,
                };
                // After a failure the journal may repeat what was committed.
                let fresh = entries.range(tables.held(&chain)?.tip.next..);
                let Some((&first, _)) = fresh.clone().next() else { continue };
                let chain =
                    Chain { salvage: salvager.map(|boot| Salvage { boot, first }), ..chain };
                let held = tables.held(&chain)?;
                let fresh = fresh
                    .zip(chain.origin(held.tip.next).1..)
                    .take_while(|((n, _), due)| *n == due);
                let fresh: Vec<Entry> = fresh.map(|((_, entry), _)| entry.clone()).collect();
                let time = fresh
                    .iter()
                    .filter_map(Entry::time)
                    .fold(held.time.max(crate::now()), Ord::max);
                fresh.chunks(MAX_SEGMENT_ENTRIES).try_fold(held.tip, |at, entries| {
                    tables.add(
                        &Segment::sign(&self.key, (&self.team, chain), at, time, entries),
                        entries,
                    )
                })?;
            }
            Ok(())
        })
    }

    fn write<T>(
        &self,
        change: impl FnOnce(&mut Tables<'_>) -> Fallible<T>,
    ) -> Result<T, StoreError> {
        let write = || -> Fallible<T> {
            let transaction = self.database()?.begin_write()?;
            let outcome = change(&mut Tables::open(&transaction, self.team)?)?;
            transaction.commit()?;
            self.grown.send_replace(());
            Ok(outcome)
        };
        write().inspect_err(|_| *self.database.lock() = None).at(&self.path)
    }

    fn read<T>(&self, read: impl FnOnce(&ReadTransaction) -> Fallible<T>) -> Result<T, StoreError> {
        self.database().and_then(|database| read(&database.begin_read()?)).at(&self.path)
    }

    fn database(&self) -> Fallible<Arc<Database>> {
        let mut open = self.database.lock();
        match &*open {
            Some(database) => Ok(database.clone()),
            None => Ok(open.insert(Arc::new(files::database(&self.path, |_| Ok(()))?)).clone()),
        }
    }
}

fn keep_signing(log: &std::sync::Weak<AuditLog>, woken: &Receiver<()>) {
    while woken.recv().is_ok() {
        std::thread::sleep(GATHER);
        if let Some(Err(error)) = log.upgrade().map(|log| log.flush()) {
            tracing::error!("the audit log cannot be committed: {error}");
        }
    }
}
