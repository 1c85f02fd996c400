//! The newest records: what a new record names as its parents, and what two replicas compare.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::leases::is_throwaway;
use super::{Dag, Ix, Lease};
use crate::act::Power;
use crate::record::MAX_PARENTS;
use crate::{Act, Domain, Hash, PublicKey, Record};

/// The most heads that a summary lists.
const MAX_HEADS: usize = 4096;
/// A summary has this once for each of the replica's bases.
const HAS_BASE: Hash = Hash([0; 32]);

/// A sample of a replica's hashes, from which a peer works out which records the replica lacks: its
/// heads, its leases, its bases, and older records at doubling distances.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary(pub Vec<Hash>);

/// In a summary, says that `checkpoint` is a base. Its own hash says only that it has arrived.
fn as_base(checkpoint: &Hash) -> Hash {
    Hash::of(Domain::Record, &checkpoint.0)
}

/// In a summary, says that `checkpoint` was the base before the present one.
fn as_previous_base(checkpoint: &Hash) -> Hash {
    as_base(&as_base(checkpoint))
}

/// The base on which `checkpoint` was signed, if there was one: its first parent after the team's id.
fn previous_base(checkpoint: &Record) -> Option<&Hash> {
    checkpoint.parents().get(checkpoint.charter_parents()?.len() + 1)
}

impl Dag {
    /// The tips outside leases and of the leases that satisfy `is_wanted`, and the bases.
    fn tips_with(&self, is_wanted: impl Fn(&Lease) -> bool) -> BTreeSet<Ix> {
        let leases = self.leases.values().filter(|lease| is_wanted(lease));
        leases.flat_map(|it| &it.tips).chain(&self.tips).chain(&self.bases).copied().collect()
    }

    /// The records that, with their past, are all that a peer needs.
    pub(crate) fn heads(&self) -> Vec<Hash> {
        let heads = self.tips_with(|lease| !lease.is_over());
        Vec::from_iter(BTreeSet::from_iter(heads.into_iter().map(|ix| self[ix].hash())))
    }

    /// The parents for `act` by `author`. `checkpoints` are the ones that are still open.
    pub(crate) fn parents_for(
        &self,
        author: &PublicKey,
        act: &Act,
        checkpoints: &[Ix],
    ) -> Vec<Hash> {
        let subject = act.proposal().and_then(|proposal| self.act(proposal)).unwrap_or(act);
        let cvm = self.cvm_of(subject).filter(|cvm| self.leases.contains_key(cvm));
        let mut required = Vec::from_iter(cvm.and_then(|cvm| self.index_of(&cvm.record())));
        required.extend(checkpoints);
        // A termination is all that remains of a lease, so it must fit wherever the launch is.
        let is_own = self.lease_for(author, act).is_some();
        let ends = is_own && matches!(act, Act::SetPower(it) if it.power == Power::Terminated);
        required.extend(cvm.filter(|_| !ends).iter().flat_map(|cvm| &self.leases[cvm].tips));
        let is_lease = is_own || is_throwaway(act);
        self.list_parents(required, self.tips_with(|lease| lease.is_pinned && !is_lease))
    }

    /// The parents for a record of the charter. A revocation voids what is concurrent with it, so it
    /// names the leases too, and first those that `is_affected` selects by their launch.
    pub(crate) fn charter_parents_for(
        &self,
        checkpoints: &[Ix],
        is_affected: impl Fn(&Record) -> bool,
    ) -> Vec<Hash> {
        let affected = self.tips_with(|it| !it.is_over() && is_affected(&self[it.records[0]]));
        let required = checkpoints.iter().copied().chain(affected).collect();
        self.list_parents(required, self.tips_with(|lease| !lease.is_over()))
    }

    /// The parents that a record would have had before the one at `end` arrived.
    pub(crate) fn parents_before(&self, end: Ix) -> Vec<Hash> {
        self.filtered(|ix| ix < end).charter_parents_for(&[], |_| false)
    }

    /// The charter's heads, the team's id, the bases, `required`, and the deepest of `tips` that fit.
    fn list_parents(&self, mut required: Vec<Ix>, tips: BTreeSet<Ix>) -> Vec<Hash> {
        let mut tips = Vec::from_iter(tips);
        tips.sort_by_key(|ix| Reverse(self.rank(*ix)));
        let mut charter = Vec::from_iter(self.charter_graph.leaves().map(|it| self.charter[it]));
        charter.sort_by_key(|ix| Reverse(self.rank(*ix)));
        required.sort_by_key(|ix| Reverse(self.rank(*ix)));
        let charter = charter.into_iter().filter(|ix| *ix > 0).take(MAX_PARENTS / 2);
        let all = charter.chain([0]).chain(self.bases.iter().copied()).chain(required).chain(tips);
        let mut seen = BTreeSet::new();
        let distinct = all.filter(|ix| *ix < self.len() && seen.insert(*ix));
        distinct.take(MAX_PARENTS).map(|ix| self[ix].hash()).collect()
    }

    pub(crate) fn summary(&self) -> Summary {
        let distances = std::iter::successors(Some(1_usize), |distance| distance.checked_mul(2));
        let older = distances.map_while(|distance| self.len().checked_sub(distance));
        let older = older.filter(|ix| self.lease_at(*ix).is_none());
        let heads = self.tips_with(|lease| !lease.is_over()).into_iter().rev().take(MAX_HEADS);
        let leases = self.leases.values().filter(|it| !it.has_ended).take(MAX_HEADS);
        let indexes = BTreeSet::from_iter(heads.chain(older).chain(leases.map(|it| it.records[0])));
        let bases = self.bases.iter().map(|ix| &self[*ix]).flat_map(|base| {
            let previous = previous_base(base).map(as_previous_base);
            [HAS_BASE, as_base(&base.hash())].into_iter().chain(previous)
        });
        Summary(indexes.into_iter().map(|ix| self[ix].hash()).chain(bases).collect())
    }

    /// Whether the peer that has `held` starts from a checkpoint while this graph does not.
    pub(crate) fn lacks_base_of(&self, held: &[Hash]) -> bool {
        self.bases.is_empty() && held.contains(&HAS_BASE)
    }

    /// The records that a peer lacks if it has `held` and their past, parents first. Of the leases
    /// that are over, only those for which `is_unsent` selects a record are included.
    ///
    /// If the peer lacks a base, the list starts with the bases and then the team's first record.
    pub(crate) fn beyond(&self, held: &[Hash], is_unsent: impl Fn(Ix) -> bool) -> Vec<Arc<Record>> {
        let bases = || self.bases.iter().map(|ix| &self[*ix]);
        let is_ahead = |base: &Record| held.contains(&as_previous_base(&base.hash()));
        let is_level = |base: &Record| held.contains(&as_base(&base.hash()));
        let is_behind =
            |base: &Record| previous_base(base).is_some_and(|it| held.contains(&as_base(it)));
        let lacks_base = bases().any(|base| !is_ahead(base) && !is_level(base));
        // A base that is unknown here may have dropped a record that one of these bases needs.
        let shared = bases().filter(|base| is_level(base)).count();
        let has_past = match held.iter().filter(|it| **it == HAS_BASE).count() {
            0 => true,
            1 if lacks_base => bases().all(|base| is_behind(base)),
            count => !lacks_base && (shared == 0 || shared == count),
        };

        let kept = bases().filter(|base| is_level(base)).flat_map(|base| base.kept());
        let mut has = vec![false; self.len()];
        held.iter()
            .chain(kept)
            .filter_map(|hash| self.index_of(hash))
            .for_each(|ix| has[ix] = true);
        for ix in (0..self.len()).rev().filter(|_| has_past) {
            if has[ix] && !self.effect(ix).is_late {
                self.parents(ix).iter().for_each(|parent| has[*parent] = true);
            }
        }
        let is_needed = |ix: Ix| {
            let lease = self.lease_at(ix).filter(|lease| lease.is_over());
            lease.is_none_or(|lease| lease.records.iter().any(|ix| is_unsent(*ix)))
        };
        let offer = Vec::from_iter(self.bases.iter().copied().chain([0]).filter(|_| lacks_base));
        let rest = (0..self.len()).filter(|ix| !has[*ix] && is_needed(*ix) && !offer.contains(ix));
        offer.iter().copied().chain(rest).map(|ix| self[ix].clone()).collect()
    }
}
