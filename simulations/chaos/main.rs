//! A chaos test: real nodes, each in a network namespace, under traffic, edits and injected faults. At
//! the end, the origin's log is checked against the team's log and policy. It needs root, nft and
//! iptables.
//!
//! `cargo bench --bench chaos -- --nodes 30 --minutes 10 --seed 1`
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

mod claims;
mod clock;
mod cluster;
mod collect;
mod delay;
mod disk;
mod edits;
mod evidence;
mod faults;
#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod schedule;
mod traffic;

use std::path::Path;
use std::process::ExitCode;
use std::thread;

use claims::CLAIMS;
use clap::Parser;
use cluster::Cluster;
use edits::Rules;
use evidence::{Evidence, Injected, QuietPeriod};
use rand::SeedableRng;
use rand::rngs::StdRng;
use schedule::{FAULT_PERIOD, GATEWAYS, QUIET_PERIOD, RECOVERY};

/// How many of a claim's violations are printed.
const SHOWN: usize = 5;

#[derive(Debug, Parser)]
struct Options {
    /// How many nodes, of which three are gateways
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u8).range(6..=200))]
    nodes: u8,
    /// For how long
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=600))]
    minutes: u16,
    /// Decides the faults, and what each sandbox asks for
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let Options { nodes, minutes, seed, .. } = Options::parse();
    let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("chaos-{}", std::process::id()));
    std::fs::create_dir_all(&logs).unwrap();
    eprintln!("Unless all is well, the logs stay in {}.", logs.display());
    clock::stop_on_signal_or_panic();

    let Some(evidence) = Cluster::build(nodes.into(), &logs).and_then(|it| run(&it, minutes, seed))
    else {
        eprintln!("Interrupted.");
        return ExitCode::FAILURE;
    };
    std::fs::write(logs.join("evidence.json"), serde_json::to_vec(&evidence).unwrap()).unwrap();
    println!("{nodes} nodes, {minutes} min, seed {seed}.\n");
    if !report(&evidence) {
        return ExitCode::FAILURE;
    }
    std::fs::remove_dir_all(logs).unwrap();
    ExitCode::SUCCESS
}

/// Returns `None` if the run was interrupted.
fn run(cluster: &Cluster, minutes: u16, seed: u64) -> Option<Evidence> {
    let rules = &Rules::default();
    let mut random = StdRng::seed_from_u64(seed);
    let mut evidence = thread::scope(|scope| {
        let clients = Vec::from_iter(cluster.servers[GATEWAYS..].iter().map(|server| {
            let random = StdRng::from_rng(&mut random);
            scope.spawn(move || traffic::send_requests(server, rules, random))
        }));
        let editors = cluster
            .laptops
            .each_ref()
            .map(|laptop| scope.spawn(|| edits::make_edits(laptop, rules)));
        let periods = run_periods(cluster, minutes, &mut random);
        clock::stop();
        let (injected, quiet_periods) = periods?;
        Some(Evidence {
            sent: clients.into_iter().flat_map(|it| it.join().unwrap()).collect(),
            edits: editors.into_iter().flat_map(|it| it.join().unwrap()).collect(),
            injected,
            quiet_periods,
            ..Evidence::default()
        })
    })?;
    collect::final_state(cluster, &mut evidence);
    Some(evidence)
}

/// Runs a quiet period, and then for each minute a fault period and another quiet period.
fn run_periods(
    cluster: &Cluster,
    minutes: u16,
    random: &mut StdRng,
) -> Option<(Vec<Injected>, Vec<QuietPeriod>)> {
    let quiet = || {
        let healed = crate::harness::now();
        clock::sleep(RECOVERY)?;
        let from = crate::harness::now();
        let usage = cluster.usage_over(QUIET_PERIOD)?;
        Some(QuietPeriod { healed, during: from..crate::harness::now(), usage })
    };
    let mut injected = Vec::new();
    let mut quiet_periods = vec![quiet()?];
    for minute in 1..=minutes {
        eprintln!("Minute {minute} of {minutes}.");
        let plan = schedule::plan(cluster.servers.len(), random);
        thread::scope(|scope| {
            let faults = Vec::from_iter(plan.iter().map(|it| scope.spawn(|| cluster.inject(it))));
            clock::sleep(FAULT_PERIOD);
            injected.extend(faults.into_iter().filter_map(|it| it.join().unwrap()));
        });
        quiet_periods.push(quiet()?);
    }
    Some((injected, quiet_periods))
}

/// Prints the result of each claim, and returns whether they all hold.
fn report(evidence: &Evidence) -> bool {
    println!("| Claim | Cases | At least | Violations |\n|---|---|---|---|");
    let mut failures = Vec::new();
    for claim in CLAIMS {
        let statement = claim.statement;
        let found = (claim.check)(evidence);
        let minimum = (claim.minimum)(evidence);
        println!("| {statement} | {} | {minimum} | {} |", found.cases, found.violations.len());
        failures.extend(found.violations.iter().take(SHOWN).map(|it| format!("{statement}: {it}")));
        if found.cases < minimum {
            failures.push(format!("{statement}: too few cases to tell"));
        } else if found.violations.is_empty() && !claim.detects_forgery(evidence) {
            failures.push(format!("{statement}: it holds of forged evidence too"));
        }
    }
    println!("\n{}", evidence.summary());
    failures.iter().for_each(|it| eprintln!("{it}"));
    failures.is_empty()
}
