//! A gateway's log of ten million requests, beside the same rows in SQLite with two indexes.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use harness::{Home, Running, files_in, median};
use umbra_ledger::audit::{Decision, Entry, Outcome};
use umbra_ledger::{CvmId, Domain, Hash, SigningKey};
use umbra_rules::{RuleRef, Scheme};
use umbra_store::AuditLog;

const REQUESTS: u64 = 10_000_000;
const CVMS: usize = 20;
/// A node packs its log at intervals.
const REQUESTS_BETWEEN_PACKS: u64 = 2000;

fn main() {
    let home = Home::founded();
    (0..CVMS).for_each(|at| drop(home.ok(&format!("cvm launch cvm{at} --provider manual"))));
    home.ok("down");
    let team = home.client().team();
    let cvms: Vec<CvmId> = (0..CVMS)
        .map(|at| team.cvms.values().find(|it| it.name.as_str() == format!("cvm{at}")).unwrap().id)
        .collect();
    let store = files_in(&home.path()).into_iter().find(|it| it.ends_with("audit.redb")).unwrap();
    let key = SigningKey::from_seed(
        &umbra_store::files::seed(&store.with_file_name("node.key")).unwrap(),
    );

    let mut rows = BufWriter::new(std::fs::File::create(home.file("rows.csv")).unwrap());
    // A segment holds what one CVM has done in 50 ms, so the size depends on the rate.
    for (burst, requests) in [(1, 200_000), (10, 200_000), (100, REQUESTS)] {
        let folder = if requests == REQUESTS {
            store.parent().unwrap().to_owned()
        } else {
            home.file(&format!("log{burst}"))
        };
        std::fs::create_dir_all(&folder).unwrap();
        let log =
            AuditLog::open(&folder, team.id, key.clone(), umbra_store::Clock::system()).unwrap();
        for number in 0..requests {
            let cvm = (number / burst) as usize % CVMS;
            let (decision, outcome) = request(number);
            if requests == REQUESTS {
                let Decision { time, method, host, path, .. } = &decision;
                writeln!(
                    rows,
                    "{time},cvm{cvm},{method},{host},{path},work,packages,200,{},{}",
                    outcome.bytes_out, outcome.bytes_in
                )
                .unwrap();
            }
            let of = log.append(cvms[cvm], Entry::Decision(Box::new(decision))).unwrap();
            log.append(cvms[cvm], Entry::Outcome(Outcome { of, ..outcome })).unwrap();
            if (number + 1) % (burst * CVMS as u64) == 0 {
                log.flush().unwrap();
            }
            if (number + 1) % REQUESTS_BETWEEN_PACKS == 0 {
                log.pack(&team.retention, Duration::ZERO).unwrap();
            }
        }
        println!(
            "{burst} a segment: {} bytes a request",
            size(&folder.join("audit.redb")) / requests
        );
    }
    drop(rows);
    let sqlite = |commands: &[&str]| {
        Running::start(home.program("sqlite3").arg("peer.db").args(commands)).finish(b"").ok()
    };
    sqlite(&[
        "create table log(time integer, cvm, method, host, path, profile, rule, status integer, sent integer, received integer)",
        ".import --csv rows.csv log",
        "create index by_cvm on log(cvm, time); create index by_host on log(host, time)",
    ]);
    println!("SQLite: {} bytes a request", size(&home.file("peer.db")) / REQUESTS);

    home.ok("up");
    for (field, value) in [
        ("cvm", "cvm7"),
        ("host", "h0.example.test"),
        ("host", "h4000.example.test"),
        ("host", "early.example.test"),
    ] {
        let ours = median(21, |_| {
            assert_eq!(
                home.json(&format!("traffic-logs --{field} {value}")).as_array().unwrap().len(),
                100
            )
        });
        let peer = median(21, |_| {
            drop(sqlite(&[
                "-json",
                &format!(
                    "select * from log where {field} = '{value}' order by time desc limit 100"
                ),
            ]))
        });
        println!(
            "the newest 100 of {value}: {ours:.1?}; SQLite {peer:.1?}; ratio {:.1}",
            ours.div_duration_f64(peer)
        );
    }
}

/// A made-up request. Hosts have a skewed distribution, and each path has a part that does not
/// compress.
fn request(number: u64) -> (Decision, Outcome) {
    let hash = Hash::of(Domain::Body, &number.to_be_bytes());
    let [a, b, c, d, e, ..] = hash.0.map(u64::from);
    let host =
        if number < 100 { "early".into() } else { format!("h{}", (a << 8 | b) >> 4 >> (c % 13)) };
    let decision = Decision {
        time: crate::harness::now(),
        method: if d < 32 { "POST" } else { "GET" }.into(),
        scheme: Scheme::Https,
        host: format!("{host}.example.test"),
        port: 443,
        path: format!("/packages/library-{}/-/{}.tgz", d << 4 | e >> 4, &hash.to_string()[32..48]),
        rule: Some(RuleRef {
            profile: Some("work".parse().unwrap()),
            id: "packages".parse().unwrap(),
        }),
        refused: None,
        secrets: Vec::new(),
        attributes: Vec::new(),
        actions: Default::default(),
        heads: Vec::new(),
        verdict: None,
    };
    (
        decision,
        Outcome {
            status: Some(200),
            bytes_out: if d < 32 { a * e } else { 0 },
            bytes_in: b * c * e,
            ..Outcome::default()
        },
    )
}

fn size(file: &Path) -> u64 {
    512 * file.metadata().unwrap().blocks()
}
