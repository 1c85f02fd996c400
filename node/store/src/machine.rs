//! The clock and the disk that a store uses, as a trait so that the simulator can replace them.

use std::fmt::Debug;
use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use umbra_ledger::Time;

use crate::{Clock, files};

/// A wall clock and one folder on a disk.
pub trait Machine: Debug + Send + Sync {
    /// The wall-clock time.
    fn now(&self) -> Time;
    /// The file's path, for messages.
    fn path(&self, name: &str) -> PathBuf;
    /// Whether the file exists.
    fn exists(&self, name: &str) -> bool;
    /// Opens a file, creating it if it is missing.
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Renames a file atomically and durably.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Takes a lock that excludes other processes until the result is dropped.
    fn lock(&self, name: &str) -> io::Result<Box<dyn Send>>;
}

/// An open file. Only data that has been synced is sure to survive a power loss.
#[expect(missing_docs, reason = "the names say it")]
pub trait File: Debug + Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()>;
    fn resize(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

impl dyn Machine {
    /// Reads a whole file. A missing file reads as empty.
    pub(crate) fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        if !self.exists(name) {
            return Ok(Vec::new());
        }
        let file = self.open(name)?;
        let mut bytes = vec![0; file.size()? as usize];
        file.read(0, &mut bytes).map(|()| bytes)
    }

    /// Writes a temporary file to rename to `name`, and returns its name. The caller holds a lock.
    pub(crate) fn draft(&self, name: &str, bytes: &[u8]) -> io::Result<String> {
        let draft = format!("{name}.new");
        let file = self.open(&draft)?;
        file.resize(0)?;
        file.write(0, bytes)?;
        file.sync().map(|()| draft)
    }

    /// Renames a damaged file to the first unused `NAME.damaged-N`.
    pub(crate) fn set_aside(&self, name: &str) -> io::Result<PathBuf> {
        let mut names = (1..).map(|number| format!("{name}.damaged-{number}"));
        let aside = names.find(|it| !self.exists(it)).unwrap_or_default();
        self.rename(name, &aside).map(|()| self.path(&aside))
    }

    pub(crate) fn first_set_aside(&self, name: &str) -> Option<PathBuf> {
        Some(format!("{name}.damaged-1")).filter(|it| self.exists(it)).map(|it| self.path(&it))
    }
}

/// The [`Machine`] that uses the real file system.
#[derive(Debug)]
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    pub(crate) clock: Clock,
}

impl Machine for Folder {
    fn now(&self) -> Time {
        self.clock.now()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    fn exists(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        Ok(Box::new(options.read(true).write(true).create(true).mode(0o600).open(self.path(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        std::fs::rename(self.path(from), self.path(to))?;
        files::sync_folder(&self.path(to))
    }

    fn lock(&self, name: &str) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(files::lock(&self.path(name)).map_err(io::Error::other)?))
    }
}

impl File for std::fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(bytes, at)
    }

    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, at)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
