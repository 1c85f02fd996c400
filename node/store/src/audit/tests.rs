use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use umbra_ledger::audit::{ChainTip, Decision, Outcome};
use umbra_rules::{Reason, Scheme};

use super::*;
use crate::testing::key;

const TEAM: TeamId = TeamId([1; 32]);
pub(super) const CVM: CvmId = CvmId([2; 32]);

pub(super) fn open(folder: &tempfile::TempDir) -> Arc<AuditLog> {
    AuditLog::open(folder.path(), TEAM, key(3), Clock::system()).unwrap()
}

pub(super) fn machine(folder: &tempfile::TempDir) -> Folder {
    Folder { path: folder.path().into(), clock: Clock::system() }
}

pub(super) fn decision(time: Time, host: &str, refused: Option<Reason>) -> Entry {
    Entry::Decision(Box::new(Decision {
        time,
        method: "GET".into(),
        scheme: Scheme::Https,
        host: host.into(),
        port: 443,
        path: "/".into(),
        rule: None,
        refused,
        secrets: Default::default(),
        attributes: Default::default(),
        actions: Default::default(),
        heads: Vec::new(),
        verdict: None,
    }))
}

/// A query for every request.
pub(super) fn traffic() -> Query {
    let wanted = LogFilter::Traffic { cvms: None, host: None, blocked: false };
    Query { wanted, since: 0, limit: usize::MAX, ended: false, after: None }
}

/// The time of each row, and the status of its outcome.
pub(super) fn rows(page: &Page) -> Vec<(Time, Option<u16>)> {
    let status = |row: &Logged| {
        if let LogItem::Request(it) = &row.what { it.outcome.as_ref()?.status } else { None }
    };
    page.rows.iter().map(|row| (row.key().0, status(row))).collect()
}

/// Verifies each chain, accepting any checkpoint, and returns the chains' lengths.
fn lengths(log: &AuditLog) -> Vec<u64> {
    let chains =
        log.chains(ChainCursor::default()).unwrap().chains.into_iter().map(|(chain, _)| {
            let segments = log.segments(&mut vec![(chain, 0)]).unwrap();
            let follow = |tip, it: &Segment| it.extends(&TEAM, tip, Time::MAX).unwrap();
            segments.iter().fold(ChainTip::default(), follow).next
        });
    chains.collect()
}

#[test]
fn entries_that_a_killed_process_left_unsigned_are_signed_at_the_next_boot() {
    let folder = tempfile::tempdir().unwrap();
    let (mut journal, _) = Journal::open(&machine(&folder)).unwrap();
    journal.append(Some(CVM), decision(1, "a.test", None)).unwrap();
    journal.rotate();
    journal.append(Some(CVM), decision(2, "a.test", None)).unwrap();
    let mut torn = crate::files::open(&folder.path().join("audit-1.journal.b")).unwrap();
    std::io::Write::write_all(&mut torn, &[0, 0, 0, 1, 9, 9, 9, 9, 1]).unwrap();

    let log = open(&folder);
    log.append(CVM, decision(3, "a.test", None)).unwrap();
    assert_eq!(rows(&log.query(&traffic()).unwrap()), [(1, None), (2, None), (3, None)]);
    assert_eq!(lengths(&log), [2, 1]);
}

#[test]
fn a_salvaged_outcome_joins_its_decision_and_an_entry_that_is_salvaged_twice_shows_once() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(&folder);
    let of = log.append(CVM, decision(1, "a.test", None)).unwrap();
    log.flush().unwrap();
    // Holding this lock keeps the signing thread from committing.
    let batch = log.batch.lock();
    log.append(CVM, Entry::Outcome(Outcome { of, status: Some(200), ..Outcome::default() }))
        .unwrap();
    log.append(CVM, decision(2, "a.test", None)).unwrap();
    let copy = tempfile::tempdir().unwrap();
    let restore = |name| std::fs::copy(folder.path().join(name), copy.path().join(name)).unwrap();
    restore("audit.redb");
    for _ in 0..2 {
        restore("audit-1.journal.a");
        restore("audit-1.journal.b");
        let restored = open(&copy);
        for after in [None, Some(0)] {
            let found = restored.query(&Query { after, ..traffic() }).unwrap();
            assert_eq!(rows(&found), [(1, Some(200)), (2, None)]);
        }
    }
    drop(batch);
    assert_eq!(lengths(&open(&copy)), [1, 2, 2]);
}

#[test]
fn queries_and_followers_agree_with_a_plain_list() {
    struct Request {
        time: Time,
        cvm: CvmId,
        host: &'static str,
        blocked: bool,
        status: Option<u16>,
    }
    const HOSTS: [&str; 4] = ["a.test", "b.a.test", "c.b.a.test", "other.example"];
    let folder = tempfile::tempdir().unwrap();
    let mut random = StdRng::seed_from_u64(7);
    let start = Clock::system().now();
    let log = open(&folder);
    let mut all = Vec::new();
    let mut in_flight = Vec::new();
    let mut followed = Vec::new();
    let mut cursor = 0;
    for time in start..start + 600 {
        let cvm = CvmId([random.random_range(0..3); 32]);
        let host = HOSTS[random.random_range(0..4)];
        let refused = random.random_bool(0.1).then_some(Reason::BlockedDestination);
        let of = log.append(cvm, decision(time, host, refused)).unwrap();
        in_flight.extend(refused.is_none().then_some((all.len(), of)));
        all.push(Request { time, cvm, host, blocked: refused.is_some(), status: None });
        if random.random_bool(0.8) && !in_flight.is_empty() {
            let (at, of) = in_flight.swap_remove(random.random_range(0..in_flight.len()));
            let cut = random.random_bool(0.1).then_some((Reason::BlockedDestination, None));
            all[at].blocked = cut.is_some();
            all[at].status = Some(at as u16);
            let outcome = Outcome { of, status: all[at].status, cut, ..Outcome::default() };
            log.append(all[at].cvm, Entry::Outcome(outcome)).unwrap();
        }
        if random.random_bool(0.05) || time == start + 599 {
            let query = Query { after: Some(cursor), ended: true, limit: 0, ..traffic() };
            let page = log.query(&query).unwrap();
            followed.extend(rows(&page));
            cursor = page.cursor;
        }
    }
    followed.sort();
    let ended = all.iter().filter(|it| it.blocked || it.status.is_some());
    assert_eq!(followed, Vec::from_iter(ended.map(|it| (it.time, it.status))));
    let hosts = [None, Some("b.a.test"), Some("*.a.test"), Some("*.b.a.test"), Some("*")];
    for (cvm, host, blocked, limit) in
        itertools::iproduct!([None, Some(CVM)], hosts, [false, true], [0, 7, 1000])
    {
        let is_host = |it: &str| {
            host.is_none_or(|host| {
                host.strip_prefix('*').map_or(host == it, |end| it.ends_with(end))
            })
        };
        let matching = all.iter().filter(|it| {
            cvm.is_none_or(|cvm| cvm == it.cvm) && is_host(it.host) && (it.blocked || !blocked)
        });
        let expected: Vec<_> = matching.map(|it| (it.time, it.status)).collect();
        let cvms = cvm.map(|cvm| [cvm].into());
        let wanted = LogFilter::Traffic { cvms, host: host.map(|it| it.parse().unwrap()), blocked };
        let query = Query { wanted, limit, ..traffic() };
        let newest = &expected[expected.len().saturating_sub(limit)..];
        assert_eq!(rows(&log.query(&query).unwrap()), newest, "{query:?}");
    }
}

#[test]
fn a_damaged_database_is_set_aside_at_boot_or_in_use_and_logging_goes_on_without_a_fork() {
    for in_use in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let open = || AuditLog::open_on(Arc::new(machine(&folder)), TEAM, key(3), || {}).unwrap();
        let mut log = open();
        log.append(CVM, decision(1, "a.test", None)).unwrap();
        log.flush().unwrap();
        let epoch = log.epoch();
        let lost = log.chains(ChainCursor::default()).unwrap().chains[0].0;
        log.append(CVM, decision(2, "a.test", None)).unwrap();
        *log.database.write() = None;
        std::fs::write(folder.path().join("audit.redb"), [7; 9000]).unwrap();
        if in_use {
            assert!(matches!(log.flush(), Err(StoreError::Damaged { .. })));
            assert!(log.append(CVM, decision(9, "a.test", None)).is_err());
            log.check().unwrap();
        } else {
            log = open();
        }
        for time in [3, 4] {
            log.append(CVM, decision(time, "a.test", None)).unwrap();
            log.flush().unwrap();
        }
        let found = rows(&log.query(&traffic()).unwrap());
        assert_eq!(found, [(2, None), (3, None), (4, None)]);
        let chains = log.chains(ChainCursor::default()).unwrap().chains;
        assert!(chains.iter().all(|(chain, _)| *chain != lost) && log.epoch() != epoch);
        let event_chains = chains.iter().filter(|(chain, _)| chain.subject.is_none());
        assert_eq!(event_chains.count(), 1, "the damage is logged as an event");
        assert_eq!(chains.len(), if in_use { 2 } else { 3 });
        assert!(folder.path().join("audit.redb.damaged-1").exists());
    }
}

#[test]
fn a_query_gives_rows_up_to_the_limit_and_a_follower_gets_the_rest_next() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(&folder);
    for time in 1..=101_000 {
        log.append(CVM, decision(time, "a.test", Some(Reason::DestinationNotAllowed))).unwrap();
    }
    log.flush().unwrap();
    let ask = |after| log.query(&Query { after, ..traffic() }).unwrap();
    let newest = rows(&ask(None));
    assert_eq!((newest.len(), newest[0].0), (100_000, 1001));
    let first = ask(Some(0));
    assert!((100_000..100_200).contains(&first.rows.len()));
    assert_eq!(first.rows.len() + ask(Some(first.cursor)).rows.len(), 101_000);
}
