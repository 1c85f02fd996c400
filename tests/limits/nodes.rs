//! Limits on what nodes and hosts write and send.

use umbra_ledger::act::Reject;
use umbra_ledger::{Record, Ticket};

use super::*;
use crate::harness::network::{Machine, Node};

#[test]
fn a_local_nodes_log_is_kept_up_to_the_limit_and_set_aside_past_it() {
    let home = Home::up();
    let is_log = |path: &&std::path::PathBuf| path.ends_with("node.log");
    let logs = Vec::from_iter(files_in(&home.path()).iter().filter(is_log).cloned());
    assert_eq!(logs.len(), 2);
    for (size, is_set_aside) in around(8 * MIB, 1000).into_iter().zip([false, true, true]) {
        home.ok("down");
        for log in &logs {
            File::options().write(true).open(log).unwrap().set_len(size as u64).unwrap();
        }
        home.capped("up", "").unwrap();
        for log in &logs {
            let old = log.with_extension("log.old").metadata().ok().map(|it| it.len());
            assert_eq!(old, is_set_aside.then_some(size as u64));
            assert_eq!(log.metadata().unwrap().len() < MIB as u64, is_set_aside);
        }
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_new_gateway_gets_every_secret_in_records_of_up_to_a_hundred_seals() {
    let home = Home::up();
    for (gateway, secrets, records) in [("second", 0..100, 1), ("third", 100..101, 1 + 2)] {
        for number in secrets.clone() {
            home.feed(&format!("--offline secret set s{number} --host {HOST}"), TOKEN).ok();
        }
        home.ok("sync");
        home.ok(&format!("cvm launch {gateway} --role gateway"));
        eventually("no gateway lacks a secret", || {
            column(&home.json("secret list"), "missing_on") == vec!["[]"; secrets.end]
        });
        let reseals = home.json("audit events --action secret.reseal");
        assert_eq!(column(&reseals, "action").len(), records);
        home.ok(&format!("cvm terminate {gateway} --yes"));
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_nodes_health_names_heads_up_to_the_limit() {
    let home = Home::founded();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let bot: Ticket = home.ok("member add-bot ci").parse().unwrap();
    let client = home.client();
    let team = client.team();
    let act = Reject { proposal: team.heads[0] }.into();
    for (siblings, named) in [(0..63, 63), (63..1000, 64)] {
        let sign = |time| Record::sign(&bot.key, Some(team.id), team.heads.clone(), time, &act);
        let records = siblings.clone().map(|time| sign(time).unwrap().raw().clone());
        client.replica().import(records.collect()).unwrap();
        assert_eq!(client.team().heads.len() as u64, siblings.end);
        let gateway = client.cvm("gateway").unwrap();
        let link = runtime.block_on(umbra_client::node::verify(&client, &gateway)).unwrap();
        let health = runtime.block_on(link.health()).unwrap();
        assert_eq!(health.heads.len(), named);
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_host_gives_a_node_addresses_up_to_the_limit() {
    let machine = Machine::new();
    let admin = machine.home();
    let server = machine.home();
    let _host = admin.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    let mut nodes = Vec::new();
    for (listening, given) in [(15, 15), (100, 16)] {
        let listen = "--listen /ip4/127.0.0.1/tcp/0 ".repeat(listening);
        let launch = format!("has-{listening} --role gateway");
        nodes.push(Node::launch(&admin, &machine, &launch, &listen));
        admin.ok(&format!("cvm launch given-{given} --role gateway --on build"));
        let cvm_home = server.config().home.local_cvms().remove(0);
        let ticket = std::fs::read_to_string(cvm_home.join("ticket")).unwrap();
        assert_eq!(ticket.parse::<Ticket>().unwrap().peers.len(), given);
        server.nodes_kept_within_the_cap();
        admin.ok(&format!("cvm terminate given-{given} --yes"));
        eventually("its home is gone", || !cvm_home.exists());
    }
}

#[ignore = "launches 70 nodes, which takes minutes"]
#[test]
fn top_watches_nodes_up_to_the_limit() {
    let home = Home::founded();
    for name in (1..70).map(|number| format!("lost-{number}")) {
        home.ok(&format!("cvm launch {name} --role gateway"));
        home.kill(&name);
    }
    let terminal = terminal::Terminal::open(&home, 160, 450);
    terminal.enter("umbra top").shows("Mesh: 70 nodes").shows("running");
    let rows = |state| {
        terminal
            .screen()
            .lines()
            .filter(|it| it.starts_with("│lost-") && it.contains(state))
            .count()
    };
    eventually("each node that it watches has a state", || rows("unreachable") >= 63);
    assert_eq!((rows("unreachable"), rows("")), (63, 69));
}
