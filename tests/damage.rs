//! Corrupt stores are detected, set aside, and refilled from other replicas.

use std::path::{Path, PathBuf};

use umbra_store::Replica;

use crate::audit::{request, store_of};
use crate::harness::network::Machine;
use crate::harness::origin::Origin;
use crate::harness::*;

const PAGE: usize = 4096;

#[derive(Clone, Copy)]
enum Damage {
    /// One bit is flipped in each page but the first.
    BitFlips,
    Truncated,
    /// Of each page but the first, only the first sector was written.
    TornWrites,
}

impl Damage {
    const ALL: [Self; 3] = [Self::BitFlips, Self::Truncated, Self::TornWrites];

    fn apply(self, file: &Path) {
        let mut bytes = std::fs::read(file).unwrap();
        let length = bytes.len();
        let pages = bytes.chunks_exact_mut(PAGE).skip(1);
        match self {
            Self::BitFlips => pages.for_each(|page| page[40] ^= 1),
            Self::Truncated => bytes.truncate(length / 3),
            Self::TornWrites => pages.for_each(|page| page[512..].fill(0)),
        }
        std::fs::write(file, bytes).unwrap();
    }
}

/// The file `name` of this device's own replica.
fn replica_file(home: &Home, name: &str) -> PathBuf {
    let team = std::fs::read_to_string(home.path().join("current-team")).unwrap();
    home.path().join("teams").join(team).join(name)
}

/// The nodes whose events say that they have set `file` aside, in order.
fn reporters(home: &Home, file: &str) -> Vec<String> {
    let events = home.json("audit events --action store.damage");
    let both = column(&events, "node").into_iter().zip(column(&events, "summary"));
    both.filter(|(_, summary)| summary.contains(file)).map(|(node, _)| node).collect()
}

/// Damages the stores of `cvm` in each way in turn, and checks that the other node alone refills them.
fn is_refilled_by_its_peer(cvm: &str) {
    let (machine, origin, home) = isolated_team();
    let store = store_of(&home, cvm);
    let folder = store.parent().unwrap();
    let ticket = std::fs::read(folder.with_file_name("ticket")).unwrap();
    let team = home.json("status")["team_id"].as_str().unwrap().parse().unwrap();
    // The node is started directly, because `cvm start` would give it the device's records.
    let by_hand = machine.home().with("UMBRA_HOME", folder.parent().unwrap().display());
    let mut nodes = Vec::new();
    assert_eq!(home.json("audit verify")["damaged"], serde_json::json!([]));

    for (damage, round) in Damage::ALL.into_iter().zip(1..) {
        home.kill(cvm);
        let stores = ["ledger.redb", "audit.redb"];
        stores.iter().for_each(|it| damage.apply(&folder.join(it)));
        nodes.push(by_hand.node(&ticket, ""));
        eventually("it has the ledger back", || {
            let held =
                Replica::open_checked(folder, team, umbra_store::Clock::system()).unwrap().team();
            held.is_some_and(|it| it.profile(&"work".parse().unwrap()).is_some())
        });
        eventually("it serves again", || {
            home.sh(&format!("curl -fsS https://{HOST}/after")).code == Some(0)
        });
        assert_eq!(origin.last().header("authorization"), Some(&*format!("Bearer {TOKEN}")));
        home.curl("https://elsewhere.test/").has(" 403 ");
        for aside in stores.map(|it| format!("{it}.damaged-{round}")) {
            assert!(folder.join(&aside).exists(), "{aside}");
            eventually("it has said so", || reporters(&home, &aside).concat().contains(cvm));
        }
        eventually("every copy is whole", || home.run("audit verify").code == Some(0));
    }
    home.run("audit verify")
        .fails(0, &format!("{cvm} may have lost what no other node had"))
        .warns(&format!("{cvm} got chain"));
    // With the other node gone, what was logged before the damage can only be this one's copy.
    eventually("it has the traffic back", || {
        let other = if cvm == "dev" { "gateway" } else { "dev" };
        home.kill(other);
        let has_it = column(&home.json("traffic-logs --limit 1000"), "path").contains(&"/".into());
        if !has_it {
            home.ok(&format!("cvm start {other}"));
        }
        has_it
    });
}

/// A team that has made one request. It has its own network, so a stopped node's port stays free.
fn isolated_team() -> (Machine, Origin, Home) {
    let machine = Machine::new();
    let origin = machine.inside(Origin::start);
    let home = machine.home();
    home.ok("up --name alice");
    home.attach("work", &[ALLOW, INJECT, "\n", &origin.listed_as(HOST)].concat());
    home.set_token(&origin, TOKEN);
    request(&home, 1);
    (machine, origin, home)
}

#[test]
fn a_gateways_damaged_stores_are_set_aside_and_refilled_and_it_serves_again() {
    is_refilled_by_its_peer("gateway");
}

#[test]
fn a_dev_nodes_damaged_stores_are_set_aside_and_refilled_and_it_serves_again() {
    is_refilled_by_its_peer("dev");
}

#[test]
fn verify_tells_of_a_damaged_log_that_had_no_other_copy() {
    let home = Home::founded();
    let store = store_of(&home, "gateway");
    let restart = |meanwhile: &dyn Fn()| {
        home.ok("cvm stop gateway");
        meanwhile();
        home.ok("cvm start gateway");
        column(&home.json("audit events --action peer.admit"), "time").len()
    };
    assert_eq!(restart(&|| {}), 2);
    home.run("audit verify").fails(0, "one copy").stderr.lacks("may have lost");
    assert_eq!(restart(&|| Damage::BitFlips.apply(&store)), 1);
    eventually("it is told of", || home.json("audit verify")["damaged"][0].is_string());
    home.run("audit verify").fails(0, "gateway may have lost").warns("audit.redb.damaged-1");
}

#[test]
fn a_ledger_that_is_damaged_under_a_running_node_is_written_again_and_reported() {
    let home = Home::founded();
    let ledger = store_of(&home, "gateway").with_file_name("ledger.redb");
    home.ok("profile create before");
    assert!(reporters(&home, "ledger.redb").is_empty());
    Damage::Truncated.apply(&ledger);
    home.ok("profile create after");
    eventually("it has said so", || reporters(&home, "ledger.redb.damaged-1") == ["gateway"]);
    let id = home.json("status")["team_id"].as_str().unwrap().parse().unwrap();
    let team = Replica::open_checked(ledger.parent().unwrap(), id, umbra_store::Clock::system())
        .unwrap()
        .team()
        .unwrap();
    assert!(["before", "after"].iter().all(|it| team.profile(&it.parse().unwrap()).is_some()));
}

#[test]
fn a_devices_damaged_replica_is_refilled_and_its_queued_edits_survive() {
    let alice = Home::founded();
    alice.ok("profile create work");
    let bob = alice.invite("bob --role admin");
    for (damage, round) in Damage::ALL.into_iter().zip(1..) {
        let host = format!("queued-{round}.test");
        bob.ok(&format!("--offline profile allow work {host}"));
        damage.apply(&replica_file(&bob, "ledger.redb"));
        bob.run("--offline profile show work")
            .fails(1, &format!("ledger.redb.damaged-{round}"))
            .fails(1, "Unsent changes are kept");
        alice.ok("profile show work").lacks(&host);
        bob.run("profile show work").warns("has been refilled").has(&host);
        alice.ok("profile show work").has(&host);
        assert_eq!(bob.json("status")["queued"], 0);
    }

    // With no node running, Alice refills from her local nodes' files, and Bob from an export.
    alice.ok("down");
    for (home, host) in [(&alice, "alices.test"), (&bob, "bobs.test")] {
        home.ok(&format!("--offline profile allow work {host}"));
        Damage::BitFlips.apply(&replica_file(home, "ledger.redb"));
    }
    alice.run("--offline profile show work").warns("has been refilled").has("alices.test");
    bob.run("status").fails(1, "umbra sync --import");
    alice.sync_by_file_to(&bob);
    bob.ok("--offline profile show work").has("alices.test").has("bobs.test").has("queued-3.test");
}

#[test]
fn a_damaged_outbox_is_reported_and_an_edit_is_lost_only_with_both_of_its_copies() {
    let home = Home::founded();
    home.ok("profile create work");
    let outbox = replica_file(&home, "outbox");
    let witness = home.invite("bob --role admin");
    home.ok("sync");
    let queue = |host: &str| home.ok(&format!("--offline profile allow work {host}"));

    queue("sound.test");
    home.run("sync").fails(0, "").stderr.lacks("damaged");
    queue("in-the-database.test");
    Damage::Truncated.apply(&outbox);
    home.run("sync").fails(0, "only 0 of the changes").warns("outbox.damaged-1");

    queue("first.test");
    queue("last.test");
    let bytes = std::fs::read(&outbox).unwrap();
    std::fs::write(&outbox, &bytes[..bytes.len() - 1]).unwrap();
    Damage::BitFlips.apply(&replica_file(&home, "ledger.redb"));
    home.run("sync").fails(0, "only 1 of the changes").warns("outbox.damaged-2");
    witness
        .ok("profile show work")
        .has("sound.test")
        .has("in-the-database.test")
        .has("first.test")
        .lacks("last.test");

    // The warning repeats, because the command that found the damage may have run unseen, as a shell
    // completion does.
    home.run("status").fails(0, "some may be lost").warns("outbox.damaged-1");
    std::fs::remove_file(outbox.with_extension("damaged-1")).unwrap();
    home.run("status").fails(0, "").stderr.lacks("may be lost");
}
