//! Leases: the records of throwaway CVMs, each on a side branch of its own.
//!
//! No other record names them as parents. So each replica can drop a lease once it has ended, and
//! needs nobody's signature for that. A record that does name one, such as the removal of its owner,
//! *pins* the lease, which then stays until a checkpoint drops it.

use std::collections::BTreeSet;

use super::{Dag, Ix, Standing};
use crate::act::{CvmRole, Flag};
use crate::{Act, CvmId, PublicKey, Record};

#[derive(Debug, Clone, Default)]
pub(crate) struct Lease {
    /// The launch, and the records in which its author or its node have changed the CVM.
    pub(crate) records: Vec<Ix>,
    /// Those that no other record names as a parent.
    pub(super) tips: BTreeSet<Ix>,
    pub(crate) is_pinned: bool,
    /// Whether it has been terminated, or has lapsed.
    pub(crate) has_ended: bool,
}

impl Lease {
    /// Whether peers need not have its records.
    pub(crate) fn is_over(&self) -> bool {
        self.has_ended && !self.is_pinned
    }
}

/// Whether `act` launches a throwaway CVM.
pub(super) fn is_throwaway(act: &Act) -> bool {
    matches!(act, Act::Launch(it) if it.role == CvmRole::Dev && it.expires.is_some())
}

impl Dag {
    pub(crate) fn leases(&self) -> impl Iterator<Item = (&CvmId, &Lease)> {
        self.leases.iter()
    }

    pub(crate) fn set_ended(&mut self, cvm: &CvmId, has_ended: bool) {
        self.leases.entry(*cvm).and_modify(|lease| lease.has_ended = has_ended);
    }

    /// The lease to which the record at `ix` belongs.
    pub(crate) fn lease_at(&self, ix: Ix) -> Option<&Lease> {
        self.leases.get(&self.nodes[ix].lease?)
    }

    /// The CVM that `act` changes.
    pub(crate) fn cvm_of(&self, act: &Act) -> Option<CvmId> {
        match act {
            Act::Idle(idle) => self.act(&idle.enrolment)?.cvm(),
            act => act.cvm(),
        }
    }

    /// The lease to which `act` belongs if `author` signs it. A launch starts a new one.
    pub(super) fn lease_for(&self, author: &PublicKey, act: &Act) -> Option<CvmId> {
        let cvm = self.cvm_of(act).filter(|cvm| self.leases.contains_key(cvm))?;
        let is_launcher = self[self.index_of(&cvm.record())?].author() == *author;
        let is_own = is_launcher && !matches!(act, Act::AllowCvm(_));
        (is_own || act.has(Flag::ByNode)).then_some(cvm)
    }

    /// Version 1 named every head as a parent, so its launches are not leases.
    pub(super) fn lease_of(&self, record: &Record) -> Option<CvmId> {
        match is_throwaway(record.act()) {
            true => record.charter_parents().map(|_| CvmId::of(record.hash())),
            false => self.lease_for(&record.author(), record.act()),
        }
    }

    /// Makes the new record at `ix` a tip in place of its parents.
    pub(super) fn update_tips(&mut self, ix: Ix, parents: &[Ix]) {
        let own = self.nodes[ix].lease;
        // A peer that has a late record may lack its parents, so those stay tips.
        let implies_parents = !matches!(self.standing(ix), Standing::Late | Standing::Obsolete);
        let is_kept = matches!(self.standing(ix), Standing::Kept(_));
        let is_obsolete = *self.standing(ix) == Standing::Obsolete;
        for parent in parents {
            let lease = self.nodes[*parent].lease;
            match lease.and_then(|it| self.leases.get_mut(&it)) {
                Some(other) => {
                    other.is_pinned |= lease != own;
                    other.tips.retain(|tip| tip != parent || !implies_parents);
                }
                None if (own.is_none() || is_kept) && implies_parents => {
                    _ = self.tips.remove(parent)
                }
                None => {}
            }
        }
        match own.map(|it| self.leases.entry(it).or_default()) {
            Some(lease) => {
                lease.is_pinned |= is_kept;
                lease.records.push(ix);
                lease.tips.insert(ix);
            }
            // It is only ever sent as the parent of another record.
            None if is_obsolete => {}
            None => _ = self.tips.insert(ix),
        }
    }
}
