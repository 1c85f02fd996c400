//! The content of a path, in a form that can be compared and stored.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::BString;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Result;
use crate::error::IoContext;
use crate::paths::{from_path, lstat};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Content {
    Folder {
        mode: u32,
    },
    Link {
        target: BString,
    },
    File {
        hash: BString,
        mode: u32,
    },
    /// A socket, a device or a FIFO.
    Special,
}

/// As in git, the executable bit is the only permission that counts as a difference.
impl PartialEq for Content {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Folder { .. }, Self::Folder { .. }) | (Self::Special, Self::Special) => true,
            (Self::Link { target }, Self::Link { target: other }) => target == other,
            (Self::File { hash, mode }, Self::File { hash: other, mode: other_mode }) => {
                hash == other && is_executable(*mode) == is_executable(*other_mode)
            }
            _ => false,
        }
    }
}

impl Content {
    /// Reads the current content of `path`, without following a link. Returns `None` if it does not exist.
    pub(crate) fn of(path: &Path) -> Result<Option<Self>> {
        let Some(found) = lstat(path)? else { return Ok(None) };
        let mode = found.mode() & 0o7777;
        Ok(Some(if found.is_dir() {
            Self::Folder { mode }
        } else if found.is_symlink() {
            Self::Link { target: from_path(fs::read_link(path).reading(path)?) }
        } else if found.is_file() {
            let file = File::open(path).reading(path)?;
            Self::File { hash: copy_hashed(file, io::sink()).reading(path)?, mode }
        } else {
            Self::Special
        }))
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }
}

pub(crate) fn is_executable(mode: u32) -> bool {
    mode & 0o100 != 0
}

/// Copies a stream and returns its SHA-256.
pub(crate) fn copy_hashed(from: impl Read, mut to: impl Write) -> io::Result<BString> {
    let mut from = HashingReader::new(from);
    io::copy(&mut io::BufReader::with_capacity(64 << 10, &mut from), &mut to)?;
    Ok(from.finish())
}

/// Computes the SHA-256 of the bytes that are read through it.
pub(crate) struct HashingReader<R> {
    inner: R,
    digest: Sha256,
}

impl<R> HashingReader<R> {
    pub(crate) fn new(inner: R) -> Self {
        Self { inner, digest: Sha256::new() }
    }

    pub(crate) fn finish(self) -> BString {
        self.digest.finalize().as_slice().into()
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.digest.update(&buffer[..count]);
        Ok(count)
    }
}

/// A hash of a file's inode, size, mtime and ctime. While it is unchanged, the file need not be read again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StatHash(u64);

impl StatHash {
    pub(crate) fn of_text(text: &[u8]) -> Self {
        let digest: [u8; 32] = Sha256::digest(text).into();
        Self(u64::from_le_bytes(std::array::from_fn(|at| digest[at])))
    }

    pub(crate) fn of(found: &Metadata) -> Self {
        let fields = [
            found.ino() as i64,
            found.size() as i64,
            found.mtime(),
            found.mtime_nsec(),
            found.ctime(),
            found.ctime_nsec(),
        ];
        Self::of_text(fields.map(i64::to_le_bytes).as_flattened())
    }
}
