//! Whether a key may propose, approve or reject a record. The charter and the fold both use this.

use super::ballot::{Ballot, Vote};
use super::membership::{Membership, View};
use super::tally::{Candidate, Quorum, Signer, Tally};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, Denied, Hash, PublicKey};

impl Membership {
    /// The candidate for `act` at `at`. It has its author's vote, unless that is invalid or revoked.
    pub(crate) fn propose(
        &self,
        dag: &Dag,
        at: Ix,
        act: &Act,
        author: Signer,
        quorum: Quorum,
    ) -> Result<Candidate, Denied> {
        let key = &self.devices[&author.device].key;
        let narrows = self.narrows(dag, at, act, quorum);
        let mut candidate = Candidate { narrows, ..Candidate::new(at, author, quorum) };
        let signer = self.signer(dag, key, at, self.view_for(dag, at, narrows));
        if let Quorum::Author(least) = quorum {
            let signer = signer.ok_or(Denied::NotAMember)?;
            if signer.role < least {
                let needs_admin = least == Role::Admin;
                return Err(if needs_admin { Denied::NotAnAdmin } else { Denied::Auditor });
            }
            candidate.ballot = Ballot::single_signer(at, signer.member);
        } else if let Some(signer) = signer {
            candidate.ballot.votes.extend(self.vote(dag, &candidate, at, &signer).ok());
        }
        Ok(candidate)
    }

    /// The index of `proposal`, and the vote that an approval by `key` at `at` adds to it.
    pub(crate) fn approval(
        &self,
        dag: &Dag,
        tally: &Tally,
        at: Ix,
        key: &PublicKey,
        proposal: &Hash,
    ) -> Result<(Ix, Vote), Denied> {
        let candidate = tally.get(dag, proposal, at)?;
        let view = self.view_for(dag, at, candidate.narrows);
        let signer = self.signer(dag, key, at, view).ok_or(Denied::NotAMember)?;
        Ok((candidate.ballot.record, self.vote(dag, candidate, at, &signer)?))
    }

    /// The index of `proposal`, if `key` may reject it at `at`. Approvals that have not seen a
    /// rejection still count, so nobody can undo a decision by backdating a rejection.
    pub(crate) fn rejection(
        &self,
        dag: &Dag,
        tally: &Tally,
        at: Ix,
        key: &PublicKey,
        proposal: &Hash,
    ) -> Result<Ix, Denied> {
        let signer = self.signer(dag, key, at, View::All).ok_or(Denied::NotAMember)?;
        let candidate = tally.get(dag, proposal, at)?;
        if candidate.ballot.passed_before(dag, at) {
            return Err(Denied::Closed);
        }
        let is_entitled = signer.role == Role::Admin || signer.member == candidate.author.member;
        is_entitled.then_some(candidate.ballot.record).ok_or(Denied::NotAnAdmin)
    }

    fn vote(&self, dag: &Dag, on: &Candidate, at: Ix, by: &Signer) -> Result<Vote, Denied> {
        let is_target = matches!(on.quorum, Quorum::OtherAdmins(_, target) if target == by.member);
        if by.role != Role::Admin || is_target {
            return Err(Denied::NotAnAdmin);
        }
        if matches!(on.quorum, Quorum::Author(_))
            || (at != on.ballot.record && self.recovered_between(dag, on.ballot.record, at))
            || on.rejections.iter().any(|rejection| dag.precedes(*rejection, at))
        {
            return Err(Denied::Closed);
        }
        let former_admins = self.former_admins(dag, at, self.view_for(dag, at, on.narrows));
        let required = self.votes_required(dag, on, at);
        Ok(Vote { at, member: by.member, required, former_admins })
    }

    /// How many members must sign `candidate` for a vote at `at` to count.
    pub(crate) fn votes_required(&self, dag: &Dag, candidate: &Candidate, at: Ix) -> usize {
        let record = candidate.ballot.record;
        let known = match candidate.quorum {
            Quorum::Author(_) | Quorum::OneAdmin => return 1,
            Quorum::Threshold => self.threshold(dag, record),
            Quorum::OtherAdmins(count, _) => count,
        };
        known.max(self.threshold_between(dag, record, at))
    }
}
