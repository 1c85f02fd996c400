//! Walking a sandbox's files, and storing the contents that are new.
//!
//! The agent controls these files, and may change them during the walk. So each is opened relative to
//! its folder's descriptor, and no link is ever followed.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Dir, FileType, Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;

use super::attributes::Attributes;
use super::data::{DataFile, InUse, Index, Room, Version};
use super::entry::{Entry, Kind, MAX_DEPTH, MAX_ENTRIES};

/// One pass over the files.
pub(super) struct Scan<'a, W> {
    pub(super) data: &'a mut DataFile,
    pub(super) room: &'a mut Room,
    pub(super) known: &'a Index,
    /// Before this time, all writes had been flushed. A file that has changed since can change again
    /// without a new ctime: within one clock tick, or through a page that is mapped and already dirty.
    pub(super) settled: (i64, i64),
    pub(super) entries: W,
    pub(super) found: Found,
}

#[derive(Debug, Default)]
pub(super) struct Found {
    /// What the next pass may reuse.
    pub(super) index: Index,
    pub(super) in_use: InUse,
    count: u64,
    /// The files that have several names.
    links: HashMap<Version, u64>,
}

impl<W: Write> Scan<'_, W> {
    /// Adds the folder `name` in `parent`, and everything in it.
    pub(super) fn add_tree(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        attributes: Attributes,
    ) -> io::Result<()> {
        let mut folders =
            Vec::from_iter(self.add(parent, name, FileType::Directory, 0, attributes)?);
        while let Some(folder) = folders.last_mut() {
            let Some(child) = folder.read().transpose()? else {
                folders.pop();
                continue;
            };
            let name = child.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let depth = folders.len();
            let parent = folders[depth - 1].fd()?;
            let opened = self.add(parent, name, child.file_type(), depth, attributes)?;
            folders.extend(opened);
        }
        Ok(())
    }

    /// Adds one entry, and returns it if it is a folder. One that vanishes or changes its kind is skipped.
    fn add(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        listed: FileType,
        depth: usize,
        attributes: Attributes,
    ) -> io::Result<Option<Dir>> {
        let open =
            |flags| openat(parent, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        let is_readable = matches!(listed, FileType::Directory | FileType::RegularFile);
        let file = match open(if is_readable { OFlags::NONBLOCK } else { OFlags::PATH }) {
            Err(Errno::NOENT | Errno::LOOP | Errno::NXIO) => return Ok(None),
            opened => File::from(opened?),
        };
        let found = file.metadata()?;
        let kind = match FileType::from_raw_mode(found.mode()) {
            // Some file systems do not list kinds.
            actual if listed == FileType::Unknown && actual != listed => {
                return self.add(parent, name, actual, depth, attributes);
            }
            actual if actual != listed => return Ok(None),
            FileType::Directory => Kind::Folder,
            FileType::RegularFile => self.store(&file, &found)?,
            FileType::Symlink => {
                Kind::Symlink(readlinkat(&file, c"", Vec::new())?.into_bytes().into())
            }
            FileType::Fifo => Kind::Fifo,
            FileType::CharacterDevice if found.rdev() == 0 => Kind::Whiteout,
            _ => return Ok(None),
        };
        self.found.count += 1;
        if depth > MAX_DEPTH || self.found.count > MAX_ENTRIES {
            let why = "the sandbox has over 10 million files, or folders nested over 2,000 deep";
            return Err(io::Error::other(why));
        }
        let entry = Entry {
            depth,
            name: name.to_bytes().to_vec().into(),
            kind,
            mode: found.mode() & 0o7777,
            user: attributes.ids.inside(found.uid()),
            group: attributes.ids.inside(found.gid()),
            modified: (found.mtime(), found.mtime_nsec() as u32),
            attributes: if is_readable { attributes.read(file.as_fd())? } else { Vec::new() },
        };
        entry.write(&mut self.entries)?;
        Ok(found.is_dir().then(|| Dir::new(file)).transpose()?)
    }

    fn store(&mut self, file: &File, found: &Metadata) -> io::Result<Kind> {
        let version = Version::of(found);
        let link = (found.nlink() > 1).then_some(self.found.count);
        if let Some(first) = self.found.links.get(&version) {
            return Ok(Kind::HardLink(*first));
        }
        self.found.links.extend(link.map(|number| (version, number)));
        let extents = match self.known.get(&version.inode) {
            Some((known, extents)) if *known == version => extents.clone(),
            // Often only a file's times have changed. For example, git touches its packs when it commits.
            Some((_, extents)) if self.data.holds(extents, file, found.len())? => extents.clone(),
            _ => self.data.append(file, found.len(), self.room)?,
        };
        self.found.in_use.add(&extents);
        if version.changed < self.settled {
            self.found.index.insert(version.inode, (version, extents.clone()));
        }
        Ok(Kind::File { size: found.len(), extents, link })
    }
}
