//! The signatures on one record, and what they add up to.

use std::collections::BTreeSet;

use crate::MemberId;
use crate::dag::{Dag, Ix, NOW};

/// One valid signature: the record itself, or an approval of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Vote {
    pub(crate) at: Ix,
    pub(crate) member: MemberId,
    /// How many members must sign for this signature to count. A threshold that was raised
    /// without knowledge of the signature raises it.
    pub(crate) bar: usize,
    /// Former admins, whose signatures do not count together with this one.
    pub(crate) lapsed: BTreeSet<MemberId>,
}

/// A record and its valid signatures.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ballot {
    pub(crate) record: Ix,
    pub(crate) votes: Vec<Vote>,
}

impl Ballot {
    /// A record that needs no signature but its own.
    pub(crate) fn sole(record: Ix, member: MemberId) -> Self {
        Self { record, votes: vec![Vote { at: record, member, bar: 1, lapsed: BTreeSet::new() }] }
    }

    pub(crate) fn passed(&self) -> bool {
        self.passes_on(|_| true)
    }

    /// Whether the author of `at` could see that it had passed.
    pub(crate) fn passed_before(&self, dag: &Dag, at: Ix) -> bool {
        self.passes_on(|vote| dag.precedes(vote.at, at))
    }

    /// Whether it passes on signatures that were made without knowledge of `at`: it is then
    /// before `at` or concurrent with it. A late approval cannot undo this.
    pub(crate) fn passed_unaware_of(&self, dag: &Dag, at: Ix) -> bool {
        self.passes_on(|vote| at == NOW || (vote.at != at && !dag.precedes(at, vote.at)))
    }

    pub(crate) fn passes_on(&self, counts: impl Fn(&Vote) -> bool) -> bool {
        if let [vote] = &self.votes[..] {
            return vote.bar == 1 && counts(vote);
        }
        let votes: Vec<&Vote> = self.votes.iter().filter(|vote| counts(vote)).collect();
        votes.iter().any(|latest| {
            let joins = |vote: &&&Vote| {
                vote.lapsed.is_subset(&latest.lapsed) && !latest.lapsed.contains(&vote.member)
            };
            votes.iter().any(|highest| {
                let within = votes.iter().filter(joins).filter(|vote| vote.bar <= highest.bar);
                distinct(within.map(|vote| vote.member)).len() >= highest.bar
            })
        })
    }

    pub(crate) fn members(&self) -> Vec<MemberId> {
        distinct(self.votes.iter().map(|vote| vote.member))
    }

    /// Where, in this replica's order of arrival, it first passed.
    pub(crate) fn arrival(&self) -> Ix {
        let places = self.votes.iter().map(|vote| vote.at);
        places.filter(|last| self.passes_on(|vote| vote.at <= *last)).min().unwrap_or(NOW)
    }
}

fn distinct(members: impl Iterator<Item = MemberId>) -> Vec<MemberId> {
    let mut members: Vec<MemberId> = members.collect();
    members.sort();
    members.dedup();
    members
}
