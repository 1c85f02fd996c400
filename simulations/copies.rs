//! Copying a repository into a sandbox and back, beside `rsync -a` over the same attested connection.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;
mod repository;

use std::time::Duration;

use harness::Home;
use repository::{FILES, make_repository, median, timed};

const ROUNDS: usize = 7;
/// Changes ten files, and commits that.
const EDIT: &str = r#"for n in 0 1 2 3 4 5 6 7 8 9; do date +%N >>src/$n/0/0.rs; done
    tree=$(git update-index src/?/0/0.rs && git write-tree); git update-ref HEAD $(git commit-tree -p HEAD -m edit $tree)"#;

/// Two commands on the laptop, between which the sandbox's copy is edited.
struct Route {
    name: &'static str,
    there: &'static str,
    back: &'static str,
}

/// An ordinary user's rsync keeps no owner, and root's is told not to.
const ROUTES: [Route; 2] = [
    Route {
        name: "`rsync -a`",
        there: "rsync -a shop/ dev.umbra:copy",
        back: "rsync -a --no-owner --no-group dev.umbra:copy/ shop",
    },
    Route { name: "`umbra cp`", there: "umbra cp shop dev:copy", back: "umbra cp dev:copy/. shop" },
];

fn main() {
    let home = Home::up().with("RSYNC_RSH", "ssh -F config");
    home.laptop("umbra ssh-config >config").ok();
    make_repository(&home);
    speed(&home);
    memory(&home);
}

fn speed(home: &Home) {
    let edit = shlex::try_quote(EDIT).unwrap();
    let mut rounds: [Vec<Duration>; 7] = Default::default();
    // The routes take turns, so that noise on the machine affects all of them alike.
    for round in 0..ROUNDS {
        let mut times = Vec::new();
        for (number, route) in ROUTES.iter().enumerate() {
            let head = home.laptop("git -C shop rev-parse HEAD").ok();
            times.push(timed(home, route.there));
            home.sh(&format!("cd copy; {EDIT}")).ok();
            times.push(timed(home, route.back));
            home.sh(&format!("mv copy done-{round}-{number}")).ok();
            assert_ne!(home.laptop("git -C shop rev-parse HEAD").ok(), head);
            assert_eq!(home.laptop("git -C shop status -s").ok(), "");
        }
        times.push(timed(home, &format!("umbra run --copy shop --copy-back -- bash -ec {edit}")));
        times.push(timed(home, "umbra run -- true"));
        times.push(timed(home, &format!("rsync -a shop/ local-{round}")));
        rounds.iter_mut().zip(times).for_each(|(all, time)| all.push(time));
    }
    let [rsync_in, rsync_back, cp_in, cp_back, run, empty_run, local] = rounds.map(median);
    let peer = rsync_in + rsync_back;
    println!(
        "| {FILES} files, in and back with 10 changed | In | Back | Both | Ratio to rsync |\n|---|---|---|---|---|"
    );
    for (route, [there, back]) in ROUTES.iter().zip([[rsync_in, rsync_back], [cp_in, cp_back]]) {
        let both = there + back;
        println!(
            "| {} | {there:.2?} | {back:.2?} | {both:.2?} | {:.2} |",
            route.name,
            both.div_duration_f64(peer)
        );
    }
    println!(
        "| `umbra run --copy --copy-back`, with starting and ending its CVM | | | {run:.2?} | {:.2} |",
        run.div_duration_f64(peer)
    );
    println!(
        "\n`umbra run -- true` takes {empty_run:.2?}, and `rsync -a` to a folder on the same disk {local:.2?}.\n"
    );
}

/// The peak is that of the largest process: umbra, ssh or git.
fn memory(home: &Home) {
    println!("| An untracked file of | Peak memory, in | Back |\n|---|---|---|");
    for size in ["16M", "2G"] {
        home.laptop(&format!(
            "rm -rf large; git init -q large; head -c {size} /dev/urandom >large/file"
        ))
        .ok();
        let peak = |command: &str| {
            home.laptop(&format!("/usr/bin/time -f %M -o peak umbra {command}")).ok();
            std::fs::read_to_string(home.file("peak")).unwrap().trim().parse::<u64>().unwrap() >> 10
        };
        let there = peak("cp large dev:");
        home.sh("echo more >>large/file").ok();
        println!("| {size}iB | {there} MiB | {} MiB |", peak("cp dev:large ."));
    }
}
