//! A mesh of ten nodes: how fast a change is enforced, what idling costs, and how fast a failover is.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::io::{BufRead, BufReader};
use std::time::Duration;

use harness::origin::Origin;
use harness::{ALLOW, HOST, Home, Running, kibibytes, median};
use rustix::process::{Pid, Signal, kill_process};

const IDLE: Duration = Duration::from_secs(60);
/// Starts a request every 50 ms, and prints the time in milliseconds at which each succeeds.
const CLIENT: &str = "for _ in $(seq 240); do
    { start=$(date +%s%3N); curl -fsm 5 -o /dev/null https://api.example.test/ && echo $start $(date +%s%3N); } & sleep 0.05
done; wait";

fn main() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    home.ok("cvm launch second --role gateway");
    (0..7).for_each(|_| drop(home.ok("cvm launch --profile work")));

    let ours = median(41, |round| {
        let change = home.json(&format!("profile deny work h{round}.{HOST} --wait"));
        assert_eq!(change["enforcing"].as_array().unwrap().len(), 10);
    });
    let sh =
        |script: &str| Running::start(home.program("sh").args(["-ec", script])).finish(b"").ok();
    sh("git init -q policy; for n in $(seq 10); do git init -q --bare copy$n; done");
    let peer = median(41, |round| {
        sh(&format!(
            "cd policy; echo {round} >>rules; git add rules; git -c user.name=a -c user.email=a@example.test commit -qm rule
            for n in $(seq 10); do git push -q ../copy$n HEAD:refs/heads/main & done; wait"
        ));
    });
    println!(
        "profile deny --wait on 10 nodes: {ours:.1?}; git to 10 repositories: {peer:.1?}; ratio {:.2}",
        ours.div_duration_f64(peer)
    );

    let nodes = ["gateway", "dev"].map(|name| (name, home.pid(name)));
    let before = nodes.map(|(_, pid)| processor_time(pid));
    std::thread::sleep(IDLE);
    for ((name, pid), before) in nodes.into_iter().zip(before) {
        let resident = kibibytes(pid, "VmRSS") as f64;
        let load = (processor_time(pid) - before).div_duration_f64(IDLE);
        println!("idle {name}: {:.0} MiB, {:.2}% of a core", resident / 1024.0, 100.0 * load);
    }

    for (how, signal) in [("killed", Signal::KILL), ("silent", Signal::STOP)] {
        let times: Vec<Duration> = (0..5).map(|_| failover(&home, signal)).collect();
        println!("from a gateway's being {how} to the answer to a new request: {times:?}");
    }
}

fn failover(home: &Home, signal: Signal) -> Duration {
    let mut client =
        home.spawn(&format!("ssh --cvm dev -- sh -c {}", shlex::try_quote(CLIENT).unwrap()));
    let mut lines = BufReader::new(client.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.nth(30);
    let used =
        home.json("traffic-logs --cvm dev --limit 1")[0]["gateway"].as_str().unwrap().to_owned();
    let gateway = Pid::from_raw(home.pid(&used)).unwrap();
    kill_process(gateway, signal).unwrap();
    let lost = crate::harness::now();
    let times =
        lines.map(|line| line.split(' ').map(|time| time.parse().unwrap()).collect::<Vec<u64>>());
    let answered = times.filter(|times| times[0] > lost).map(|times| times[1]).min().unwrap();
    let _ = kill_process(gateway, Signal::CONT);
    home.ok(&format!("cvm start {used}"));
    Duration::from_millis(answered - lost)
}

fn processor_time(pid: i32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat
        .rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(2)
        .map(|it| it.parse::<u64>().unwrap());
    Duration::from_millis(10 * ticks.sum::<u64>())
}
