//! Whose keys can recover a team.

use super::*;

fn own_key(person: usize) -> SigningKey {
    key(20 + person, 0)
}

fn founding_key() -> SigningKey {
    key(9, 9)
}

/// A team in which each admin has made a key.
fn with_keys(threshold: usize) -> History {
    let mut history = History::new(1);
    for admin in 0..ADMINS {
        history.sign(&key(admin, 0), history.key_act(admin, &own_key(admin), false));
    }
    if threshold > 1 {
        history.sign(&key(0, 0), SetThreshold { threshold: threshold as u16 });
    }
    history
}

/// The same, after admin 0 has demoted all the others.
fn team_of_one() -> History {
    let mut history = with_keys(1);
    for admin in 1..ADMINS {
        history.sign(&key(0, 0), history.set_role(admin, Role::Developer));
    }
    history
}

/// Has a new device recover the team, on top of `parents`.
fn recover_on(history: &mut History, parents: Vec<Hash>, keys: &[SigningKey]) -> Hash {
    let device = SigningKey::from_seed(&[100 + history.records.len() as u8; 32]);
    let mut recover = recovery(&history.id(), &device, &keys[0]);
    keys[1..].iter().for_each(|key| recover.cosign(&history.id(), key));
    history.sign_at(parents, &keys[0], recover)
}

/// Whether `recovery` has made its device an admin's.
fn has_recovered(history: &History, recovery: Hash) -> bool {
    history.team().members.get(&MemberId::of(recovery)).is_some_and(Member::is_admin)
}

/// Whether a recovery on top of `parents` would succeed. It is tried on a copy.
fn recovers_on(history: &History, parents: Vec<Hash>, keys: &[SigningKey]) -> bool {
    let mut tried = history.clone();
    let rescuer = recover_on(&mut tried, parents, keys);
    has_recovered(&tried, rescuer)
}

fn recovers(history: &History, keys: &[SigningKey]) -> bool {
    recovers_on(history, history.heads(), keys)
}

#[test]
fn it_takes_the_keys_of_as_many_admins_as_the_threshold_however_a_recovery_is_backdated() {
    let mut history = with_keys(1);
    let before = history.heads();
    assert!(recovers(&history, &[own_key(0)]));
    history.sign(&key(0, 0), SetThreshold { threshold: 2 });
    assert!(!recovers(&history, &[own_key(0)]));
    assert!(!recovers(&history, &[own_key(0), own_key(0), founding_key()]));
    assert!(!recovers_on(&history, before, &[own_key(0)]));
    assert!(!recovers_on(&history, vec![history.id().record()], &[founding_key()]));
    assert!(recovers(&history, &[own_key(0), own_key(1)]));

    let developers = history.key_act(DEVELOPER, &own_key(DEVELOPER), false);
    history.sign(&key(DEVELOPER, 0), developers);
    assert!(!recovers(&history, &[own_key(0), own_key(DEVELOPER)]));
}

#[test]
fn a_cosignature_holds_for_one_recovery_and_one_recovery_has_at_most_256_keys() {
    let mut history = with_keys(2);
    let heads = history.heads();
    recover_on(&mut history, heads.clone(), &[own_key(0), own_key(1)]);
    let Act::Recover(signed) = history.records.pop().unwrap().act().clone() else { panic!() };
    let is_accepted = |recover: Recover| {
        let record =
            Record::sign(&own_key(0), Some(history.id()), heads.clone(), 0, &recover.into());
        history.ledger().extend([Arc::new(record.unwrap())]).is_ok()
    };
    assert!(!is_accepted(Recover { remove: [history.member(1)].into(), ..signed.clone() }));
    let with =
        |count| Recover { cosignatures: signed.cosignatures.repeat(count), ..signed.clone() };
    assert!(is_accepted(with(255)) && !is_accepted(with(256)));
}

#[test]
fn a_key_is_retired_for_good_with_its_admin_its_device_or_by_the_next() {
    let retirements: [fn(&History) -> Act; 4] = [
        |it| it.removal(0).into(),
        |it| it.set_role(0, Role::Developer).into(),
        |it| RemoveDevice { device: it.devices[0][0] }.into(),
        |it| it.key_act(0, &key(30, 0), false).into(),
    ];
    for (number, retirement) in retirements.into_iter().enumerate() {
        let mut history = with_keys(1);
        let before = history.heads();
        history.sign(&key(if number == 3 { 0 } else { 1 }, 0), retirement(&history));
        history.sign(&key(1, 0), history.set_role(0, Role::Admin));
        assert!(!recovers(&history, &[own_key(0)]), "{number}");
        assert!(!recovers_on(&history, before, &[own_key(0)]), "{number}");
        assert!(recovers(&history, &[own_key(1)]), "{number}");
    }
}

#[test]
fn a_member_can_take_the_side_of_a_recovery_whose_key_a_thief_has_retired() {
    let mut history = with_keys(1);
    let theft = history.sign(&key(1, 0), history.removal(0));
    history.sign(&key(1, 0), history.removal(DEVELOPER));
    let parents = history.ledger().last_recoverable_heads(&[own_key(0).public()].into()).unwrap();
    let recovery = recover_on(&mut history, parents, &[own_key(0)]);
    let dispute = history.team().dispute.clone().unwrap();
    assert!(dispute.kept.contains(&theft) && dispute.voided == [recovery].into());
    assert_eq!((history.role(1), history.role(DEVELOPER)), (Some(Role::Admin), None));

    history.records = history.ledger().records_favouring(&[recovery].into());
    assert!(has_recovered(&history, recovery));
    assert_eq!([history.role(1), history.role(DEVELOPER)], [Some(Role::Developer); 2]);
    assert!(history.team().dispute.as_ref().unwrap().voided.contains(&theft));

    history.records = history.ledger().records_favouring(&[theft].into());
    assert_eq!(history.role(1), Some(Role::Admin));
}

#[test]
fn a_key_in_the_safe_recovers_alone_while_the_threshold_has_signed_for_it() {
    let mut history = with_keys(2);
    let safe = [key(30, 0)];
    let proposal = history.sign(&key(0, 0), history.key_act(0, &safe[0], true));
    assert!(!recovers(&history, &safe));
    history.sign(&key(1, 0), Approve { proposal });
    assert!(recovers(&history, &safe));

    let mut raised = history.clone();
    raised.pass(&[0, 1], SetThreshold { threshold: 3 });
    assert!(!recovers(&raised, &[safe[0].clone(), own_key(2)]));
    // The admin who generated the key has seen it, so it is retired with them.
    history.sign(&key(2, 0), Approve { proposal });
    history.pass(&[1, 2], history.removal(0));
    assert!(!recovers(&history, &safe));
}

#[test]
fn a_recovery_uses_up_other_admins_keys_and_a_team_of_one_keeps_its_own() {
    for threshold in [1, 2] {
        let mut history = with_keys(threshold);
        let heads = history.heads();
        recover_on(&mut history, heads, &[own_key(0), own_key(1)][..threshold]);
        assert!((0..ADMINS).all(|admin| !recovers(&history, &[own_key(admin)])));
    }
    let mut history = team_of_one();
    let heads = history.heads();
    recover_on(&mut history, heads, &[own_key(0)]);
    assert!(recovers(&history, &[own_key(0)]) && !recovers(&history, &[own_key(1)]));
}

#[test]
fn a_team_of_version_1_keeps_its_key_until_enough_admins_have_their_own() {
    let mut history = History::new(2);
    for admin in [0, 1] {
        assert!(recovers(&history, &[founding_key()]));
        history.sign(&key(admin, 0), history.key_act(admin, &own_key(admin), false));
    }
    assert!(!recovers(&history, &[founding_key()]));
    history.pass(&[0, 1], SetThreshold { threshold: 3 });
    assert!(!recovers(&history, &[founding_key()]));
}

#[test]
fn one_admin_cannot_retire_the_key_of_version_1_by_backdating_their_own() {
    let mut history = History::new(2);
    let early = vec![history.profile.record()];
    let own = history.sign_at(early, &key(0, 0), history.key_act(0, &own_key(0), false));
    history.sign_at(vec![own], &key(0, 0), device_invite());
    assert!(recovers(&history, &[founding_key()]));
}

#[test]
fn of_two_concurrent_recoveries_the_first_holds_and_each_side_reports_the_others_next() {
    let mut history = team_of_one();
    let heads = history.heads();
    let rescuers = [(); 2].map(|()| recover_on(&mut history, heads.clone(), &[own_key(0)]));

    assert_eq!(rescuers.map(|it| has_recovered(&history, it)), [true, false]);
    assert_eq!(history.team().dispute.as_ref().unwrap().voided, [rescuers[1]].into());

    let heads = history.heads();
    let next = [(); 2].map(|()| recover_on(&mut history, heads.clone(), &[own_key(0)]));
    assert!(has_recovered(&history, next[0]) && history.team().dispute.is_some());
    history.records = history.ledger().records_favouring(&[rescuers[1]].into());
    assert!(history.team().dispute.is_some());
}

#[test]
fn a_recovery_by_a_key_that_no_admin_has_made_is_not_even_a_dispute() {
    let mut history = with_keys(1);
    history.sign(&key(DEVELOPER, 0), history.key_act(DEVELOPER, &own_key(DEVELOPER), false));
    let heads = history.heads();
    recover_on(&mut history, heads, &[own_key(DEVELOPER)]);
    assert!(history.team().dispute.is_none() && history.role(0) == Some(Role::Admin));
}
