//! Snapshots of a sandbox's files. They are on the sandbox's own disk, so they count against its
//! limit, in a folder that is not mounted into it.
//!
//! ```text
//! snapshots/data              the files' contents, each version once
//! snapshots/index             which of the sandbox's current files are in `data`
//! snapshots/list/NAME/        one snapshot: `info`, and its `entries`
//! snapshots/draft/            work in progress
//! restored/                   files that replace the sandbox's at its next start
//! ```

mod attributes;
mod build;
mod data;
mod entry;
mod scan;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use attributes::Attributes;
use build::Builder;
use data::{DataFile, InUse, Index, Room, copy_exactly};
use entry::{Entry, damaged};
use rustix::time::{ClockId, clock_gettime};
use scan::{Found, Scan};
use serde::{Deserialize, Serialize};
use umbra_ledger::{Time, cbor};
use umbra_rules::Name;

use crate::disk::Disk;
use crate::failure::Context;
use crate::ids::IdRange;
use crate::{SandboxError, Spec, userns};

/// The folders of a disk that hold the sandbox's files: the overlay's upper layer, and Docker's.
const PARTS: [&CStr; 2] = [c"upper", c"docker"];
const HEADER: &[u8] = b"umbra-snapshot-1\n";
const RESTORED: &str = "restored";
/// How often the files of a sandbox that cannot be paused are scanned, while they keep changing.
const MAX_PASSES: usize = 4;
const BUFFER: usize = 256 << 10;

/// A snapshot's description.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its name.
    pub name: Name,
    /// When it was taken.
    pub time: Time,
    /// The size of its files.
    pub bytes: u64,
    /// How many of those bytes it had to copy, because no earlier snapshot had them.
    pub copied: u64,
}

/// The snapshots of one sandbox. The methods block, and must not run concurrently for one sandbox.
#[derive(Debug)]
pub struct Snapshots {
    /// The top of the disk. Holding it keeps the disk mounted.
    disk: File,
    ids: IdRange,
    storage: Disk,
}

fn attributes_in(part: &[u8], ids: IdRange) -> Attributes {
    let prefix = if userns::is_rootless() { "user.overlay." } else { "trusted.overlay." };
    Attributes { ids, overlay: (part == PARTS[0].to_bytes()).then_some(prefix) }
}

/// Moves the files that a restore has prepared into place. The sandbox's overlay must not be mounted.
/// If this is interrupted, the next call finishes it.
pub(crate) fn finish_restore(disk: &Path) -> io::Result<()> {
    let restored = disk.join(RESTORED);
    if restored.exists() {
        remove_tree(&disk.join("work"))?;
        let parts = PARTS.map(|part| OsStr::from_bytes(part.to_bytes()));
        for part in parts.into_iter().filter(|part| restored.join(part).exists()) {
            remove_tree(&disk.join(part))?;
            fs::rename(restored.join(part), disk.join(part))?;
        }
    }
    remove_tree(&restored)
}

fn remove_tree(path: &Path) -> io::Result<()> {
    if path.exists() { fs::remove_dir_all(path) } else { Ok(()) }
}

fn failure(action: &'static str) -> impl Fn(io::Error) -> SandboxError {
    move |error| match error.kind() {
        ErrorKind::StorageFull => SandboxError::NoRoom(action),
        _ => SandboxError::Failed { action, cause: error.to_string() },
    }
}

impl Snapshots {
    /// Opens the snapshots of a sandbox that has been started at least once. It need not be running.
    pub fn open(spec: &Spec) -> Result<Self, SandboxError> {
        let storage = Disk::find(spec)?;
        let disk = storage.open().context("open the sandbox's disk")?;
        Ok(Self { disk, ids: IdRange::of(&spec.folder)?, storage })
    }

    fn path(&self, below: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{below}", self.disk.as_raw_fd()).into()
    }

    fn folder_of(&self, name: &Name) -> PathBuf {
        self.path("snapshots/list").join(name.as_str())
    }

    /// Every snapshot, oldest first.
    pub fn list(&self) -> Result<Vec<Snapshot>, SandboxError> {
        let folders = fs::read_dir(self.path("snapshots/list")).into_iter().flatten();
        let read = |folder: io::Result<fs::DirEntry>| {
            cbor::decode(&fs::read(folder?.path().join("info"))?).map_err(|_| damaged())
        };
        let mut all: Vec<Snapshot> =
            folders.map(read).collect::<io::Result<_>>().context("list the snapshots")?;
        all.sort_by_key(|snapshot| snapshot.time);
        Ok(all)
    }

    /// Takes a snapshot, which replaces any other of that name.
    ///
    /// Most files are copied while the sandbox runs. `pause` then stops it, until its result is dropped,
    /// for a second pass that copies what has changed. It returns `None` if the sandbox cannot be paused.
    pub fn take<P>(
        &self,
        name: &Name,
        time: Time,
        pause: impl FnOnce() -> Option<P>,
    ) -> Result<Snapshot, SandboxError> {
        let mut room = self.room()?;
        let take = || {
            let draft = self.new_draft()?;
            let mut data = DataFile::open(&self.path("snapshots/data"))?;
            let start = data.end;
            let found = self.scan_until_consistent(&draft, &mut data, &mut room, pause);
            let none = InUse::default();
            data.free_unused(start, found.as_ref().map_or(&none, |found| &found.in_use))?;
            let Found { index, in_use, .. } = found?;
            let bytes = in_use.bytes_from(0);
            let snapshot =
                Snapshot { name: name.clone(), time, bytes, copied: in_use.bytes_from(start) };
            data.sync()?;
            fs::write(draft.join("info"), cbor::encode(&snapshot))?;
            for file in ["info", "entries"] {
                File::open(draft.join(file))?.sync_all()?;
            }
            let folder = self.folder_of(name);
            let is_replacing = folder.exists();
            remove_tree(&folder)?;
            fs::rename(draft, folder)?;
            self.save_index(&index)?;
            is_replacing.then(|| self.free_unused()).transpose().map(|_| snapshot)
        };
        take().map_err(failure("take the snapshot"))
    }

    fn scan_until_consistent<P>(
        &self,
        draft: &Path,
        data: &mut DataFile,
        room: &mut Room,
        pause: impl FnOnce() -> Option<P>,
    ) -> io::Result<Found> {
        let mut scan = |known: &Index, settled| {
            let end = data.end;
            let file = File::create(draft.join("entries"))?;
            let mut entries = BufWriter::new(zstd::Encoder::new(file, 1)?);
            entries.write_all(HEADER)?;
            let found = Found::default();
            let mut scan =
                Scan { data: &mut *data, room: &mut *room, known, settled, entries, found };
            for part in PARTS {
                scan.add_tree(self.disk.as_fd(), part, attributes_in(part.to_bytes(), self.ids))?;
            }
            let Scan { mut entries, found, .. } = scan;
            Entry::write_end(&mut entries)?;
            entries.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
            io::Result::Ok((found, data.end > end))
        };
        let settled = self.flush()?;
        let (mut found, mut has_changed) = scan(&self.load_index(), settled)?;
        if let Some(_paused) = pause() {
            return Ok(scan(&found.index, settled)?.0);
        }
        for _ in 1..MAX_PASSES {
            if has_changed {
                (found, has_changed) = scan(&found.index, self.flush()?)?;
            }
        }
        Ok(found)
    }

    /// Flushes the disk, and returns the time before that by the clock that dates files.
    fn flush(&self) -> io::Result<(i64, i64)> {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        rustix::fs::syncfs(&self.disk)?;
        Ok((now.tv_sec, now.tv_nsec))
    }

    /// Deletes a snapshot, and frees the contents that only it had.
    pub fn delete(&self, name: &Name) -> Result<(), SandboxError> {
        let delete = || {
            let draft = self.path("snapshots/draft");
            remove_tree(&draft)?;
            fs::rename(self.folder_of(name), &draft)?;
            remove_tree(&draft)?;
            self.free_unused()
        };
        delete().context("delete the snapshot")
    }

    fn free_unused(&self) -> io::Result<()> {
        let mut in_use = InUse::default();
        for folder in fs::read_dir(self.path("snapshots/list"))? {
            for_each_entry(read_entries(&folder?.path())?, |entry, _| {
                in_use.add(entry.extents());
                Ok(())
            })?;
        }
        let mut index = self.load_index();
        index.retain(|_, (_, extents)| in_use.has_all(extents));
        // The old index names contents that are about to be freed. On a full disk, the new one fits
        // only afterwards.
        fs::write(self.path("snapshots/index"), "")?;
        rustix::fs::syncfs(&self.disk)?;
        DataFile::open(&self.path("snapshots/data"))?.free_unused(0, &in_use)?;
        self.save_index(&index)
    }

    /// Prepares a snapshot's files, to replace the sandbox's at its next start.
    pub fn restore(&self, name: &Name) -> Result<(), SandboxError> {
        let room = self.room()?;
        let restore = || {
            let data = DataFile::open(&self.path("snapshots/data"))?;
            let index = self.build(room, |builder| {
                for_each_entry(read_entries(&self.folder_of(name))?, |entry, _| {
                    builder.add(entry, |extent, file| data.copy_to(extent, file))
                })
            })?;
            rustix::fs::syncfs(&self.disk)?;
            self.save_index(&index)
        };
        restore().map_err(failure("restore the snapshot"))
    }

    /// Writes a snapshot for [`Self::import`]: its entries, each followed by its contents.
    pub fn export(&self, name: &Name, to: impl Write) -> Result<(), SandboxError> {
        let export = || {
            let data = DataFile::open(&self.path("snapshots/data"))?;
            let mut to = BufWriter::with_capacity(BUFFER, to);
            to.write_all(HEADER)?;
            for_each_entry(read_entries(&self.folder_of(name))?, |entry, _| {
                entry.write(&mut to)?;
                entry.extents().iter().try_for_each(|extent| data.copy_to(*extent, &mut to))
            })?;
            Entry::write_end(&mut to)?;
            to.flush()
        };
        export().context("send the snapshot")
    }

    /// Like [`Self::restore`], for a snapshot that another sandbox exports.
    pub fn import(&self, from: impl Read) -> Result<(), SandboxError> {
        let built = self.build(self.room()?, |builder| {
            for_each_entry(BufReader::with_capacity(BUFFER, from), |entry, from| {
                builder.add(entry, |extent, file| copy_exactly(&mut *from, extent.length, file))
            })
        });
        built.map(drop).map_err(failure("copy the snapshot"))
    }

    fn build(
        &self,
        room: Room,
        add_all: impl FnOnce(&mut Builder) -> io::Result<()>,
    ) -> io::Result<Index> {
        let draft = self.new_draft()?;
        let new_folder =
            |name| fs::create_dir(draft.join(name)).and_then(|()| File::open(draft.join(name)));
        let build = || {
            let mut builder = Builder::new(
                new_folder("tree")?.into(),
                new_folder("links")?.into(),
                self.ids,
                room,
            );
            add_all(&mut builder)?;
            let index = builder.finish()?;
            remove_tree(&self.path(RESTORED))?;
            fs::rename(draft.join("tree"), self.path(RESTORED)).map(|()| index)
        };
        let built = build();
        remove_tree(&draft).and(built)
    }

    fn room(&self) -> Result<Room, SandboxError> {
        self.storage.room(&self.path("")).map(Room).context("measure the sandbox's disk")
    }

    fn new_draft(&self) -> io::Result<PathBuf> {
        let draft = self.path("snapshots/draft");
        remove_tree(&draft)?;
        umbra_store::files::create_folder(&self.path("snapshots/list"))
            .map_err(io::Error::other)?;
        fs::create_dir(&draft).map(|()| draft)
    }

    /// The index only saves work, so one that cannot be read counts as empty.
    fn load_index(&self) -> Index {
        let bytes = File::open(self.path("snapshots/index")).and_then(zstd::decode_all);
        bytes.ok().and_then(|bytes| cbor::decode(&bytes).ok()).unwrap_or_default()
    }

    fn save_index(&self, index: &Index) -> io::Result<()> {
        let bytes = zstd::encode_all(cbor::encode(index).as_slice(), 1)?;
        umbra_store::files::write(&self.path("snapshots/index"), &bytes).map_err(io::Error::other)
    }
}

fn read_entries(snapshot: &Path) -> io::Result<impl Read + use<>> {
    Ok(BufReader::new(zstd::Decoder::new(File::open(snapshot.join("entries"))?)?))
}

fn for_each_entry<R: Read>(
    mut from: R,
    mut visit: impl FnMut(Entry, &mut R) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = [0; HEADER.len()];
    from.read_exact(&mut header)?;
    if header != HEADER {
        return Err(io::Error::other("the snapshot is damaged, or from a newer umbra"));
    }
    while let Some(entry) = Entry::read(&mut from)? {
        visit(entry, &mut from)?;
    }
    Ok(())
}
