//! A team with a long past, beside a new one with the same live state.
//!
//! The arguments choose the past: `generated RUNS`, `real RUNS` or `version-1 RUNS`. `soak MINUTES` runs
//! the soak test instead.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod soak;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use harness::history::History;
use harness::network::Machine;
use harness::{Home, Running, files_in, kibibytes};

const ROUNDS: usize = 7;
const BOTS: usize = 16;
/// Nodes keep an ended run for this long.
const LINGER: Duration = Duration::from_secs(125);

/// A team with an admin, a bot, and a host that runs its gateway.
struct Site {
    alice: Home,
    host: Running,
    server: Home,
    token: String,
    machine: Machine,
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    let [past, count] = &arguments[..] else { panic!("give a kind of past, and a number") };
    let count = count.parse().unwrap();
    if past == "soak" {
        return soak::run(Duration::from_secs(60 * count as u64));
    }
    let old = Site::new();
    let mut history = History::of(&old.alice);
    match past.as_str() {
        "generated" => history.add(count),
        "version-1" => history.add_as_version_1(count),
        "real" => old.run_bots(count),
        _ => panic!("there is no past called {past}"),
    }
    history.import_into(&old.alice);
    let start = Instant::now();
    old.alice.ok("sync");
    println!("The first sync took {:.1?}\n", start.elapsed());
    compare([Site::new(), old]);
}

fn compare(sites: [Site; 2]) {
    let mut rounds = [Vec::new(), Vec::new()];
    // The teams take turns, so that noise on the machine affects both alike.
    for round in 0..ROUNDS {
        sites
            .iter()
            .zip(&mut rounds)
            .for_each(|(site, all)| all.push(site.machine.inside(|| site.measure(round))));
    }
    println!("| Measure | New team | Old team | Ratio |\n|---|---|---|---|");
    for (row, (name, _)) in rounds[0][0].iter().enumerate() {
        let [new, old] = rounds.each_ref().map(|all| {
            let mut values = Vec::from_iter(all.iter().map(|round| round[row].1));
            values.sort();
            values[ROUNDS / 2]
        });
        println!("| {name} | {new} | {old} | {:.2} |", old as f64 / new as f64);
    }
}

impl Site {
    fn new() -> Self {
        let machine = Machine::new();
        let server = machine.home();
        let alice = machine.home();
        let host = alice.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
        alice.ok("team set default-host build");
        alice.ok("cvm launch --role gateway");
        alice.ok("profile create work");
        alice.ok("profile allow work first.test --id busy");
        let token = alice.ok("member add-bot ci").trim().into();
        Self { alice, host, server, token, machine }
    }

    fn new_bot(&self) -> Home {
        self.machine.home().with("UMBRA_TOKEN", &self.token)
    }

    /// Has several bots make `count` runs between them, each in a new home.
    fn run_bots(&self, count: usize) {
        let started = AtomicUsize::new(0);
        let right = AtomicUsize::new(0);
        let work = || {
            while started.fetch_add(1, Ordering::Relaxed) < count {
                match self.new_bot().run("run -- sh -c 'exit 7'") {
                    outcome if outcome.code == Some(7) => _ = right.fetch_add(1, Ordering::Relaxed),
                    outcome => println!("{outcome:?}"),
                }
            }
        };
        std::thread::scope(|scope| (0..BOTS).for_each(|_| _ = scope.spawn(work)));
        println!("{right:?} of {count} runs, {BOTS} at a time, gave the command's exit code");
        std::thread::sleep(LINGER);
        self.alice.ok("run -- true");
    }

    fn measure(&self, round: usize) -> Vec<(String, u64)> {
        let Self { alice, server, .. } = self;
        let newcomer = self.machine.home();
        newcomer.write("ticket", alice.ok(&format!("invite member-{round}")));
        let bot = self.new_bot();
        let mut figures = Vec::new();
        for (name, home, command) in [
            ("`run`", alice, "run -- true".into()),
            ("A bot's `run` in a new home", &bot, "run -- true".into()),
            ("`join`", &newcomer, "join - <ticket".into()),
            ("`profile allow`", alice, format!("profile allow work r{round}.test --id busy")),
            ("`status`", alice, "status".into()),
        ] {
            let [milliseconds, memory] = cost(home, &command);
            figures.push((format!("{name}, ms"), milliseconds));
            figures.push((format!("{name}, peak KiB"), memory));
        }
        let size = |home: &Home, file: &str| {
            let mut files = files_in(&home.path()).into_iter();
            files.find(|it| it.ends_with(file)).unwrap().metadata().unwrap().len() >> 10
        };
        let others = [
            ("A gateway's memory, KiB", alice.metric("resident_memory_bytes") >> 10),
            ("A newcomer's handshake, KiB", alice.metric("ledger_handshake_bytes") >> 10),
            ("A newcomer's ledger, KiB", size(&newcomer, "ledger.redb")),
            ("A host's memory, KiB", kibibytes(self.host.0.id() as i32, "VmRSS")),
            ("A host's ledger, KiB", size(server, "outline")),
            ("Starting a node, ms", self.start_a_node(round)),
        ];
        figures.extend(others.map(|(name, figure)| (name.into(), figure)));
        figures
    }

    fn start_a_node(&self, round: usize) -> u64 {
        let [milliseconds, _] = cost(&self.alice, &format!("cvm launch n{round} --ttl 1h"));
        self.alice.ok(&format!("cvm terminate n{round} --yes"));
        milliseconds
    }
}

/// A command's time in milliseconds, and its peak memory in KiB.
fn cost(home: &Home, command: &str) -> [u64; 2] {
    let start = Instant::now();
    home.laptop(&format!("command time -f %M -o peak umbra {command}")).ok();
    let time = start.elapsed().as_millis() as u64;
    [time, std::fs::read_to_string(home.file("peak")).unwrap().trim().parse().unwrap()]
}
