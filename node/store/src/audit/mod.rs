//! A node's audit log: the chains that it writes, and its copies of other nodes' chains.
//!
//! An entry is first appended to a journal, which takes one system call and survives a killed
//! process. Shortly after, a thread signs the waiting entries in segments and commits them to redb.

mod archive;
mod expiry;
#[cfg(test)]
mod expiry_tests;
mod journal;
#[cfg(test)]
mod limit_tests;
mod packing;
mod pushes;
mod query;
mod replication;
mod tables;
#[cfg(test)]
mod tests;
mod uptime;
mod writer;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use itertools::Itertools;
use journal::{Batch, Journal, Pending};
use parking_lot::{Mutex, RwLock};
pub use pushes::{History, LoggedPush};
pub use query::{LogFilter, LogItem, Logged, Page, Query};
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableError};
pub use replication::{ChainCursor, Ingested, Listing};
use tables::UPTIME;
use tokio::sync::watch;
use tokio::time::Instant;
use umbra_ledger::audit::{Chain, ChainContinuation, Entry, Event, RetentionTag, Segment};
use umbra_ledger::{CvmId, SigningKey, TeamId, Time};
use uptime::Uptime;
use writer::Tables;

use crate::database::{DatabaseFile, Fault};
use crate::machine::Folder;
use crate::{AtPath, Clock, Fallible, Machine, StoreError};

const DATABASE: &str = "audit.redb";
/// Segments are small because a query must decode a whole segment to read one entry.
const MAX_SEGMENT_ENTRIES: usize = 200;
/// A larger record gets a segment of its own.
const MAX_SHARED_RECORD: usize = 32 << 10;
/// How long a repeated event is suppressed, and how many distinct events are tracked for that.
const THROTTLE_PERIOD: Duration = Duration::from_secs(300);
const MAX_THROTTLED: usize = 4096;

/// A chain that is being written, and the retention setting of its entries.
#[derive(Clone, Copy)]
struct Writing {
    chain: Chain,
    retention: Option<RetentionTag>,
}

/// One node's audit log.
pub struct AuditLog {
    machine: Arc<dyn Machine>,
    team: TeamId,
    key: SigningKey,
    epoch: AtomicU64,
    /// The latest wall-clock time seen in this boot.
    latest: AtomicU64,
    uptime: Mutex<Uptime>,
    file: DatabaseFile,
    /// `None` after a failure, because redb then refuses all work until it is reopened.
    database: RwLock<Option<Database>>,
    journal: Mutex<Journal>,
    /// Entries taken from the journal but not committed yet. This lock also serializes commits.
    batch: Mutex<Batch>,
    /// The chain that this boot currently writes for each subject.
    writing: Mutex<HashMap<Option<CvmId>, Writing>>,
    /// Reports of damaged files, waiting to be logged as events.
    damage: Mutex<Vec<String>>,
    /// What the ledger has dropped, waiting for room on the disk.
    unarchived: Mutex<VecDeque<Entry>>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// When each throttled event was last logged.
    throttled: Mutex<HashMap<Event, Instant>>,
    grown: watch::Sender<()>,
}

impl AuditLog {
    /// How long entries accumulate before they are signed.
    pub const BATCH_DELAY: Duration = Duration::from_millis(50);

    /// Whether there is a log in `folder`.
    pub fn exists(folder: &Path) -> bool {
        folder.join(DATABASE).exists()
    }

    /// Opens the log in `folder`, and signs the entries that the last boot left in the journal.
    pub fn open(
        folder: &Path,
        team: TeamId,
        key: SigningKey,
        clock: Clock,
    ) -> Result<Arc<Self>, StoreError> {
        let (wake, woken) = mpsc::sync_channel(1);
        // A full channel means that the signer has been woken already.
        let wake = move || _ = wake.try_send(());
        let machine = Arc::new(Folder { path: folder.into(), clock });
        let log = Arc::new(Self::open_on(machine, team, key, wake)?);
        let weak = Arc::downgrade(&log);
        let signer = std::thread::Builder::new().name("audit-log".into());
        signer.spawn(move || run_signer(&weak, &woken)).at(folder)?;
        Ok(log)
    }

    /// Opens a log on any machine, with no signing thread. The caller must flush after each `wake`.
    #[doc(hidden)]
    pub fn open_on(
        machine: Arc<dyn Machine>,
        team: TeamId,
        key: SigningKey,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, StoreError> {
        let (journal, leftover) = Journal::open(&*machine)?;
        let log = Self {
            file: DatabaseFile::new(machine.clone(), DATABASE, writer::prepare),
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
            unarchived: Mutex::default(),
            wake: Box::new(wake),
            throttled: Mutex::default(),
            grown: watch::Sender::default(),
        };
        let resume = || {
            log.resume_uptime()?;
            log.write(|tables| tables.migrate())?;
            log.commit(&leftover)
        };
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

    /// Identifies this database. It changes on each restart and after damage, voiding old cursors.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// Logs an entry about `cvm` and returns its number. On an error, the caller must not forward.
    pub fn append(&self, cvm: CvmId, entry: Entry) -> std::io::Result<u64> {
        self.write_ahead(Some(cvm), entry)
    }

    /// Logs an event. A failure is only traced, so that a full disk does not lock the owner out.
    pub fn record(&self, event: Event) {
        let event = Event { time: self.machine.now(), ..event };
        self.latest.fetch_max(event.time, Ordering::Relaxed);
        if let Err(error) = self.write_ahead(None, Entry::Event(Box::new(event))) {
            tracing::error!("cannot log an event: {error}");
        }
    }

    /// Logs that one of this node's files was set aside as damaged.
    pub fn record_damage(&self, detail: String) {
        self.record_own(Event::DAMAGED, detail);
    }

    /// Logs that the node has started.
    pub fn record_start(&self) {
        self.record_own(Event::STARTED, String::new());
    }

    /// Logs that the node is shutting down cleanly.
    pub fn record_stop(&self) {
        self.record_own(Event::STOPPED, String::new());
    }

    /// The actor is the node's key, because the node may have no ledger to look its name up in.
    fn record_own(&self, action: &str, detail: String) {
        let actor = self.key.public().short();
        let target = actor.clone();
        let action = action.into();
        self.record(Event { time: 0, actor, action, target, detail, concerns: Vec::new() });
    }

    /// Logs an event unless the same one was logged within five minutes. Returns whether it did.
    pub fn record_throttled(&self, event: Event) -> bool {
        let mut throttled = self.throttled.lock();
        let is_new = throttled.get(&event).is_none_or(|last| last.elapsed() > THROTTLE_PERIOD);
        if is_new {
            if throttled.len() >= MAX_THROTTLED {
                throttled.clear();
            }
            throttled.insert(event.clone(), Instant::now());
            self.record(event);
        }
        is_new
    }

    fn write_ahead(&self, subject: Option<CvmId>, entry: Entry) -> std::io::Result<u64> {
        let number = self.journal.lock().append(subject, entry);
        (self.wake)();
        number
    }

    /// Signs and commits every entry so far.
    pub fn flush(&self) -> Result<(), StoreError> {
        let mut batch = self.batch.lock();
        // Retry a failed batch first, because its journal file cannot be reused until it commits.
        for _ in 0..if batch.is_empty() { 1 } else { 2 } {
            if batch.is_empty() {
                *batch = self.journal.lock().rotate();
            }
            if !batch.is_empty() {
                let committed = self.commit(&batch);
                self.journal.lock().finish_commit(committed.is_ok()).at(&self.file.path())?;
                committed?;
                batch.clear();
            }
        }
        let damage = std::mem::take(&mut *self.damage.lock());
        damage.into_iter().for_each(|detail| self.record_damage(detail));
        Ok(())
    }

    /// The size of the database, in bytes.
    pub fn size(&self) -> u64 {
        self.file.path().metadata().map_or(0, |file| file.len())
    }

    /// Whether the last entry could not be written or committed.
    pub fn is_failing(&self) -> bool {
        self.journal.lock().is_failing()
    }

    /// Tests whether entries can be written again after a failure.
    pub fn check(&self) -> Result<(), StoreError> {
        self.flush()?;
        self.journal.lock().probe().at(&self.file.path())
    }

    /// Subscribes to commits, which may have added segments.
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

    /// Signs the entries that were journaled for `original`, and returns the chain for the next
    /// ones.
    ///
    /// A continuation chain starts after a gap, a change of retention or a reboot. Extending the
    /// old chain could fork it, because a peer may have segments that this disk has lost.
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
            Ok(chain.origin(tables.chain_state(&chain)?.tip.next).1)
        };
        // Skip entries that are already committed. Split the rest into runs with consecutive
        // numbers (damage can leave gaps) and the same retention setting.
        let runs = (entries.range(next_in(tables, writing.chain)?..).zip(0..))
            .chunk_by(|((number, pending), at)| (*number - at, pending.retention));
        for ((_, retention), run) in &runs {
            let mut run = run.map(|(numbered, _)| numbered).peekable();
            let Some(&(&first, _)) = run.peek() else { continue };
            let follows = is_live && first == next_in(tables, writing.chain)?;
            if !follows || retention != writing.retention {
                let salvage =
                    Some(ChainContinuation { boot: retention.unwrap_or(this_boot), first });
                writing = Writing { chain: Chain { salvage, ..original }, retention };
            }
            // A commit that was reported as failed may still have reached the disk.
            let next = next_in(tables, writing.chain)?;
            let unsigned = run.filter(|(number, _)| **number >= next);
            let unsigned = Vec::from_iter(unsigned.map(|(_, pending)| pending.entry.clone()));
            let earliest_date = self.earliest_date(tables, original)?;
            self.sign(tables, writing.chain, earliest_date, &unsigned)?;
        }
        Ok(writing)
    }

    /// The earliest date for a new segment of `chain`. Dates never go back, because a verifier
    /// would accept the immediate expiry of a segment that was dated far in the past.
    fn earliest_date(&self, tables: &Tables<'_>, chain: Chain) -> Fallible<Time> {
        let now = self.machine.now();
        // The chain may be from an earlier boot, whose events are the only trace of its clock.
        let events = tables.chain_state(&Chain { subject: None, ..chain })?;
        Ok(self.latest.fetch_max(now, Ordering::Relaxed).max(now).max(events.time))
    }

    fn sign(
        &self,
        tables: &mut Tables<'_>,
        chain: Chain,
        earliest_date: Time,
        entries: &[Entry],
    ) -> Fallible<()> {
        let state = tables.chain_state(&chain)?;
        let time =
            entries.iter().filter_map(Entry::time).fold(state.time.max(earliest_date), Ord::max);
        let mut tip = state.tip;
        let is_alone = |entry: &Entry| {
            entry.is_push()
                || matches!(entry, Entry::Record(it) if it.raw.size() > MAX_SHARED_RECORD)
        };
        let runs = entries.chunk_by(|first, second| {
            !is_alone(first) && !is_alone(second) && first.is_history() == second.is_history()
        });
        for entries in runs.flat_map(|run| run.chunks(MAX_SEGMENT_ENTRIES)) {
            let segment = Segment::sign(&self.key, &self.team, chain, tip, time, entries);
            tip = tables.add(&segment, entries, 0)?;
        }
        Ok(())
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

    /// Closes the database after a fault in `epoch`. Another thread may already have replaced it.
    fn close(&self, slot: &mut Option<Database>, fault: Fault, epoch: u64) -> StoreError {
        let database = slot.take();
        let _ = self.file.attempt(|| Ok(database.map(Database::close)));
        let error = match fault {
            Fault::Damage(cause) if epoch != self.epoch() => {
                StoreError::File { path: self.file.path(), cause: cause.into() }
            }
            fault => self.file.handle_fault(fault),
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

fn run_signer(log: &std::sync::Weak<AuditLog>, woken: &Receiver<()>) {
    while woken.recv().is_ok() {
        std::thread::sleep(AuditLog::BATCH_DELAY);
        if let Some(Err(error)) = log.upgrade().map(|log| log.flush()) {
            tracing::error!("the audit log cannot be committed: {error}");
        }
    }
}
