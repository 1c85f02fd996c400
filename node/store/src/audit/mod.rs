//! A node's audit log: the chains that it writes, and its copies of others'.
//!
//! An entry is first written to a journal, which is one system call and outlives a killed process.
//! Shortly after, a thread signs what has gathered into segments and commits them to redb.

mod copies;
mod expiry;
#[cfg(test)]
mod expiry_tests;
mod journal;
#[cfg(test)]
mod limits;
mod query;
mod tables;
#[cfg(test)]
mod tests;
mod uptime;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

pub use copies::{Absorbed, Listing};
use itertools::Itertools;
use journal::{Batch, Journal, Pending};
use parking_lot::{Mutex, RwLock};
pub use query::{LogFilter, LogItem, Logged, Page, Query};
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableError};
use tables::{Tables, UPTIME};
use tokio::sync::watch;
use tokio::time::Instant;
use umbra_ledger::audit::{Chain, ChainRecovery, Entry, Event, RetentionTag, Segment, Tip};
use umbra_ledger::{CvmId, SigningKey, TeamId, Time};
use uptime::Uptime;

use crate::database::{DatabaseFile, Fault};
use crate::machine::Folder;
use crate::{AtPath, Fallible, Machine, StoreError};

const DATABASE: &str = "audit.redb";
/// A query decodes a whole segment for one entry of it.
const MAX_SEGMENT_ENTRIES: usize = 200;
/// For how long an event that keeps happening is not logged again, and how many such are followed.
const REPEAT: Duration = Duration::from_secs(300);
const MAX_REPEATING: usize = 4096;

/// A chain that is being written, and the retention setting of its entries.
#[derive(Clone, Copy)]
struct Writing {
    chain: Chain,
    retention: Option<RetentionTag>,
}

/// The chains that one node holds.
pub struct AuditLog {
    machine: Arc<dyn Machine>,
    team: TeamId,
    key: SigningKey,
    epoch: AtomicU64,
    /// The latest time that the clock has shown in this boot.
    latest: AtomicU64,
    uptime: Mutex<Uptime>,
    file: DatabaseFile,
    /// `None` after a failure, since redb then refuses all work until it is opened again.
    database: RwLock<Option<Database>>,
    journal: Mutex<Journal>,
    /// What has left the journal and is not committed yet. Whoever holds it is committing.
    batch: Mutex<Batch>,
    /// By subject, the chain in which this boot goes on.
    writing: Mutex<HashMap<Option<CvmId>, Writing>>,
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

    /// Whether there is a log in `folder`.
    pub fn exists(folder: &Path) -> bool {
        folder.join(DATABASE).exists()
    }

    /// Opens the log in `folder`, and signs what the last boot left in its journal.
    pub fn open(
        folder: &Path,
        team: TeamId,
        key: SigningKey,
        clock: crate::Clock,
    ) -> Result<Arc<Self>, StoreError> {
        let (wake, woken) = mpsc::sync_channel(1);
        // A full channel means that the signer has been woken already.
        let wake = move || _ = wake.try_send(());
        let log = Arc::new(Self::open_on(Arc::new(Folder(folder.into(), clock)), team, key, wake)?);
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
            file: DatabaseFile::new(machine.clone(), DATABASE, tables::prepare),
            latest: AtomicU64::default(),
            uptime: Mutex::new(Uptime::starting_at(0)),
            machine,
            team,
            key,
            epoch: u64::from_le_bytes(umbra_ledger::random()).into(),
            database: RwLock::default(),
            journal: Mutex::new(journal),
            batch: Mutex::default(),
            writing: Mutex::default(),
            damage: Mutex::default(),
            wake: Box::new(wake),
            repeating: Mutex::default(),
            grown: watch::Sender::default(),
        };
        let resume = || log.resume_uptime().and_then(|()| log.commit(&leftover));
        match resume() {
            Err(StoreError::Damaged { .. }) => resume()?,
            resumed => resumed?,
        }
        log.journal.lock().clear().at(&log.file.path())?;
        Ok(log)
    }

    fn resume_uptime(&self) -> Result<(), StoreError> {
        let stored = self.read(|transaction| match transaction.open_table(UPTIME) {
            Err(TableError::TableDoesNotExist(_)) => Ok(0),
            table => Ok(table?.get(())?.map_or(0, |uptime| uptime.value())),
        })?;
        *self.uptime.lock() = Uptime::starting_at(stored);
        Ok(())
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
        self.record_own(Event::DAMAGED, detail);
    }

    /// Writes the event that begins a boot.
    pub fn record_start(&self) {
        self.record_own(Event::STARTED, String::new());
    }

    /// Writes the event that ends a boot in good order.
    pub fn record_stop(&self) {
        self.record_own(Event::STOPPED, String::new());
    }

    /// The node goes by its key, since it may have no ledger that names it.
    fn record_own(&self, action: &str, detail: String) {
        let actor = self.key.public().short();
        let target = actor.clone();
        self.record(Event {
            time: 0,
            actor,
            action: action.into(),
            target,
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
        let this_boot = self.journal.lock().boot;
        let written = self.write(|tables| {
            let mut written = Vec::new();
            for (&(boot, subject), entries) in batch {
                let original = Chain { node: self.key.public(), boot, subject, salvage: None };
                let writing = self.sign_pending(tables, original, this_boot, entries)?;
                written.extend((boot == this_boot).then_some((subject, writing)));
            }
            Ok(written)
        })?;
        self.writing.lock().extend(written);
        Ok(())
    }

    /// Signs entries that were written for the chain `original`, and says where the next ones go.
    fn sign_pending(
        &self,
        tables: &mut Tables<'_>,
        original: Chain,
        this_boot: u32,
        entries: &BTreeMap<u64, Pending>,
    ) -> Fallible<Writing> {
        let is_live = original.boot == this_boot;
        let known = self.writing.lock().get(&original.subject).copied().filter(|_| is_live);
        let mut writing = known.unwrap_or(Writing { chain: original, retention: None });
        let next_in = |tables: &Tables<'_>, chain: Chain| -> Fallible<u64> {
            Ok(chain.origin(tables.held(&chain)?.tip.next).1)
        };
        // The journal may repeat what was committed, and after damage it may have gaps.
        let runs = (entries.range(next_in(tables, writing.chain)?..).zip(0..))
            .chunk_by(|((number, pending), at)| (*number - at, pending.retention));
        for ((_, retention), run) in &runs {
            let mut run = run.map(|(numbered, _)| numbered).peekable();
            let Some(&(&first, _)) = run.peek() else { continue };
            let follows = is_live && first == next_in(tables, writing.chain)?;
            if !follows || retention != writing.retention {
                let salvage = Some(ChainRecovery { boot: retention.unwrap_or(this_boot), first });
                writing = Writing { chain: Chain { salvage, ..original }, retention };
            }
            // A commit that was reported as failed may have reached the disk all the same.
            let next = next_in(tables, writing.chain)?;
            let unsigned = run.filter(|(number, _)| **number >= next);
            let unsigned = Vec::from_iter(unsigned.map(|(_, pending)| pending.entry.clone()));
            let earliest = self.earliest(tables, original)?;
            self.sign(tables, writing.chain, earliest, &unsigned)?;
        }
        Ok(writing)
    }

    /// The earliest date for a new segment of `chain`. A verifier judges a checkpoint by that date,
    /// so one from a clock that has been set back would excuse dropping the segment at once.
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
            let segment = Segment::sign(&self.key, &self.team, chain, at, time, entries);
            tables.add(&segment, entries, 0)
        })
    }

    fn write<T>(
        &self,
        change: impl FnOnce(&mut Tables<'_>) -> Fallible<T>,
    ) -> Result<T, StoreError> {
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            let uptime = self.uptime.lock().read();
            let outcome = change(&mut Tables::open(&transaction, self.team, uptime)?)?;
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
                let outcome = self.file.attempt(|| work(database));
                let epoch = self.epoch();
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
