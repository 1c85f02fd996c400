//! The signatures on one record, and whether they are enough for it to pass.

use std::collections::BTreeSet;

use crate::MemberId;
use crate::dag::{Dag, Ix, NOW};

/// One valid signature: the record itself, or an approval of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Vote {
    pub(crate) at: Ix,
    pub(crate) member: MemberId,
    /// How many members must sign for this vote to count. A concurrent, higher threshold raises it.
    pub(crate) required: usize,
    /// Admins who had been removed or demoted by then. Their votes do not add to this one.
    pub(crate) former_admins: BTreeSet<MemberId>,
}

impl Vote {
    pub(super) fn new(at: Ix, member: MemberId, required: usize) -> Self {
        Self { at, member, required, former_admins: BTreeSet::new() }
    }
}

/// A record and its valid signatures.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ballot {
    pub(crate) record: Ix,
    pub(crate) votes: Vec<Vote>,
}

impl Ballot {
    /// The ballot of a record that needs only its author's signature.
    pub(crate) fn single_signer(record: Ix, member: MemberId) -> Self {
        Self { record, votes: vec![Vote::new(record, member, 1)] }
    }

    pub(crate) fn passed(&self) -> bool {
        self.passes_on(|_| true)
    }

    /// Whether the author of `at` could see that the record had passed.
    pub(crate) fn passed_before(&self, dag: &Dag, at: Ix) -> bool {
        self.passes_on(|vote| dag.precedes(vote.at, at))
    }

    /// Whether the record passes on votes whose signers had not seen `at`, and so passed before
    /// `at` or concurrently with it. A further approval that has seen `at` cannot change this.
    pub(crate) fn passed_unaware_of(&self, dag: &Dag, at: Ix) -> bool {
        self.passes_on(|vote| at == NOW || (vote.at != at && !dag.precedes(at, vote.at)))
    }

    pub(crate) fn passed_concurrently_with(&self, dag: &Dag, at: Ix) -> bool {
        !self.passed_before(dag, at) && self.passed_unaware_of(dag, at)
    }

    /// Whether the votes that `counts` selects are enough. Votes can differ in how many signers
    /// they require and in which admins they know to be gone, so each vote's view of both is tried.
    pub(crate) fn passes_on(&self, counts: impl Fn(&Vote) -> bool) -> bool {
        if let [vote] = &self.votes[..] {
            return vote.required == 1 && counts(vote);
        }
        let votes: Vec<&Vote> = self.votes.iter().filter(|vote| counts(vote)).collect();
        votes.iter().any(|Vote { former_admins, .. }| {
            let is_compatible = |vote: &&&Vote| {
                vote.former_admins.is_subset(former_admins) && !former_admins.contains(&vote.member)
            };
            votes.iter().any(|Vote { required, .. }| {
                let met = votes.iter().filter(is_compatible).filter(|it| it.required <= *required);
                BTreeSet::from_iter(met.map(|vote| vote.member)).len() >= *required
            })
        })
    }

    /// The members who have signed, sorted and without repeats.
    pub(crate) fn members(&self) -> Vec<MemberId> {
        Vec::from_iter(BTreeSet::from_iter(self.votes.iter().map(|vote| vote.member)))
    }

    /// The vote whose arrival at this replica made the record pass, or `NOW` if it has not passed.
    pub(crate) fn passed_at(&self) -> Ix {
        let indexes = self.votes.iter().map(|vote| vote.at);
        indexes.filter(|last| self.passes_on(|vote| vote.at <= *last)).min().unwrap_or(NOW)
    }
}
