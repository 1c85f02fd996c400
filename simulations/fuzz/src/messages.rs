//! The mesh's frames: handshakes, sync, requests and responses, hosts and unlocking.

use ciborium::{Value, cbor};
use umbra_attest::{Collateral, Document, Edition, Emulator, Root};
use umbra_ledger::audit::Traffic;
use umbra_ledger::{Evidence, Summary};
use umbra_mesh::fuzz::FRAMES;
use umbra_mesh::wire::{Declined, Health, Request};
use umbra_rules::{Endpoint, Scheme};
use umbra_store::{Listing, LogFilter, LogItem, Logged, Query};

use crate::samples::{CVM, HASH, MEMBER, TEAM, decision, founding, parsed, segment};

/// The input is a kind of frame and a body. The reader must stop at the frame's end, and the message
/// must mean the same when it is encoded again.
pub fn check(input: &[u8]) -> bool {
    let [kind, body @ ..] = input else { return false };
    let (_, echo) = FRAMES[usize::from(*kind) % FRAMES.len()];
    // Here the fuzzer controls the length prefix too.
    echo(&mut &*body);
    let stream = [&(body.len() as u32).to_be_bytes(), body, b"next"].concat();
    let mut rest = stream.as_slice();
    let frame = echo(&mut rest);
    assert_eq!(rest, b"next");
    let Some(frame) = frame else { return false };
    assert_eq!(echo(&mut frame.as_slice()).as_ref(), Some(&frame));
    assert_eq!(echo(&mut &frame[..frame.len() - 1]), None, "a frame that is cut short reads");
    true
}

/// Every message of every kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(name, message): (&str, Result<Value, _>)| {
        let kind = FRAMES.iter().position(|(known, _)| *known == name).unwrap();
        [vec![kind as u8], umbra_ledger::cbor::encode(&message.unwrap())].concat()
    };
    let requests = requests().map(|request| ("request", cbor!(request)));
    messages().into_iter().chain(requests).map(seed).collect()
}

fn requests() -> [Request; 15] {
    let query = |wanted| Query { wanted, since: 0, limit: 1, ended: true, after: Some(1) };
    let host = Some(parsed("*.a.test"));
    let events =
        LogFilter::Events { actor: Some("ada".into()), action: None, member: Some(MEMBER) };
    [
        Request::Sync(Summary(vec![HASH])),
        Request::Redeem(founding().raw().clone()),
        Request::WaitForChange(vec![HASH]),
        Request::Attest(HASH.0),
        Request::Health,
        Request::Session,
        Request::Sessions,
        Request::SessionNames,
        Request::Metrics,
        Request::Egress(Some(Endpoint { scheme: Scheme::Https, host: parsed("a.test"), port: 1 })),
        Request::Propagate(vec![CVM]),
        Request::Query(query(LogFilter::Traffic { cvms: Some([CVM].into()), host, blocked: true })),
        Request::Query(query(events)),
        Request::Chains { cursor: umbra_store::ChainCursor(1, 2), wait: true },
        Request::Segments(vec![(segment().chain, 1)]),
    ]
}

fn messages() -> Vec<(&'static str, Result<Value, ciborium::value::Error>)> {
    let record = founding().raw().clone();
    let segment = segment();
    let bytes = Value::Bytes(vec![1; 8]);
    let documents = Document::from_json(&Emulator::collateral(&TEAM, &Edition::default())).unwrap();
    let stamps = Collateral::authenticate(&Root::emulated(&TEAM), documents).unwrap().stamps();
    let document =
        cbor!({"kind" => "tcb_info", "body" => bytes, "signature" => bytes, "chain" => ""})
            .unwrap();
    let evidence = Evidence::default();
    let signature = segment.heading.signature;
    let hello = |claim: Result<Value, _>| {
        cbor!({"hello" => {
            "version" => 1, "team" => HASH, "nonce" => HASH, "claim" => claim.unwrap(),
            "summary" => [HASH], "collateral" => stamps,
        }})
    };
    let what = LogItem::Request(Traffic { decision: decision(), outcome: None }.into());
    let row = Logged { chain: segment.chain, number: 1, what };
    let listing = Listing {
        chains: vec![(segment.chain, 1)],
        cursor: umbra_store::ChainCursor(1, 2),
        more: true,
    };
    let sealed = cbor!({"encapsulated" => bytes, "ciphertext" => bytes}).unwrap();
    vec![
        ("handshake", hello(cbor!("device"))),
        ("handshake", hello(cbor!({"guest" => {"invite" => HASH, "proof" => signature}}))),
        ("handshake", hello(cbor!({"node" => {"enrolment" => record}}))),
        ("handshake", cbor!({"outline" => [record]})),
        ("handshake", cbor!("outline_end")),
        ("handshake", cbor!({"proof" => {"evidence" => evidence, "collateral" => [document]}})),
        ("handshake", cbor!("accepted")),
        ("handshake", cbor!({"refused" => "why"})),
        ("request", cbor!({"relay" => {"to" => HASH, "visited" => [HASH], "hops" => 1}})),
        ("sync", cbor!({"Ok" => {"records" => [record]}})),
        (
            "sync",
            cbor!({"Ok" => {"end" => {"heads" => [HASH], "age" => 1, "collateral" => stamps}}}),
        ),
        ("sync", cbor!({"Ok" => {"collateral" => [document]}})),
        ("sync", cbor!({"Ok" => "stored"})),
        ("relay", cbor!({"Ok" => {"not_found" => [HASH]}})),
        ("health", cbor!({"Ok" => Health::default()})),
        ("health", cbor!({"Err" => Declined::Forbidden("why".into())})),
        ("evidence", cbor!({"Ok" => evidence})),
        ("page", cbor!({"Ok" => {"rows" => [row], "cursor" => 1}})),
        ("listing", cbor!({"Ok" => listing})),
        ("segments", cbor!({"Ok" => [segment]})),
        ("summary", cbor!({"Ok" => [HASH]})),
        ("outline", cbor!([record])),
        ("text", cbor!({"Ok" => "text"})),
        ("spread", cbor!({"Ok" => [HASH]})),
        ("reports", cbor!({"Ok" => [{"cvm" => HASH, "revision" => HASH, "fault" => "why"}]})),
        ("offer", cbor!({"key" => HASH, "evidence" => evidence})),
        ("release", cbor!({"launch" => record, "is_first" => true, "sealed" => sealed})),
    ]
}
