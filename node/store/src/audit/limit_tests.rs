//! The audit log's limits, each at its figure and past it.

use umbra_ledger::act::{Attestation, Found};
use umbra_ledger::audit::Outcome;
use umbra_ledger::{CvmId, Ledger, Record, TeamId, cbor};

use super::*;

const CVM: CvmId = CvmId([2; 32]);

fn key() -> SigningKey {
    SigningKey::from_seed(&[3; 32])
}

fn event(detail: String) -> Event {
    let (actor, action, target, concerns) = Default::default();
    Event { time: 0, actor, action, target, detail, concerns }
}

/// The segments of the log's only chain.
fn segments(log: &AuditLog) -> Vec<Segment> {
    log.flush().unwrap();
    log.segments(&mut vec![(log.chains((0, 0)).unwrap().chains[0].0, 0)]).unwrap()
}

#[test]
fn entries_wait_to_be_signed_up_to_the_limit_and_are_taken_again_once_they_have_been() {
    let folder = tempfile::tempdir().unwrap();
    let (mut journal, _) =
        Journal::open(&crate::machine::Folder(folder.path().into(), crate::Clock::system()))
            .unwrap();
    let append = |journal: &mut Journal| journal.append(None, Entry::Outcome(Outcome::default()));
    assert_eq!((0..1_000_000).filter(|_| append(&mut journal).is_ok()).count(), 200_000);
    journal.turn();
    assert_eq!(append(&mut journal).unwrap(), 200_000);
}

#[test]
fn entries_are_signed_in_segments_of_up_to_two_hundred() {
    for (count, due) in [(200, vec![200]), (2001, [vec![200; 10], vec![1]].concat())] {
        let folder = tempfile::tempdir().unwrap();
        let log =
            AuditLog::open(folder.path(), TeamId([1; 32]), key(), crate::Clock::system()).unwrap();
        // While this is held, nothing is signed.
        let batch = log.batch.lock();
        for _ in 0..count {
            log.append(CVM, Entry::Outcome(Outcome::default())).unwrap();
        }
        drop(batch);
        assert_eq!(segments(&log).iter().map(|it| it.heading.count).collect::<Vec<_>>(), due);
    }
}

#[test]
fn a_peers_segment_is_kept_up_to_the_limit() {
    let name = || "a".parse().unwrap();
    let recovery = key().public();
    let attestation = Attestation::Emulated;
    let images = Default::default();
    let found =
        Found { name: name(), attestation, founder: name(), device: name(), recovery, images };
    let first = Record::sign(&key(), None, Vec::new(), 0, &found.into()).unwrap();
    let id = first.hash();
    let mut ledger = Ledger::new(TeamId::of(first.hash()));
    ledger.extend([Arc::new(first)]).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let log = AuditLog::open(folder.path(), TeamId::of(id), key(), crate::Clock::system()).unwrap();
    log.record(event(String::new()));
    let Segment { chain, heading, .. } = segments(&log).remove(0);
    let entries = |length| [Entry::Event(Box::new(event("x".repeat(length))))];
    let framing = cbor::encode(&entries(1 << 20)).len() - (1 << 20);
    for (size, kept) in [(16 << 20, 0), ((8 << 20) + 1, 0), (8 << 20, 1)] {
        let at = heading.tip(&TeamId::of(id), &chain);
        let entries = entries(size - framing);
        let segment = Segment::sign(&key(), &TeamId::of(id), chain, at, heading.time, &entries);
        log.absorb(ledger.team().unwrap(), std::slice::from_ref(&segment)).unwrap();
        let held = segments(&log).into_iter().skip(1).map(|it| Segment { age: None, ..it });
        assert_eq!(Vec::from_iter(held), vec![segment; kept]);
    }
}

#[test]
fn an_event_that_keeps_happening_is_logged_once_and_only_so_many_are_followed() {
    let folder = tempfile::tempdir().unwrap();
    let log =
        AuditLog::open(folder.path(), TeamId([1; 32]), key(), crate::Clock::system()).unwrap();
    (0..3 * 4096).for_each(|number| _ = log.note(event((number % 4096).to_string())));
    assert_eq!(segments(&log).iter().map(|it| it.heading.count).sum::<u32>(), 4096);
    (4096..10_000).for_each(|number| _ = log.note(event(number.to_string())));
    assert!(log.repeating.lock().len() <= 4096);
}
