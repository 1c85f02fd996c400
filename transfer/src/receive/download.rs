//! Downloading files from a sandbox into the scratch folder.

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
/// Bounds the headers of one archive entry, which the tar crate holds in memory.
const MAX_HEADERS: u64 = 1 << 20;

/// A downloaded file that is still in the scratch folder.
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
    /// Downloads will be staged in the empty `folder`.
    pub(super) fn new(transfer: &'a Transfer<'a>, listing: &'a Listing, folder: PathBuf) -> Self {
        Self { transfer, listing, folder, files: BTreeMap::new() }
    }

    /// Downloads the files among `paths` that are not staged yet. Unreadable ones are skipped.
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

/// Downloads files of the sandbox's folder `from` into `scratch`. `wanted` maps each path to a key, which
/// is returned with the staged file.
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
    // Containers leave files that only root can read, so missing files are tried again under sudo.
    for as_root in [false, true] {
        let names = nul_terminated(wanted.keys());
        let script = Script { source: FILES, args: &[OsStr::new(from)], as_root };
        let unpacked = script.run_with_input(transfer.sandbox, &names, |from| {
            unpack(from, |name, mode, data| {
                if let Some(key) = wanted.remove(name) {
                    let file = folder.join(fetched.len().to_string());
                    let data = ProgressReader(data, transfer.progress);
                    fetched.push((key, stage(data, mode, file)?));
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

/// Calls `on_file` with the name, mode and data of each regular file in a tar archive.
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

/// Writes a stream to the new `file`. Only the read and execute bits of `mode` are used.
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

/// A reader that fails once `remaining` reaches zero. Unlike with `Take`, the limit can be reset while the
/// tar crate owns the reader.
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
