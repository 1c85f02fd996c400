//! The entries of a snapshot: one for each file, link and folder, in the order of a depth-first walk.
//!
//! A snapshot on disk and an exported one have the same entries. Each is framed as a four-byte
//! big-endian length and CBOR, and a length of zero ends the list.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use umbra_ledger::cbor;

/// How deeply folders may be nested. Each level holds a descriptor during a walk.
pub(super) const MAX_DEPTH: usize = 2000;
pub(super) const MAX_ENTRIES: u64 = 10_000_000;
const MAX_FRAME: usize = 4 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// How many folders contain the entry.
    pub(super) depth: usize,
    pub(super) name: ByteBuf,
    pub(super) kind: Kind,
    pub(super) mode: u32,
    /// The ids are as the sandbox sees them, so another sandbox can map them to its own range.
    pub(super) user: u16,
    pub(super) group: u16,
    /// The modification time, in seconds and nanoseconds.
    pub(super) modified: (i64, u32),
    pub(super) attributes: Vec<(String, ByteBuf)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Kind {
    Folder,
    File {
        size: u64,
        /// The parts of the file that are not holes.
        extents: Vec<Extent>,
        /// If the file has several names, the number by which the other names refer to it.
        link: Option<u64>,
    },
    HardLink(u64),
    Symlink(ByteBuf),
    Fifo,
    /// How an overlay records that a file of the layer below has been deleted.
    Whiteout,
}

/// A run of a file's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Extent {
    pub(super) offset: u64,
    pub(super) length: u64,
    /// Where the bytes are in the data file.
    pub(super) stored_at: u64,
}

impl Entry {
    pub(super) fn extents(&self) -> &[Extent] {
        if let Kind::File { extents, .. } = &self.kind { extents } else { &[] }
    }

    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let body = cbor::encode(self);
        if body.len() > MAX_FRAME {
            return Err(io::Error::other("a file has more than 4 MiB of extended attributes"));
        }
        to.write_all(&(body.len() as u32).to_be_bytes())?;
        to.write_all(&body)
    }

    pub(super) fn write_end(to: &mut impl Write) -> io::Result<()> {
        to.write_all(&[0; 4])
    }

    /// Returns `None` at the end of the list. A list that is cut short is an error.
    pub(super) fn read(from: &mut impl Read) -> io::Result<Option<Self>> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut body = match u32::from_be_bytes(length) as usize {
            0 => return Ok(None),
            length @ ..=MAX_FRAME => vec![0; length],
            _ => return Err(damaged()),
        };
        from.read_exact(&mut body)?;
        cbor::decode(&body).map(Some).map_err(|_| damaged())
    }
}

pub(super) fn damaged() -> io::Error {
    io::Error::other("the snapshot is damaged")
}
