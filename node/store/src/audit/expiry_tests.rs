//! Tests which segments expire, with correct and wrong clocks.

use umbra_ledger::act::{CvmRole, Enrol, Launch, SetRecoveryKey, SetRetention, consent};
use umbra_ledger::audit::{ChainError, Outcome, Verifier};
use umbra_ledger::{Act, Evidence, Hash, Ledger, Record, Team};

use super::tests::{CVM, decision, rows, traffic};
use super::*;
use crate::testing::{first_record, key};

const START: Time = 1_800_000_000_000;
const MINUTE: Time = 60_000;
const DAY: Time = 86_400_000;
const YEAR: Time = 365 * DAY;

/// A team whose admin has key 1, and whose gateway has key 2.
struct Acme(Ledger);

impl Acme {
    fn new() -> Self {
        let name = || "a".parse().unwrap();
        let first = first_record(START);
        let id = TeamId::of(first.hash());
        let mut acme = Self(Ledger::new(id));
        acme.0.extend([Arc::new(first)]).unwrap();
        let launch = Launch {
            name: name(),
            role: CvmRole::Gateway,
            image: name(),
            provider: name(),
            size: Default::default(),
            profiles: Default::default(),
            ticket: key(3).public(),
            expires: None,
            placement: None,
            disk_keys: Vec::new(),
        };
        let cvm = CvmId::of(acme.sign(&key(1), START, launch.into()));
        let proof = consent(&key(3), &id, &key(2).public());
        let enrol = Enrol { cvm, sealing: None, evidence: Evidence::default().into(), proof };
        acme.sign(&key(2), START, enrol.into());
        acme
    }

    fn team(&self) -> &Team {
        self.0.team().unwrap()
    }

    fn sign(&mut self, by: &SigningKey, time: Time, act: Act) -> Hash {
        let Team { id, heads, .. } = self.team();
        let record = Arc::new(Record::sign(by, Some(*id), heads.clone(), time, &act).unwrap());
        self.0.extend([record.clone()]).unwrap();
        record.hash()
    }

    /// The admin sets the period in a record dated `time`.
    fn set_retention(&mut self, time: Time, period: Time) {
        self.sign(&key(1), time, self.team().retention.change_to(period / 1000));
    }
}

struct Node {
    log: AuditLog,
    time: Arc<AtomicU64>,
    folder: tempfile::TempDir,
}

impl Node {
    fn new(acme: &Acme, seed: u8, time: Time) -> Self {
        Self::boot(tempfile::tempdir().unwrap(), acme, seed, time)
    }

    fn boot(folder: tempfile::TempDir, acme: &Acme, seed: u8, time: Time) -> Self {
        let time = Arc::new(AtomicU64::new(time));
        let shared = time.clone();
        let clock = Clock::new(move || shared.load(Ordering::Relaxed));
        let machine = Arc::new(Folder { path: folder.path().into(), clock });
        let log = AuditLog::open_on(machine, acme.team().id, key(seed), || {}).unwrap();
        Self { log, time, folder }
    }

    fn reboot(self, acme: &Acme, time: Time) -> Self {
        drop(self.log);
        Self::boot(self.folder, acme, 2, time)
    }

    /// Logs a request that `mark` identifies, and returns its number.
    fn request(&self, acme: &Acme, mark: Time) -> u64 {
        self.log.set_retention(&acme.team().retention);
        self.log.append(CVM, decision(mark, "a.test", None)).unwrap()
    }

    /// Advances the wall clock and the uptime, and expires segments.
    fn run_for(&self, acme: &Acme, time: Time) {
        self.log.flush().unwrap();
        self.time.fetch_add(time, Ordering::Relaxed);
        let uptime = self.log.uptime.lock().read();
        *self.log.uptime.lock() = Uptime::starting_at(uptime + time as i64);
        self.log.expire(&acme.team().retention).unwrap();
    }

    fn marks(&self) -> Vec<Time> {
        let page = self.log.query(&traffic()).unwrap();
        rows(&page).into_iter().map(|(mark, _)| mark).collect()
    }

    fn segments(&self) -> Vec<Segment> {
        self.log.flush().unwrap();
        let chains = self.log.chains(ChainCursor::default()).unwrap().chains;
        let of = |(chain, _)| self.log.segments(&mut vec![(chain, 0)]).unwrap();
        chains.into_iter().flat_map(of).collect()
    }
}

fn verify(acme: &Acme, now: Time, segments: &[Segment]) -> Result<(), ChainError> {
    let mut verifier = Verifier::new(acme.team(), now);
    segments.iter().try_for_each(|segment| verifier.check(0, segment))
}

fn as_checkpoints(segments: Vec<Segment>) -> Vec<Segment> {
    segments.into_iter().map(|segment| Segment { entries: None, ..segment }).collect()
}

#[test]
fn old_segments_leave_a_checkpoint_from_which_the_rest_verifies() {
    let acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    for mark in 0..150 {
        node.request(&acme, mark);
        node.log.flush().unwrap();
    }
    node.run_for(&acme, 2 * DAY);
    node.request(&acme, 150);
    node.run_for(&acme, 89 * DAY);
    assert_eq!(node.marks(), [150]);
    let left = node.segments();
    let positions = left.iter().map(|it| (it.heading.at.next, it.entries.is_some()));
    assert_eq!(Vec::from_iter(positions), [(149, false), (150, true)]);
    assert_eq!(verify(&acme, START + 91 * DAY, &left), Ok(()));
    assert_eq!(verify(&acme, START + 89 * DAY, &left), Err(ChainError::DroppedEarly(149)));
}

#[test]
fn a_boot_with_a_clock_far_ahead_drops_nothing_and_time_counts_across_boots() {
    let acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    node.request(&acme, 1);
    node.run_for(&acme, 50 * DAY);
    let node = node.reboot(&acme, START + 10 * YEAR);
    node.run_for(&acme, 39 * DAY);
    assert_eq!(node.marks(), [1]);
    node.run_for(&acme, 2 * DAY);
    assert!(node.marks().is_empty());
}

#[test]
fn every_replica_keeps_a_backdated_segment_for_the_whole_period() {
    let acme = Acme::new();
    let writer = Node::new(&acme, 2, START - 10 * YEAR);
    writer.request(&acme, 1);
    writer.run_for(&acme, 30 * DAY);
    let copy = Node::new(&acme, 4, START + 30 * DAY);
    copy.log.ingest(acme.team(), &writer.segments()).unwrap();
    for node in [writer.reboot(&acme, START + 30 * DAY), copy] {
        node.run_for(&acme, 59 * DAY);
        assert_eq!(node.marks(), [1]);
        node.run_for(&acme, 2 * DAY);
        assert!(node.marks().is_empty());
    }
}

#[test]
fn a_peer_cannot_make_a_segment_older_than_its_date() {
    let acme = Acme::new();
    let writer = Node::new(&acme, 2, START);
    writer.request(&acme, 1);
    let lie = Segment { age: Some(u64::MAX), ..writer.segments().remove(0) };
    let copy = Node::new(&acme, 4, START);
    copy.log.ingest(acme.team(), &[lie]).unwrap();
    let copy = copy.reboot(&acme, START + YEAR);
    copy.run_for(&acme, 0);
    assert_eq!(copy.marks(), [1]);
}

#[test]
fn a_shorter_period_applies_only_to_later_entries_whatever_its_date() {
    for signed in [0, START, START + 10 * YEAR] {
        let mut acme = Acme::new();
        let node = Node::new(&acme, 2, START);
        node.request(&acme, 1);
        acme.set_retention(signed, MINUTE);
        node.request(&acme, 2);
        let both = node.segments();
        node.run_for(&acme, DAY);
        assert_eq!(node.marks(), [1]);
        assert_eq!(verify(&acme, START + DAY, &node.segments()), Ok(()));
        assert_eq!(
            verify(&acme, START + DAY, &as_checkpoints(both)),
            Err(ChainError::DroppedEarly(0))
        );
    }
}

#[test]
fn a_longer_period_applies_to_entries_that_have_not_expired() {
    let mut acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    acme.set_retention(START, 2 * DAY);
    node.request(&acme, 1);
    node.run_for(&acme, 2 * DAY);
    node.request(&acme, 2);
    node.run_for(&acme, DAY);
    acme.set_retention(START + 3 * DAY, 10 * DAY);
    acme.set_retention(START + 3 * DAY, MINUTE);
    node.run_for(&acme, 5 * DAY);
    assert_eq!(node.marks(), [2]);
    let now = START + 8 * DAY;
    assert_eq!(verify(&acme, now, &node.segments()), Ok(()));
    assert_eq!(
        verify(&acme, now, &as_checkpoints(node.segments())),
        Err(ChainError::DroppedEarly(1))
    );
}

#[test]
fn checkpoints_from_a_version_1_period_verify_but_no_new_ones_are_made() {
    let mut acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    node.request(&acme, 1);
    acme.sign(&key(1), START, SetRetention { seconds: 60 }.into());
    node.run_for(&acme, DAY);
    assert_eq!(node.marks(), [1]);
    assert_eq!(verify(&acme, START + DAY, &as_checkpoints(node.segments())), Ok(()));

    // After the team has shut out version 1 nodes, their rule no longer excuses early expiry.
    let proof = consent(&key(9), &acme.team().id, &key(1).public());
    let own = SetRecoveryKey { key: key(9).public(), proof, is_for_safe: false };
    acme.sign(&key(1), START + DAY / 2, own.into());
    assert_eq!(verify(&acme, START + DAY, &as_checkpoints(node.segments())), Ok(()));
    let node = node.reboot(&acme, START + DAY);
    node.log.append(CVM, decision(2, "a.test", None)).unwrap();
    let wiped = as_checkpoints(node.segments());
    assert!(matches!(verify(&acme, START + 2 * DAY, &wiped), Err(ChainError::DroppedEarly(_))));
}

#[test]
fn an_outcome_joins_its_decision_across_changes_of_the_period() {
    let mut acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    acme.set_retention(START, 20 * DAY);
    let of = node.request(&acme, 1);
    acme.set_retention(START, 10 * DAY);
    node.log.set_retention(&acme.team().retention);
    let outcome = Outcome { of, status: Some(200), ..Outcome::default() };
    node.log.append(CVM, Entry::Outcome(outcome)).unwrap();
    acme.set_retention(START, MINUTE);
    node.request(&acme, 2);
    node.run_for(&acme, DAY);
    for after in [None, Some(0)] {
        let found = node.log.query(&Query { after, ..traffic() }).unwrap();
        assert_eq!(rows(&found), [(1, Some(200))]);
    }
}

#[test]
fn a_clock_that_is_set_back_does_not_date_segments_back() {
    for is_killed in [false, true] {
        let acme = Acme::new();
        let mut node = Node::new(&acme, 2, START);
        node.log.record_damage("any event".into());
        node.log.flush().unwrap();
        node.time.store(5, Ordering::Relaxed);
        node.request(&acme, 5);
        if is_killed {
            node = node.reboot(&acme, 5);
        }
        assert_eq!(Vec::from_iter(node.segments().iter().map(|it| it.heading.time)), [START; 2]);
    }
}

#[test]
fn lone_requests_are_packed_and_still_found_verified_copied_and_expired() {
    let acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    let early = Node::new(&acme, 4, START);
    for mark in 0..300 {
        node.request(&acme, mark);
        node.log.flush().unwrap();
    }
    let loose = node.segments();
    early.log.ingest(acme.team(), &loose[..100]).unwrap();
    let pack = || node.log.pack(&acme.team().retention, Duration::from_secs(60)).unwrap();
    pack();
    assert_eq!(node.segments().len(), 300, "those who follow the log may not have read them yet");
    node.run_for(&acme, 2 * MINUTE);
    pack();
    let packed = node.segments();
    assert_eq!((packed.len(), node.marks().len()), (2, 300));
    assert_eq!(verify(&acme, START, &packed), Ok(()));

    // A copy that ends in the middle of a packed segment gets the rest of it.
    let rest = node.log.segments(&mut vec![(loose[0].chain, 100)]).unwrap();
    early.log.ingest(acme.team(), &rest).unwrap();
    assert_eq!(early.marks(), node.marks());

    for alteration in 0..3 {
        let mut altered = packed.clone();
        let parts = &mut altered[0].packed.as_mut().unwrap().parts;
        match alteration {
            0 => _ = parts.remove(7),
            1 => parts.swap(7, 8),
            _ => parts[7].2 = parts[8].2.clone(),
        }
        assert!(verify(&acme, START, &altered).is_err());
        let stranger = Node::new(&acme, 5, START);
        let _ = stranger.log.ingest(acme.team(), &altered);
        assert_eq!(stranger.marks(), [] as [Time; 0]);
    }
    node.run_for(&acme, 91 * DAY);
    assert_eq!(node.marks(), [] as [Time; 0]);
    assert_eq!(verify(&acme, START + 92 * DAY, &node.segments()), Ok(()));
}

#[test]
fn an_ended_cvm_is_remembered_for_as_long_as_its_traffic_is_kept() {
    let mut acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    let gateway = acme.team().gateways().next().unwrap();
    let ended = umbra_ledger::audit::EndedCvm { id: CVM, node: None, ..gateway.into() };
    node.request(&acme, 0);
    node.log.flush().unwrap();
    acme.set_retention(START, 7 * DAY);
    node.log.set_retention(&acme.team().retention);
    node.log.archive(vec![Entry::Cvm(ended.into())]);
    for (days, count) in [(8, 1), (83, 0)] {
        node.run_for(&acme, days * DAY);
        node.log.forget_ended(acme.team()).unwrap();
        assert_eq!([node.marks().len(), node.log.ended_cvms(|_| true).unwrap().len()], [count; 2]);
    }
}
