//! Collecting signatures on records, whatever they say.

use std::collections::BTreeMap;

use super::{Ballot, Denied, Roll, Signer, View, Vote};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, Hash, MemberId, PublicKey};

/// Whose signatures a record needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// Its author's, who must have at least this role.
    Author(Role),
    /// Any one admin's.
    OneAdmin,
    /// Those of as many admins as the threshold says.
    Threshold,
    /// Those of this many admins, none of them the one whom it removes.
    OtherAdmins(usize, MemberId),
}

/// A record that its author was entitled to put forward.
#[derive(Debug, Clone)]
pub(crate) struct Motion {
    pub(crate) author: Signer,
    pub(crate) need: Need,
    /// Whether it only takes something away.
    pub(super) narrows: bool,
    pub(crate) ballot: Ballot,
    pub(crate) rejections: Vec<Ix>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Tally(pub(crate) BTreeMap<Ix, Motion>);

impl Motion {
    /// The record at `at`, signed by `key`, with its author's own signature counted if it counts.
    pub(crate) fn new(
        dag: &Dag,
        roll: &Roll,
        (at, key): (Ix, &PublicKey),
        act: &Act,
        need: impl FnOnce(&Signer) -> Result<Need, Denied>,
    ) -> Result<Self, Denied> {
        let author = roll.signer(dag, key, at, View::Past).ok_or(Denied::NotAMember)?;
        let need = need(&author)?;
        let ballot = Ballot { record: at, votes: Vec::new() };
        let narrows = roll.narrows(dag, at, act, need);
        let mut motion = Self { author, need, narrows, ballot, rejections: Vec::new() };
        match (need, roll.signer(dag, key, at, roll.view_for(dag, at, narrows))) {
            (Need::Author(_), None) => return Err(Denied::NotAMember),
            (Need::Author(least), Some(signer)) if signer.role < least => {
                return Err(if least == Role::Admin {
                    Denied::NotAnAdmin
                } else {
                    Denied::Auditor
                });
            }
            (Need::Author(_), Some(signer)) => motion.ballot = Ballot::sole(at, signer.member),
            (_, Some(signer)) => {
                motion.ballot.votes.extend(motion.vote(dag, roll, at, &signer).ok())
            }
            (_, None) => {}
        }
        Ok(motion)
    }

    /// What the signature of `signer` at `at` would add.
    pub(crate) fn vote(
        &self,
        dag: &Dag,
        roll: &Roll,
        at: Ix,
        signer: &Signer,
    ) -> Result<Vote, Denied> {
        let own_target =
            matches!(self.need, Need::OtherAdmins(_, target) if target == signer.member);
        if signer.role != Role::Admin || own_target {
            return Err(Denied::NotAnAdmin);
        }
        if matches!(self.need, Need::Author(_))
            || (at != self.ballot.record && roll.recovered_between(dag, self.ballot.record, at))
            || self.rejections.iter().any(|r| dag.precedes(*r, at))
        {
            return Err(Denied::Closed);
        }
        Ok(Vote {
            at,
            member: signer.member,
            bar: self.bar(dag, roll, at),
            lapsed: roll.lapsed(dag, at, roll.view_for(dag, at, self.narrows)),
        })
    }

    /// How many must sign, for a signature at `at` to count.
    pub(crate) fn bar(&self, dag: &Dag, roll: &Roll, at: Ix) -> usize {
        let record = self.ballot.record;
        match self.need {
            Need::Author(_) | Need::OneAdmin => 1,
            Need::Threshold => roll.threshold(dag, record).max(roll.raised_since(dag, record, at)),
            Need::OtherAdmins(count, _) => count.max(roll.raised_since(dag, record, at)),
        }
    }
}

impl Tally {
    pub(crate) fn get(&self, dag: &Dag, record: &Hash, at: Ix) -> Result<&Motion, Denied> {
        dag.place_before(record, at).and_then(|ix| self.0.get(&ix)).ok_or(Denied::NoSuchThing)
    }

    /// What an approval of `proposal` at `at` by `key` would add.
    pub(crate) fn approval(
        &self,
        dag: &Dag,
        roll: &Roll,
        (at, key): (Ix, &PublicKey),
        proposal: &Hash,
    ) -> Result<(Ix, Vote), Denied> {
        let motion = self.get(dag, proposal, at)?;
        let view = roll.view_for(dag, at, motion.narrows);
        let signer = roll.signer(dag, key, at, view).ok_or(Denied::NotAMember)?;
        Ok((motion.ballot.record, motion.vote(dag, roll, at, &signer)?))
    }

    /// Counts an approval, and says whether it is the one that makes the record pass.
    pub(crate) fn count(&mut self, record: Ix, vote: Vote) -> bool {
        self.0.get_mut(&record).is_some_and(|motion| {
            let passed_already = motion.ballot.passed();
            motion.ballot.votes.push(vote);
            !passed_already && motion.ballot.passed()
        })
    }

    /// The proposal that a rejection at `at` by `key` would close. Approvals that did not know of
    /// a rejection still count, so that none can be backdated to undo a decision.
    pub(crate) fn rejection(
        &self,
        dag: &Dag,
        roll: &Roll,
        (at, key): (Ix, &PublicKey),
        proposal: &Hash,
    ) -> Result<Ix, Denied> {
        let signer = roll.signer(dag, key, at, View::All).ok_or(Denied::NotAMember)?;
        let motion = self.get(dag, proposal, at)?;
        if motion.ballot.passed_before(dag, at) {
            return Err(Denied::Closed);
        }
        let entitled = signer.role == Role::Admin || signer.member == motion.author.member;
        entitled.then_some(motion.ballot.record).ok_or(Denied::NotAnAdmin)
    }

    pub(crate) fn close(&mut self, record: Ix, rejection: Ix) {
        self.0.entry(record).and_modify(|motion| motion.rejections.push(rejection));
    }

    pub(crate) fn passed_before(&self, dag: &Dag, record: Ix, at: Ix) -> bool {
        self.0.get(&record).is_some_and(|motion| motion.ballot.passed_before(dag, at))
    }
}
