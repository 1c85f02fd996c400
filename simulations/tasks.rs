//! Starting a task, pulling its work and forking it, beside git on the same repository.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;
mod repository;

use std::time::Duration;

use harness::Home;
use repository::{FILES, make_repository, median, timed};

const ROUNDS: usize = 5;
const COMMIT: &str = "sh -c 'date +%N >>src/0/0/0.rs; git commit -qam edit'";
/// Sums the proportional set size, in KiB, of the node `$1` and of every process in its sandbox.
const MEMORY: &str = r#"inside=$(umbra task shell first -- readlink /proc/self/ns/pid)
    for process in /proc/[0-9]*; do
        [[ ${process#/proc/} = "$1" || $(readlink $process/ns/pid) = "$inside" ]] || continue
        cat $process/smaps_rollup || true
    done 2>/dev/null | awk '/^Pss:/ { sum += $2 } END { print sum }'"#;

fn main() {
    let home = Home::up();
    home.laptop("umbra ssh-config >config").ok();
    make_repository(&home);
    speed(&home);
    snapshots_and_memory(&home);
}

fn speed(home: &Home) {
    let in_shop = |script: &str| timed(home, &format!("cd shop; {script}"));
    let mut rounds: [Vec<Duration>; 7] = Default::default();
    // Umbra and git take turns, so that noise on the machine affects both alike.
    for round in 0..ROUNDS {
        let mut times = vec![
            in_shop(&format!("git clone -q --no-local . ../clone-{round}")),
            in_shop(&format!("umbra task start a{round} --detach -- sleep 600")),
            in_shop(&format!("git worktree add -q --detach ../worktree-{round}")),
            in_shop(&format!("umbra task start b{round} --detach -- sleep 600")),
        ];
        home.ok(&format!("task shell a{round} -- {COMMIT}"));
        times.push(in_shop(&format!(
            "git -C ../clone-{round} -c core.sshCommand='ssh -F ../config' fetch -q task-a{round}.umbra:shop HEAD:fetched"
        )));
        times.push(in_shop(&format!("umbra task pull a{round}")));
        let pulled = home.laptop(&format!("git -C shop rev-parse umbra/alice/a{round}")).ok();
        assert_eq!(home.laptop(&format!("git -C clone-{round} rev-parse fetched")).ok(), pulled);
        times.push(in_shop(&format!("umbra task fork a{round} c{round}")));
        for name in ["a", "b", "c"] {
            home.ok(&format!("task drop {name}{round} --yes"));
        }
        rounds.iter_mut().zip(times).for_each(|(all, time)| all.push(time));
    }
    let [clone, first, worktree, second, fetch, pull, fork] = rounds.map(median);
    println!(
        "| {FILES} files | Time | Baseline | Its time | Ratio | At most |\n|---|---|---|---|---|---|"
    );
    for (name, time, peer, baseline, target) in [
        ("The first task", first, "git clone --no-local", clone, "1.5"),
        ("A second task", second, "git worktree add", worktree, "1.0"),
        ("`task pull` of one commit", pull, "git fetch", fetch, "3.0"),
        ("`task fork`", fork, "git clone --no-local", clone, ""),
    ] {
        let ratio = time.div_duration_f64(baseline);
        println!("| {name} | {time:.2?} | `{peer}` | {baseline:.2?} | {ratio:.2} | {target} |");
    }
}

fn snapshots_and_memory(home: &Home) {
    home.laptop("cd shop; umbra task start first --detach -- sleep 600").ok();
    let pid = &home.cvm("task-first")["pid"];
    let kib: u64 = home.laptop(&format!("set -- {pid}; {MEMORY}")).ok().trim().parse().unwrap();
    println!(
        "\nAn idle task takes {} MiB.\n\n| Snapshot | Time | Copied |\n|---|---|---|",
        kib >> 10
    );
    for name in ["first", "next"] {
        let time = timed(home, &format!("umbra --json cvm snapshot task-first {name} >taken"));
        let taken: serde_json::Value =
            serde_json::from_slice(&std::fs::read(home.file("taken")).unwrap()).unwrap();
        println!("| The {name} | {time:.2?} | {} KiB |", taken["copied"].as_u64().unwrap() >> 10);
        home.ok(&format!("task shell first -- {COMMIT}"));
    }
}
