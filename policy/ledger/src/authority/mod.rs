//! Who may sign what, at each place in the DAG.
//!
//! A signature draws its authority from grants in its causal past, and loses it to any [`Curb`]
//! that was signed without knowledge of it. Curbs are themselves signed, so the set of them is a
//! fixed point: [`settle`] assumes a set, reads the charter under it, and repeats with the set that
//! it found until the two agree.

mod ballot;
mod charter;
mod curbs;
mod logins;
mod narrowing;
mod recoveries;
mod recovery_keys;
mod roll;
mod tally;
mod witnesses;

use std::collections::BTreeSet;

pub(crate) use ballot::{Ballot, Vote};
pub(crate) use recoveries::settle;
pub(crate) use roll::{Roll, Signer, View};
pub(crate) use tally::{Motion, Need, Tally};

use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, Hash, MemberId};

/// Why a record can have no effect, whoever else signs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Denied {
    #[error("this device is not, or is no longer, a member's")]
    NotAMember,
    #[error("only an admin can do that")]
    NotAnAdmin,
    #[error("an auditor has no CVMs or secrets")]
    Auditor,
    #[error("only its owner can do that")]
    NotTheOwner,
    #[error("it names something that the team does not have")]
    NoSuchThing,
    #[error("it would leave the team with fewer admins than its threshold, and so lock it out")]
    LockOut,
    #[error("it would remove the member's last device; remove the member instead")]
    LastDevice,
    #[error("the proposal is closed")]
    Closed,
    #[error("the ticket is used, expired or void")]
    Ticket,
    #[error("the charter does not accept this login")]
    Login,
    #[error("a member who logs in adds a device by running `umbra auth login` on it")]
    SignedOn,
    #[error("these recovery keys are retired, or too few for the threshold")]
    RecoveryKeys,
}

/// A passed record that takes authority away, also from signatures concurrent with it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Curb {
    ballot: Ballot,
    effect: Effect,
    /// For a curb on an admin that fewer than the threshold signed: the first records by which
    /// admins built on it. It reaches concurrent signatures only as far as these do, or one admin
    /// could undo the team's old decisions by backdating the removal of their own device.
    ratification: Option<Ballot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Effect {
    RemoveMember(MemberId),
    /// By the record that added the device.
    RemoveDevice(Ix),
    /// Also a promotion, which takes from one admin the power to remove that member.
    SetRole(MemberId, Role),
    Threshold(usize),
    /// The record says how.
    SignOn,
}

impl Curb {
    fn reaches(&self, dag: &Dag, at: Ix) -> bool {
        self.ballot.passed_before(dag, at) || self.in_full().passed_unaware_of(dag, at)
    }

    fn in_full(&self) -> &Ballot {
        self.ratification.as_ref().unwrap_or(&self.ballot)
    }

    fn is(&self, other: &Self) -> bool {
        self.ballot.record == other.ballot.record && self.effect == other.effect
    }
}

/// Records that void each other, and the side that this replica keeps.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Standoff {
    pub(crate) kept: BTreeSet<Ix>,
    pub(crate) voided: BTreeSet<Ix>,
    /// The signatures on which the kept side first passed here.
    pub(crate) signatures: BTreeSet<Ix>,
}

/// Reads the charter from `records`, among which every recovery counts.
fn settle_curbs(dag: &Dag, records: &[Ix]) -> (Roll, Standoff) {
    let upheld: BTreeSet<Hash> = records
        .iter()
        .filter_map(
            |ix| if let Act::Recover(recover) = dag[*ix].act() { Some(recover) } else { None },
        )
        .flat_map(|recover| recover.uphold.iter().copied())
        .collect();
    let mut kept: Vec<Curb> = Vec::new();
    let mut disputed = BTreeSet::new();
    let mut roll = loop {
        match converge(dag, records, &kept) {
            Ok(roll) => break roll,
            Err(cycle) => {
                disputed.extend(cycle.iter().map(|curb| curb.ballot.record));
                kept.extend(cycle.into_iter().min_by_key(|curb| {
                    (!upheld.contains(&dag[curb.ballot.record].hash()), curb.in_full().arrival())
                }));
            }
        }
    };
    // A curb may have wavered only because its signer was in dispute. It is no side to be kept.
    for candidate in kept.clone() {
        let others: Vec<Curb> = kept.iter().filter(|curb| !curb.is(&candidate)).cloned().collect();
        if let Ok(simpler) = converge(dag, records, &others) {
            (roll, kept) = (simpler, others);
        }
    }
    let holds = |ix: &Ix| roll.assumed.iter().any(|curb| curb.ballot.record == *ix);
    let settled = |ix: &Ix| roll.recoveries.iter().any(|recovery| dag.precedes(*ix, *recovery));
    disputed.retain(|ix| !settled(ix) && !kept.iter().any(|curb| curb.ballot.record == *ix));
    // The losing side may still hold in part, as a removal that has lost its reach into the past.
    let lost: BTreeSet<Ix> = disputed.iter().copied().filter(|ix| !holds(ix)).collect();
    let voided = if lost.is_empty() { disputed } else { lost };
    let kept = || kept.iter().map(|curb| &curb.ballot).filter(|_| !voided.is_empty());
    let signatures = kept()
        .flat_map(|ballot| ballot.votes.iter().map(|v| v.at).filter(|at| *at <= ballot.arrival()));
    let signatures = signatures.collect();
    let kept = kept().map(|ballot| ballot.record).collect();
    (roll, Standoff { kept, voided, signatures })
}

/// The roll under which the curbs found are the curbs assumed, or else the curbs that come and go.
fn converge(dag: &Dag, records: &[Ix], kept: &[Curb]) -> Result<Roll, Vec<Curb>> {
    let mut tried: Vec<Vec<Curb>> = Vec::new();
    let mut assumed = kept.to_vec();
    loop {
        let roll = Roll::read(dag, records, assumed.clone());
        let mut found = kept.to_vec();
        found.extend(roll.curbs(dag).into_iter().filter(|curb| !kept.iter().any(|k| k.is(curb))));
        if found == assumed {
            return Ok(roll);
        }
        tried.push(assumed);
        if let Some(start) = tried.iter().position(|earlier| *earlier == found) {
            let cycle = &tried[start..];
            let steady = |curb: &&Curb| cycle.iter().all(|set| set.contains(curb));
            return Err(cycle.iter().flatten().filter(|curb| !steady(curb)).cloned().collect());
        }
        assumed = found;
    }
}

/// Whether `act` can change who may sign what. An approval or rejection follows its proposal.
pub(crate) fn bears_on_charter(dag: &Dag, act: &Act) -> bool {
    let subject = match act {
        Act::Approve(approve) => dag.place(&approve.proposal).map(|ix| dag[ix].act()),
        Act::Reject(reject) => dag.place(&reject.proposal).map(|ix| dag[ix].act()),
        act => Some(act),
    };
    subject.is_some_and(|act| {
        matches!(
            act,
            Act::Found(_)
                | Act::Recover(_)
                | Act::SetThreshold(_)
                | Act::Invite(_)
                | Act::AddBot(_)
                | Act::SetRole(_)
                | Act::RemoveMember(_)
                | Act::InviteDevice(_)
                | Act::Join(_)
                | Act::SetSignOn(_)
                | Act::Login(_)
                | Act::Choose(_)
                | Act::RemoveDevice(_)
                | Act::SetRecoveryKey(_)
                | Act::RevokeInvite(_)
                | Act::Witness(_)
        )
    })
}
