//! Free space, private folders and scratch folders on the device's disks.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use walkdir::WalkDir;

use crate::error::IoContext;
use crate::{Error, Result};

/// A copy fails rather than leave less than this free on a disk.
const RESERVED_SPACE: u64 = 256 << 20;

/// A private temporary folder, locked while in use. If the process is killed, `Store::prune` finds the
/// folder unlocked and deletes it.
pub(crate) struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    pub(crate) fn new_in(parent: &Path) -> Result<Self> {
        create_private_folder(parent)?;
        let folder = TempDir::new_in(parent).writing(parent)?;
        Ok(Self { _lock: lock(folder.path())?, folder })
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn new_folder(&self) -> Result<PathBuf> {
        Ok(TempDir::new_in(self.path()).writing(self.path())?.keep())
    }
}

/// Waits for an exclusive lock on `folder`, which is held until the file is dropped.
pub(crate) fn lock(folder: &Path) -> Result<File> {
    let file = File::open(folder).reading(folder)?;
    file.lock().context("lock", folder).map(|()| file)
}

pub(crate) fn create_private_folder(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).writing(folder)
}

/// Writes a file, creating any missing parent folders.
pub(crate) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all);
    created.and_then(|()| fs::write(path, contents)).writing(path)
}

/// The size in bytes of a file, or of a folder and its contents.
pub(crate) fn size_of_tree(path: &Path) -> u64 {
    let entries = WalkDir::new(path).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len()).sum()
}

/// How many more bytes a copy may write to the disk that holds `path`, which need not exist.
pub(crate) fn free_space(path: &Path) -> u64 {
    let disk = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    // Some network file systems report no size at all.
    let disk = disk.filter(|disk| disk.f_blocks > 0);
    disk.map_or(u64::MAX / 2, |disk| (disk.f_bavail * disk.f_frsize).saturating_sub(RESERVED_SPACE))
}

pub(crate) fn check_free_space(path: &Path, bytes: u64) -> Result<()> {
    if bytes <= free_space(path) { Ok(()) } else { Err(Error::DiskFull(path.to_owned())) }
}
