//! Every message as version 1 sent it, which every version must read.

#[path = "../../../../tests/fixtures/golden.rs"]
mod golden;

use golden::Golden;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use umbra_attest::Subject;
use umbra_ledger::{Fmspc, SealingKey, Summary, TeamId, cbor};
use umbra_store::{Listing, LogFilter, LogItem, Page};

use super::*;
use crate::attested::admission::Claim;
use crate::attested::messages;
use crate::hosts::Report;
use crate::unlock;
use crate::wire::{self, Declined, Health, Request};

const ID: Hash = Hash([0xbb; 32]);
const TIME: u64 = 1_800_000_000_000;

/// Values are written as JSON, since many have private fields and this shows their names on the wire.
#[track_caller]
fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn response<T: DeserializeOwned>(value: Value) -> Result<T, Declined> {
    Ok(typed(value))
}

#[test]
#[rustfmt::skip]
fn every_message_of_version_1_reads_and_is_written_alike() {
    let mut golden = Golden::of(concat!(include_str!("../../../../tests/fixtures/1/mesh.txt"), include_str!("../../../../tests/fixtures/2/mesh.txt")));
    let bytes = vec![7; 32];
    let signature = "cc".repeat(64);
    let record = json!({"header": [1], "signature": signature, "body": [2]});
    let withheld = json!({"header": [1], "signature": signature, "body": null});
    let evidence = json!({"quote": [3], "event_log": [4]});
    let stamps = json!([{"subject": "qe_identity", "evaluation": 17, "issued": TIME, "expires": TIME + 1}]);
    let documents = ["root_crl", "pck_crl", "qe_identity", "tcb_info"]
        .map(|kind| json!({"kind": kind, "body": [5], "signature": [6], "chain": "PEM"}));
    let chain = json!({"node": ID, "boot": 7, "subject": ID});

    golden.each::<messages::Message>("handshake", &typed::<Vec<_>>(json!([
        {"hello": {"version": 1, "team": ID, "nonce": bytes, "claim": "device", "summary": [ID], "collateral": stamps}},
        {"outline": [record, withheld]},
        "outline_end",
        {"proof": {"evidence": evidence, "collateral": documents}},
        "accepted",
        {"refused": "why"},
        {"failed": "why"},
        "busy",
    ])));
    golden.each::<Claim>("claim", &typed::<Vec<_>>(json!([
        "device",
        {"guest": {"invite": ID, "proof": signature}},
        {"login": {"text": "a.b.c", "salt": ID}},
        {"node": {"enrolment": record}},
    ])));
    golden.each("subject", &[
        Subject::RootCrl, Subject::PlatformCrl, Subject::ProcessorCrl, Subject::QeIdentity, Subject::TcbInfo(Fmspc([6; 6])),
    ]);

    let filters = json!([
        {"traffic": {"cvms": [ID], "host": "*.example.test", "blocked": true}},
        {"events": {"actor": "alice", "action": "session", "member": ID}},
    ]);
    golden.each::<LogFilter>("wanted", &typed::<Vec<_>>(filters.clone()));
    let verdict = json!({"request": ID, "approved": true, "device": ID, "signature": signature});
    golden.each::<Request>("request", &typed::<Vec<_>>(json!([
        {"sync": [ID]},
        {"redeem": record},
        {"news": [ID]},
        {"attest": bytes},
        "health",
        "metrics",
        "sessions",
        "session_names",
        "session",
        {"egress": null},
        {"egress": {"scheme": "https", "host": "a.test", "port": 443}},
        {"egress": {"scheme": "tcp", "host": "2001:db8::7", "port": 22}},
        "leave",
        "escrow",
        {"relay": {"to": ID, "visited": [ID], "hops": 1}},
        {"spread": [ID]},
        {"query": {"wanted": filters[0], "since": TIME, "limit": 100, "ended": true, "after": 9}},
        {"chains": {"cursor": [1, 2], "wait": true}},
        {"segments": [[chain, 3]]},
        {"hand_over": [[chain, 3]]},
        "inbox",
        {"answer_held": {"cvm": ID, "verdict": verdict}},
        {"deny_filed": {"cvm": ID, "verdict": verdict}},
        {"receipt": "1234567"},
        {"personalize": {"TZ": "Asia/Tokyo"}},
        "rescue",
        {"tasks": {"with_counts": true}},
        {"snapshots": "list"},
        {"snapshots": {"take": "a"}},
        {"snapshots": {"restore": "a"}},
        {"snapshots": {"delete": "a"}},
        {"export_snapshot": "a"},
        {"import_snapshot": {"socket": ID, "token": ID}},
        {"history": {"cvms": [ID]}},
        {"history": {"records": {"profile": ID, "action": "cvm", "since": TIME}}},
        {"history": {"ledger_at": [ID]}},
        {"history": {"cvms_called": "dev"}},
    ])));
    golden.each::<wire::HistoryPage>("history", &typed::<Vec<_>>(json!([
        {"cvms": []},
        {"records": [[{"raw": record, "status": "void"}], TIME]},
        {"ledger": [record]},
        "end",
    ])));

    // Each of these is sent inside an `Ok`.
    golden.each::<wire::SyncMessage>("sync", &typed::<Vec<_>>(json!([
        {"records": [record]},
        {"end": {"heads": [ID], "age": 5, "collateral": stamps}},
        {"collateral": documents},
        "stored",
    ])));
    golden.each::<wire::SearchResult>("relay", &typed::<Vec<_>>(json!(["connected", {"not_found": [ID]}])));

    let items = json!([
        {"request": {
            "decision": {"time": TIME, "method": "GET", "scheme": "https", "host": "a.test", "port": 443, "path": "/"},
            "outcome": {"of": 1, "status": 200, "bytes_out": 2, "bytes_in": 3},
        }},
        {"event": {"time": TIME, "actor": "alice", "action": "session.open", "target": "dev", "detail": "", "concerns": [ID]}},
    ]);
    let heading = json!({"at": {"next": 3, "previous": ID}, "count": 1, "time": TIME, "entries": ID, "signature": signature});
    let health = json!({"ready": true, "fault": "why", "stale": true, "gateways": 2, "open": 3, "time": TIME, "heads": [ID]});
    golden.each::<LogItem>("what", &typed::<Vec<_>>(items.clone()));
    golden.each("declined", &[Declined::Forbidden("why".into()), Declined::Failed("why".into())]);
    golden.each("answer", &[Ok(()), Err(Declined::Failed("why".into()))]);
    golden.check("answer/attest", &response::<Evidence>(evidence.clone()));
    golden.check("answer/health", &response::<Health>(health));
    golden.check("answer/metrics", &response::<Vec<wire::Metric>>(json!([{"name": "umbra_up", "help": "Up.", "value": 1}])));
    golden.check("answer/sessions", &response::<String>(json!("shell\0attached\x001\0sh\0")));
    let held = json!({"nonce": ID, "cvm": ID, "time": TIME, "expires": TIME, "request": "GET /", "actions": {"tools": ["a"]}});
    golden.check("answer/snapshots", &response::<Vec<wire::Snapshot>>(json!([{"name": "a", "time": TIME, "bytes": 2, "copied": 1}])));
    golden.check("answer/inbox", &response::<wire::Inbox>(json!({"held": [held], "last_filed": {ID.to_string(): TIME}})));
    golden.check("answer/spread", &response::<Vec<CvmId>>(json!([ID])));
    golden.check("answer/query", &response::<Page>(json!({"rows": [{"chain": chain, "number": 1, "what": items[0]}], "cursor": 9})));
    golden.check("answer/chains", &response::<Listing>(json!({"chains": [[chain, 3]], "cursor": [1, 2], "more": true})));
    golden.check("answer/segments", &response::<Vec<umbra_ledger::audit::Segment>>(json!([{"chain": chain, "heading": heading, "entries": [8]}])));
    golden.check("answer/segments-with-age", &response::<Vec<umbra_ledger::audit::Segment>>(json!([{"chain": chain, "heading": heading, "entries": [8], "age": 9}])));

    golden.check("host/summary", &response::<Summary>(json!([ID])));
    golden.check("host/records", &typed::<Vec<RawRecord>>(json!([record, withheld])));
    golden.check("host/reports", &response::<Vec<Report>>(json!([{"cvm": ID, "revision": ID, "address": "/ip4/192.0.2.7/tcp/4001", "fault": "why"}])));
    // The release that follows an offer is tested with the ledger's seals.
    golden.check("unlock/offer", &typed::<unlock::KeyRequest>(json!({"key": ID, "evidence": evidence})));
    golden.check("unlock/report-data", &unlock::report_data(&TeamId::of(ID), &SealingKey([5; 32])).0.to_vec());
    golden.check("gossip/heads", &vec![ID]);

    let mut frame = Vec::new();
    futures::executor::block_on(wire::send(&mut frame, &Request::Health)).unwrap();
    assert_eq!(frame, b"\0\0\0\x07\x66health");
    golden.finish();
}

#[test]
fn a_message_with_a_field_of_a_later_version_reads_without_it() {
    let later = cbor::encode(&json!({"chains": {"cursor": [1, 2], "later": [{}], "wait": true}}));
    assert!(matches!(
        cbor::decode(&later),
        Ok(Request::Chains { cursor: umbra_store::ChainCursor(1, 2), wait: true })
    ));
}
