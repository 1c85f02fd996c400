//! Which recoveries are valid.
//!
//! A recovery voids what admins have signed concurrently, and that may include the record that
//! retired the recovery's key. Either a former admin has backdated the recovery, or a thief has
//! retired the owner's key, and the two records do not show which. So a replica keeps whichever it
//! received first, and reports a dispute.

use std::collections::BTreeSet;

use super::fixed_point::solve;
use super::membership::Membership;
use crate::dag::{Dag, Ix};
use crate::{Act, PublicKey};

/// Starts from the charter without recoveries, and adds each valid one in order of arrival.
pub(super) fn settle_with_valid_recoveries(dag: &Dag, records: &[Ix]) -> Membership {
    let (recoveries, mut accepted): (Vec<Ix>, Vec<Ix>) =
        records.iter().partition(|it| is_recovery(dag, **it));
    let mut membership = solve(dag, &accepted);
    let mut refused = Vec::new();
    let mut known_keys = None;
    for recovery in recoveries {
        // Any key that the DAG knows can sign a recovery, and validating one replays the charter.
        // So skip, cheaply, those whose author was never a recovery key.
        let keys = known_keys.get_or_insert_with(|| all_recovery_keys(dag, &accepted, &membership));
        if !keys.contains(&dag[recovery].author()) {
            continue;
        }
        let position = accepted.partition_point(|it| *it < recovery);
        if is_valid(dag, &accepted[..position], recovery) {
            accepted.insert(position, recovery);
            membership = solve(dag, &accepted);
            known_keys = None;
        } else {
            refused.push(recovery);
        }
    }
    report_disputes(dag, &accepted, &refused, &mut membership);
    membership
}

/// Adds to the dispute each recovery that a replica with another order of arrival would judge
/// differently, unless a later recovery has settled the matter.
fn report_disputes(dag: &Dag, accepted: &[Ix], refused: &[Ix], membership: &mut Membership) {
    let mut dispute = std::mem::take(&mut membership.dispute);
    let is_unsettled = |at: &Ix| !membership.has_recovery_after(dag, *at);
    let hash = |ix: &Ix| dag[*ix].hash();
    let may_retire_keys = |ix: &&Ix| may_retire_keys(dag[**ix].act());
    for at in refused.iter().copied().filter(is_unsettled) {
        let mut opposing = accepted.to_vec();
        opposing.retain(|it| *it < at && !dag.precedes(*it, at));
        let is_head = |it: &&Ix| !opposing.iter().any(|later| dag.precedes(**it, *later));
        dispute.signatures.extend(opposing.iter().filter(is_head).map(hash));
        dispute.kept.extend(opposing.iter().filter(may_retire_keys).map(hash));
        dispute.voided.insert(hash(&at));
    }
    for at in membership.recoveries.iter().copied().filter(is_unsettled) {
        let mut others = accepted.to_vec();
        others.retain(|it| *it != at && !dag.precedes(at, *it));
        let opposing = Vec::from_iter(others.iter().copied().filter(|it| !dag.precedes(*it, at)));
        if !opposing.is_empty() && !has_enough_keys(dag, &solve(dag, &others), at) {
            dispute.signatures.insert(hash(&at));
            dispute.kept.insert(hash(&at));
            dispute.voided.extend(opposing.iter().filter(may_retire_keys).map(hash));
        }
    }
    membership.dispute = dispute;
}

fn is_recovery(dag: &Dag, at: Ix) -> bool {
    matches!(dag[at].act(), Act::Recover(_))
}

/// Every recovery key that an admin has registered in `records`, whose membership is `settled`.
/// A replay with no revocations adds the keys whose registration a concurrent record has voided.
fn all_recovery_keys(dag: &Dag, records: &[Ix], settled: &Membership) -> BTreeSet<PublicKey> {
    let unrevoked = Membership::replay(dag, records, Vec::new());
    let all = [&unrevoked, settled].into_iter().filter_map(|it| it.recovery_keys(dag));
    all.flat_map(|keys| keys.current.into_iter().map(|it| it.key).chain(keys.retired)).collect()
}

/// Whether the keys of `recovery` suffice both in its causal past and in `earlier`, the records
/// that this replica had when the recovery arrived.
fn is_valid(dag: &Dag, earlier: &[Ix], recovery: Ix) -> bool {
    let (past, concurrent): (Vec<Ix>, Vec<Ix>) =
        earlier.iter().partition(|it| dag.precedes(**it, recovery));
    let is_valid_on_arrival = || {
        let membership = solve(dag, earlier);
        // Refuse a recovery that is concurrent with an accepted one: each would demote the other's
        // admins, which retires their keys. The founding key of a version 1 team is not retired
        // that way, so such a team accepts both.
        let has_rival = concurrent.iter().any(|it| is_recovery(dag, *it))
            && !membership.recovery_keys(dag).is_some_and(|it| it.has_legacy_key());
        has_enough_keys(dag, &membership, recovery) && !has_rival
    };
    has_enough_keys(dag, &solve(dag, &past), recovery)
        && (concurrent.is_empty() || is_valid_on_arrival())
}

fn has_enough_keys(dag: &Dag, membership: &Membership, recovery: Ix) -> bool {
    let Act::Recover(recover) = dag[recovery].act() else { return false };
    membership.may_recover(dag, &recover.keys(dag[recovery].author()))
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
