use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use umbra_ledger::audit::{Decision, Outcome};
use umbra_ledger::{CvmId, Hash, TeamId, Time};
use umbra_rules::{Reason, Scheme};

use super::*;

pub(super) const TEAM: TeamId = TeamId([1; 32]);
pub(super) const CVM: CvmId = CvmId([2; 32]);

fn open(folder: &tempfile::TempDir) -> Arc<AuditLog> {
    AuditLog::open(folder.path(), TEAM, SigningKey::from_seed(&[3; 32]), crate::Clock::system())
        .unwrap()
}

pub(super) fn decision(time: Time, host: &str, refused: Option<Reason>) -> Entry {
    let method = "GET".into();
    let host = host.into();
    let path = "/".into();
    let (secrets, attributes) = Default::default();
    Entry::Decision(Box::new(Decision {
        time,
        method,
        scheme: Scheme::Https,
        host,
        port: 443,
        path,
        rule: None,
        refused,
        secrets,
        attributes,
    }))
}

pub(super) fn traffic(
    cvm: Option<CvmId>,
    host: Option<&str>,
    blocked: bool,
    limit: usize,
) -> Query {
    let wanted = LogFilter::Traffic {
        cvms: cvm.map(|cvm| [cvm].into()),
        host: host.map(|it| it.parse().unwrap()),
        blocked,
    };
    Query { wanted, since: 0, limit, ended: false, after: None }
}

/// The time of each row, and the status of its outcome.
pub(super) fn rows(page: &Page) -> Vec<(Time, Option<u16>)> {
    let status = |row: &Logged| {
        if let LogItem::Request(it) = &row.what { it.outcome.as_ref()?.status } else { None }
    };
    page.rows.iter().map(|row| (row.key().0, status(row))).collect()
}

/// How many entries each chain has, by following its segments with no retention time.
fn lengths(log: &AuditLog) -> Vec<u64> {
    let chains = log.chains((0, 0)).unwrap().chains.into_iter().map(|(chain, _)| {
        let segments = log.segments(&mut vec![(chain, 0)]).unwrap();
        let follow = |tip, it: &Segment| it.extends(&TEAM, tip, Time::MAX).unwrap();
        segments.iter().fold(Tip::default(), follow).next
    });
    chains.collect()
}

#[test]
fn entries_that_a_killed_process_left_unsigned_are_signed_at_the_next_boot() {
    let folder = tempfile::tempdir().unwrap();
    let (mut journal, _) =
        Journal::open(&Folder(folder.path().into(), crate::Clock::system())).unwrap();
    journal.append(Some(CVM), decision(1, "a.test", None)).unwrap();
    journal.turn();
    journal.append(Some(CVM), decision(2, "a.test", None)).unwrap();
    let mut torn = crate::files::open(&folder.path().join("audit-1.journal.b")).unwrap();
    std::io::Write::write_all(&mut torn, &[0, 0, 0, 1, 9, 9, 9, 9, 1]).unwrap();

    let log = open(&folder);
    log.append(CVM, decision(3, "a.test", None)).unwrap();
    assert_eq!(
        rows(&log.query(&traffic(None, None, false, 9)).unwrap()),
        [(1, None), (2, None), (3, None)]
    );
    assert_eq!(lengths(&log), [2, 1]);
}

#[test]
fn a_salvaged_outcome_joins_its_decision_and_an_entry_that_is_salvaged_twice_shows_once() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(&folder);
    let of = log.append(CVM, decision(1, "a.test", None)).unwrap();
    log.flush().unwrap();
    // While this is held, nothing more is signed.
    let batch = log.batch.lock();
    log.append(CVM, Entry::Outcome(Outcome { of, status: Some(200), ..Outcome::default() }))
        .unwrap();
    log.append(CVM, decision(2, "a.test", None)).unwrap();
    let copy = tempfile::tempdir().unwrap();
    let restore = |files: &[&str]| {
        files.iter().for_each(|it| {
            std::fs::copy(folder.path().join(it), copy.path().join(it)).unwrap();
        })
    };
    restore(&["audit.redb"]);
    for _ in 0..2 {
        restore(&["audit-1.journal.a", "audit-1.journal.b"]);
        let restored = open(&copy);
        for after in [None, Some(0)] {
            let found = restored.query(&Query { after, ..traffic(None, None, false, 9) }).unwrap();
            assert_eq!(rows(&found), [(1, Some(200)), (2, None)]);
        }
    }
    drop(batch);
    assert_eq!(lengths(&open(&copy)), [1, 2, 2]);
}

#[test]
fn queries_and_followers_agree_with_a_plain_list_however_requests_fall_into_segments() {
    const HOSTS: [&str; 4] = ["a.test", "b.a.test", "c.b.a.test", "other.example"];
    let folder = tempfile::tempdir().unwrap();
    let mut random = StdRng::seed_from_u64(7);
    let start = crate::now();
    let log = open(&folder);
    let mut all = Vec::new();
    let mut in_flight = Vec::new();
    let mut followed = Vec::new();
    let mut cursor = 0;
    for time in start..start + 600 {
        let cvm = Hash([random.random_range(0..3); 32]);
        let host = HOSTS[random.random_range(0..4)];
        let refused = random.random_bool(0.1).then_some(Reason::BlockedDestination);
        let of = log.append(CvmId::of(cvm), decision(time, host, refused)).unwrap();
        in_flight.extend(refused.is_none().then_some((all.len(), of)));
        all.push((cvm, host, refused.is_some(), (time, None)));
        if random.random_bool(0.8) && !in_flight.is_empty() {
            let (at, of) = in_flight.swap_remove(random.random_range(0..in_flight.len()));
            let cut = random.random_bool(0.1).then_some((Reason::BlockedDestination, None));
            (all[at].2, all[at].3.1) = (cut.is_some(), Some(at as u16));
            log.append(
                CvmId::of(all[at].0),
                Entry::Outcome(Outcome { of, status: Some(at as u16), cut, ..Outcome::default() }),
            )
            .unwrap();
        }
        if random.random_bool(0.05) || time == start + 599 {
            let page = log
                .query(&Query { after: Some(cursor), ended: true, ..traffic(None, None, false, 0) })
                .unwrap();
            followed.extend(rows(&page));
            cursor = page.cursor;
        }
    }
    followed.sort();
    assert_eq!(
        followed,
        all.iter().filter(|it| it.2 || it.3.1.is_some()).map(|it| it.3).collect::<Vec<_>>()
    );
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
            cvm.is_none_or(|cvm| cvm == CvmId::of(it.0)) && is_host(it.1) && (it.2 || !blocked)
        });
        let expected: Vec<_> = matching.map(|it| it.3).collect();
        let found = rows(&log.query(&traffic(cvm, host, blocked, limit)).unwrap());
        assert_eq!(
            found,
            expected[expected.len().saturating_sub(limit)..],
            "{cvm:?} {host:?} {blocked} {limit}"
        );
    }
}

#[test]
fn a_damaged_database_is_set_aside_at_boot_or_in_use_and_logging_goes_on_without_a_fork() {
    for in_use in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let open = || {
            let machine = Arc::new(Folder(folder.path().into(), crate::Clock::system()));
            let key = SigningKey::from_seed(&[3; 32]);
            AuditLog::open_on(machine, TEAM, key, || {}).unwrap()
        };
        let mut log = open();
        log.append(CVM, decision(1, "a.test", None)).unwrap();
        log.flush().unwrap();
        let epoch = log.epoch();
        let lost = log.chains((0, 0)).unwrap().chains[0].0;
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
        let found = rows(&log.query(&traffic(None, None, false, 9)).unwrap());
        assert_eq!(found, [(2, None), (3, None), (4, None)]);
        let chains = log.chains((0, 0)).unwrap().chains;
        assert!(chains.iter().all(|(chain, _)| *chain != lost) && log.epoch() != epoch);
        assert_eq!(
            chains.iter().filter(|(chain, _)| chain.subject.is_none()).count(),
            1,
            "it is an event"
        );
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
    let ask =
        |after| log.query(&Query { after, ..traffic(None, None, false, usize::MAX) }).unwrap();
    let newest = rows(&ask(None));
    assert_eq!((newest.len(), newest[0].0), (100_000, 1001));
    let first = ask(Some(0));
    assert!((100_000..100_200).contains(&first.rows.len()));
    assert_eq!(first.rows.len() + ask(Some(first.cursor)).rows.len(), 101_000);
}
