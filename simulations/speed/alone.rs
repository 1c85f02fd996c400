//! Measurements with no proxy to compare with: start-up, decisions and memory.

use std::hint::black_box;
use std::time::Duration;

use umbra_rules::{Layer, Policy, ProfileFile, Target};

use crate::harness::{Running, kibibytes, median};
use crate::routes::Umbra;

const CONNECTIONS: usize = 5000;
const STARTS: usize = 21;

/// The host and the path of rule number `n`.
type Place = fn(usize) -> [String; 2];

pub(crate) fn starts(Umbra { home, .. }: &Umbra) {
    let commands = ["ssh -- true", "run -- true"];
    let mut srt = Vec::new();
    let mut times = [Vec::new(), Vec::new()];
    // They take turns, so that noise on the machine affects all of them alike.
    for _ in 0..STARTS {
        srt.push(median(1, |_| {
            drop(Running::start(home.program("srt").arg("true")).finish(b"").ok())
        }));
        for (command, times) in commands.iter().zip(&mut times) {
            times.push(median(1, |_| drop(home.ok(command))));
        }
    }
    let middle = |mut times: Vec<Duration>| *times.select_nth_unstable(STARTS / 2).1;
    let srt = middle(srt);
    println!("| Command | Time | Ratio to `srt true`, which takes {srt:.0?} |\n|---|---|---|");
    for (command, time) in commands.iter().zip(times.map(middle)) {
        println!("| `umbra {command}` | {time:.0?} | {:.2} |", time.div_duration_f64(srt));
    }
}

pub(crate) fn decisions() {
    println!(
        "| A decision among rules for | Rules in use | 100 | 10,000 | Ratio: at most 2, goal 1.2 |\n|---|---|---|---|---|"
    );
    let shapes: [(&str, Place); 2] = [
        ("as many hosts", |n| [format!("service-{n}.example.test"), "/".into()]),
        ("as many paths of one host", |n| {
            ["git.example.test".into(), format!("/team/project-{n}/")]
        }),
    ];
    // With a thousand in use, the rules that are read no longer fit in a core's own cache.
    for ((shape, place), used) in shapes.into_iter().flat_map(|it| [(it, 100), (it, 1000)]) {
        let timers = [100, 10_000].map(|count| decision_timer(count, used, place));
        // The two take turns, so that noise on the machine affects both alike.
        let mut rounds = Vec::from_iter((0..101).map(|_| timers.each_ref().map(|time| time())));
        rounds.sort_by(|a, b| a[1].div_duration_f64(a[0]).total_cmp(&b[1].div_duration_f64(b[0])));
        let [few, many] = rounds[rounds.len() / 2];
        let ratio = many.div_duration_f64(few);
        println!("| {shape} | up to {used} | {few:.2?} | {many:.2?} | {ratio:.2} |");
    }
}

fn decision_timer(count: usize, used: usize, place: Place) -> impl Fn() -> Duration {
    let rules = (0..count)
        .map(place)
        .map(|[host, path]| format!("{{ host = \"{host}\", path_prefixes = [\"{path}\"] }},"));
    let file = ProfileFile::parse(
        format!("allowed_destinations = [{}]", rules.collect::<String>()).as_bytes(),
    )
    .unwrap();
    let policy = Policy::compose(&[Layer::new("work".parse().unwrap(), &file.items)]);
    let target = |[host, path]: [String; 2]| {
        Target::from_url("GET".parse().unwrap(), &format!("https://{host}{path}file"))
            .unwrap()
            .0
            .unwrap()
    };
    let targets: Vec<Target> = (0..1000).map(|n| target(place(n % used * 7919 % count))).collect();
    move || {
        let decide = |it| drop(black_box(policy.decide(it).unwrap().permit(None).unwrap()));
        median(3, |_| targets.iter().for_each(decide)) / targets.len() as u32
    }
}

pub(crate) fn memory(Umbra { home, .. }: &Umbra) {
    // Restart the nodes, so that memory that the allocator kept from earlier loads is not counted.
    for cvm in ["dev", "gateway"] {
        home.kill(cvm);
    }
    home.ok("up");
    let script = shlex::try_quote(include_str!("hold.sh")).unwrap();
    let mut holder = home.spawn(&format!("ssh -- bash -c {script} hold {CONNECTIONS}"));
    holder.expect("all are open");
    println!("| With {CONNECTIONS} open, idle connections | Resident memory |\n|---|---|");
    for cvm in ["dev", "gateway"] {
        println!("| {cvm} | {} MiB |", kibibytes(home.pid(cvm), "VmRSS") >> 10);
    }
    holder.finish(b"\n").ok().contains("all still work").then_some(()).unwrap();
}
