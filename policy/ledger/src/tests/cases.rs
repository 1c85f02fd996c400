//! Particular histories, and records that a ledger must not take.

use super::*;
use crate::{MemberId, TeamId};

const ALL_CLOSED: [Value; RULES] = [Value::Removed; RULES];

#[test]
fn what_a_removed_admin_backdates_is_void_with_all_that_came_of_it_but_for_blocks() {
    let mut history = History::new(1);
    history.sign(&key(1, 0), history.edit(0, Value::Allow));
    let before = history.heads();
    history.sign(&key(0, 0), RemoveMember { member: MemberId::of(history.devices[1][0]) });

    let mut edit = history.edit(1, Value::Allow);
    edit.edits.extend(history.edit(2, Value::Block).edits);
    history.sign_on(before.clone(), &key(1, 1), edit);
    let invite =
        Invite { name: named("puppet"), role: Role::Admin, ticket: ticket().public(), expires: 0 };
    let invite = history.sign_on(before, &key(1, 0), invite);
    let join = history.sign_on(vec![invite], &key(7, 0), history.join(invite, &key(7, 0)));
    history.sign_on(vec![join], &key(7, 0), history.edit(1, Value::Allow));
    assert_eq!(verdicts(&history.team()), [Value::Allow, Value::Removed, Value::Block]);
    assert_eq!(history.team().current_members().count(), PEOPLE - 1);
}

#[test]
fn a_removed_admin_gains_nothing_by_using_their_old_ticket_again() {
    let mut history = History::new(1);
    let Act::Join(first) = history.records[4].act().clone() else {
        panic!("record 4 admits person 1")
    };
    history.sign(&key(0, 0), RemoveMember { member: MemberId::of(history.devices[1][0]) });
    let again = history.sign_on(
        vec![first.invite, history.records[2].hash()],
        &key(7, 0),
        history.join(first.invite, &key(7, 0)),
    );
    let promotion = history.sign_on(
        vec![again],
        &key(7, 0),
        SetRole { member: MemberId::of(again), role: Role::Admin },
    );
    history.sign_on(vec![promotion], &key(7, 0), history.edit(0, Value::Allow));
    assert_eq!(verdicts(&history.team()), ALL_CLOSED);
    assert_eq!(history.team().member_with(&key(7, 0).public()), None);
}

#[test]
fn a_stolen_device_has_no_vote_once_the_threshold_has_built_on_its_removal() {
    let mut history = History::new(2);
    let before = history.heads();
    history.sign(&key(0, 0), RemoveDevice { device: history.devices[0][1] });
    history.sign(&key(1, 0), history.edit(2, Value::Removed));
    let proposal = history.sign_on(before, &key(0, 1), history.edit(0, Value::Allow));
    history.sign_on(vec![proposal], &key(2, 0), Approve { proposal });
    assert_eq!(verdicts(&history.team()), ALL_CLOSED);
    history.sign(&key(3, 0), Approve { proposal });
    assert_eq!(verdicts(&history.team())[0], Value::Allow);
}

#[test]
fn an_approval_lapses_with_its_admin_if_the_proposal_has_not_passed() {
    let mut history = History::new(2);
    let proposal = history.sign(&key(4, 0), history.edit(0, Value::Allow));
    history.sign(&key(3, 0), Approve { proposal });
    let removal =
        history.sign(&key(0, 0), RemoveMember { member: MemberId::of(history.devices[3][0]) });
    history.sign(&key(1, 0), Approve { proposal: removal });
    history.sign(&key(0, 0), Approve { proposal });
    assert_eq!(verdicts(&history.team()), ALL_CLOSED);
    history.sign(&key(1, 0), Approve { proposal });
    assert_eq!(verdicts(&history.team())[0], Value::Allow);
}

#[test]
fn one_admin_cannot_remove_another_by_backdating_to_before_their_promotion() {
    let mut history = History::new(1);
    let before = history.heads();
    history.sign(
        &key(0, 0),
        SetRole { member: MemberId::of(history.devices[4][0]), role: Role::Admin },
    );
    history.sign(&key(0, 0), SetThreshold { threshold: 2 });
    history.sign_on(
        before,
        &key(0, 1),
        RemoveMember { member: MemberId::of(history.devices[4][0]) },
    );
    assert_eq!(history.role(4), Some(Role::Admin));
}

#[test]
fn all_the_other_admins_can_remove_one_and_the_team_is_then_frozen_until_recovery() {
    let mut history = History::new(ADMINS);
    let proposal =
        history.sign(&key(0, 0), RemoveMember { member: MemberId::of(history.devices[3][0]) });
    for admin in [1, 2] {
        assert_eq!(history.role(3), Some(Role::Admin));
        history.sign(&key(admin, 0), Approve { proposal });
    }
    assert!(history.role(3).is_none() && history.team().is_frozen());

    let before = history.heads();
    let rescuer = key(1, 1);
    history.sign(&key(9, 9), recovery(&history.id(), &rescuer, &key(9, 9)));
    history.sign_on(before, &key(1, 0), RemoveDevice { device: history.devices[1][1] });
    history.sign(&key(0, 0), history.edit(1, Value::Allow));
    history.sign(&key(1, 0), history.edit(2, Value::Allow));
    history.sign(&rescuer, history.edit(0, Value::Allow));
    assert_eq!(verdicts(&history.team()), [Value::Allow, Value::Removed, Value::Removed]);
    assert_eq!([history.role(0), history.role(1)], [Some(Role::Developer), Some(Role::Admin)]);
}

#[test]
fn an_unknown_kind_is_inert_unless_the_threshold_signs_it_as_critical() {
    let mut history = History::new(2);
    let unknown = |history: &mut History, critical| {
        let record = Record::sign_bytes(
            &key(0, 0),
            Some(history.id()),
            history.heads(),
            0,
            ("future", critical),
            vec![1],
        );
        history.records.push(Arc::new(record.unwrap()));
        history.heads()[0]
    };
    let plain = unknown(&mut history, false);
    history.sign(&key(1, 0), Approve { proposal: plain });
    let critical = unknown(&mut history, true);
    assert!(!history.team().needs_upgrade);
    history.sign(&key(1, 0), Approve { proposal: critical });
    assert_eq!(
        history.team().policy_for(&crate::CvmId([0; 32]), 0).unwrap_err(),
        PolicyError::NeedsUpgrade
    );
}

#[test]
fn a_bad_record_is_refused_and_changes_nothing_and_its_good_twin_is_taken() {
    let history = History::new(1);
    let mut ledger = Ledger::new(history.id());
    ledger.extend(history.records.clone()).unwrap();
    let id = Some(history.id());
    let heads = history.heads();
    let act = Act::from(history.edit(0, Value::Allow));
    let sign = |by: &SigningKey, team, parents| {
        Arc::new(Record::sign(by, team, parents, 0, &act).unwrap())
    };
    let good = sign(&key(0, 0), id, heads.clone());

    let unknown = Hash([7; 32]);
    let withheld = Arc::new(Record::verify(good.redacted()).unwrap());
    for (record, error) in [
        (sign(&key(0, 0), Some(TeamId::of(unknown)), heads.clone()), LedgerError::OtherTeam),
        (sign(&key(0, 0), id, vec![unknown]), LedgerError::MissingParent(unknown)),
        (sign(&key(7, 0), id, heads.clone()), LedgerError::Stranger),
        (withheld, RecordError::Body.into()),
    ] {
        assert_eq!(ledger.extend([record]), Err(error));
    }
    let encoded = cbor::encode(good.raw());
    for at in 0..encoded.len() {
        let mut altered = encoded.clone();
        altered[at] ^= 1;
        let taken = cbor::decode(&altered).ok().and_then(|raw| Record::verify(raw).ok());
        assert!(taken.is_none(), "byte {at}");
    }
    let bytes = |kind, body| {
        Record::sign_bytes(&key(0, 0), id, heads.clone(), 0, (kind, false), body).unwrap_err()
    };
    assert_eq!(bytes("future", vec![0; MAX_BODY + 1]), RecordError::TooLarge);
    assert!(matches!(
        bytes("profile.edit", [act.encode().1, vec![0]].concat()),
        RecordError::Malformed(_)
    ));
    assert_eq!(
        Record::sign(&key(0, 0), id, vec![unknown; 257], 0, &act).unwrap_err(),
        RecordError::TooLarge
    );

    assert_eq!(ledger.team(), Some(&history.team()));
    ledger.extend([good]).unwrap();
    assert_eq!(verdicts(ledger.team().unwrap())[0], Value::Allow);
}
