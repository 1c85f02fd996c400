//! Which of an admin's changes stay when a concurrent record revokes their authority.

use std::time::Duration;

use super::*;

/// Admin 0 signs `acts` while admin 1 concurrently demotes them.
fn sign_while_demoted(history: &mut History, acts: impl IntoIterator<Item = Act>) {
    let before = history.heads();
    acts.into_iter().for_each(|act| _ = history.sign(&key(0, 0), act));
    history.sign_at(before, &key(1, 0), history.set_role(0, Role::Developer));
    assert_eq!(history.role(0), Some(Role::Developer));
}

fn allow_only(history: &History, rule: usize, method: &str) -> Act {
    let file = format!(
        "allowed_destinations = [{{ id = '{rule}', host = '{rule}.test', methods = ['{method}'] }}]"
    );
    let items = umbra_rules::ProfileFile::parse(file.as_bytes()).unwrap().items;
    EditProfile { profile: history.profile, edits: items.into_values().map(Edit::put).collect() }
        .into()
}

#[test]
fn a_removal_of_a_member_or_a_rule_stays_and_what_widens_does_not() {
    let mut history = History::new(1);
    history.sign(&key(0, 0), history.edit(0, Value::Allow));
    history.sign(&key(0, 0), history.edit(2, Value::Block));
    let mut mixed = history.edit(1, Value::Allow);
    mixed.edits.extend([0, 2].into_iter().flat_map(|it| history.edit(it, Value::Removed).edits));
    let removal = history.removal(DEVELOPER);
    sign_while_demoted(&mut history, [removal.into(), mixed.into()]);
    assert_eq!(history.role(DEVELOPER), None);
    assert_eq!(verdicts(&history.team()), [Value::Removed, Value::Removed, Value::Block]);
}

#[test]
fn a_narrower_rule_stays_until_a_later_edit_and_a_wider_one_does_not() {
    let mut history = History::new(1);
    history.sign(&key(0, 0), history.edit(0, Value::Allow));
    history.sign(&key(0, 0), allow_only(&history, 1, "POST"));
    let acts = [allow_only(&history, 0, "POST"), history.edit(1, Value::Allow).into()];
    sign_while_demoted(&mut history, acts);
    assert_eq!(verdicts(&history.team()), [Value::Removed; RULES]);
    history.sign(&key(1, 0), history.edit(0, Value::Allow));
    assert_eq!(verdicts(&history.team())[0], Value::Allow);
}

#[test]
fn every_other_kind_of_narrowing_change_stays() {
    let mut history = History::new(1);
    let profile = history.profile;
    let image = named::<umbra_rules::Name>("umbra");
    history.sign(&key(0, 0), history.edit(0, Value::Allow));
    history.sign(&key(0, 0), SetAccess { profile, member: None, allowed: true });
    let measurements = Measurements::Emulated;
    history.sign(&key(0, 0), TrustImage { image: image.clone(), measurements });
    let launch = Launch { profiles: [profile].into(), ..local(CvmRole::Dev) };
    let cvm = history.boot(DEVELOPER, launch, &key(7, 0));
    let policy = TcbPolicy { grace: 99, least_evaluation: 17, ..TcbPolicy::default() };
    let acts = [
        RemoveDevice { device: history.devices[DEVELOPER][1] }.into(),
        SetAccess { profile, member: None, allowed: false }.into(),
        DistrustImage { image: image.clone() }.into(),
        SetStalenessLimit { limit: Some(60) }.into(),
        SetTcbPolicy { policy }.into(),
        Attach { cvm, profiles: [profile].into(), attached: false }.into(),
        SetPower { cvm, power: Power::Stopped }.into(),
        DeleteProfile { profile }.into(),
    ];
    sign_while_demoted(&mut history, acts);
    let team = history.team();
    assert!(team.member_with(&key(DEVELOPER, 1).public()).is_none());
    assert!(team.profiles[&profile].access.is_empty() && team.trusted(&image).is_none());
    assert_eq!(team.staleness_limit, Some(Duration::from_secs(60)));
    assert_eq!((team.tcb.least_evaluation, team.tcb.grace), (17, 0));
    assert!(!team.cvms[&cvm].profiles[&profile] && !team.cvms[&cvm].should_run());
    assert_eq!(verdicts(&team)[0], Value::Removed);
}

#[test]
fn a_removal_of_an_admin_is_void_even_if_backdated_to_before_their_promotion() {
    let mut history = History::new(1);
    let before = history.heads();
    history.sign(&key(1, 0), history.set_role(DEVELOPER, Role::Admin));
    history.sign(&key(1, 0), history.removal(0));
    for person in [2, DEVELOPER] {
        history.sign_at(before.clone(), &key(0, 0), history.removal(person));
        assert_eq!(history.role(person), Some(Role::Admin));
    }
}

#[test]
fn a_recovery_voids_what_a_thief_has_removed_and_leaves_their_blocks() {
    let mut history = History::new(1);
    history.sign(&key(0, 0), history.edit(0, Value::Allow));
    let before = history.heads();
    history.sign(&key(0, 0), history.removal(DEVELOPER));
    history.sign(&key(0, 0), history.edit(0, Value::Removed));
    history.sign(&key(0, 0), history.edit(1, Value::Block));
    let recover = recovery(&history.id(), &key(1, 0), &key(9, 9));
    history.sign_at(before, &key(9, 9), recover);
    assert_eq!(history.role(DEVELOPER), Some(Role::Developer));
    assert_eq!(verdicts(&history.team()), [Value::Allow, Value::Block, Value::Removed]);
}

#[test]
fn a_voided_boundary_does_not_stay() {
    // A boundary can widen: it makes the profile's allows count against another boundary.
    let mut history = History::new(1);
    let boundary = EditProfile { profile: history.profile, edits: vec![Edit::put(Item::Boundary)] };
    sign_while_demoted(&mut history, [boundary.into()]);
    assert!(history.team().profiles[&history.profile].places.is_empty());
}

#[test]
fn removing_a_developer_by_backdating_does_not_undo_an_invite_that_they_proposed() {
    let mut history = History::new(1);
    let invite = history.pass(&[DEVELOPER, 1], member_invite("carol", Role::Admin));
    let before = history.heads();
    let carol = key(7, 0);
    history.sign(&carol, history.join(invite, &carol));
    history.sign(&carol, history.removal(0));
    history.sign_at(before, &key(0, 0), history.removal(DEVELOPER));
    assert_eq!([history.role(0), history.role(DEVELOPER)], [None, None]);
    assert!(history.team().member_with(&carol.public()).is_some_and(Member::is_admin));
}

#[test]
fn ratifying_a_backdated_removal_of_a_device_undoes_nothing_that_the_ratifier_knew() {
    let mut history = History::new(2);
    let removal = RemoveDevice { device: history.devices[0][0] };
    let proposal = history.sign_at(vec![history.profile.record()], &key(0, 1), removal);
    history.sign(&key(1, 0), Approve { proposal });
    assert!(history.team().threshold == 2 && history.team().unratified.is_empty());
}

#[test]
fn a_voided_retention_can_only_lengthen_how_long_entries_are_kept() {
    const YEAR: u64 = 365 * 86_400;
    let mut history = History::new(1);
    let default = history.team().retention.period;
    history.sign(&key(DEVELOPER, 0), SetRetention { seconds: 9 * YEAR });
    let acts = [SetRetention { seconds: YEAR }.into(), ShortenRetention { seconds: 1 }.into()];
    sign_while_demoted(&mut history, acts);
    let retention = &history.team().retention;
    assert_eq!((retention.period, retention.longest()), (default, Duration::from_secs(YEAR)));
}
