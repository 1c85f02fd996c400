//! A redb file, with errors that distinguish a damaged file from a failing disk.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use redb::{BackendError, Builder, Database, ReadOnlyDatabase, StorageBackend, WriteTransaction};
use umbra_ledger::{LedgerError, RecordError};

use crate::machine::{File, Machine};
use crate::{AtPath, Fallible, StoreError};

/// Enough for the pages that are being appended to. The kernel caches the rest.
const CACHE_SIZE: usize = 4 << 20;

/// A database's file. The caller must not open it twice at the same time.
#[derive(Debug)]
pub(crate) struct DatabaseFile {
    machine: Arc<dyn Machine>,
    name: &'static str,
    /// Creates the tables of a new database.
    prepare: fn(&WriteTransaction) -> Fallible<()>,
    /// Whether every page's checksum has been verified, which redb does not do by default.
    is_checked: AtomicBool,
    /// Whether the disk has failed since the file was last opened.
    disk_failed: Arc<AtomicBool>,
}

/// Why a database operation failed.
pub(crate) enum Fault {
    /// Every disk operation succeeded, but the contents are invalid.
    Damage(String),
    Other(StoreError),
}

impl DatabaseFile {
    pub(crate) fn new(
        machine: Arc<dyn Machine>,
        name: &'static str,
        prepare: fn(&WriteTransaction) -> Fallible<()>,
    ) -> Self {
        Self { machine, name, prepare, is_checked: false.into(), disk_failed: Arc::default() }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.machine.path(self.name)
    }

    /// Opens the database for writing. A new one gets its name only after its tables exist.
    pub(crate) fn open(&self) -> Fallible<Database> {
        self.disk_failed.store(false, Ordering::Relaxed);
        if self.machine.exists(self.name) {
            return self.open_existing(Builder::create_with_backend);
        }
        let draft = track(&self.disk_failed, self.machine.draft(self.name, b""))?;
        let database = Database::builder()
            .set_cache_size(CACHE_SIZE)
            .create_with_backend(self.backend(&draft)?)?;
        let transaction = database.begin_write()?;
        (self.prepare)(&transaction)?;
        transaction.commit()?;
        track(&self.disk_failed, self.machine.rename(&draft, self.name))?;
        Ok(database)
    }

    /// Fails if a writer was killed. [`Self::open`] repairs the file in that case.
    pub(crate) fn open_read_only(&self) -> Fallible<ReadOnlyDatabase> {
        self.disk_failed.store(false, Ordering::Relaxed);
        self.open_existing(Builder::open_read_only_with_backend)
    }

    fn open_existing<T>(
        &self,
        open: fn(&Builder, Backend) -> Result<T, redb::DatabaseError>,
    ) -> Fallible<T> {
        let backend = self.backend(self.name)?;
        if backend.len()? == 0 {
            return Err("it is empty".into());
        }
        let check = !self.is_checked.load(Ordering::Relaxed);
        let database = open(
            Database::builder().set_cache_size(CACHE_SIZE).set_check_integrity_on_open(check),
            backend,
        )?;
        self.is_checked.store(true, Ordering::Relaxed);
        Ok(database)
    }

    fn backend(&self, name: &str) -> io::Result<Backend> {
        let file = track(&self.disk_failed, self.machine.open(name))?;
        Ok(Backend { file, disk_failed: self.disk_failed.clone() })
    }

    /// Runs `work` and classifies its error. Every error must come from the file, because one that
    /// the disk did not cause counts as damage.
    pub(crate) fn attempt<T>(&self, work: impl FnOnce() -> Fallible<T>) -> Result<T, Fault> {
        // redb can panic on a page that was corrupted after the checksums were verified.
        let outcome = catch_unwind(AssertUnwindSafe(work));
        outcome.unwrap_or_else(|_| Err("a page is corrupt".into())).map_err(|cause| {
            match self.disk_failed.load(Ordering::Relaxed) || is_from_newer_version(&*cause) {
                true => Fault::Other(StoreError::File { path: self.path(), cause }),
                false => Fault::Damage(cause.to_string()),
            }
        })
    }

    /// Sets a damaged file aside, so that the next open creates a new one. It must be closed.
    pub(crate) fn handle_fault(&self, fault: Fault) -> StoreError {
        match fault {
            Fault::Other(error) => error,
            Fault::Damage(cause) => match self.machine.set_aside(self.name).at(&self.path()) {
                Ok(aside) => StoreError::Damaged { aside, cause },
                Err(error) => error,
            },
        }
    }
}

fn is_from_newer_version(cause: &(dyn Error + 'static)) -> bool {
    matches!(cause.downcast_ref(), Some(LedgerError::Record(RecordError::Version(_))))
}

/// Remembers a disk failure. A read past the end is not one: it means a truncated file.
fn track<T>(disk_failed: &AtomicBool, outcome: io::Result<T>) -> io::Result<T> {
    outcome.inspect_err(|error| {
        disk_failed.fetch_or(error.kind() != ErrorKind::UnexpectedEof, Ordering::Relaxed);
    })
}

#[derive(Debug)]
struct Backend {
    file: Box<dyn File>,
    disk_failed: Arc<AtomicBool>,
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(track(&self.disk_failed, self.file.size())?)
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> Result<(), BackendError> {
        Ok(track(&self.disk_failed, self.file.read(at, bytes))?)
    }

    fn write(&self, at: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(track(&self.disk_failed, self.file.write(at, bytes))?)
    }

    fn set_len(&self, size: u64) -> Result<(), BackendError> {
        Ok(track(&self.disk_failed, self.file.resize(size))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(track(&self.disk_failed, self.file.sync())?)
    }
}
