//! Which recoveries count.
//!
//! A recovery voids what is concurrent with it, and that may be the very record that retired its key.
//! Nothing in the two records shows whether a former admin has backdated the recovery or a thief has
//! retired the owner's key. So a replica keeps what it had first, and reports a dispute.

use std::collections::BTreeSet;

use super::{Roll, Standoff, settle_curbs};
use crate::dag::{Dag, Ix};
use crate::{Act, PublicKey};

/// Reads the charter from `records`, the places of those that bear on it.
pub(crate) fn settle(dag: &Dag, records: &[Ix]) -> (Roll, Standoff) {
    let mut counted: Vec<Ix> = Vec::new();
    let mut refused: Vec<Ix> = Vec::new();
    let mut known_keys = None;
    for at in records.iter().copied() {
        if !is_recovery(dag, at) {
            counted.push(at);
        } else if !known_keys
            .get_or_insert_with(|| keys_ever(dag, records, &counted))
            .contains(&dag[at].author())
        {
            // Any key that the DAG knows can sign these, and judging each would take a reading of the charter.
        } else if counts(dag, &counted, at) {
            counted.push(at);
            known_keys = None;
        } else {
            refused.push(at);
        }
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

fn is_recovery(dag: &Dag, at: Ix) -> bool {
    matches!(dag[at].act(), Act::Recover(_))
}

/// Every key that an admin has made, whether or not something concurrent has voided that.
fn keys_ever(dag: &Dag, records: &[Ix], counted: &[Ix]) -> BTreeSet<PublicKey> {
    let mut records = records.to_vec();
    records.retain(|it| !is_recovery(dag, *it) || counted.binary_search(it).is_ok());
    let rolls = [Roll::read(dag, &records, Vec::new()), settle_curbs(dag, &records).0];
    let all = rolls.iter().filter_map(|roll| roll.recovery_keys(dag));
    all.flat_map(|keys| keys.current.into_iter().map(|it| it.key).chain(keys.retired)).collect()
}

/// Whether `recovery` counts on a replica that had the records `earlier` before it.
fn counts(dag: &Dag, earlier: &[Ix], recovery: Ix) -> bool {
    let (past, concurrent): (Vec<Ix>, Vec<Ix>) =
        earlier.iter().partition(|it| dag.precedes(**it, recovery));
    // Two would depose each other's admins and retire every key, but for that of version 1.
    let has_rival = || {
        let keys = || settle_curbs(dag, earlier).0.recovery_keys(dag);
        concurrent.iter().any(|it| is_recovery(dag, *it))
            && !keys().is_some_and(|it| it.has_legacy_key())
    };
    has_enough_keys(dag, &past, recovery)
        && (concurrent.is_empty() || (has_enough_keys(dag, earlier, recovery) && !has_rival()))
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
