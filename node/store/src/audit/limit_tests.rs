//! Tests each of the audit log's limits, at its value and above it.

use umbra_ledger::audit::Outcome;
use umbra_ledger::{Ledger, cbor};

use super::tests::{CVM, machine, open};
use super::*;
use crate::testing::{first_record, key};

fn event(detail: String) -> Event {
    let (actor, action, target, concerns) = Default::default();
    Event { time: 0, actor, action, target, detail, concerns }
}

/// The segments of the log's only chain.
fn segments(log: &AuditLog) -> Vec<Segment> {
    log.flush().unwrap();
    log.segments(&mut vec![(log.chains(ChainCursor::default()).unwrap().chains[0].0, 0)]).unwrap()
}

#[test]
fn a_full_journal_refuses_entries_until_it_is_rotated() {
    let folder = tempfile::tempdir().unwrap();
    let (mut journal, _) = Journal::open(&machine(&folder)).unwrap();
    let append = |journal: &mut Journal| journal.append(None, Entry::Outcome(Outcome::default()));
    assert_eq!((0..1_000_000).filter(|_| append(&mut journal).is_ok()).count(), 200_000);
    journal.rotate();
    assert_eq!(append(&mut journal).unwrap(), 200_000);
}

#[test]
fn entries_are_signed_in_segments_of_up_to_two_hundred() {
    for (count, expected) in [(200, vec![200]), (2001, [vec![200; 10], vec![1]].concat())] {
        let folder = tempfile::tempdir().unwrap();
        let log = open(&folder);
        // Holding this lock keeps the signing thread from committing.
        let batch = log.batch.lock();
        for _ in 0..count {
            log.append(CVM, Entry::Outcome(Outcome::default())).unwrap();
        }
        drop(batch);
        assert_eq!(segments(&log).iter().map(|it| it.heading.count).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_peers_segment_is_kept_up_to_the_limit() {
    let first = first_record(0);
    let id = TeamId::of(first.hash());
    let mut ledger = Ledger::new(id);
    ledger.extend([Arc::new(first)]).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let log = AuditLog::open(folder.path(), id, key(1), Clock::system()).unwrap();
    log.record(event(String::new()));
    let Segment { chain, heading, .. } = segments(&log).remove(0);
    let entries = |length| [Entry::Event(Box::new(event("x".repeat(length))))];
    let framing = cbor::encode(&entries(1 << 20)).len() - (1 << 20);
    for (size, kept) in [(16 << 20, 0), ((12 << 20) + 1, 0), (12 << 20, 1)] {
        let at = heading.tip(&id, &chain);
        let entries = entries(size - framing);
        let segment = Segment::sign(&key(1), &id, chain, at, heading.time, &entries);
        log.ingest(ledger.team().unwrap(), std::slice::from_ref(&segment)).unwrap();
        let held = segments(&log).into_iter().skip(1).map(|it| Segment { age: None, ..it });
        assert_eq!(Vec::from_iter(held), vec![segment; kept]);
    }
}

#[test]
fn a_repeated_event_is_logged_once_and_the_throttle_is_bounded() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(&folder);
    (0..3 * 4096).for_each(|number| _ = log.record_throttled(event((number % 4096).to_string())));
    assert_eq!(segments(&log).iter().map(|it| it.heading.count).sum::<u32>(), 4096);
    (4096..10_000).for_each(|number| _ = log.record_throttled(event(number.to_string())));
    assert!(log.throttled.lock().len() <= 4096);
}
