//! Fetching files from a sandbox into the scratch folder.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::OpenOptions;
use std::io::{self, BufRead, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bstr::BString;

use super::listing::{Kind, Listing};
use crate::content::{Content, copy_hashed, is_executable};
use crate::disk::{check_free_space, free_space};
use crate::error::IoContext;
use crate::paths::{nul_terminated, to_path};
use crate::sandbox::{ProgressReader, Script};
use crate::{Error, Result, Transfer};

const FILES: &str = include_str!("../../inside/files.sh");
/// The most that an entry's headers may take. The tar crate holds them in memory.
const MAX_HEADERS: u64 = 1 << 20;

/// A file that has come, and is not yet in its place.
#[derive(Debug, Clone)]
pub(super) struct Staged {
    pub(super) file: PathBuf,
    pub(super) content: Content,
}

pub(super) struct Downloads<'a> {
    transfer: &'a Transfer<'a>,
    listing: &'a Listing,
    folder: PathBuf,
    pub(super) files: BTreeMap<BString, Staged>,
}

impl<'a> Downloads<'a> {
    /// They are staged in the empty `folder`.
    pub(super) fn new(transfer: &'a Transfer<'a>, listing: &'a Listing, folder: PathBuf) -> Self {
        Self { transfer, listing, folder, files: BTreeMap::new() }
    }

    /// Fetches those of `paths` that are files and have not come yet. One that the sandbox no longer
    /// has is left out.
    pub(super) fn fetch<'b>(&mut self, paths: impl Iterator<Item = &'b BString>) -> Result<()> {
        let mut wanted = BTreeMap::new();
        let mut bytes = 0_u64;
        for path in paths.filter(|path| !self.files.contains_key(*path)) {
            if let Some(Kind::File { size, .. }) = self.listing.entries.get(path) {
                let remote = self.listing.remote_names.get(path).unwrap_or(path);
                wanted.insert(remote.clone(), path.clone());
                bytes = bytes.saturating_add(*size);
            }
        }
        check_free_space(&self.folder, bytes)?;
        self.transfer.progress.expect(bytes);
        let from = to_path(&self.listing.folder);
        self.files.extend(fetch_files(self.transfer, from, wanted, &self.folder)?);
        Ok(())
    }
}

/// Fetches files of the sandbox's folder `from` into `scratch`. `wanted` has a key for the result by
/// each one's path.
pub(super) fn fetch_files<K>(
    transfer: &Transfer<'_>,
    from: &Path,
    mut wanted: BTreeMap<BString, K>,
    scratch: &Path,
) -> Result<Vec<(K, Staged)>> {
    let mut fetched = Vec::new();
    if wanted.is_empty() {
        return Ok(fetched);
    }
    let folder = tempfile::tempdir_in(scratch).writing(scratch)?.keep();
    // Containers leave files that only root can read.
    for as_root in [false, true] {
        let names = nul_terminated(wanted.keys());
        let script = Script { source: FILES, arguments: &[OsStr::new(from)], as_root };
        let unpacked = script.run_with_input(transfer.sandbox, &names, |from| {
            unpack(from, |name, mode, data| {
                if let Some(key) = wanted.remove(name) {
                    let file = folder.join(fetched.len().to_string());
                    fetched
                        .push((key, stage(ProgressReader(data, transfer.progress), mode, file)?));
                }
                Ok(())
            })
        });
        match unpacked {
            Err(Error::Sandbox(_)) if as_root => {}
            unpacked => unpacked?,
        }
        if wanted.is_empty() {
            break;
        }
    }
    Ok(fetched)
}

/// Gives `take` the name, mode and data of each ordinary file in an archive.
fn unpack(
    from: &mut dyn BufRead,
    mut on_file: impl FnMut(&BString, u32, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let remaining = Cell::new(MAX_HEADERS);
    let mut archive = tar::Archive::new(LimitedReader { inner: from, remaining: &remaining });
    let to_error = |error: io::Error| match remaining.get() {
        0 => Error::InvalidResponse("a header that is larger than 1 MiB"),
        _ => Error::Connection(error),
    };
    for entry in archive.entries().map_err(to_error)? {
        let mut entry = entry.map_err(to_error)?;
        let size = entry.size();
        remaining.set(size.saturating_add(MAX_HEADERS));
        if entry.header().entry_type().is_file() {
            let name = entry.path_bytes().into_owned().into();
            let mode = entry.header().mode().map_err(to_error)?;
            let mut data = entry.by_ref().take(size);
            on_file(&name, mode, &mut data)?;
            if data.limit() == size && size > 0 {
                return Err(Error::InvalidResponse("a file that was not asked for"));
            } else if data.limit() > 0 {
                return Err(crate::sandbox::unexpected_eof());
            }
        }
        remaining.set(MAX_HEADERS);
    }
    Ok(())
}

/// Writes a stream to the new file `file`. Of `mode`, only who may read it and whether it runs count.
pub(super) fn stage(from: impl Read, mode: u32, file: PathBuf) -> Result<Staged> {
    let mode = if is_executable(mode) { 0o755 } else { 0o644 } & (mode | 0o700);
    let to =
        OpenOptions::new().write(true).create_new(true).mode(mode).open(&file).writing(&file)?;
    let mut from = from.take(free_space(&file).saturating_add(1));
    let hash = copy_hashed(&mut from, &to).writing(&file)?;
    if from.limit() == 0 {
        return Err(Error::DiskFull(file));
    }
    let mode = to.metadata().reading(&file)?.mode() & 0o777;
    Ok(Staged { file, content: Content::File { hash, mode } })
}

/// A reader that fails once it has given as much as it is allowed to.
struct LimitedReader<'a, R> {
    inner: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.remaining.set(self.remaining.get().saturating_sub(count as u64));
        if self.remaining.get() == 0 { Err(io::ErrorKind::InvalidData.into()) } else { Ok(count) }
    }
}
