//! The entries that are not signed yet, in two files that take turns: one is appended to while
//! the other's entries are being committed.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use umbra_ledger::audit::Entry;
use umbra_ledger::{CvmId, cbor};

use crate::{AtPath, StoreError, files};

/// How many entries may wait to be signed before more are refused.
const MAX_PENDING: usize = 200_000;

/// Entries by their boot and subject, and then by their number.
pub(super) type Batch = BTreeMap<(u32, Option<CvmId>), BTreeMap<u64, Entry>>;

pub(super) struct Journal {
    current: File,
    /// The length of `current` after its last whole entry.
    length: u64,
    other: File,
    pub(super) boot: u32,
    /// The next number of each chain of this boot.
    counters: HashMap<Option<CvmId>, u64>,
    pending: Batch,
    count: usize,
    /// Whether the last commit failed.
    stuck: bool,
    /// Whether the last write failed.
    short: bool,
}

impl Journal {
    /// Opens the journal, and reads what is left in it.
    pub(super) fn open(folder: &Path) -> Result<(Self, Batch), StoreError> {
        let mut leftover = Batch::new();
        let [current, other] = ["audit-1.journal.a", "audit-1.journal.b"].map(|name| {
            let path = folder.join(name);
            let (mut file, mut bytes) = (files::open(&path)?, Vec::new());
            file.read_to_end(&mut bytes).at(&path)?;
            recover(&bytes, &mut leftover);
            Ok::<_, StoreError>(file)
        });
        let journal = Self {
            current: current?,
            length: 0,
            other: other?,
            boot: u32::from_le_bytes(umbra_ledger::random()),
            counters: HashMap::new(),
            pending: Batch::new(),
            count: 0,
            stuck: false,
            short: false,
        };
        Ok((journal, leftover))
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.current.set_len(0)?;
        self.other.set_len(0)
    }

    pub(super) fn append(&mut self, cvm: Option<CvmId>, entry: Entry) -> io::Result<u64> {
        if self.stuck || self.count >= MAX_PENDING {
            return Err(io::Error::other("earlier entries could not be committed"));
        }
        let number = self.counters.entry(cvm).or_default();
        let body = cbor::encode(&(self.boot, cvm, *number, &entry));
        let frame = [&(body.len() as u32).to_be_bytes(), body.as_slice()].concat();
        let written = self.current.write_all(&frame);
        self.short = written.is_err();
        if self.short {
            // Half an entry would hide all later ones from recovery.
            self.stuck = self.current.set_len(self.length).is_err();
        }
        written?;
        self.length += frame.len() as u64;
        self.count += 1;
        self.pending.entry((self.boot, cvm)).or_default().insert(*number, entry);
        *number += 1;
        Ok(*number - 1)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.stuck || self.short
    }

    /// Sees whether there is room again. Recovery stops at zeros, should they be left behind.
    pub(super) fn probe(&mut self) -> io::Result<()> {
        let written = self.current.write_all(&[0; 4096]);
        self.current.set_len(self.length)?;
        (self.stuck, self.short) = (false, written.is_err());
        written
    }

    /// Hands over the pending entries, and goes on in the other file.
    pub(super) fn turn(&mut self) -> Batch {
        if self.count > 0 {
            std::mem::swap(&mut self.current, &mut self.other);
            (self.length, self.count) = (0, 0);
        }
        std::mem::take(&mut self.pending)
    }

    /// Notes whether the entries that were handed over have been committed.
    pub(super) fn settle(&mut self, committed: bool) -> io::Result<()> {
        self.stuck = true;
        if committed {
            self.other.set_len(0)?;
            self.stuck = false;
        }
        Ok(())
    }
}

/// Reads entries up to the first that is not whole.
fn recover(mut bytes: &[u8], into: &mut Batch) {
    while let Some((length, rest)) = bytes.split_first_chunk()
        && let Some((body, rest)) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)
        && let Ok((boot, cvm, number, entry)) =
            cbor::decode::<(u32, Option<CvmId>, u64, Entry)>(body)
    {
        into.entry((boot, cvm)).or_default().insert(number, entry);
        bytes = rest;
    }
}
