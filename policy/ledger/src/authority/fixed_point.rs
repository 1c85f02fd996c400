//! The rounds that [`settle`](super::settle) describes, and breaking a cycle among them.

use std::collections::BTreeSet;

use super::membership::{Membership, Revocation};
use crate::dag::{Dag, Ix};
use crate::{Act, Dispute, Hash};

/// Computes the membership from `records`, and takes every recovery among them as valid.
///
/// When the rounds cycle, one revocation of the cycle is *pinned*: assumed in every round, whether
/// or not it passes. That is one that a recovery upholds, or else the first to pass on this replica.
pub(super) fn solve(dag: &Dag, records: &[Ix]) -> Membership {
    let is_upheld = |revocation: &Revocation| {
        let hash = dag[revocation.ballot.record].hash();
        (records.iter())
            .any(|ix| matches!(dag[*ix].act(), Act::Recover(it) if it.uphold.contains(&hash)))
    };
    let mut pinned: Vec<Revocation> = Vec::new();
    let mut unstable = BTreeSet::new();
    let mut membership = loop {
        match converge(dag, records, &pinned) {
            Ok(membership) => break membership,
            Err(cycle) => {
                unstable.extend(cycle.iter().map(|it| it.ballot.record));
                let priority = |it: &Revocation| (!is_upheld(it), it.full_ballot().passed_at());
                pinned.extend(cycle.into_iter().min_by_key(priority));
            }
        }
    };
    // A revocation can be unstable only because its signer is disputed. It is then not a side of
    // the dispute, and the rounds converge without pinning it, so unpin it.
    for revocation in pinned.clone() {
        let others = Vec::from_iter(pinned.iter().filter(|it| !it.is(&revocation)).cloned());
        if let Ok(converged) = converge(dag, records, &others) {
            membership = converged;
            pinned = others;
        }
    }
    membership.dispute = describe_dispute(dag, &membership, &pinned, unstable);
    membership
}

/// Runs rounds until the revocations that pass are the ones assumed. If the rounds cycle instead,
/// returns the unstable revocations: those in some rounds of the cycle but not in all.
fn converge(
    dag: &Dag,
    records: &[Ix],
    pinned: &[Revocation],
) -> Result<Membership, Vec<Revocation>> {
    let mut tried: Vec<Vec<Revocation>> = Vec::new();
    let mut assumed = pinned.to_vec();
    loop {
        let membership = Membership::replay(dag, records, assumed.clone());
        let is_pinned = |revocation: &Revocation| pinned.iter().any(|it| it.is(revocation));
        let mut passed = pinned.to_vec();
        passed.extend(membership.revocations(dag).into_iter().filter(|it| !is_pinned(it)));
        if passed == assumed {
            return Ok(membership);
        }
        tried.push(assumed);
        if let Some(start) = tried.iter().position(|earlier| *earlier == passed) {
            let cycle = &tried[start..];
            let is_stable = |it: &Revocation| cycle.iter().all(|round| round.contains(it));
            return Err(cycle.iter().flatten().filter(|it| !is_stable(it)).cloned().collect());
        }
        assumed = passed;
    }
}

/// The pinned revocations against the other `unstable` ones, except those that a recovery settled.
fn describe_dispute(
    dag: &Dag,
    membership: &Membership,
    pinned: &[Revocation],
    mut unstable: BTreeSet<Ix>,
) -> Dispute {
    let is_among = |all: &[Revocation], record| all.iter().any(|it| it.ballot.record == record);
    unstable.retain(|it| !membership.has_recovery_after(dag, *it) && !is_among(pinned, *it));
    if unstable.is_empty() {
        return Dispute::default();
    }
    // A revocation on the losing side can still hold in part, as a removal does that no longer
    // applies to concurrent signatures. Report those only if nothing was voided completely.
    if unstable.iter().any(|it| !is_among(&membership.assumed, *it)) {
        unstable.retain(|it| !is_among(&membership.assumed, *it));
    }
    let hash = |ix: Ix| -> Hash { dag[ix].hash() };
    let signatures = pinned.iter().flat_map(|Revocation { ballot, .. }| {
        ballot.votes.iter().map(|vote| vote.at).filter(|at| *at <= ballot.passed_at())
    });
    Dispute {
        kept: pinned.iter().map(|it| hash(it.ballot.record)).collect(),
        voided: unstable.into_iter().map(hash).collect(),
        signatures: signatures.map(hash).collect(),
    }
}
