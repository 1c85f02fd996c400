//! Tests each limit on evidence and collateral, at its value and above it.

use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, TeamId};

use crate::*;

const TEAM: TeamId = TeamId([1; 32]);

#[test]
fn evidence_and_collateral_are_read_up_to_each_limit() {
    let root = Root::emulated(&TEAM);
    let machine =
        Emulator::boot(&TEAM, &CvmId([2; 32]), CvmRole::Dev, &"umbra".parse().unwrap(), None);
    let quote = machine.evidence(&ReportData([0; 64])).quote;
    let edition = Emulator::collateral(&TEAM, &Edition::default());
    let documents = Document::from_json(&edition).unwrap();
    let padded =
        |bytes: &[u8], size: usize, with: u8| [bytes, &vec![with; size - bytes.len()]].concat();
    let authenticate = |documents| {
        Collateral::authenticate(&root, documents).map(drop).map_err(|why| why.to_string())
    };

    let of_quote = |size| {
        let verified = root.verify(&padded(&quote, size, 0), &Collateral::default(), 1 << 41);
        verified.map(drop).map_err(|why| why.to_string())
    };
    let of_log =
        |size| EventLog::read(&padded(b"[]", size, b' ')).map(drop).map_err(|why| why.to_string());
    let of_document = |size| {
        let mut edition: serde_json::Value = serde_json::from_str(&edition).unwrap();
        let chain = edition["pck_crl_issuer_chain"].as_str().unwrap();
        let list = edition["pck_crl"].as_str().unwrap().len() / 2;
        let chain = padded(chain.as_bytes(), size - list, b'\n');
        edition["pck_crl_issuer_chain"] = String::from_utf8(chain).unwrap().into();
        authenticate(Document::from_json(&edition.to_string()).unwrap())
    };
    let of_documents = |count| authenticate(vec![documents[0].clone(); count]);
    type Row<'a> = (usize, &'a str, &'a dyn Fn(usize) -> Result<(), String>);
    let rows: [Row<'_>; 4] = [
        (64 << 10, "larger than 64 KiB", &of_quote),
        (1 << 20, "larger than 1 MiB", &of_log),
        (256 << 10, "larger than 256 KiB", &of_document),
        (128, "more than 128 documents", &of_documents),
    ];
    for (limit, message, read) in rows {
        read(limit).unwrap();
        for over in [limit + 1, limit * 20] {
            assert!(read(over).unwrap_err().contains(message), "{message}");
        }
    }
}
