//! Checks durability. No acknowledged record or logged request may be lost, unless faults have
//! destroyed every copy of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use umbra_ledger::Hash;
use umbra_ledger::audit::Decision;
use umbra_store::{LogFilter, LogItem, Query};

use crate::actor::{self, Actor, Behaviour, Running};
use crate::net::Addr;
use crate::{retention, trace};

pub(crate) const LEDGER: &str = "ledger.redb";
pub(crate) const AUDIT: &str = "audit.redb";
pub(crate) const OUTBOX: &str = "outbox";

static RECORDS: Mutex<BTreeSet<Hash>> = Mutex::new(BTreeSet::new());
/// Keyed by path, which is unique to each request.
static REQUESTS: Mutex<BTreeMap<String, Request>> = Mutex::new(BTreeMap::new());
static DISKS: Mutex<BTreeMap<Addr, Expected>> = Mutex::new(BTreeMap::new());

struct Request {
    decision: Decision,
    /// The gateway that logged the request. `None` once that gateway has lost its log.
    gateway: Option<Addr>,
    is_flushed: bool,
    must_survive: bool,
}

/// What one actor's disk is expected to hold.
#[derive(Default)]
struct Expected {
    records: BTreeSet<Hash>,
    /// Each corrupted file, with how many copies of it had been set aside before the corruption.
    corrupted: BTreeMap<&'static str, usize>,
    is_unchecked: bool,
    must_report_outbox: bool,
}

pub(crate) fn signed(actor: &Actor, record: Hash) {
    acknowledged(actor.addr, [record].into());
    RECORDS.lock().extend((actor.behaviour == Behaviour::Stable).then_some(record));
}

/// The actor at `addr` has acknowledged storing these records.
pub(crate) fn acknowledged(addr: Addr, records: BTreeSet<Hash>) {
    if actor::at(addr).is_some_and(|it| it.behaviour != Behaviour::Byzantine) {
        DISKS.lock().entry(addr).or_default().records.extend(records);
    }
}

pub(crate) fn logged(gateway: &Actor, decision: Decision) {
    let must_survive = gateway.behaviour == Behaviour::Stable;
    let gateway = Some(gateway.addr);
    REQUESTS.lock().insert(
        decision.path.clone(),
        Request { decision, gateway, is_flushed: false, must_survive },
    );
}

pub(crate) fn flushed(gateway: Addr) {
    REQUESTS.lock().values_mut().for_each(|it| it.is_flushed |= it.gateway == Some(gateway));
}

pub(crate) fn lost_power(gateway: Addr) {
    REQUESTS
        .lock()
        .values_mut()
        .for_each(|it| it.must_survive &= it.is_flushed || it.gateway != Some(gateway));
}

pub(crate) fn restored(actor: &Actor) {
    let mut disks = DISKS.lock();
    let expected = disks.entry(actor.addr).or_default();
    expected.records.clear();
    expected.must_report_outbox = false;
    lost_records(actor, None);
    lost_requests(actor);
}

/// `last` is the boot that has just ended.
pub(crate) fn corrupted(actor: &Actor, file: &'static str, last: Option<&Running>) {
    let mut disks = DISKS.lock();
    let expected = disks.entry(actor.addr).or_default();
    let count = actor.computer.lock().disk.set_aside(file);
    if file != LEDGER || !std::mem::replace(&mut expected.is_unchecked, true) {
        expected.corrupted.insert(file, count);
    }
    match file {
        LEDGER => lost_records(actor, last.filter(|_| !expected.must_report_outbox)),
        OUTBOX => {
            expected.must_report_outbox = true;
            // If the database was set aside earlier, some records existed only in the outbox.
            lost_records(actor, None);
        }
        _ => lost_requests(actor),
    }
}

/// The other stable actors that are running and have no full disk, so that everything in their
/// memory is also on their disks.
fn reliable_others(actor: &Actor) -> impl Iterator<Item = Arc<Running>> {
    let others =
        actor::all().filter(|it| it.addr != actor.addr && it.behaviour == Behaviour::Stable);
    others.filter(|it| it.computer.lock().full_until.is_none()).filter_map(|it| it.running())
}

/// Stops expecting the records that no other actor holds. The records in a device's outbox survive
/// the loss of its database, if their parents survive too.
fn lost_records(actor: &Actor, with_outbox: Option<&Running>) {
    let mut kept = BTreeSet::from_iter(reliable_others(actor).flat_map(|it| it.held()));
    if let Some(Running { replica, .. }) = with_outbox {
        let queued = replica.queued();
        let ledger = replica.ledger().unwrap();
        for record in queued.iter().filter_map(|it| ledger.get(it)) {
            if record.parents().iter().all(|it| kept.contains(it)) && kept.insert(record.hash()) {
                trace::count("edits left in an outbox alone");
            }
        }
    }
    RECORDS.lock().retain(|it| kept.contains(it));
}

fn lost_requests(actor: &Actor) {
    let kept =
        BTreeSet::from_iter(reliable_others(actor).flat_map(|it| traffic(&it)).map(|it| it.path));
    for (path, request) in REQUESTS.lock().iter_mut() {
        request.gateway.take_if(|it| *it == actor.addr);
        request.must_survive &= request.gateway.is_some() || kept.contains(path);
    }
}

pub(crate) fn booted(actor: &Actor, running: &Running) {
    trace::count("reboots checked");
    flushed(actor.addr);
    let mut disks = DISKS.lock();
    let name = &actor.name;
    let expected = disks.entry(actor.addr).or_default();
    let set_aside = |file| actor.computer.lock().disk.set_aside(file);
    for file in
        [LEDGER, AUDIT, OUTBOX].into_iter().filter(|it| !expected.corrupted.contains_key(it))
    {
        assert_eq!(
            set_aside(file),
            0,
            "{name} set its {file} aside as damaged after a plain crash"
        );
    }
    let is_noticed =
        |file| expected.corrupted.get(file).is_some_and(|before| set_aside(file) != *before);
    assert!(
        !expected.must_report_outbox || is_noticed(OUTBOX),
        "{name} has silently dropped edits"
    );
    if expected.is_unchecked && is_noticed(LEDGER) {
        trace::count("damaged ledgers set aside");
        expected.records.clear();
    }
    expected.is_unchecked = false;
    expected.must_report_outbox = false;
    let lost = Vec::from_iter(expected.records.difference(&running.held()).copied());
    // What a checkpoint may drop is checked in `years.rs`.
    let has_base = running.replica.team().is_some_and(|it| it.checkpoints.time.is_some());
    assert!(lost.is_empty() || has_base, "{name} has lost {lost:?}, which it had acknowledged");
}

pub(crate) fn traffic(running: &Running) -> Vec<Decision> {
    try_traffic(running).unwrap_or_default()
}

/// The requests in a node's log, or `None` if the log cannot be read at the moment.
pub(crate) fn try_traffic(running: &Running) -> Option<Vec<Decision>> {
    let wanted = LogFilter::Traffic { cvms: None, host: None, blocked: false };
    let query = Query { wanted, since: 0, limit: 10_000, ended: false, after: None };
    let rows = running.log.as_ref()?.query(&query).ok()?.rows;
    Some(Vec::from_iter(rows.into_iter().filter_map(|row| match row.what {
        LogItem::Request(request) => Some(request.decision),
        LogItem::Event(_) => None,
    })))
}

/// Checks that, after healing, a gateway holds everything that must survive and nothing forged.
pub(crate) fn check_healed(name: &str, gateway: &Running) {
    let records = RECORDS.lock();
    let requests = REQUESTS.lock();
    let lost = Vec::from_iter(records.difference(&gateway.held()).copied());
    assert!(lost.is_empty(), "the acknowledged records {lost:?} are lost");
    let mut logged = BTreeSet::new();
    for decision in traffic(gateway) {
        let is_genuine = requests.get(&decision.path).is_some_and(|it| it.decision == decision);
        assert!(is_genuine, "promise 7: {name} holds an entry that no gateway wrote: {decision:?}");
        assert!(logged.insert(decision.path.clone()), "{name} shows {} twice", decision.path);
    }
    let required =
        requests.iter().filter(|(path, it)| it.must_survive && !retention::may_be_gone(path));
    let required = Vec::from_iter(required.map(|(path, _)| path));
    required
        .iter()
        .for_each(|path| assert!(logged.contains(*path), "promise 7: {name} lacks {path}"));
    trace::add("records found after healing", records.len() as u64);
    trace::add("requests found after healing", required.len() as u64);
}
