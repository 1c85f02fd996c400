//! A deterministic simulation of a team. It runs the shipped ledger, admission, sync and audit
//! code, with virtual time, network and disks. `docs/reliability.md` has the commands, and says
//! what is modelled. Start reading at `scenario.rs`.
//!
//! Each run has its own process, because tokio seeds its random choices from a process-wide
//! counter. So the simulation's state can be static, and a broken promise can simply panic.
#![allow(clippy::unwrap_used, reason = "a run stops at the first thing that goes wrong")]

mod actor;
mod acts;
mod attacks;
mod authority;
mod byzantine;
mod chart;
mod computer;
mod device;
mod disk;
mod durability;
mod endpoint;
mod faults;
mod gossip;
mod healing;
mod impostors;
mod net;
mod node;
mod pipe;
mod promises;
mod retention;
mod rng;
mod run;
mod scale;
mod scenario;
mod trace;
mod workload;
mod years;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use trace::Report;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Counters that must be non-zero over the seeds of a test, or the test would prove little.
const REQUIRED_COUNTS: [&str; 24] = [
    "secrets checked",
    "closings checked",
    "TDX teams of emulated nodes",
    "allows checked",
    "replicas compared",
    "reboots checked",
    "kills just after logging",
    "requests forwarded",
    "requests refused",
    "impostors refused",
    "dishonest responses",
    "teams healed",
    "late joins refused",
    "disputes reported",
    "teams recovered",
    "clocks wrong by years",
    "expired requests checked",
    "expiries awaited",
    "handovers checked",
    "departing nodes checked",
    "checkpoints signed",
    "replays refused",
    "laptops caught up",
    "forged checkpoints refused",
];

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn run_seed(seed: u64) -> Result<Report, String> {
    run::in_subprocess("replay", "UMBRA_SEED", seed)
}

#[test]
fn the_promises_hold_under_faults_and_the_team_heals() {
    let seeds = setting("UMBRA_SEEDS").unwrap_or("0..14".into());
    let (first, end) = seeds.split_once("..").expect("UMBRA_SEEDS has the form 0..10000");
    let next = AtomicU64::new(first.parse().unwrap());
    let end = end.parse().unwrap();
    let counts = Mutex::new(BTreeMap::<String, u64>::new());
    let failures = Mutex::new(Vec::new());
    let worker = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in seeds.take_while(|seed| *seed < end && failures.lock().is_empty()) {
            match run_seed(seed) {
                Ok(report) => (report.counts.into_iter())
                    .for_each(|(what, count)| *counts.lock().entry(what).or_default() += count),
                Err(why) => failures.lock().push(format!("seed {seed}: {why}")),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get())
            .for_each(|_| _ = scope.spawn(worker))
    });
    let counts = counts.into_inner();
    let failures = failures.into_inner();
    counts.iter().for_each(|(what, count)| println!("{count:>10} {what}"));
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    REQUIRED_COUNTS.iter().for_each(|what| assert!(counts.contains_key(*what), "no {what}"));
}

#[test]
fn a_seed_gives_the_same_bytes_at_the_same_times_and_another_seed_does_not() {
    let [first, again, other] = [1, 1, 2].map(|seed| run_seed(seed).unwrap().digest);
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
#[ignore = "prints the trace of the seed in UMBRA_SEED"]
fn replay() {
    let seed = setting("UMBRA_SEED").map_or(0, |it| it.parse().unwrap());
    run::in_process(seed, move || scenario::run(seed));
}

#[test]
#[ignore = "takes many minutes and much memory"]
fn at_scale() {
    let sizes = setting("UMBRA_SIZES").unwrap_or("10,100,1000".into());
    let measure = |size: &str| run::in_subprocess("one_size", "UMBRA_NODES", size).unwrap().counts;
    let figures = Vec::from_iter(sizes.split(',').map(measure));
    println!("{}", chart::table(&figures));
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reliability.svg");
    std::fs::write(path, chart::draw(&figures)).unwrap();
}

#[test]
#[ignore = "measures a team of as many nodes as UMBRA_NODES says"]
fn one_size() {
    let nodes = setting("UMBRA_NODES").map_or(10, |it| it.parse().unwrap());
    run::in_process(0, move || scale::measure(nodes));
}
