//! A redb file, and telling a damaged one from a disk that is failing.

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

/// Enough for the pages that are being added to. The kernel caches the rest.
const CACHE: usize = 4 << 20;

/// The caller sees to it that the file is open only once at a time.
#[derive(Debug)]
pub(crate) struct DatabaseFile {
    machine: Arc<dyn Machine>,
    name: &'static str,
    /// Makes the tables of a new one.
    prepare: fn(&WriteTransaction) -> Fallible<()>,
    /// Whether every page has been found to match its checksum, which redb does not look at by itself.
    is_checked: AtomicBool,
    /// Whether the disk has failed since the file was last opened.
    has_failed: Arc<AtomicBool>,
}

/// Why work on a database failed.
pub(crate) enum Fault {
    /// The disk gave all that it was asked for, and that made no sense.
    Damage(String),
    Other(StoreError),
}

impl DatabaseFile {
    pub(crate) fn new(
        machine: Arc<dyn Machine>,
        name: &'static str,
        prepare: fn(&WriteTransaction) -> Fallible<()>,
    ) -> Self {
        Self { machine, name, prepare, is_checked: false.into(), has_failed: Arc::default() }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.machine.path(self.name)
    }

    /// Opens it for writing. A new one appears only once it has its tables.
    pub(crate) fn open(&self) -> Fallible<Database> {
        self.has_failed.store(false, Ordering::Relaxed);
        if self.machine.exists(self.name) {
            return self.checked(Builder::create_with_backend);
        }
        let draft = note(&self.has_failed, self.machine.draft(self.name, b""))?;
        let database =
            Database::builder().set_cache_size(CACHE).create_with_backend(self.backend(&draft)?)?;
        let transaction = database.begin_write()?;
        (self.prepare)(&transaction)?;
        transaction.commit()?;
        note(&self.has_failed, self.machine.rename(&draft, self.name))?;
        Ok(database)
    }

    /// Fails if a writer was killed. Opening it for writing repairs that.
    pub(crate) fn open_read_only(&self) -> Fallible<ReadOnlyDatabase> {
        self.has_failed.store(false, Ordering::Relaxed);
        self.checked(Builder::open_read_only_with_backend)
    }

    fn checked<T>(
        &self,
        open: fn(&Builder, Backend) -> Result<T, redb::DatabaseError>,
    ) -> Fallible<T> {
        let backend = self.backend(self.name)?;
        if backend.len()? == 0 {
            return Err("it is empty".into());
        }
        let check = !self.is_checked.load(Ordering::Relaxed);
        let database = open(
            Database::builder().set_cache_size(CACHE).set_check_integrity_on_open(check),
            backend,
        )?;
        self.is_checked.store(true, Ordering::Relaxed);
        Ok(database)
    }

    fn backend(&self, name: &str) -> io::Result<Backend> {
        let file = note(&self.has_failed, self.machine.open(name))?;
        Ok(Backend { file, has_failed: self.has_failed.clone() })
    }

    /// Does `work`, which may fail for no other reason than the file.
    pub(crate) fn attempt<T>(&self, work: impl FnOnce() -> Fallible<T>) -> Result<T, Fault> {
        // redb may panic on a page that has rotted since it was checked.
        let outcome = catch_unwind(AssertUnwindSafe(work));
        outcome.unwrap_or_else(|_| Err("a page of it makes no sense".into())).map_err(|cause| {
            match self.has_failed.load(Ordering::Relaxed) || is_of_a_later_version(&*cause) {
                true => Fault::Other(StoreError::File { path: self.path(), cause }),
                false => Fault::Damage(cause.to_string()),
            }
        })
    }

    /// Sets the file aside if it is damaged, so that the next opening makes a new one. It must be closed.
    pub(crate) fn deal_with(&self, fault: Fault) -> StoreError {
        match fault {
            Fault::Other(error) => error,
            Fault::Damage(cause) => match self.machine.set_aside(self.name).at(&self.path()) {
                Ok(aside) => StoreError::Damaged { aside, cause },
                Err(error) => error,
            },
        }
    }
}

fn is_of_a_later_version(cause: &(dyn Error + 'static)) -> bool {
    matches!(cause.downcast_ref(), Some(LedgerError::Record(RecordError::Version(_))))
}

/// A read past the end is the file's fault, and not the disk's.
fn note<T>(has_failed: &AtomicBool, outcome: io::Result<T>) -> io::Result<T> {
    outcome.inspect_err(|error| {
        has_failed.fetch_or(error.kind() != ErrorKind::UnexpectedEof, Ordering::Relaxed);
    })
}

#[derive(Debug)]
struct Backend {
    file: Box<dyn File>,
    has_failed: Arc<AtomicBool>,
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(note(&self.has_failed, self.file.size())?)
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> Result<(), BackendError> {
        Ok(note(&self.has_failed, self.file.read(at, bytes))?)
    }

    fn write(&self, at: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(note(&self.has_failed, self.file.write(at, bytes))?)
    }

    fn set_len(&self, size: u64) -> Result<(), BackendError> {
        Ok(note(&self.has_failed, self.file.resize(size))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(note(&self.has_failed, self.file.sync())?)
    }
}
