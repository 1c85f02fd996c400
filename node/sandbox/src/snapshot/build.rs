//! Building a tree of files from a snapshot's entries.
//!
//! The entries of an import come from a member's device, which a shared host does not trust. So each
//! is created exclusively, relative to its folder's descriptor, and with an owner in the sandbox's range.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, chmodat, chownat, fchmod,
    fchown, futimens, linkat, mkdirat, mknodat, openat, symlinkat, utimensat,
};

use super::attributes::Attributes;
use super::data::{Index, Room, Version};
use super::entry::{Entry, Extent, Kind, MAX_DEPTH, MAX_ENTRIES, damaged};
use super::{PARTS, attributes_in};
use crate::ids::IdRange;

pub(super) struct Builder {
    root: OwnedFd,
    /// A folder with one name of each file that has several. Its other names are linked from there.
    links: OwnedFd,
    attributes: Attributes,
    room: Room,
    /// The folders that contain the next entry. Their metadata is set once they are complete.
    folders: Vec<(OwnedFd, Entry)>,
    count: u64,
    index: Index,
}

impl Builder {
    pub(super) fn new(root: OwnedFd, links: OwnedFd, ids: IdRange, room: Room) -> Self {
        let attributes = Attributes { ids, overlay: None };
        Self { root, links, attributes, room, folders: Vec::new(), count: 0, index: Index::new() }
    }

    /// Creates one entry. `fill` writes the bytes of one extent.
    pub(super) fn add(
        &mut self,
        entry: Entry,
        mut fill: impl FnMut(Extent, &mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let name = entry.name.as_slice();
        // A part is mounted into the sandbox, so a link in its place would expose the machine's files.
        let is_part = entry.kind == Kind::Folder && PARTS.iter().any(|it| it.to_bytes() == name);
        self.count += 1;
        if entry.depth > self.folders.len().min(MAX_DEPTH)
            || self.count > MAX_ENTRIES
            || name.contains(&b'/')
            || (entry.depth == 0 && !is_part)
        {
            return Err(damaged());
        }
        self.close_folders(entry.depth)?;
        if entry.depth == 0 {
            self.attributes = attributes_in(name, self.attributes.ids);
        }
        let parent = self.folders.last().map_or(&self.root, |(folder, _)| folder);
        let private = Mode::RWXU;
        match &entry.kind {
            Kind::Folder => {
                self.room.take(1)?;
                mkdirat(parent, name, private)?;
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let folder = openat(parent, name, flags, Mode::empty())?;
                self.folders.push((folder, entry));
                return Ok(());
            }
            Kind::File { size, extents, link } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(parent, name, flags, private)?);
                let mut position = 0;
                for extent in extents {
                    self.room.take(extent.length)?;
                    if extent.offset != position {
                        file.seek(SeekFrom::Start(extent.offset))?;
                    }
                    fill(*extent, &mut file)?;
                    position = extent.offset.saturating_add(extent.length);
                }
                if position != *size {
                    file.set_len(*size)?;
                }
                if let Some(number) = link {
                    linkat(parent, name, &self.links, number.to_string(), AtFlags::empty())?;
                }
                self.set_metadata(&file, &entry)?;
                let version = Version::of(&file.metadata()?);
                self.index.insert(version.inode, (version, extents.clone()));
                return Ok(());
            }
            Kind::HardLink(number) => {
                return Ok(linkat(
                    &self.links,
                    number.to_string(),
                    parent,
                    name,
                    AtFlags::empty(),
                )?);
            }
            Kind::Symlink(target) => symlinkat(target.as_slice(), parent, name)?,
            Kind::Whiteout => mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?,
            Kind::Fifo => {
                mknodat(parent, name, FileType::Fifo, private, 0)?;
                chmodat(parent, name, Mode::from_raw_mode(entry.mode & 0o777), AtFlags::empty())?;
            }
        }
        let (user, group) = self.owner(&entry);
        chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(utimensat(parent, name, &times(&entry), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Returns where the contents of the new files came from.
    pub(super) fn finish(mut self) -> io::Result<Index> {
        self.close_folders(0).map(|()| self.index)
    }

    fn close_folders(&mut self, depth: usize) -> io::Result<()> {
        let complete = self.folders.split_off(depth);
        complete.iter().rev().try_for_each(|(folder, entry)| self.set_metadata(folder, entry))
    }

    /// The owner comes first, because changing it clears the setuid bit and capabilities.
    fn set_metadata(&self, file: impl AsFd, entry: &Entry) -> io::Result<()> {
        let (user, group) = self.owner(entry);
        fchown(&file, user, group)?;
        self.attributes.write(file.as_fd(), &entry.attributes)?;
        fchmod(&file, Mode::from_raw_mode(entry.mode & 0o7777))?;
        Ok(futimens(&file, &times(entry))?)
    }

    fn owner(&self, entry: &Entry) -> (Option<Uid>, Option<Gid>) {
        let ids = self.attributes.ids;
        (
            Some(Uid::from_raw(ids.outside(entry.user))),
            Some(Gid::from_raw(ids.outside(entry.group))),
        )
    }
}

fn times(entry: &Entry) -> Timestamps {
    let (seconds, nanoseconds) = entry.modified;
    let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
    Timestamps { last_access: time, last_modification: time }
}
