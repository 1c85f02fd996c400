//! Which terminations delete a disk, and which can be undone.

use super::*;

const OWNER: usize = DEVELOPER;

fn set(history: &mut History, person: usize, cvm: CvmId, power: Power) -> Cvm {
    history.sign(&key(person, 0), SetPower { cvm, power });
    history.team().cvms[&cvm].clone()
}

#[test]
fn an_owner_can_undo_a_termination_unless_a_threshold_above_one_signed_it() {
    for threshold in [1, 2] {
        let mut history = History::new(threshold);
        let cvm = history.boot(OWNER, local(CvmRole::Dev), &key(7, 0));
        for _ in 0..2 {
            let ended = set(&mut history, 0, cvm, Power::Terminated);
            assert!(ended.is_decommissioned() && !ended.is_deletable(Time::MAX));
        }
        assert!(set(&mut history, OWNER, cvm, Power::Running).should_run());
        assert!(!set(&mut history, 1, cvm, Power::Terminated).is_deletable(0));
        let by_two = set(&mut history, 2, cvm, Power::Terminated);
        assert_eq!(by_two.is_deletable(0), threshold == 2);
        assert!(set(&mut history, OWNER, cvm, Power::Terminated).is_deletable(0));
        assert!(set(&mut history, OWNER, cvm, Power::Running).is_deletable(0));
    }
}

#[test]
fn a_stolen_device_that_backdates_a_termination_deletes_nothing() {
    let mut history = History::new(1);
    let cvm = history.boot(OWNER, local(CvmRole::Dev), &key(7, 0));
    let before = history.heads();
    history.sign(&key(OWNER, 0), RemoveDevice { device: history.devices[OWNER][1] });
    history.sign_at(before, &key(OWNER, 1), SetPower { cvm, power: Power::Terminated });
    assert!(!history.team().cvms[&cvm].is_deletable(Time::MAX));
    assert!(set(&mut history, OWNER, cvm, Power::Running).should_run());
}

#[test]
fn a_backdated_removal_of_the_owner_brings_no_deletion_forward() {
    let mut history = History::new(1);
    let cvm =
        history.boot(OWNER, Launch { expires: Some(1000), ..local(CvmRole::Dev) }, &key(7, 0));
    set(&mut history, 0, cvm, Power::Terminated);
    let before = history.heads();
    set(&mut history, OWNER, cvm, Power::Running);
    history.sign(&key(OWNER, 0), Retain { cvm, holds: Retained::Work, expires: 1000 });
    history.sign_at(before, &key(0, 0), history.removal(OWNER));
    let cvm = &history.team().cvms[&cvm];
    assert!(!cvm.should_run() && cvm.termination.is_none() && !cvm.is_deletable(2000));
}

#[test]
fn a_cvm_that_is_brought_back_never_takes_the_name_of_its_successor() {
    let mut history = History::new(1);
    let old = history.boot(OWNER, local(CvmRole::Dev), &key(7, 0));
    set(&mut history, 0, old, Power::Terminated);
    let new = history.boot(OWNER, local(CvmRole::Dev), &key(7, 1));
    let name = set(&mut history, OWNER, old, Power::Running).name;
    assert_eq!(name.as_str(), format!("dev-{}", old.short()));
    assert_eq!(set(&mut history, OWNER, new, Power::Terminated).name.as_str(), "dev");
    assert_eq!(history.team().cvms[&old].name, name);
}
