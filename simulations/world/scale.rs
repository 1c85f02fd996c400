//! Measures a large team whose nodes all boot at once and then receive edits.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::SigningKey;
use umbra_ledger::act::{Attestation, CvmRole, SetQuota};

use crate::actor::{self, Actor, Behaviour};
use crate::acts::{self, ALICE, Genesis, Value};
use crate::node::Cvm;
use crate::{rng, trace};

/// One node in this many is a gateway, with a minimum of two.
const NODES_PER_GATEWAY: usize = 25;
const EDITS: u32 = 10;
/// Longer than the longest wait before a dial.
const QUIET: Duration = Duration::from_secs(100);
/// The interval of periodic syncs. Each edit is measured over one interval, and so is idle traffic.
const ROUND: Duration = Duration::from_secs(30);

pub(crate) async fn measure(nodes: usize) {
    let mut genesis = Genesis::new(Attestation::Emulated);
    let gateways = 2.max(nodes / NODES_PER_GATEWAY);
    let team = genesis.team;
    genesis.sign(ALICE, SetQuota { member: None, cvms: nodes as u32 });
    let cvms = Vec::from_iter((0..nodes).map(|at| {
        let role = if at < gateways { CvmRole::Gateway } else { CvmRole::Dev };
        let launched = genesis.launch(&format!("n{at}"), ALICE, role);
        let key = SigningKey::generate();
        let cvm = Cvm::new(&team, &launched, &key);
        genesis.sign_with(&key, Some(&cvm.enrolment), cvm.announcement(1 + at).into());
        (launched.name, key, cvm)
    }));
    let size: usize = genesis.records.iter().map(|it| it.raw().size()).sum();
    let disk = actor::disk_with(team, genesis.raw());
    let alice = genesis.people[ALICE].key.clone();
    Actor::start("alice", Behaviour::Stable, team, alice, None, disk.copy());
    for (name, key, cvm) in cvms {
        Actor::start(&name, Behaviour::Stable, team, key, Some(cvm), disk.copy());
    }
    for (what, count) in [("nodes", nodes), ("gateways", gateways), ("ledger bytes", size)] {
        trace::add(what, count as u64);
    }
    start_up().await;
    take_edits(&genesis).await;
}

async fn time_until(step: Duration, holds: impl Fn(&Actor) -> bool) -> u64 {
    let start = Instant::now();
    let mut waiting = Vec::from_iter(actor::nodes());
    loop {
        waiting.retain(|it| !holds(it));
        if waiting.is_empty() {
            return start.elapsed().as_millis() as u64;
        }
        assert!(start.elapsed().as_secs() < 3600, "{} has waited an hour", waiting[0].name);
        sleep(step).await;
    }
}

async fn start_up() {
    let waited = time_until(Duration::from_millis(100), Actor::has_gateway).await;
    trace::add("ms until each has a gateway", waited);
    let quotes = || actor::nodes().map(|it| *it.cvm.as_ref().unwrap().machine.quotes.lock());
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
}

async fn take_edits(genesis: &Genesis) {
    let alice = actor::at(ALICE).unwrap();
    let bytes = || trace::counted("bytes sent");
    alice.sync_with(rng::pick(actor::nodes()).map(|it| it.addr));
    sleep(ROUND).await;
    let before = bytes();
    sleep(2 * ROUND).await;
    let idle = (bytes() - before) / 2;
    trace::add("idle bytes a minute", 2 * idle);

    let before = bytes();
    let mut times = Vec::new();
    for (_, value) in (0..EDITS).zip([Value::Block, Value::Allow].into_iter().cycle()) {
        let next = sleep(ROUND);
        let edit = acts::edit(genesis.profile, 0, value);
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
