//! What a long ledger costs, beside git with as many commits of the same edits.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use harness::{Home, Running, median};
use umbra_ledger::act::{CreateProfile, Edit, EditProfile};
use umbra_ledger::{Act, Ledger, ProfileId, Record, SigningKey};
use umbra_rules::{Item, Rule};

const PROFILES: usize = 100;

fn main() {
    println!("| Records | Measure | Umbra | git | Ratio |\n|---|---|---|---|---|");
    for records in [10_000, 100_000] {
        let home = Home::founded();
        let fold = grow(&home, records);
        commit(&home, records);
        let row = |measure, ours: Duration, peer: Option<Duration>| {
            let ratio = |peer: Duration| format!("{peer:.1?} | {:.1}", ours.div_duration_f64(peer));
            println!(
                "| {records} | {measure} | {ours:.1?} | {} |",
                peer.map_or(" | ".into(), ratio)
            );
        };
        let read = median(9, |_| drop(home.ok("--offline profile show p7")));
        row("read a profile", read, Some(median(9, |_| git(&home, "-C repo show main:p7", ""))));
        row("read it after syncing", median(9, |_| drop(home.ok("profile show p7"))), None);
        row("fold one more edit", fold, None);
        row(
            "a whole edit command",
            median(3, |n| drop(home.ok(&format!("profile allow p7 more-{n}.test")))),
            None,
        );
        let tickets = [0, 1, 2].map(|n| home.ok(&format!("invite member-{n}")));
        let join = median(3, |n| drop(Home::new().feed("join -", &tickets[n]).ok()));
        row(
            "fresh join",
            join,
            Some(median(3, |n| git(&home, &format!("clone -q --no-local repo clone-{n}"), ""))),
        );
    }
    let home = Home::founded();
    let tickets = [0, 1, 2].map(|n| home.ok(&format!("invite member-{n}")));
    println!(
        "\nA join of a new team: {:.1?}",
        median(3, |n| drop(Home::new().feed("join -", &tickets[n]).ok()))
    );
}

/// Adds `records` records to the ledger, each with a new rule. Returns the time to fold one of the
/// last.
fn grow(home: &Home, records: usize) -> Duration {
    let key =
        SigningKey::from_seed(&umbra_store::files::seed(&home.path().join("device.key")).unwrap());
    let client = home.client();
    let team = client.team();
    let mut ledger = Ledger::new(team.id);
    ledger.extend(client.replica().beyond(&[]).unwrap()).unwrap();
    let mut parents = team.heads.clone();
    let mut signed = Vec::<Arc<Record>>::new();
    for n in 0..records {
        let edits = vec![Edit::put(Item::Allow(
            Rule::for_host(host(n).parse().unwrap()).into_allow().unwrap(),
        ))];
        let act: Act = match signed.get(n % PROFILES) {
            Some(created) => EditProfile { profile: ProfileId::of(created.hash()), edits }.into(),
            None => CreateProfile { name: format!("p{n}").parse().unwrap(), edits }.into(),
        };
        signed.push(Arc::new(
            Record::sign(&key, Some(team.id), parents, crate::harness::now(), &act).unwrap(),
        ));
        parents = vec![signed[n].hash()];
    }
    harness::history::import(home, &signed);
    home.ok("sync");
    let last = signed.split_off(records - 21);
    ledger.extend(signed).unwrap();
    median(last.len(), |n| ledger.extend([last[n].clone()]).unwrap())
}

/// Makes a repository in which each commit adds the same rule to the same profile.
fn commit(home: &Home, commits: usize) {
    git(home, "init -q --bare -b main repo", "");
    let mut profiles = vec![String::new(); PROFILES];
    let mut script = String::new();
    for n in 0..commits {
        let text = &mut profiles[n % PROFILES];
        writeln!(text, "{}", host(n)).unwrap();
        let change = format!("M 644 inline p{}\ndata {}\n{text}", n % PROFILES, text.len());
        writeln!(
            script,
            "commit refs/heads/main\ncommitter a <a@example.test> {n} +0000\ndata 0\n{change}"
        )
        .unwrap();
    }
    git(home, "-C repo fast-import --quiet", &script);
}

fn host(n: usize) -> String {
    format!("host-{n}.test")
}

fn git(home: &Home, arguments: &str, input: &str) {
    Running::start(home.program("git").args(arguments.split(' '))).finish(input.as_bytes()).ok();
}
