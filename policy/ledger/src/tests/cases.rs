//! Specific histories, and records that a ledger must refuse.

use super::*;

const ALL_CLOSED: [Value; RULES] = [Value::Removed; RULES];

#[test]
fn a_removed_admins_backdated_records_are_void_except_for_blocks() {
    let mut history = History::new(1);
    history.sign(&key(1, 0), history.edit(0, Value::Allow));
    let before = history.heads();
    history.sign(&key(0, 0), history.removal(1));

    let mut edit = history.edit(1, Value::Allow);
    edit.edits.extend(history.edit(2, Value::Block).edits);
    history.sign_at(before.clone(), &key(1, 1), edit);
    let invite = history.sign_at(before, &key(1, 0), member_invite("puppet", Role::Admin));
    let join = history.sign_at(vec![invite], &key(7, 0), history.join(invite, &key(7, 0)));
    history.sign_at(vec![join], &key(7, 0), history.edit(1, Value::Allow));
    assert_eq!(verdicts(&history.team()), [Value::Allow, Value::Removed, Value::Block]);
    assert_eq!(history.team().current_members().count(), PEOPLE - 1);
}

#[test]
fn a_removed_admin_gains_nothing_by_using_their_old_ticket_again() {
    let mut history = History::new(1);
    let Act::Join(first) = history.records[4].act().clone() else {
        panic!("record 4 admits person 1")
    };
    history.sign(&key(0, 0), history.removal(1));
    let parents = vec![first.invite, history.records[2].hash()];
    let again = history.sign_at(parents, &key(7, 0), history.join(first.invite, &key(7, 0)));
    let promotion = SetRole { member: MemberId::of(again), role: Role::Admin };
    let promotion = history.sign_at(vec![again], &key(7, 0), promotion);
    history.sign_at(vec![promotion], &key(7, 0), history.edit(0, Value::Allow));
    assert_eq!(verdicts(&history.team()), ALL_CLOSED);
    assert_eq!(history.team().member_with(&key(7, 0).public()), None);
}

#[test]
fn a_stolen_device_has_no_vote_once_its_removal_is_ratified() {
    let mut history = History::new(2);
    let before = history.heads();
    history.sign(&key(0, 0), RemoveDevice { device: history.devices[0][1] });
    history.sign(&key(1, 0), history.edit(2, Value::Removed));
    let proposal = history.sign_at(before, &key(0, 1), history.edit(0, Value::Allow));
    history.sign_at(vec![proposal], &key(2, 0), Approve { proposal });
    assert_eq!(verdicts(&history.team()), ALL_CLOSED);
    history.sign(&key(3, 0), Approve { proposal });
    assert_eq!(verdicts(&history.team())[0], Value::Allow);
}

#[test]
fn a_removed_admins_approval_of_an_open_proposal_no_longer_counts() {
    let mut history = History::new(2);
    let proposal = history.sign(&key(4, 0), history.edit(0, Value::Allow));
    history.sign(&key(3, 0), Approve { proposal });
    let removal = history.sign(&key(0, 0), history.removal(3));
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
    history.sign(&key(0, 0), history.set_role(4, Role::Admin));
    history.sign(&key(0, 0), SetThreshold { threshold: 2 });
    history.sign_at(before, &key(0, 1), history.removal(4));
    assert_eq!(history.role(4), Some(Role::Admin));
}

#[test]
fn all_the_other_admins_can_remove_one_and_the_team_is_then_frozen_until_recovery() {
    let mut history = History::new(ADMINS);
    let proposal = history.sign(&key(0, 0), history.removal(3));
    for admin in [1, 2] {
        assert_eq!(history.role(3), Some(Role::Admin));
        history.sign(&key(admin, 0), Approve { proposal });
    }
    assert!(history.role(3).is_none() && history.team().is_frozen());

    let before = history.heads();
    let rescuer = key(1, 1);
    history.sign(&key(9, 9), recovery(&history.id(), &rescuer, &key(9, 9)));
    history.sign_at(before, &key(1, 0), RemoveDevice { device: history.devices[1][1] });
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
        let team = Some(history.id());
        let record =
            Record::sign_bytes(&key(0, 0), team, history.heads(), 0, "future", critical, vec![1]);
        history.records.push(Arc::new(record.unwrap()));
        history.heads()[0]
    };
    let plain = unknown(&mut history, false);
    history.sign(&key(1, 0), Approve { proposal: plain });
    let critical = unknown(&mut history, true);
    assert!(!history.team().needs_upgrade);
    history.sign(&key(1, 0), Approve { proposal: critical });
    let policy = history.team().policy_for(&CvmId([0; 32]), 0);
    assert_eq!(policy.unwrap_err(), PolicyError::NeedsUpgrade);
}

#[test]
fn a_bad_record_is_refused_and_changes_nothing_and_its_good_twin_is_taken() {
    let history = History::new(1);
    let mut ledger = history.ledger();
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
        (sign(&key(0, 0), Some(TeamId([7; 32])), heads.clone()), LedgerError::OtherTeam),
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
        Record::sign_bytes(&key(0, 0), id, heads.clone(), 0, kind, false, body).unwrap_err()
    };
    assert_eq!(bytes("future", vec![0; MAX_BODY + 1]), RecordError::TooLarge);
    let trailing_byte = [act.encode().1, vec![0]].concat();
    assert!(matches!(bytes("profile.edit", trailing_byte), RecordError::Malformed(_)));
    let too_many_parents = Record::sign(&key(0, 0), id, vec![unknown; 257], 0, &act);
    assert_eq!(too_many_parents.unwrap_err(), RecordError::TooLarge);

    assert_eq!(ledger.team(), Some(&history.team()));
    ledger.extend([good]).unwrap();
    assert_eq!(verdicts(ledger.team().unwrap())[0], Value::Allow);
}
