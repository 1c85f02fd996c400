//! Which recoveries count.
//!
//! A recovery voids what is concurrent with it, and that may be the very record that retired its key.
//! Nothing in the two records shows whether a former admin has backdated the recovery or a thief has
//! retired the owner's key. So a replica keeps what it had first, and reports a dispute.

use super::{Roll, Standoff, settle_curbs};
use crate::Act;
use crate::dag::{Dag, Ix};

/// Reads the charter from `records`, the places of those that bear on it.
pub(crate) fn settle(dag: &Dag, records: &[Ix]) -> (Roll, Standoff) {
    let mut counted: Vec<Ix> = Vec::new();
    let mut refused: Vec<Ix> = Vec::new();
    for at in records.iter().copied() {
        if !matches!(dag[at].act(), Act::Recover(_)) {
            counted.push(at);
            continue;
        }
        let past = Vec::from_iter(counted.iter().copied().filter(|it| dag.precedes(*it, at)));
        if !has_enough_keys(dag, &past, at) {
            continue;
        }
        let is_unopposed = past.len() == counted.len() || has_enough_keys(dag, &counted, at);
        if is_unopposed { &mut counted } else { &mut refused }.push(at);
    }

    let (roll, mut standoff) = settle_curbs(dag, &counted);
    let is_open = |at: &&Ix| !roll.recoveries.iter().any(|later| dag.precedes(**at, *later));
    for at in refused.iter().filter(is_open).copied() {
        let earlier = counted.iter().copied().filter(|it| *it < at && !dag.precedes(*it, at));
        let opposing = Vec::from_iter(earlier);
        let is_head = |it: &&Ix| !opposing.iter().any(|later| dag.precedes(**it, *later));
        standoff.signatures.extend(opposing.iter().filter(is_head));
        standoff.kept.extend(opposing.iter().filter(|it| may_retire_keys(dag[**it].act())));
        standoff.voided.insert(at);
    }
    for at in roll.recoveries.iter().filter(is_open).copied() {
        let mut others = counted.clone();
        others.retain(|it| *it != at && !dag.precedes(at, *it));
        let opposing = Vec::from_iter(others.iter().copied().filter(|it| !dag.precedes(*it, at)));
        if !opposing.is_empty() && !has_enough_keys(dag, &others, at) {
            standoff.signatures.insert(at);
            standoff.kept.insert(at);
            standoff.voided.extend(opposing.iter().filter(|it| may_retire_keys(dag[**it].act())));
        }
    }
    (roll, standoff)
}

/// Whether the keys of `recovery` suffice in the team that `records` come to.
fn has_enough_keys(dag: &Dag, records: &[Ix], recovery: Ix) -> bool {
    let Act::Recover(recover) = dag[recovery].act() else { return false };
    let (roll, _) = settle_curbs(dag, records);
    roll.may_recover(dag, &recover.keys(dag[recovery].author()))
}

fn may_retire_keys(act: &Act) -> bool {
    matches!(
        act,
        Act::SetRecoveryKey(_)
            | Act::SetThreshold(_)
            | Act::SetRole(_)
            | Act::RemoveMember(_)
            | Act::RemoveDevice(_)
            | Act::RevokeInvite(_)
            | Act::Recover(_)
            | Act::Approve(_)
    )
}
