//! Who gets a disk key, which key a locked node takes, and what a node may say of its own CVM.

use rand::SeedableRng;

use super::*;

const OWNER: usize = DEVELOPER;

fn launch(history: &mut History, disk: &DiskKey) -> CvmId {
    launch_until(history, disk, None)
}

fn launch_until(history: &mut History, disk: &DiskKey, expires: Option<Time>) -> CvmId {
    let team = history.team();
    let holders = team.key_holders(CvmRole::Dev, history.member(OWNER));
    let disk_keys = holders.map(|it| disk.seal_for(&team.id, it).unwrap()).collect();
    let ticket = disk.boot_key().public();
    let launch =
        Launch { provider: named("qemu"), ticket, expires, disk_keys, ..local(CvmRole::Dev) };
    CvmId::of(history.sign(&key(OWNER, 0), launch))
}

fn enrol(history: &mut History, cvm: CvmId, disk: &DiskKey, node: &SigningKey) -> Hash {
    let proof = consent(&disk.boot_key(), &history.id(), &node.public());
    history.sign(node, Enrol { cvm, sealing: None, evidence: Default::default(), proof })
}

#[test]
fn the_owners_devices_hold_a_disk_key_and_only_its_node_can_add_a_holder() {
    let mut history = History::new(1);
    let disk = DiskKey::generate();
    let node = key(7, 0);
    let cvm = launch(&mut history, &disk);
    let team = history.id();
    let opens = |history: &History, key| {
        history.team().cvms[&cvm].disk_key(&team, &key).map(|it| *it.expose())
    };
    assert_eq!(opens(&history, key(OWNER, 1)), Some(*disk.expose()));
    assert_eq!(opens(&history, key(0, 0)), None);

    enrol(&mut history, cvm, &disk, &node);
    let more =
        AddKeyHolders { cvm, disk_keys: vec![disk.seal_for(&team, key(7, 1).public()).unwrap()] };
    history.sign(&key(0, 0), more.clone());
    assert!(!history.team().cvms[&cvm].has_key_holder(&key(7, 1).public()));
    history.sign(&node, more);
    assert_eq!(opens(&history, key(7, 1)), Some(*disk.expose()));
}

#[test]
fn a_locked_node_takes_the_key_of_its_own_launch_and_no_other() {
    let mut history = History::new(1);
    let [own, forged] = [(); 2].map(|()| DiskKey::generate());
    let [cvm, other] = [&own, &forged].map(|disk| launch(&mut history, disk));
    let team = history.team();
    let boot = OpeningKey::from_seed(&[1; 32]);
    let release = |disk: &DiskKey, launch: CvmId, to: &OpeningKey| {
        let record = history.ledger().get(&launch.record()).unwrap().raw().clone();
        disk.release(&team.cvms[&cvm], record, &to.public()).unwrap()
    };
    assert!(release(&own, cvm, &boot).open(&boot, &cvm).is_some_and(|(_, is_first)| is_first));
    assert!(release(&forged, cvm, &boot).open(&boot, &cvm).is_none());
    assert!(release(&forged, other, &boot).open(&boot, &cvm).is_none());
    assert!(release(&own, cvm, &OpeningKey::from_seed(&[2; 32])).open(&boot, &cvm).is_none());
}

#[test]
fn a_node_can_stop_its_own_cvm_alone_and_a_later_start_holds() {
    let mut history = History::new(1);
    let disks = [(); 2].map(|()| DiskKey::generate());
    let [own, other] = [&disks[0], &disks[1]].map(|disk| launch(&mut history, disk));
    let enrolment = enrol(&mut history, own, &disks[0], &key(7, 0));
    let others = enrol(&mut history, other, &disks[1], &key(7, 1));
    let powers = |history: &History| {
        let team = history.team_in_any_order(&mut StdRng::seed_from_u64(1));
        [own, other].map(|cvm| team.cvms[&cvm].power)
    };
    history.sign(&key(7, 0), Idle { enrolment: others });
    assert_eq!(powers(&history), [Power::Running; 2]);
    history.sign(&key(7, 0), Idle { enrolment });
    assert_eq!(powers(&history), [Power::Stopped, Power::Running]);
    history.sign(&key(OWNER, 0), SetPower { cvm: own, power: Power::Running });
    assert_eq!(powers(&history), [Power::Running; 2]);
}

#[test]
fn a_disk_that_its_owner_retains_lasts_a_week_and_takes_no_quota_while_stopped() {
    const WEEK: Time = 7 * 86_400_000;
    let mut history = History::new(1);
    let throwaway = launch_until(&mut history, &DiskKey::generate(), Some(1000));
    let persistent = launch(&mut history, &DiskKey::generate());
    let retain = |cvm| Retain { cvm, holds: Retained::Work, expires: 2000 };
    history.sign(&key(0, 0), retain(throwaway));
    assert!(history.team().cvms[&throwaway].is_deletable(1000));

    history.sign(&key(OWNER, 0), retain(throwaway));
    history.sign(&key(OWNER, 0), retain(persistent));
    history.sign(&key(0, 0), SetQuota { member: None, cvms: 1 });
    let team = history.team_in_any_order(&mut StdRng::seed_from_u64(1));
    let cvm = &team.cvms[&throwaway];
    assert!(cvm.has_expired(2000) && !cvm.is_deletable(1999 + WEEK));
    assert!(cvm.is_deletable(2000 + WEEK));
    assert!(team.cvms[&persistent].expires.is_none() && team.cvms[&persistent].suspended);

    history.sign(&key(OWNER, 0), SetPower { cvm: throwaway, power: Power::Stopped });
    assert!(!history.team().cvms[&persistent].suspended);
}
