//! What is dropped and what is kept, under right and wrong clocks.

use umbra_ledger::act::{
    Attestation, CvmRole, Enrol, Found, Launch, SetRecoveryKey, SetRetention, consent,
};
use umbra_ledger::audit::{Break, Outcome, Verifier};
use umbra_ledger::{Act, CvmId, Evidence, Hash, Ledger, Record, Team, TeamId};

use super::tests::{decision, rows, traffic};
use super::*;

const CVM: CvmId = CvmId([2; 32]);
const START: Time = 1_800_000_000_000;
const MINUTE: Time = 60_000;
const DAY: Time = 86_400_000;
const YEAR: Time = 365 * DAY;

/// A folder on a machine whose clock shows what it is set to.
#[derive(Debug)]
struct Clocked {
    folder: Folder,
    time: AtomicU64,
}

impl Machine for Clocked {
    fn now(&self) -> Time {
        self.time.load(Ordering::Relaxed)
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.folder.path(name)
    }

    fn exists(&self, name: &str) -> bool {
        self.folder.exists(name)
    }

    fn open(&self, name: &str) -> std::io::Result<Box<dyn crate::File>> {
        self.folder.open(name)
    }

    fn rename(&self, from: &str, to: &str) -> std::io::Result<()> {
        self.folder.rename(from, to)
    }

    fn lock(&self, name: &str) -> std::io::Result<Box<dyn Send>> {
        self.folder.lock(name)
    }
}

fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32])
}

/// A team whose admin has key 1, and whose gateway has key 2.
struct Acme(Ledger);

impl Acme {
    fn new() -> Self {
        let name = || "a".parse().unwrap();
        let found = Found {
            name: name(),
            attestation: Attestation::Emulated,
            founder: name(),
            device: name(),
            recovery: key(9).public(),
            images: Default::default(),
        };
        let first = Record::sign(&key(1), None, Vec::new(), START, &found.into()).unwrap();
        let id = first.hash();
        let mut acme = Self(Ledger::new(TeamId::of(id)));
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
            kept: Vec::new(),
        };
        let cvm = acme.sign(&key(1), START, launch.into());
        let proof = consent(&key(3), &TeamId::of(id), &key(2).public());
        let enrol = Enrol {
            cvm: CvmId::of(cvm),
            sealing: None,
            evidence: Evidence::default().into(),
            proof,
        };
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

    /// The admin sets the period, by a clock that shows `time`.
    fn set_retention(&mut self, time: Time, period: Time) {
        self.sign(&key(1), time, self.team().retention.change_to(period / 1000));
    }
}

struct Node {
    log: AuditLog,
    machine: Arc<Clocked>,
    folder: tempfile::TempDir,
}

impl Node {
    fn new(acme: &Acme, seed: u8, time: Time) -> Self {
        Self::boot(tempfile::tempdir().unwrap(), acme, seed, time)
    }

    fn boot(folder: tempfile::TempDir, acme: &Acme, seed: u8, time: Time) -> Self {
        let machine = Arc::new(Clocked {
            folder: Folder(folder.path().into(), crate::Clock::system()),
            time: time.into(),
        });
        let log = AuditLog::open_on(machine.clone(), acme.team().id, key(seed), || {}).unwrap();
        Self { log, machine, folder }
    }

    fn reboot(self, acme: &Acme, time: Time) -> Self {
        drop(self.log);
        Self::boot(self.folder, acme, 2, time)
    }

    /// Logs a request, which is told from others by `mark`, and gives its number.
    fn request(&self, acme: &Acme, mark: Time) -> u64 {
        self.log.write_under(&acme.team().retention);
        self.log.append(CVM, decision(mark, "a.test", None)).unwrap()
    }

    /// Lets time pass while the node runs.
    fn run_for(&self, acme: &Acme, time: Time) {
        self.log.flush().unwrap();
        self.machine.time.fetch_add(time, Ordering::Relaxed);
        let uptime = self.log.uptime.lock().read();
        *self.log.uptime.lock() = Uptime::starting_at(uptime + time as i64);
        self.log.expire(&acme.team().retention).unwrap();
    }

    fn marks(&self) -> Vec<Time> {
        let page = self.log.query(&traffic(None, None, false, 1000)).unwrap();
        rows(&page).into_iter().map(|(mark, _)| mark).collect()
    }

    fn segments(&self) -> Vec<Segment> {
        self.log.flush().unwrap();
        let chains = self.log.chains((0, 0)).unwrap().chains;
        let of = |(chain, _)| self.log.segments(&mut vec![(chain, 0)]).unwrap();
        chains.into_iter().flat_map(of).collect()
    }
}

fn verify(acme: &Acme, now: Time, segments: &[Segment]) -> Result<(), Break> {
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
    let places = left.iter().map(|it| (it.heading.at.next, it.entries.is_some()));
    assert_eq!(Vec::from_iter(places), [(149, false), (150, true)]);
    assert_eq!(verify(&acme, START + 91 * DAY, &left), Ok(()));
    assert_eq!(verify(&acme, START + 89 * DAY, &left), Err(Break::DroppedEarly(149)));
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
fn what_a_clock_far_behind_has_dated_is_kept_for_the_whole_period_by_every_replica() {
    let acme = Acme::new();
    let writer = Node::new(&acme, 2, START - 10 * YEAR);
    writer.request(&acme, 1);
    writer.run_for(&acme, 30 * DAY);
    let copy = Node::new(&acme, 4, START + 30 * DAY);
    copy.log.absorb(acme.team(), &writer.segments()).unwrap();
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
    copy.log.absorb(acme.team(), &[lie]).unwrap();
    let copy = copy.reboot(&acme, START + YEAR);
    copy.run_for(&acme, 0);
    assert_eq!(copy.marks(), [1]);
}

#[test]
fn a_shorter_period_reaches_only_later_entries_whatever_its_record_is_dated() {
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
        assert_eq!(verify(&acme, START + DAY, &as_checkpoints(both)), Err(Break::DroppedEarly(0)));
    }
}

#[test]
fn a_longer_period_reaches_what_is_still_held_and_excuses_only_what_had_gone() {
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
    assert_eq!(verify(&acme, now, &as_checkpoints(node.segments())), Err(Break::DroppedEarly(1)));
}

#[test]
fn what_version_1_dropped_under_its_own_short_period_verifies_and_no_more_is_dropped() {
    let mut acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    node.request(&acme, 1);
    acme.sign(&key(1), START, SetRetention { seconds: 60 }.into());
    node.run_for(&acme, DAY);
    assert_eq!(node.marks(), [1]);
    assert_eq!(verify(&acme, START + DAY, &as_checkpoints(node.segments())), Ok(()));

    // Once the team has closed such nodes, their rule excuses nothing later.
    let proof = consent(&key(9), &acme.team().id, &key(1).public());
    let own = SetRecoveryKey { key: key(9).public(), proof, is_for_safe: false };
    acme.sign(&key(1), START + DAY / 2, own.into());
    assert_eq!(verify(&acme, START + DAY, &as_checkpoints(node.segments())), Ok(()));
    let node = node.reboot(&acme, START + DAY);
    node.log.append(CVM, decision(2, "a.test", None)).unwrap();
    let wiped = as_checkpoints(node.segments());
    assert!(matches!(verify(&acme, START + 2 * DAY, &wiped), Err(Break::DroppedEarly(_))));
}

#[test]
fn an_outcome_joins_its_decision_across_changes_of_the_period() {
    let mut acme = Acme::new();
    let node = Node::new(&acme, 2, START);
    acme.set_retention(START, 20 * DAY);
    let of = node.request(&acme, 1);
    acme.set_retention(START, 10 * DAY);
    node.log.write_under(&acme.team().retention);
    let outcome = Outcome { of, status: Some(200), ..Outcome::default() };
    node.log.append(CVM, Entry::Outcome(outcome)).unwrap();
    acme.set_retention(START, MINUTE);
    node.request(&acme, 2);
    node.run_for(&acme, DAY);
    for after in [None, Some(0)] {
        let found = node.log.query(&Query { after, ..traffic(None, None, false, 9) }).unwrap();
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
        node.machine.time.store(5, Ordering::Relaxed);
        node.request(&acme, 5);
        if is_killed {
            node = node.reboot(&acme, 5);
        }
        assert_eq!(Vec::from_iter(node.segments().iter().map(|it| it.heading.time)), [START; 2]);
    }
}
