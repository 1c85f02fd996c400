//! The entries that are not signed yet, in two files that take turns: one is appended to while
//! the other's entries are being committed.
//!
//! While entries keep coming, a file is written over and not emptied, which halves the cost of a write.
//! What is left behind them fails its checksum, or has been committed already.

use std::collections::{BTreeMap, HashMap};
use std::io;

use umbra_ledger::CvmId;
use umbra_ledger::audit::{Entry, RetentionTag};

use crate::{AtPath, File, Machine, StoreError, frames};

/// How many entries may wait to be signed before more are refused.
const MAX_PENDING: usize = 200_000;

/// Entries by their boot and subject, and then by their number.
pub(super) type Batch = BTreeMap<(u32, Option<CvmId>), BTreeMap<u64, Pending>>;

/// An entry that is yet to be signed.
pub(super) struct Pending {
    pub(super) entry: Entry,
    /// The setting under which it was written. The files do not say, so a crash has it kept longest.
    pub(super) retention: Option<RetentionTag>,
}

pub(super) struct Journal {
    current: Box<dyn File>,
    /// Where the next entry goes in `current`.
    length: u64,
    other: Box<dyn File>,
    pub(super) boot: u32,
    /// The setting under which entries are being written.
    pub(super) retention: Option<RetentionTag>,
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
    pub(super) fn open(machine: &(dyn Machine + 'static)) -> Result<(Self, Batch), StoreError> {
        let mut leftover = Batch::new();
        let [current, other] = ["audit-1.journal.a", "audit-1.journal.b"].map(|name| {
            recover(&machine.read(name).at(&machine.path(name))?, &mut leftover);
            machine.open(name).at(&machine.path(name))
        });
        let journal = Self {
            current: current?,
            length: 0,
            other: other?,
            boot: u32::from_le_bytes(umbra_ledger::random()),
            retention: None,
            counters: HashMap::new(),
            pending: Batch::new(),
            count: 0,
            stuck: false,
            short: false,
        };
        Ok((journal, leftover))
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.current.resize(0)?;
        self.other.resize(0)
    }

    pub(super) fn append(&mut self, cvm: Option<CvmId>, entry: Entry) -> io::Result<u64> {
        if self.stuck || self.count >= MAX_PENDING {
            return Err(io::Error::other("earlier entries could not be committed"));
        }
        let number = self.counters.entry(cvm).or_default();
        let frame = frames::encode(&(self.boot, cvm, *number, &entry));
        let written = self.current.write(self.length, &frame);
        self.short = written.is_err();
        written?;
        self.length += frame.len() as u64;
        self.count += 1;
        let pending = Pending { entry, retention: self.retention };
        self.pending.entry((self.boot, cvm)).or_default().insert(*number, pending);
        *number += 1;
        Ok(*number - 1)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.stuck || self.short
    }

    /// Sees whether there is room again. Recovery stops at zeros.
    pub(super) fn probe(&mut self) -> io::Result<()> {
        let written = self.current.write(self.length, &[0; 4096]);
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
        self.stuck = !committed;
        if committed && self.count == 0 { self.clear() } else { Ok(()) }
    }
}

/// Reads entries up to the first that is not whole.
fn recover(mut bytes: &[u8], into: &mut Batch) {
    while let Some((boot, cvm, number, entry)) = frames::take(&mut bytes) {
        into.entry((boot, cvm)).or_default().insert(number, Pending { entry, retention: None });
    }
}
