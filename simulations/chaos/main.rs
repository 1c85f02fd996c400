//! Real nodes, each in a network namespace, under traffic, edits and faults. What the origin saw
//! is then held against what the team logged and promised. It needs root, nft and iptables.
//!
//! `cargo bench --bench chaos -- --nodes 30 --minutes 10 --seed 1`
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

mod claims;
mod clock;
mod delay;
mod disk;
mod edits;
mod evidence;
mod faults;
#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod inquest;
mod schedule;
mod site;
mod traffic;

use std::path::Path;
use std::process::ExitCode;
use std::thread;

use claims::CLAIMS;
use clap::Parser;
use edits::Rules;
use evidence::{Calm, Evidence, Suffered};
use rand::SeedableRng;
use rand::rngs::StdRng;
use schedule::{CALM, GATEWAYS, RECOVERY, STORM};
use site::Site;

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

    let Some(evidence) = Site::build(nodes.into(), &logs).and_then(|it| run(&it, minutes, seed))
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

/// Gives `None` if it was interrupted.
fn run(site: &Site, minutes: u16, seed: u64) -> Option<Evidence> {
    let rules = &Rules::default();
    let mut random = StdRng::seed_from_u64(seed);
    let mut evidence = thread::scope(|scope| {
        let clients = Vec::from_iter(site.servers[GATEWAYS..].iter().map(|server| {
            let random = StdRng::from_rng(&mut random);
            scope.spawn(move || traffic::keep_asking(server, rules, random))
        }));
        let editors = site
            .laptops
            .each_ref()
            .map(|laptop| scope.spawn(|| edits::keep_editing(laptop, rules)));
        let weathered = weather(site, minutes, &mut random);
        clock::stop();
        let (suffered, calms) = weathered?;
        Some(Evidence {
            sent: clients.into_iter().flat_map(|it| it.join().unwrap()).collect(),
            edits: editors.into_iter().flat_map(|it| it.join().unwrap()).collect(),
            suffered,
            calms,
            ..Evidence::default()
        })
    })?;
    inquest::hold(site, &mut evidence);
    Some(evidence)
}

/// A calm, and then for each minute a storm and a calm.
fn weather(site: &Site, minutes: u16, random: &mut StdRng) -> Option<(Vec<Suffered>, Vec<Calm>)> {
    let calm = || {
        let healed = umbra_store::now();
        clock::sleep(RECOVERY)?;
        let from = umbra_store::now();
        let usage = site.usage_over(CALM)?;
        Some(Calm { healed, during: from..umbra_store::now(), usage })
    };
    let mut suffered = Vec::new();
    let mut calms = vec![calm()?];
    for minute in 1..=minutes {
        eprintln!("Minute {minute} of {minutes}.");
        let storm = schedule::storm(site.servers.len(), random);
        thread::scope(|scope| {
            let faults = Vec::from_iter(storm.iter().map(|it| scope.spawn(|| site.suffer(it))));
            clock::sleep(STORM);
            suffered.extend(faults.into_iter().filter_map(|it| it.join().unwrap()));
        });
        calms.push(calm()?);
    }
    Some((suffered, calms))
}

/// Prints what has come of each claim, and says whether they all hold.
fn report(evidence: &Evidence) -> bool {
    println!("| Claim | Cases | At least | Violations |\n|---|---|---|---|");
    let mut complaints = Vec::new();
    for claim in CLAIMS {
        let words = claim.words;
        let found = (claim.check)(evidence);
        let least = (claim.least)(evidence);
        println!("| {words} | {} | {least} | {} |", found.cases, found.violations.len());
        complaints.extend(found.violations.iter().take(SHOWN).map(|it| format!("{words}: {it}")));
        if found.cases < least {
            complaints.push(format!("{words}: too few cases to tell"));
        } else if found.violations.is_empty() && !claim.sees_through_forgery(evidence) {
            complaints.push(format!("{words}: it holds of forged evidence too"));
        }
    }
    println!("\n{}", evidence.summary());
    complaints.iter().for_each(|it| eprintln!("{it}"));
    complaints.is_empty()
}
