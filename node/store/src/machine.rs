//! The clock and the folder that a store works with. The simulator brings its own.

use std::fmt::Debug;
use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use umbra_ledger::Time;

use crate::{Clock, files};

/// A wall clock, and one folder of a disk.
pub trait Machine: Debug + Send + Sync {
    /// The wall clock.
    fn now(&self) -> Time;
    /// What messages call a file.
    fn path(&self, name: &str) -> PathBuf;
    /// Whether there is such a file.
    fn exists(&self, name: &str) -> bool;
    /// Opens a file, and makes it if it is missing.
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Renames a file in one step, which outlives a loss of power.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Keeps other processes out, until the result is dropped.
    fn lock(&self, name: &str) -> io::Result<Box<dyn Send>>;
}

/// An open file. Only what has been synced is sure to outlive a loss of power.
#[expect(missing_docs, reason = "the names say it")]
pub trait File: Debug + Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()>;
    fn resize(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

impl dyn Machine {
    /// A whole file. A missing one is empty.
    pub(crate) fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        if !self.exists(name) {
            return Ok(Vec::new());
        }
        let file = self.open(name)?;
        let mut bytes = vec![0; file.size()? as usize];
        file.read(0, &mut bytes).map(|()| bytes)
    }

    /// Writes what is to replace `name`, and gives the name to rename it from. The caller holds a lock.
    pub(crate) fn draft(&self, name: &str, bytes: &[u8]) -> io::Result<String> {
        let draft = format!("{name}.new");
        let file = self.open(&draft)?;
        file.resize(0)?;
        file.write(0, bytes)?;
        file.sync().map(|()| draft)
    }

    /// Moves a damaged file out of the way, under a name that no earlier one has.
    pub(crate) fn set_aside(&self, name: &str) -> io::Result<PathBuf> {
        let mut names = (1..).map(|number| format!("{name}.damaged-{number}"));
        let aside = names.find(|it| !self.exists(it)).unwrap_or_default();
        self.rename(name, &aside).map(|()| self.path(&aside))
    }

    pub(crate) fn first_set_aside(&self, name: &str) -> Option<PathBuf> {
        Some(format!("{name}.damaged-1")).filter(|it| self.exists(it)).map(|it| self.path(&it))
    }
}

/// A folder of this machine's.
#[derive(Debug)]
pub(crate) struct Folder(pub(crate) PathBuf, pub(crate) Clock);

impl Machine for Folder {
    fn now(&self) -> Time {
        self.1.now()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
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
