//! The records that are collecting signatures, or have enough.

use std::collections::BTreeMap;

use super::ballot::{Ballot, Vote};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Denied, Hash, MemberId};

/// A member, signing with one device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signer {
    pub(crate) member: MemberId,
    pub(crate) role: Role,
    /// The record that added the device.
    pub(crate) device: Ix,
}

/// Whose signatures a record needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quorum {
    /// Only its author, who must have at least this role.
    Author(Role),
    OneAdmin,
    /// As many admins as the team's threshold.
    Threshold,
    /// This many admins, not counting the admin whom the record removes.
    OtherAdmins(usize, MemberId),
}

/// A record that its author was entitled to propose. It may or may not have passed.
#[derive(Debug, Clone)]
pub(crate) struct Candidate {
    pub(crate) author: Signer,
    pub(crate) quorum: Quorum,
    /// Whether the record only takes access away. See `narrowing.rs`.
    pub(crate) narrows: bool,
    pub(crate) ballot: Ballot,
    pub(crate) rejections: Vec<Ix>,
}

impl Candidate {
    /// A candidate with no votes yet.
    pub(super) fn new(record: Ix, author: Signer, quorum: Quorum) -> Self {
        let ballot = Ballot { record, votes: Vec::new() };
        Self { author, quorum, narrows: false, ballot, rejections: Vec::new() }
    }
}

/// Candidates, by the index of their record.
#[derive(Debug, Clone, Default)]
pub(crate) struct Tally(pub(crate) BTreeMap<Ix, Candidate>);

impl Tally {
    /// The candidate whose hash is `record`, which must be in the past of `at`.
    pub(crate) fn get(&self, dag: &Dag, record: &Hash, at: Ix) -> Result<&Candidate, Denied> {
        dag.index_before(record, at).and_then(|ix| self.0.get(&ix)).ok_or(Denied::NoSuchThing)
    }

    /// Adds a vote, and returns whether it is the one that makes the record pass.
    pub(crate) fn add_vote(&mut self, record: Ix, vote: Vote) -> bool {
        self.0.get_mut(&record).is_some_and(|candidate| {
            let passed_already = candidate.ballot.passed();
            candidate.ballot.votes.push(vote);
            !passed_already && candidate.ballot.passed()
        })
    }

    pub(crate) fn add_rejection(&mut self, record: Ix, rejection: Ix) {
        self.0.entry(record).and_modify(|candidate| candidate.rejections.push(rejection));
    }

    pub(crate) fn passed_before(&self, dag: &Dag, record: Ix, at: Ix) -> bool {
        self.0.get(&record).is_some_and(|candidate| candidate.ballot.passed_before(dag, at))
    }
}
