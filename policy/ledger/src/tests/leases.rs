//! Throwaway CVMs leave the ledger once they have ended, with no admin's help.

use super::replicas::*;
use super::*;
use crate::audit::Entry;

const EXPIRES: Time = 2 * START;

fn sweep(ledger: &mut Ledger, now: Time) {
    ledger.sweep(Sweep { now, linger: 0, device: None });
}

#[test]
fn ended_runs_leave_the_ledger_and_go_to_the_log() {
    let mut ledger = History::new(2).ledger();
    ledger.start_archiving();
    let before = ledger.records().len();
    let heads = team(&ledger).heads.clone();
    for _ in 0..100 {
        let cvm = lease(&mut ledger, DEVELOPER, EXPIRES);
        terminate(&mut ledger, DEVELOPER, cvm);
        assert_eq!(newcomer(&ledger).records().len(), before);
        sweep(&mut ledger, EXPIRES);
        assert!(ledger.records().len() < before + 40);
    }
    assert_eq!(team(&ledger).heads, heads);
    let retired = ledger.take_retired();
    assert_eq!(
        retired.iter().filter_map(Entry::ended_cvm).filter(|it| it.node.is_some()).count(),
        100
    );
    assert_eq!(retired.len(), 500);
}

#[test]
fn a_replica_that_missed_the_end_learns_of_it_and_cannot_revive_the_run() {
    let mut ledger = History::new(1).ledger();
    let runs = [0; 8].map(|_| lease(&mut ledger, DEVELOPER, EXPIRES));
    let running = lease(&mut ledger, DEVELOPER, EXPIRES);
    let mut stale = newcomer(&ledger);
    runs.into_iter().for_each(|cvm| terminate(&mut ledger, DEVELOPER, cvm));
    sweep(&mut ledger, EXPIRES);
    assert!(ledger.get(&runs[0].record()).is_none());

    let live = |ledger: &Ledger| Vec::from_iter(team(ledger).live_cvms().map(|cvm| cvm.id));
    ledger.extend(stale.stored_form()).unwrap();
    assert_eq!(live(&ledger), [running]);
    sweep(&mut ledger, EXPIRES);
    sync(&mut ledger, &mut stale);
    assert_eq!(live(&stale), [running]);
    assert_eq!(shared_state(&stale), shared_state(&ledger));
}

#[test]
fn a_run_that_nobody_terminates_lapses_and_one_with_work_a_week_later() {
    let mut ledger = History::new(1).ledger();
    let plain = lease(&mut ledger, DEVELOPER, EXPIRES);
    let cvm = lease(&mut ledger, DEVELOPER, EXPIRES);
    sign(&mut ledger, DEVELOPER, Retain { cvm, holds: Retained::Work, expires: EXPIRES });
    let week = 7 * 86_400_000;
    let mut owners = newcomer(&ledger);
    owners.sweep(Sweep { now: Time::MAX, linger: 0, device: Some(key(DEVELOPER, 0).public()) });
    assert_eq!(team(&owners).cvms.len(), 2, "their device has yet to delete the machines");
    for (now, listed) in
        [(EXPIRES, [true, true]), (EXPIRES + week, [false, true]), (EXPIRES + week + 1, [false; 2])]
    {
        sweep(&mut ledger, now);
        assert_eq!([plain, cvm].map(|it| team(&ledger).cvms.contains_key(&it)), listed);
    }
}

#[test]
fn a_run_that_has_ended_offline_is_still_sent_once() {
    let history = History::new(1);
    let mut laptop = history.ledger();
    let cvm = lease(&mut laptop, DEVELOPER, EXPIRES);
    terminate(&mut laptop, DEVELOPER, cvm);
    laptop.set_unsent([cvm.record()].into());
    sweep(&mut laptop, Time::MAX);
    let mut gateway = history.ledger();
    gateway.start_archiving();
    sync(&mut laptop, &mut gateway);
    assert_eq!(gateway.take_retired().len(), 5);
}

#[test]
fn removing_its_owner_suspends_a_run_on_every_replica_also_one_that_had_dropped_it() {
    let history = History::new(1);
    let mut admins = history.ledger();
    let ended = [0; 8].map(|_| lease(&mut admins, DEVELOPER, EXPIRES));
    let running = lease(&mut admins, DEVELOPER, EXPIRES);
    let mut gateway = newcomer(&admins);
    ended.into_iter().for_each(|cvm| terminate(&mut gateway, DEVELOPER, cvm));
    sweep(&mut gateway, EXPIRES);
    sign(&mut admins, 0, history.removal(DEVELOPER));
    sync(&mut admins, &mut gateway);
    assert!(team(&gateway).cvms[&running].suspended);
    assert_eq!(shared_state(&gateway), shared_state(&admins));
    assert_eq!(shared_state(&gateway), shared_state(&newcomer(&admins)));
    assert_eq!(team(&gateway).live_cvms().count(), 1);
}

#[test]
fn a_launch_from_a_device_that_is_behind_does_not_take_the_quota_of_a_run_at_work() {
    let mut ledger = History::new(1).ledger();
    let behind = newcomer(&ledger);
    sign(&mut ledger, 0, SetQuota { member: None, cvms: 1 });
    let running = lease(&mut ledger, DEVELOPER, EXPIRES);
    let launch = Launch { name: named("late"), expires: Some(EXPIRES), ..local(CvmRole::Dev) };
    let late = behind.sign(&key(DEVELOPER, 0), START + 60_000, &launch.into()).unwrap();
    ledger.extend([late.clone()]).unwrap();
    let is_suspended = |cvm| team(&ledger).cvms[&cvm].suspended;
    assert_eq!([running, CvmId::of(late.hash())].map(is_suspended), [false, true]);
}
