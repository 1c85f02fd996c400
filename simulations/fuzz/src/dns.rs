//! The datagrams that a sandbox sends to its DNS.

use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::{RData, RecordType};
use umbra_sandbox::fuzz::Names;

use crate::samples::parsed;

const MAX_RESPONSE: usize = 512;

/// A response matches its query, and is never answered itself. Each address maps back to the name that
/// was queried.
pub fn check(input: &[u8]) -> bool {
    let names = Names::default();
    let Some(bytes) = names.answer(input) else { return false };
    assert!(bytes.len() <= MAX_RESPONSE);
    assert_eq!(names.answer(&bytes), None, "two responders would talk for ever");
    let query = Message::from_vec(input).unwrap();
    let response = Message::from_vec(&bytes).unwrap();
    assert_eq!(response.metadata.id, query.metadata.id);
    for answer in &response.answers {
        let RData::A(address) = &answer.data else { panic!("{answer} is not an address") };
        assert!(matches!(address.0.octets(), [198, 18 | 19, ..]));
        assert_eq!(response.queries, query.queries);
        let host = names.host(address.0).unwrap();
        let labels: Vec<&[u8]> = query.queries[0].name.iter().collect();
        // A name that spells an address stands for that address.
        if let Some(name) = host.name() {
            let asked = labels.iter().map(|label| label.to_ascii_lowercase());
            assert!(asked.eq(name.split('.').map(str::as_bytes)), "{labels:?} leads to {name}");
        }
    }
    true
}

/// Queries for names and for addresses.
pub fn seeds() -> Vec<Vec<u8>> {
    let query = |name, kind| {
        let mut message = Message::new(1, MessageType::Query, OpCode::Query);
        message.add_query(Query::query(parsed(name), kind));
        message.to_vec().unwrap()
    };
    let names = ["Api.a-b.test.", "_srv.xn--bcher-kva.test.", "127.1."];
    let kinds = [RecordType::A, RecordType::AAAA];
    names.iter().flat_map(|name| kinds.map(|kind| query(name, kind))).collect()
}
