//! What must not be lost: the records and requests that have been acknowledged, less those whose
//! every copy a fault has destroyed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use umbra_ledger::Hash;
use umbra_ledger::audit::Decision;
use umbra_store::{LogFilter, LogItem, Query};

use crate::net::Place;
use crate::party::{self, Character, Party, Running};
use crate::{retention, trace};

pub(crate) const LEDGER: &str = "ledger.redb";
pub(crate) const AUDIT: &str = "audit.redb";
pub(crate) const OUTBOX: &str = "outbox";

static RECORDS: Mutex<BTreeSet<Hash>> = Mutex::new(BTreeSet::new());
/// By path, of which each has its own.
static REQUESTS: Mutex<BTreeMap<String, Request>> = Mutex::new(BTreeMap::new());
static DISKS: Mutex<BTreeMap<Place, Promised>> = Mutex::new(BTreeMap::new());

struct Request {
    decision: Decision,
    /// Until that has lost its disk.
    gateway: Option<Place>,
    is_flushed: bool,
    is_owed: bool,
}

/// What is known of one disk.
#[derive(Default)]
struct Promised {
    records: BTreeSet<Hash>,
    /// The files that have been spoiled, each with how many of its name had been set aside by then.
    spoiled: BTreeMap<&'static str, usize>,
    is_unchecked: bool,
    must_report_outbox: bool,
}

pub(crate) fn signed(party: &Party, record: Hash) {
    acknowledged(party.place, [record].into());
    RECORDS.lock().extend((party.character == Character::Steady).then_some(record));
}

/// Whoever is at `place` has said that it has stored these.
pub(crate) fn acknowledged(place: Place, records: BTreeSet<Hash>) {
    if party::at(place).is_some_and(|it| it.character != Character::Dishonest) {
        DISKS.lock().entry(place).or_default().records.extend(records);
    }
}

pub(crate) fn logged(gateway: &Party, decision: Decision) {
    let is_owed = gateway.character == Character::Steady;
    let gateway = Some(gateway.place);
    REQUESTS
        .lock()
        .insert(decision.path.clone(), Request { decision, gateway, is_flushed: false, is_owed });
}

pub(crate) fn flushed(gateway: Place) {
    REQUESTS.lock().values_mut().for_each(|it| it.is_flushed |= it.gateway == Some(gateway));
}

pub(crate) fn lost_power(gateway: Place) {
    REQUESTS
        .lock()
        .values_mut()
        .for_each(|it| it.is_owed &= it.is_flushed || it.gateway != Some(gateway));
}

pub(crate) fn restored(party: &Party) {
    let mut disks = DISKS.lock();
    let promised = disks.entry(party.place).or_default();
    (promised.records, promised.must_report_outbox) = Default::default();
    lost_records(party, None);
    lost_requests(party);
}

/// `last` is the boot that has just ended.
pub(crate) fn spoiled(party: &Party, file: &'static str, last: Option<&Running>) {
    let mut disks = DISKS.lock();
    let promised = disks.entry(party.place).or_default();
    let count = party.computer.lock().disk.set_aside(file);
    if file != LEDGER || !std::mem::replace(&mut promised.is_unchecked, true) {
        promised.spoiled.insert(file, count);
    }
    match file {
        LEDGER => lost_records(party, last.filter(|_| !promised.must_report_outbox)),
        OUTBOX => {
            promised.must_report_outbox = true;
            // Some may have been nowhere else, if the database has been set aside.
            lost_records(party, None);
        }
        _ => lost_requests(party),
    }
}

/// The others whose disks surely have what their memory has.
fn keepers(party: &Party) -> impl Iterator<Item = Arc<Running>> {
    let others =
        party::all().filter(|it| it.place != party.place && it.character == Character::Steady);
    others.filter(|it| it.computer.lock().full_until.is_none()).filter_map(|it| it.running())
}

/// A device's queued records outlive its database, where their parents do.
fn lost_records(party: &Party, with_outbox: Option<&Running>) {
    let mut kept = BTreeSet::from_iter(keepers(party).flat_map(|it| it.held()));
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

fn lost_requests(party: &Party) {
    let kept = BTreeSet::from_iter(keepers(party).flat_map(|it| traffic(&it)).map(|it| it.path));
    for (path, request) in REQUESTS.lock().iter_mut() {
        request.gateway.take_if(|it| *it == party.place);
        request.is_owed &= request.gateway.is_some() || kept.contains(path);
    }
}

pub(crate) fn booted(party: &Party, running: &Running) {
    trace::count("reboots checked");
    flushed(party.place);
    let mut disks = DISKS.lock();
    let name = &party.name;
    let promised = disks.entry(party.place).or_default();
    let set_aside = |file| party.computer.lock().disk.set_aside(file);
    for file in [LEDGER, AUDIT, OUTBOX].into_iter().filter(|it| !promised.spoiled.contains_key(it))
    {
        assert_eq!(set_aside(file), 0, "{name} takes its {file} for damaged, after a mere crash");
    }
    let is_noticed =
        |file| promised.spoiled.get(file).is_some_and(|before| set_aside(file) != *before);
    assert!(
        !promised.must_report_outbox || is_noticed(OUTBOX),
        "{name} has dropped edits in silence"
    );
    if promised.is_unchecked && is_noticed(LEDGER) {
        trace::count("damaged ledgers set aside");
        promised.records.clear();
    }
    (promised.is_unchecked, promised.must_report_outbox) = (false, false);
    let lost = Vec::from_iter(promised.records.difference(&running.held()).copied());
    assert!(lost.is_empty(), "{name} has lost {lost:?}, which it said that it had stored");
}

pub(crate) fn traffic(running: &Running) -> Vec<Decision> {
    try_traffic(running).unwrap_or_default()
}

/// The requests in a node's log, unless that cannot be read just now.
pub(crate) fn try_traffic(running: &Running) -> Option<Vec<Decision>> {
    let wanted = LogFilter::Traffic { cvms: None, host: None, blocked: false };
    let query = Query { wanted, since: 0, limit: 10_000, ended: false, after: None };
    let rows = running.log.as_ref()?.query(&query).ok()?.rows;
    Some(Vec::from_iter(rows.into_iter().filter_map(|row| match row.what {
        LogItem::Request(request) => Some(request.decision),
        LogItem::Event(_) => None,
    })))
}

/// Once the team has healed, a gateway has all that is owed, and nothing made up.
pub(crate) fn settle(name: &str, gateway: &Running) {
    let records = RECORDS.lock();
    let requests = REQUESTS.lock();
    let lost = Vec::from_iter(records.difference(&gateway.held()).copied());
    assert!(lost.is_empty(), "the acknowledged records {lost:?} are lost");
    let mut logged = BTreeSet::new();
    for decision in traffic(gateway) {
        let is_true = requests.get(&decision.path).is_some_and(|it| it.decision == decision);
        assert!(is_true, "promise 7: {name} holds an entry that no gateway wrote: {decision:?}");
        assert!(logged.insert(decision.path.clone()), "{name} shows {} twice", decision.path);
    }
    let owed = requests.iter().filter(|(path, it)| it.is_owed && !retention::may_be_gone(path));
    let owed = Vec::from_iter(owed.map(|(path, _)| path));
    owed.iter().for_each(|path| assert!(logged.contains(*path), "promise 7: {name} lacks {path}"));
    trace::add("records found after healing", records.len() as u64);
    trace::add("requests found after healing", owed.len() as u64);
}
