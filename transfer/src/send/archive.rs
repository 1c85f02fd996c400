//! Writing the tar archive that `inside/put.sh` reads.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use tar::{EntryType, Header};

use crate::baseline::SyncedEntry;
use crate::content::{Content, HashingReader, StatHash};
use crate::error::IoContext;
use crate::paths::{from_path, lstat};
use crate::sandbox::ProgressReader;
use crate::{Error, Progress, Result};

pub(crate) struct Archive<'a> {
    builder: tar::Builder<&'a mut dyn Write>,
    progress: &'a dyn Progress,
}

impl<'a> Archive<'a> {
    pub(crate) fn new(to: &'a mut dyn Write, progress: &'a dyn Progress) -> Self {
        Self { builder: tar::Builder::new(to), progress }
    }

    /// Adds the file, link or folder at `path` as `name`. Returns `None` for a missing or special file.
    pub(super) fn add(&mut self, name: &Path, path: &Path) -> Result<Option<SyncedEntry>> {
        let Some(mut found) = lstat(path)? else { return Ok(None) };
        let mode = found.mode() & 0o777;
        let content = if found.is_dir() {
            let mut header = header(EntryType::Directory, mode | 0o700, 0);
            self.builder.append_data(&mut header, name, io::empty()).map_err(Error::Connection)?;
            Content::Folder { mode }
        } else if found.is_symlink() {
            let target = fs::read_link(path).reading(path)?;
            self.add_link(name, &target).map_err(Error::Connection)?;
            Content::Link { target: from_path(target) }
        } else if found.is_file() {
            let no_follow = rustix::fs::OFlags::NOFOLLOW.bits() as i32;
            let file =
                OpenOptions::new().read(true).custom_flags(no_follow).open(path).reading(path)?;
            found = file.metadata().reading(path)?;
            let mut data = file.take(found.len());
            let mut hashing = HashingReader::new(ProgressReader(&mut data, self.progress));
            let mut header = header(EntryType::Regular, mode, found.len());
            match self.builder.append_data(&mut header, name, &mut hashing) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    Err(Error::Connection(error))
                }
                appended => appended.reading(path),
            }?;
            let hash = hashing.finish();
            if data.limit() > 0 {
                return Err(Error::Changed(path.to_owned()));
            }
            Content::File { hash, mode }
        } else {
            return Ok(None);
        };
        Ok(Some(SyncedEntry {
            content,
            local: Some(StatHash::of(&found)),
            remote: None,
            is_shared: false,
        }))
    }

    /// `append_link` would normalize a short target such as `a//b` or `./a/.`, so it is only the fallback.
    fn add_link(&mut self, name: &Path, target: &Path) -> io::Result<()> {
        let mut header = header(EntryType::Symlink, 0o777, 0);
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => self.builder.append_data(&mut header, name, io::empty()),
            Err(_) => self.builder.append_link(&mut header, name, target),
        }
    }

    pub(super) fn add_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut header = header(EntryType::Regular, 0o600, bytes.len() as u64);
        self.builder.append_data(&mut header, name, bytes).map_err(Error::Connection)
    }

    /// Appends the entry `complete`, by which the sandbox knows that the archive was not truncated.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.add_bytes("complete", b"")?;
        self.builder.finish().map_err(Error::Connection)
    }
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}
