//! A large team whose nodes all boot at once, and then take edits.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Attestation, CvmRole, SetQuota};
use umbra_ledger::{CvmId, SigningKey};

use crate::acts::{self, ALICE, Founding, Value};
use crate::node::Cvm;
use crate::party::{self, Character, Party};
use crate::{chance, trace};

/// One node in so many is a gateway, and at least two are.
const NODES_PER_GATEWAY: usize = 25;
/// Every event goes to every node. Past this size, one process cannot hold all the copies.
const MAX_WITH_EVENTS: usize = 300;
const EDITS: u32 = 10;
/// Longer than the longest wait before a dial.
const QUIET: Duration = Duration::from_secs(100);
/// Each edit has a whole round of anti-entropy, as has the time without edits.
const ROUND: Duration = Duration::from_secs(30);

pub(crate) async fn measure(nodes: usize) {
    let mut founding = Founding::new(Attestation::Emulated);
    let gateways = 2.max(nodes / NODES_PER_GATEWAY);
    let team = founding.team;
    let profile = founding.profile;
    founding.sign(ALICE, SetQuota { member: None, cvms: nodes as u32 });
    let cvms = Vec::from_iter((0..nodes).map(|at| {
        let role = if at < gateways { CvmRole::Gateway } else { CvmRole::Dev };
        let name = format!("n{at}");
        let ticket = SigningKey::generate();
        let key = SigningKey::generate();
        let id = founding.sign(ALICE, acts::launch(&name, role, profile, &ticket));
        let cvm = Cvm {
            signs: nodes <= MAX_WITH_EVENTS,
            ..Cvm::new(&team, (CvmId::of(id), role), [&ticket, &key])
        };
        founding.sign_with(&key, Some(&cvm.enrolment), cvm.announcement(1 + at).into());
        (name, key, cvm)
    }));
    let size: usize = founding.records.iter().map(|it| it.raw().size()).sum();
    let disk = party::disk_with(team, founding.raw());
    let alice = founding.people[ALICE].key.clone();
    Party::start(("alice", Character::Steady), (team, alice), None, disk.copy());
    for (name, key, cvm) in cvms {
        Party::start((&name, Character::Steady), (team, key), Some(cvm), disk.copy());
    }
    for (what, count) in [("nodes", nodes), ("gateways", gateways), ("ledger bytes", size)] {
        trace::add(what, count as u64);
    }
    start_up().await;
    take_edits(&founding).await;
}

async fn time_until(step: Duration, holds: impl Fn(&Party) -> bool) -> u64 {
    let start = Instant::now();
    let mut waiting = Vec::from_iter(party::nodes());
    loop {
        waiting.retain(|it| !holds(it));
        if waiting.is_empty() {
            return start.elapsed().as_millis() as u64;
        }
        assert!(
            start.elapsed() < Duration::from_secs(3600),
            "{} has waited an hour",
            waiting[0].name
        );
        sleep(step).await;
    }
}

async fn start_up() {
    let has_gateway = |node: &Party| {
        let is_gateway =
            |it: &umbra_mesh::Link| matches!(it.peer().node(), Some((_, CvmRole::Gateway)));
        node.running().is_some_and(|it| it.links.borrow().iter().any(is_gateway))
    };
    trace::add(
        "ms until each has a gateway",
        time_until(Duration::from_millis(100), has_gateway).await,
    );
    let quotes = || party::nodes().map(|it| *it.cvm.as_ref().unwrap().machine.quotes.lock());
    let mut made = 0;
    let mut last = Instant::now();
    while last.elapsed() < QUIET {
        if std::mem::replace(&mut made, quotes().sum()) != made {
            last = Instant::now();
        }
        sleep(Duration::from_secs(1)).await;
    }
    trace::add("ms until the last quote", (trace::elapsed() - QUIET).as_millis() as u64);
    trace::add("quotes", made);
    trace::add("most quotes", quotes().max().unwrap());
    trace::add("handshakes", trace::counted("admissions checked") / 2);
    trace::add("start-up bytes", trace::counted("bytes sent"));
    trace::add("has events", party::nodes().all(|it| it.cvm.as_ref().unwrap().signs).into());
}

async fn take_edits(founding: &Founding) {
    let alice = party::at(ALICE).unwrap();
    let bytes = || trace::counted("bytes sent");
    alice.sync_with(chance::pick(party::nodes()).map(|it| it.place));
    sleep(ROUND).await;
    let before = bytes();
    sleep(2 * ROUND).await;
    let idle = (bytes() - before) / 2;
    trace::add("idle bytes a minute", 2 * idle);

    let before = bytes();
    let mut times = Vec::new();
    for (_, value) in (0..EDITS).zip([Value::Block, Value::Allow].into_iter().cycle()) {
        let next = sleep(ROUND);
        let edit = acts::edit(founding.profile, 0, value);
        let heads = vec![alice.sign(|_| Some(edit)).unwrap()];
        alice.sync_with(None);
        times.push(
            time_until(Duration::from_millis(5), |it| it.team().unwrap().heads == heads).await,
        );
        next.await;
    }
    times.sort();
    trace::add("median ms to converge", times[times.len() / 2]);
    trace::add("longest ms to converge", times[times.len() - 1]);
    trace::add("bytes an edit", ((bytes() - before) / u64::from(EDITS)).saturating_sub(idle));
}
