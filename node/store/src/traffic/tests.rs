use umbra_ledger::Hash;
use umbra_ledger::audit::{Decision, Outcome, Verifier};
use umbra_rules::Scheme;

use super::*;

const TEAM: TeamId = Hash([1; 32]);
const CVM: CvmId = Hash([2; 32]);

fn key() -> SigningKey {
    SigningKey::from_seed(&[3; 32])
}

fn decision(time: u64) -> Entry {
    Entry::Decision(Box::new(Decision {
        time,
        method: "GET".into(),
        scheme: Scheme::Https,
        host: "a.test".into(),
        port: 443,
        path: "/".into(),
        rule: None,
        refused: None,
        secrets: Vec::new(),
        attributes: Vec::new(),
    }))
}

fn times(log: &TrafficLog, query: Query) -> Vec<u64> {
    log.query(&query).unwrap().rows.iter().map(|row| row.decision.time).collect()
}

#[test]
fn entries_that_a_killed_process_left_unsigned_are_signed_at_the_next_boot() {
    let folder = tempfile::tempdir().unwrap();
    let (mut journal, _) = Journal::open(folder.path()).unwrap();
    journal.append(CVM, decision(1)).unwrap();
    journal.turn();
    journal.append(CVM, decision(2)).unwrap();
    let mut torn = files::open(&folder.path().join("traffic-1.journal.b")).unwrap();
    std::io::Write::write_all(&mut torn, &[0, 0, 0, 99, 1]).unwrap();

    let log = TrafficLog::open(folder.path(), TEAM, key()).unwrap();
    log.append(CVM, decision(3)).unwrap();
    assert_eq!(times(&log, Query { limit: 9, ..Query::default() }), [1, 2, 3]);
    let mut verifier = Verifier::new(TEAM, key().public());
    log.segments(0).unwrap().0.iter().for_each(|segment| verifier.check(segment).unwrap());
    assert_eq!(verifier.totals(), (2, 3));
}

#[test]
fn a_follower_sees_each_request_once_when_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let log = TrafficLog::open(folder.path(), TEAM, key()).unwrap();
    let of = log.append(CVM, decision(1)).unwrap();
    log.append(Hash([9; 32]), decision(2)).unwrap();
    assert_eq!(times(&log, Query { limit: 1, ..Query::default() }), [2]);
    assert_eq!(times(&log, Query { limit: 9, cvms: Some([CVM].into()), ..Query::default() }), [1]);

    let start = log.query(&Query { limit: 9, ended: true, ..Query::default() }).unwrap();
    assert_eq!(start.rows, []);
    log.append(CVM, Entry::Outcome(Outcome { of, status: Some(200), ..Outcome::default() }))
        .unwrap();
    let next = log.query(&Query { after: Some(start.cursor), ..Query::default() }).unwrap();
    assert_eq!(next.rows.len(), 1);
    assert_eq!(next.rows[0].outcome.as_ref().unwrap().status, Some(200));
    assert!(times(&log, Query { after: Some(next.cursor), ..Query::default() }).is_empty());
}
