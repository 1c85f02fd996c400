//! The ledger's limits, each tested at its value and far beyond it.

use serde::de::IgnoredAny;

use super::*;
use crate::dag::Dag;

/// A record signed by the founder, of a kind that no version knows.
fn filler(team: TeamId, kind: &str, parents: usize, size: usize) -> Result<Record, RecordError> {
    let parents = vec![team.record(); parents];
    Record::sign_bytes(&key(0, 0), Some(team), parents, 0, kind, false, vec![0; size])
}

#[test]
fn a_record_is_taken_up_to_each_of_its_limits() {
    let history = History::new(1);
    let public = |size: usize| {
        // The map, its key and the text's length take ten bytes.
        let act = SetPccs { url: Some("x".repeat(size - 10)), ca: None }.into();
        Record::sign(&key(0, 0), Some(history.id()), history.heads(), 0, &act)
    };
    type Make<'a> = &'a dyn Fn(usize) -> Result<Record, RecordError>;
    let rows: [(usize, Make<'_>); 4] = [
        (8 << 20, &|size| filler(history.id(), "future", 1, size)),
        (256 << 10, &public),
        (256, &|parents| filler(history.id(), "future", parents, 0)),
        // The rest of a header takes 196 bytes.
        (16 << 10, &|size| filler(history.id(), &"k".repeat(size - 196), 1, 0)),
    ];
    for (limit, sign) in rows {
        Record::verify(sign(limit).unwrap().raw().clone()).unwrap();
        for over in [limit + 1, limit * 10] {
            assert_eq!(sign(over).err(), Some(RecordError::TooLarge), "{over}");
        }
    }
}

#[test]
fn a_key_adds_records_until_their_number_or_their_size_is_used_up_and_other_keys_go_on() {
    let history = History::new(1);
    let others = Act::from(history.edit(0, Value::Block));
    let others = Record::sign(&key(1, 0), Some(history.id()), history.heads(), 0, &others);
    let others = Arc::new(others.unwrap());
    let own = history.records.iter().filter(|it| it.author() == key(0, 0).public()).count();
    for (charged, size, room) in [(250_000 - own - 5, 0, 5), (0, (8 << 20) - 4096, 32)] {
        let mut dag = Dag::new(history.id());
        history
            .records
            .iter()
            .for_each(|record| dag.insert(record.clone(), &mut Default::default()).unwrap());
        dag.charge(key(0, 0).public(), charged);
        for number in 0..room + 5 {
            let record = filler(history.id(), &format!("future.{number}"), 1, size).unwrap();
            let expected = if number < room { Ok(()) } else { Err(LedgerError::OverBudget) };
            assert_eq!(dag.insert(Arc::new(record), &mut Default::default()), expected, "{number}");
        }
        dag.insert(others.clone(), &mut Default::default()).unwrap();
    }
}

#[test]
fn cbor_nests_up_to_its_limit_and_a_claimed_length_costs_nothing() {
    let nested = |depth| cbor::decode::<IgnoredAny>(&[vec![0x81; depth], vec![0]].concat());
    nested(256).unwrap();
    for depth in [257, 1_000_000] {
        assert!(nested(depth).unwrap_err().to_string().contains("256 deep"));
    }
    let endless = |major: u8| [[major | 27].as_slice(), &(1_u64 << 40).to_be_bytes()].concat();
    assert!(cbor::decode::<Vec<Hash>>(&endless(0x80)).is_err());
    assert!(cbor::decode::<String>(&endless(0x60)).is_err());
    assert!(cbor::decode::<serde_bytes::ByteBuf>(&endless(0x40)).is_err());
}

#[test]
fn a_ticket_reads_up_to_its_limit_and_no_nodes_addresses_take_it_there() {
    let read = |peers: Vec<String>, side: usize| {
        let team = TeamId([1; 32]);
        let side = vec![Hash([2; 32]); side];
        let text = Ticket { team, purpose: Purpose::Bot, key: ticket(), peers, side }.encode();
        (text.len(), text.parse::<Ticket>().map(|ticket| ticket.peers.len()))
    };
    assert!(matches!(read(Vec::new(), 1200), (65_000..=65_536, Ok(0))));
    assert_eq!(read(Vec::new(), 12_000).1, Err(TicketError::TooLong));
    for (count, length, kept) in [(64, 400, 64), (10_000, 400, 64), (1, 401, 0), (1, 200_000, 0)] {
        assert_eq!(read(vec!["x".repeat(length); count], 0).1, Ok(kept));
    }
}

#[test]
fn the_status_of_a_long_chain_of_approvals_needs_no_deep_stack() {
    let mut history = History::founded_by("alice");
    let mut proposal = history.id().record();
    for _ in 0..2000 {
        proposal = history.sign_at(vec![proposal], &key(0, 0), Approve { proposal });
    }
    let ledger = history.ledger();
    let small_stack = std::thread::Builder::new().stack_size(128 << 10);
    let status = std::thread::scope(|scope| {
        small_stack.spawn_scoped(scope, || ledger.status(&proposal)).unwrap().join().unwrap()
    });
    assert_eq!(status, RecordStatus::Passed);
}
