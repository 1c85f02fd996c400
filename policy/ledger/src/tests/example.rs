//! The worked example in `docs/specs/ledger.md` and on [`crate::authority::settle`].

use super::*;
use crate::authority::{Membership, affects_charter};
use crate::dag::Dag;

const ALICE: usize = 0;
const BOB: usize = 1;
const CAROL: usize = 2;
const DAVE: usize = 3;

/// Alice and Bob are admins, Carol and Dave are developers, and the threshold is 1.
fn team() -> History {
    let mut history = History::founded_by("alice");
    history.devices.push([history.id().record(); 2]);
    for (name, role) in
        [("bob", Role::Admin), ("carol", Role::Developer), ("dave", Role::Developer)]
    {
        let device = key(history.devices.len(), 0);
        let join = history.admit(&key(ALICE, 0), member_invite(name, role), &device);
        history.devices.push([join; 2]);
    }
    history
}

/// The revocations that pass in each of the first three rounds.
fn rounds(history: &History) -> [BTreeSet<Hash>; 3] {
    let mut dag = Dag::new(history.id());
    history
        .records
        .iter()
        .for_each(|record| dag.insert(record.clone(), &mut Default::default()).unwrap());
    let charter = Vec::from_iter((0..dag.len()).filter(|it| affects_charter(&dag, dag[*it].act())));
    let mut assumed = Vec::new();
    std::array::from_fn(|_| {
        assumed = Membership::replay(&dag, &charter, assumed.clone()).revocations(&dag);
        assumed.iter().map(|it| dag[it.ballot.record].hash()).collect()
    })
}

#[test]
fn a_removal_voids_a_concurrent_promotion_and_what_depends_on_it() {
    let mut history = team();
    let start = history.heads();
    let a = history.sign_at(start.clone(), &key(ALICE, 0), history.removal(BOB));
    let b = history.sign_at(start, &key(BOB, 0), history.set_role(CAROL, Role::Admin));
    let c = history.sign_at(vec![b], &key(CAROL, 0), history.removal(DAVE));
    assert_eq!(rounds(&history), [[a, b, c].into(), [a].into(), [a].into()]);

    let roles = [ALICE, BOB, CAROL, DAVE].map(|person| history.role(person));
    assert_eq!(roles, [Some(Role::Admin), None, Some(Role::Developer), Some(Role::Developer)]);
    let statuses = [a, b, c].map(|record| history.ledger().status(&record));
    assert_eq!(statuses, [RecordStatus::Passed, RecordStatus::Void, RecordStatus::Proposed]);

    // A replica that receives B and C before A ends with the same team.
    let team = history.team();
    history.records.sort_by_key(|record| record.hash() == a);
    assert!(history.team() == team && team.dispute.is_none());

    // Bob's own removal of Dave only narrows, so it survives.
    history.sign_at(vec![b], &key(BOB, 0), history.removal(DAVE));
    assert_eq!(history.role(DAVE), None);
}

#[test]
fn admins_who_remove_each_other_are_a_dispute_that_the_first_to_arrive_wins() {
    let mut history = team();
    let start = history.heads();
    let a = history.sign_at(start.clone(), &key(ALICE, 0), history.removal(BOB));
    let b = history.sign_at(start, &key(BOB, 0), history.removal(ALICE));
    assert_eq!(rounds(&history), [[a, b].into(), [].into(), [a, b].into()]);

    for (first, second, removed) in [(a, b, BOB), (b, a, ALICE)] {
        history.records.sort_by_key(|record| record.hash() == second);
        let dispute = history.team().dispute.clone().unwrap();
        assert_eq!((dispute.kept, dispute.voided), ([first].into(), [second].into()));
        assert_eq!(history.role(removed), None);
    }
}
