//! The write-ahead journal of unsigned entries. It has two files: new entries go to one while the
//! other's entries are being committed.
//!
//! Under load a file is overwritten instead of truncated, which halves the cost of a write. The
//! stale bytes after the new entries either fail their checksum or are already committed.

use std::collections::{BTreeMap, HashMap};
use std::io;

use umbra_ledger::CvmId;
use umbra_ledger::audit::{Entry, RetentionTag};

use crate::{AtPath, File, Machine, StoreError, frames};

/// How many entries may wait to be signed. Further entries are refused.
const MAX_PENDING: usize = 200_000;

/// Unsigned entries, by their boot and subject, and then by their number.
pub(super) type Batch = BTreeMap<(u32, Option<CvmId>), BTreeMap<u64, Pending>>;

pub(super) struct Pending {
    pub(super) entry: Entry,
    /// The retention setting when the entry was written. The files do not store it, so an entry
    /// that is recovered after a crash gets the longest period.
    pub(super) retention: Option<RetentionTag>,
}

pub(super) struct Journal {
    current: Box<dyn File>,
    /// The offset of the next entry in `current`.
    length: u64,
    other: Box<dyn File>,
    pub(super) boot: u32,
    /// The retention setting for new entries.
    pub(super) retention: Option<RetentionTag>,
    /// The next entry number in each of this boot's chains.
    counters: HashMap<Option<CvmId>, u64>,
    /// The first number for a subject that has no counter. It is past those of forgotten subjects.
    floor: u64,
    pending: Batch,
    count: usize,
    commit_failed: bool,
    write_failed: bool,
}

impl Journal {
    /// Opens the journal, and returns the entries that the previous boot left in it.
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
            floor: 0,
            pending: Batch::new(),
            count: 0,
            commit_failed: false,
            write_failed: false,
        };
        Ok((journal, leftover))
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.current.resize(0)?;
        self.other.resize(0)
    }

    pub(super) fn append(&mut self, cvm: Option<CvmId>, entry: Entry) -> io::Result<u64> {
        if self.commit_failed || self.count >= MAX_PENDING {
            return Err(io::Error::other("earlier entries could not be committed"));
        }
        let number = self.counters.entry(cvm).or_insert(cvm.map_or(0, |_| self.floor));
        let frame = frames::encode(&(self.boot, cvm, *number, &entry));
        let written = self.current.write(self.length, &frame);
        self.write_failed = written.is_err();
        written?;
        self.length += frame.len() as u64;
        self.count += 1;
        let pending = Pending { entry, retention: self.retention };
        self.pending.entry((self.boot, cvm)).or_default().insert(*number, pending);
        *number += 1;
        Ok(*number - 1)
    }

    /// Forgets the counters of the subjects that are gone, unless entries are waiting.
    pub(super) fn forget(&mut self, is_gone: impl Fn(&Option<CvmId>) -> bool) {
        let is_idle = |it: &Option<CvmId>| !self.pending.contains_key(&(self.boot, *it));
        let gone =
            self.counters.extract_if(|it, _| is_gone(it) && is_idle(it) && !self.commit_failed);
        self.floor = gone.map(|(_, next)| next).fold(self.floor, u64::max);
    }

    pub(super) fn knows(&self, subject: &Option<CvmId>) -> bool {
        self.counters.contains_key(subject)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.commit_failed || self.write_failed
    }

    /// Tests whether the disk has room again by writing zeros, which recovery does not read past.
    pub(super) fn probe(&mut self) -> io::Result<()> {
        let written = self.current.write(self.length, &[0; 4096]);
        self.commit_failed = false;
        self.write_failed = written.is_err();
        written
    }

    /// Takes the pending entries for committing, and switches to the other file.
    pub(super) fn rotate(&mut self) -> Batch {
        if self.count > 0 {
            std::mem::swap(&mut self.current, &mut self.other);
            self.length = 0;
            self.count = 0;
        }
        std::mem::take(&mut self.pending)
    }

    /// Records whether the entries from the last [`Self::rotate`] were committed.
    pub(super) fn finish_commit(&mut self, committed: bool) -> io::Result<()> {
        self.commit_failed = !committed;
        if committed && self.count == 0 { self.clear() } else { Ok(()) }
    }
}

/// Reads entries up to the first truncated or corrupt frame.
fn recover(mut bytes: &[u8], into: &mut Batch) {
    while let Some((boot, cvm, number, entry)) = frames::take(&mut bytes) {
        into.entry((boot, cvm)).or_default().insert(number, Pending { entry, retention: None });
    }
}
