//! The data file, which holds the contents of all of a sandbox's snapshots.
//!
//! Contents are only ever appended. The space of those that no snapshot uses any more is returned by
//! punching holes, so an extent never moves.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::entry::Extent;

/// Extents start on a block, so that a file system with reflinks can share them and not copy them.
const BLOCK: u64 = 4096;
const CHUNK: u64 = 256 << 10;
/// A file with more extents than this has its remaining holes stored as zeros.
const MAX_EXTENTS: usize = 50_000;

/// What identifies a file's contents without reading them. No program can set a file's ctime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Version {
    pub(super) inode: u64,
    size: u64,
    /// The ctime, in seconds and nanoseconds.
    pub(super) changed: (i64, i64),
}

impl Version {
    pub(super) fn of(found: &std::fs::Metadata) -> Self {
        Self { inode: found.ino(), size: found.len(), changed: (found.ctime(), found.ctime_nsec()) }
    }
}

/// The sandbox's files whose contents are in the data file already, by inode.
pub(super) type Index = HashMap<u64, (Version, Vec<Extent>)>;

/// How many more bytes may be written to the sandbox's disk.
#[derive(Debug)]
pub(super) struct Room(pub(super) u64);

impl Room {
    pub(super) fn take(&mut self, bytes: u64) -> io::Result<()> {
        let blocks = bytes.checked_next_multiple_of(BLOCK);
        let left = blocks.and_then(|blocks| self.0.checked_sub(blocks));
        self.0 = left.ok_or(io::ErrorKind::StorageFull)?;
        Ok(())
    }
}

/// The length of each extent that a snapshot uses, by its place in the data file.
#[derive(Debug, Default)]
pub(super) struct InUse(BTreeMap<u64, u64>);

impl InUse {
    pub(super) fn add(&mut self, extents: &[Extent]) {
        self.0.extend(extents.iter().map(|extent| (extent.stored_at, extent.length)));
    }

    pub(super) fn has_all(&self, extents: &[Extent]) -> bool {
        extents.iter().all(|extent| self.0.contains_key(&extent.stored_at))
    }

    /// The bytes that are stored at `start` or later.
    pub(super) fn bytes_from(&self, start: u64) -> u64 {
        self.0.range(start..).map(|(_, length)| length).sum()
    }
}

#[derive(Debug)]
pub(super) struct DataFile {
    file: File,
    /// Where the next extent goes.
    pub(super) end: u64,
}

impl DataFile {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        Ok(Self { end: file.metadata()?.len().next_multiple_of(BLOCK), file })
    }

    /// Appends the first `size` bytes of `source`, without its holes.
    pub(super) fn append(
        &mut self,
        mut source: &File,
        size: u64,
        room: &mut Room,
    ) -> io::Result<Vec<Extent>> {
        let mut extents = Vec::new();
        let mut position = 0;
        while position < size {
            let found = seek(source, rustix::fs::SeekFrom::Data(position))
                .and_then(|start| Ok((start, seek(source, rustix::fs::SeekFrom::Hole(start))?)));
            let (offset, hole) = match found {
                Ok((start, _)) if start >= size => break,
                Err(Errno::NXIO) => break,
                found => found?,
            };
            position =
                if extents.len() < MAX_EXTENTS { hole.clamp(offset + 1, size) } else { size };
            room.take(position - offset)?;
            source.seek(SeekFrom::Start(offset))?;
            self.file.seek(SeekFrom::Start(self.end))?;
            let length = io::copy(&mut source.take(position - offset), &mut self.file)?;
            extents.extend((length > 0).then_some(Extent { offset, length, stored_at: self.end }));
            self.end += length.next_multiple_of(BLOCK);
        }
        Ok(extents)
    }

    /// Whether `extents` hold exactly the first `size` bytes of `source`. A file with holes never matches.
    pub(super) fn holds(&self, extents: &[Extent], source: &File, size: u64) -> io::Result<bool> {
        let &[Extent { offset: 0, length, stored_at }] = extents else { return Ok(false) };
        if length != size {
            return Ok(false);
        }
        let mut stored = vec![0; size.min(CHUNK) as usize];
        let mut current = stored.clone();
        for offset in (0..size).step_by(CHUNK as usize) {
            let length = (size - offset).min(CHUNK) as usize;
            self.file.read_exact_at(&mut stored[..length], stored_at + offset)?;
            // The sandbox may have truncated the file in the meantime.
            let read = source.read_exact_at(&mut current[..length], offset);
            if read.is_err() || stored[..length] != current[..length] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn copy_to(&self, extent: Extent, to: &mut impl Write) -> io::Result<()> {
        (&self.file).seek(SeekFrom::Start(extent.stored_at))?;
        copy_exactly(&self.file, extent.length, to)
    }

    /// Frees everything from `start` on that is not `in_use`.
    pub(super) fn free_unused(&mut self, start: u64, in_use: &InUse) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        self.end = start;
        for (stored_at, length) in in_use.0.range(start..) {
            if *stored_at > self.end {
                fallocate(&self.file, punch, self.end, stored_at - self.end)?;
            }
            self.end = stored_at + length.next_multiple_of(BLOCK);
        }
        self.file.set_len(self.end)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}

pub(super) fn copy_exactly(from: impl Read, length: u64, to: &mut impl Write) -> io::Result<()> {
    match io::copy(&mut from.take(length), to)? == length {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
