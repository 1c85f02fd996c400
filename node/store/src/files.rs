//! Files that only their owner can read, and that are written atomically.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use tempfile::NamedTempFile;
use zeroize::Zeroizing;

use crate::{AtPath, Fallible, StoreError};

const SEED_HEADER: &[u8] = b"umbra-key-1\n";

/// Creates a folder and any missing parents, accessible only to this user.
pub fn create_folder(path: &Path) -> Result<(), StoreError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

/// Replaces a file atomically.
pub fn write(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    write_temporary(path, bytes).at(path)?.persist(path).at(path)?;
    sync_folder(path).at(path)
}

/// A file's bytes, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).at(path),
    }
}

/// Removes a file, or a folder and its contents. A missing path is not an error.
pub fn remove(path: &Path) -> Result<(), StoreError> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    match if is_folder { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.at(path),
    }
}

/// Reads a file, creating it if it is missing. Racing processes all get the winner's bytes.
pub fn read_or_create(
    path: &Path,
    make: impl FnOnce() -> Fallible<Vec<u8>>,
) -> Result<Zeroizing<Vec<u8>>, StoreError> {
    if !path.exists() {
        let bytes = Zeroizing::new(make().at(path)?);
        match write_temporary(path, &bytes).at(path)?.persist_noclobber(path) {
            Err(lost) if lost.error.kind() == ErrorKind::AlreadyExists => {}
            persisted => drop(persisted.at(path)?),
        }
        sync_folder(path).at(path)?;
    }
    std::fs::read(path).map(Zeroizing::new).at(path)
}

/// Reads the seed of a key, generating it on first use.
pub fn seed(path: &Path) -> Result<Zeroizing<[u8; 32]>, StoreError> {
    let stored =
        read_or_create(path, || Ok([SEED_HEADER, &umbra_ledger::random::<32>()].concat()))?;
    let seed = stored.strip_prefix(SEED_HEADER).and_then(|seed| seed.try_into().ok());
    seed.map(Zeroizing::new).ok_or("it is not an umbra key; restore it from a backup").at(path)
}

/// Waits for an exclusive lock on `path`, which lasts until the returned file is dropped.
pub fn lock(path: &Path) -> Result<File, StoreError> {
    let file = open(path)?;
    file.lock().at(path)?;
    Ok(file)
}

/// Opens a file for appending, creating it if it is missing.
pub fn open(path: &Path) -> Result<File, StoreError> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path).at(path)
}

fn write_temporary(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_prefix_in(".draft-", folder_of(path))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
