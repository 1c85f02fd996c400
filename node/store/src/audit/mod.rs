//! A node's audit log: the chains that it writes, and its copies of others'.
//!
//! An entry is first written to a journal, which is one system call and outlives a killed process.
//! Shortly after, a thread signs what has gathered into segments and commits them to redb.

mod copies;
mod journal;
#[cfg(test)]
mod limits;
mod query;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

pub use copies::{Absorbed, Listing};
use itertools::Itertools;
use journal::{Batch, Journal};
use parking_lot::{Mutex, RwLock};
pub use query::{Logged, Page, Query, Wanted, What};
use redb::{Database, ReadTransaction, ReadableDatabase};
use tables::Tables;
use tokio::sync::watch;
use tokio::time::Instant;
use umbra_ledger::audit::{Chain, Entry, Event, Salvage, Segment, Tip};
use umbra_ledger::{CvmId, SigningKey, TeamId, Time};

use crate::database::{DatabaseFile, Fault};
use crate::machine::Folder;
use crate::{AtPath, Fallible, Machine, StoreError};

/// A query decodes a whole segment for one entry of it.
const MAX_SEGMENT_ENTRIES: usize = 200;
/// For how long an event that keeps happening is not logged again, and how many such are followed.
const REPEAT: Duration = Duration::from_secs(300);
const MAX_REPEATING: usize = 4096;

/// The chains that one node holds.
pub struct AuditLog {
    machine: Arc<dyn Machine>,
    team: TeamId,
    key: SigningKey,
    epoch: AtomicU64,
    /// The latest time that the clock has shown in this boot.
    latest: AtomicU64,
    file: DatabaseFile,
    /// `None` after a failure, since redb then refuses all work until it is opened again.
    database: RwLock<Option<Database>>,
    journal: Mutex<Journal>,
    /// What has left the journal and is not committed yet. Whoever holds it is committing.
    batch: Mutex<Batch>,
    /// By subject, the chain in which this boot goes on, where it has lost the one that it started.
    sequels: Mutex<HashMap<Option<CvmId>, Chain>>,
    /// What has been set aside, and is yet to be logged.
    damage: Mutex<Vec<String>>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// When each event that is not logged every time was last logged.
    repeating: Mutex<HashMap<Event, Instant>>,
    grown: watch::Sender<()>,
}

impl AuditLog {
    /// How long entries gather before they are signed.
    pub const GATHER: Duration = Duration::from_millis(50);

    /// Opens the log in `folder`, and signs what the last boot left in its journal.
    pub fn open(folder: &Path, team: TeamId, key: SigningKey) -> Result<Arc<Self>, StoreError> {
        let (wake, woken) = mpsc::sync_channel(1);
        // A full channel means that the signer has been woken already.
        let wake = move || _ = wake.try_send(());
        let log = Arc::new(Self::open_on(Arc::new(Folder(folder.into())), team, key, wake)?);
        let weak = Arc::downgrade(&log);
        let signer = std::thread::Builder::new().name("audit-log".into());
        signer.spawn(move || keep_signing(&weak, &woken)).at(folder)?;
        Ok(log)
    }

    /// The same on any machine. After each call of `wake`, the caller is to flush.
    #[doc(hidden)]
    pub fn open_on(
        machine: Arc<dyn Machine>,
        team: TeamId,
        key: SigningKey,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, StoreError> {
        let (journal, leftover) = Journal::open(&*machine)?;
        let log = Self {
            file: DatabaseFile::new(machine.clone(), "audit.redb", tables::prepare),
            latest: AtomicU64::default(),
            machine,
            team,
            key,
            epoch: u64::from_le_bytes(umbra_ledger::random()).into(),
            database: RwLock::default(),
            journal: Mutex::new(journal),
            batch: Mutex::default(),
            sequels: Mutex::default(),
            damage: Mutex::default(),
            wake: Box::new(wake),
            repeating: Mutex::default(),
            grown: watch::Sender::default(),
        };
        match log.commit(&leftover) {
            Err(StoreError::Damaged { .. }) => log.commit(&leftover)?,
            committed => committed?,
        }
        log.journal.lock().clear().at(&log.file.path())?;
        Ok(log)
    }

    /// Tells this database from an earlier one, of another run or set aside, and so its cursors.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// Writes an entry about `cvm`, and gives its number. If this fails, nothing may be forwarded.
    pub fn append(&self, cvm: CvmId, entry: Entry) -> std::io::Result<u64> {
        self.write_ahead(Some(cvm), entry)
    }

    /// Writes an event. A node goes on without, so that a full disk does not lock its owner out.
    pub fn record(&self, event: Event) {
        let event = Event { time: self.machine.now(), ..event };
        self.latest.fetch_max(event.time, Ordering::Relaxed);
        if let Err(error) = self.write_ahead(None, Entry::Event(Box::new(event))) {
            tracing::error!("cannot log an event: {error}");
        }
    }

    /// Writes the event that a file of this node's has been set aside.
    pub fn record_damage(&self, detail: String) {
        let (actor, action) = (self.key.public().short(), Event::DAMAGED.into());
        self.record(Event {
            time: 0,
            target: actor.clone(),
            actor,
            action,
            detail,
            concerns: Vec::new(),
        });
    }

    /// Writes an event, unless the same one was written within five minutes. Says whether it did.
    pub fn note(&self, event: Event) -> bool {
        let mut repeating = self.repeating.lock();
        let is_news = repeating.get(&event).is_none_or(|last| last.elapsed() > REPEAT);
        if is_news {
            if repeating.len() >= MAX_REPEATING {
                repeating.clear();
            }
            repeating.insert(event.clone(), Instant::now());
            self.record(event);
        }
        is_news
    }

    fn write_ahead(&self, subject: Option<CvmId>, entry: Entry) -> std::io::Result<u64> {
        let number = self.journal.lock().append(subject, entry);
        (self.wake)();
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
                let committed = self.commit(&batch);
                self.journal.lock().settle(committed.is_ok()).at(&self.file.path())?;
                committed?;
                batch.clear();
            }
        }
        let damage = std::mem::take(&mut *self.damage.lock());
        damage.into_iter().for_each(|detail| self.record_damage(detail));
        Ok(())
    }

    /// Whether the last entry could not be written or committed.
    pub fn is_failing(&self) -> bool {
        self.journal.lock().is_failing()
    }

    /// Tries whether entries can be written again.
    pub fn check(&self) -> Result<(), StoreError> {
        self.flush()?;
        self.journal.lock().probe().at(&self.file.path())
    }

    /// Changes whenever a segment is added.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.grown.subscribe()
    }

    fn commit(&self, batch: &Batch) -> Result<(), StoreError> {
        let (node, this_boot) = (self.key.public(), self.journal.lock().boot);
        self.write(|tables| {
            for (&(boot, subject), entries) in batch {
                let (original, is_live) =
                    (Chain { node, boot, subject, salvage: None }, boot == this_boot);
                let sequel = self.sequels.lock().get(&subject).copied().filter(|_| is_live);
                let mut chain = sequel.unwrap_or(original);
                let (_, next) = chain.origin(tables.held(&chain)?.tip.next);
                // The journal may repeat what was committed, and after damage it may have gaps.
                let runs =
                    entries.range(next..).zip(0..).chunk_by(|((number, _), at)| *number - at);
                for (_, run) in &runs {
                    let (numbers, run): (Vec<u64>, Vec<Entry>) =
                        run.map(|((n, entry), _)| (*n, entry.clone())).unzip();
                    if let Some(&first) =
                        numbers.first().filter(|first| !is_live || **first != next)
                    {
                        chain =
                            Chain { salvage: Some(Salvage { boot: this_boot, first }), ..original };
                        self.sequels.lock().extend(is_live.then_some((subject, chain)));
                    }
                    let earliest = self.earliest(tables, original)?;
                    self.sign(tables, chain, earliest, &run)?;
                }
            }
            Ok(())
        })
    }

    /// The earliest date for a new segment of `chain`. Retention goes by that date, so one from a clock
    /// that has been set back would let every node drop the segment at once.
    fn earliest(&self, tables: &Tables<'_>, chain: Chain) -> Fallible<Time> {
        let now = self.machine.now();
        // The chain may be an earlier boot's, whose clock is known only by its events.
        let events = tables.held(&Chain { subject: None, ..chain })?;
        Ok(self.latest.fetch_max(now, Ordering::Relaxed).max(now).max(events.time))
    }

    fn sign(
        &self,
        tables: &mut Tables<'_>,
        chain: Chain,
        earliest: Time,
        entries: &[Entry],
    ) -> Fallible<Tip> {
        let held = tables.held(&chain)?;
        let time = entries.iter().filter_map(Entry::time).fold(held.time.max(earliest), Ord::max);
        entries.chunks(MAX_SEGMENT_ENTRIES).try_fold(held.tip, |at, entries| {
            tables.add(&Segment::sign(&self.key, (&self.team, chain), at, time, entries), entries)
        })
    }

    fn write<T>(
        &self,
        change: impl FnOnce(&mut Tables<'_>) -> Fallible<T>,
    ) -> Result<T, StoreError> {
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            let outcome = change(&mut Tables::open(&transaction, self.team)?)?;
            transaction.commit()?;
            self.grown.send_replace(());
            Ok(outcome)
        })
    }

    fn read<T>(&self, read: impl FnOnce(&ReadTransaction) -> Fallible<T>) -> Result<T, StoreError> {
        self.with_database(|database| read(&database.begin_read()?))
    }

    fn with_database<T>(
        &self,
        work: impl FnOnce(&Database) -> Fallible<T>,
    ) -> Result<T, StoreError> {
        loop {
            let open = self.database.read();
            if let Some(database) = &*open {
                let (outcome, epoch) = (self.file.attempt(|| work(database)), self.epoch());
                drop(open);
                return outcome
                    .map_err(|fault| self.close(&mut self.database.write(), fault, epoch));
            }
            drop(open);
            let mut slot = self.database.write();
            if slot.is_none() {
                let opened = self.file.attempt(|| self.file.open());
                *slot = Some(opened.map_err(|fault| self.close(&mut slot, fault, self.epoch()))?);
            }
        }
    }

    /// `epoch` is that of the database which has failed. Another thread may have replaced it since.
    fn close(&self, slot: &mut Option<Database>, fault: Fault, epoch: u64) -> StoreError {
        let database = slot.take();
        let _ = self.file.attempt(|| Ok(database.map(Database::close)));
        let error = match fault {
            Fault::Damage(cause) if epoch != self.epoch() => {
                StoreError::File { path: self.file.path(), cause: cause.into() }
            }
            fault => self.file.deal_with(fault),
        };
        if matches!(error, StoreError::Damaged { .. }) {
            tracing::error!("{error}");
            self.epoch.store(u64::from_le_bytes(umbra_ledger::random()), Ordering::Relaxed);
            self.damage.lock().push(error.to_string());
            (self.wake)();
        }
        error
    }
}

fn keep_signing(log: &std::sync::Weak<AuditLog>, woken: &Receiver<()>) {
    while woken.recv().is_ok() {
        std::thread::sleep(AuditLog::GATHER);
        if let Some(Err(error)) = log.upgrade().map(|log| log.flush()) {
            tracing::error!("the audit log cannot be committed: {error}");
        }
    }
}
