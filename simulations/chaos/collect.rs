//! Collecting the state of the origin and the nodes, once the traffic and the edits have ended.

use std::time::{Duration, Instant};

use itertools::Itertools;
use umbra_rules::Key;
use umbra_store::{NodeFolder, Replica};

use crate::claims;
use crate::cluster::{Cluster, Laptop};
use crate::evidence::{Arrival, Evidence, Logged, NodeState};
use crate::harness::{HOST, TIMEOUT, TOKEN};
use crate::schedule::GATEWAYS;

pub(crate) fn final_state(cluster: &Cluster, evidence: &mut Evidence) {
    let admin = &cluster.laptops[0].home;
    let devs = &cluster.servers[GATEWAYS..];
    // The replicas are read before any device syncs, because a sync would restore what a node had lost.
    settle(evidence, |it| it.nodes = read_replicas(cluster), claims::ledgers_agree);
    settle(evidence, |it| count_entries(&cluster.laptops[0], &mut it.nodes), claims::logs_agree);

    let arrivals = cluster.origin.seen().into_iter().map(|seen| {
        let has_secret = seen.header("authorization") == Some(&format!("Bearer {TOKEN}"));
        (seen.line.split_once(' ').unwrap().1.to_owned(), Arrival { has_secret })
    });
    evidence.arrived = arrivals.into_group_map();
    let logged = devs.iter().flat_map(|dev| {
        let entries = admin.json(&format!("traffic-logs --cvm {} --limit 100000", dev.name));
        serde_json::from_value::<Vec<Logged>>(entries).unwrap()
    });
    evidence.logged = logged.into_group_map_by(|entry| entry.path.clone());

    let verified = admin.run("audit verify");
    let has_all = cluster.servers.iter().all(|server| verified.stdout.contains(&server.name));
    let is_sound = verified.code == Some(0) && has_all && !verified.stderr.contains("unreachable");
    evidence.audit_fault = (!is_sound).then(|| format!("{verified:?}"));

    for node in &mut evidence.nodes[GATEWAYS..] {
        let curl = format!("ssh --cvm {} -- curl -sSm 30 https://{HOST}/open/last", node.name);
        let outcome = admin.run(&curl);
        node.answer = Some(if outcome.code == Some(0) { outcome.stdout } else { outcome.stderr });
    }
    for (node, server) in evidence.nodes.iter_mut().zip(&cluster.servers) {
        node.panics = server.whole_log().matches("panicked at").count();
    }
}

/// Repeats `look` until the last records or entries have spread, or until the timeout.
fn settle(
    evidence: &mut Evidence,
    look: impl Fn(&mut Evidence),
    agreement: fn(&Evidence) -> claims::Finding,
) {
    let start = Instant::now();
    look(evidence);
    while !agreement(evidence).violations.is_empty() && start.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_secs(1));
        look(evidence);
    }
}

/// What each node has on its disk, and would have after a crash.
fn read_replicas(cluster: &Cluster) -> Vec<NodeState> {
    let id = cluster.laptops[0].home.client().team().id;
    let replicas = cluster.servers.iter().map(|server| {
        let folder = NodeFolder::in_home(&server.node.lock().home.path());
        let team = Replica::open_checked(folder.path(), id, umbra_store::Clock::system())
            .unwrap()
            .team()
            .unwrap();
        let items = team.profiles.values().flat_map(|profile| profile.items().into_keys());
        let rules = items.filter_map(|key| match key {
            Key::Rule(id) => Some(id.to_string()),
            _ => None,
        });
        let name = server.name.clone();
        let heads = team.heads.clone();
        NodeState { name, heads, rules: rules.collect(), ..NodeState::default() }
    });
    replicas.collect()
}

/// Asks each node how long its chains are. `audit verify` would let a copy lag for ever.
fn count_entries(laptop: &Laptop, nodes: &mut [NodeState]) {
    let client = laptop.home.client();
    let team = client.team();
    let count = async {
        for node in nodes {
            let cvm = team.live_cvms().find(|cvm| cvm.name.as_str() == node.name).unwrap();
            let link = umbra_client::node::verify(&client, cvm).await.unwrap();
            node.entries.clear();
            for (chain, length) in link.chains().await.unwrap() {
                if let Some(subject) = chain.subject {
                    // A salvaged chain counts too, since every copy must have it.
                    *node.entries.entry(team.cvms[&subject].name.to_string()).or_default() +=
                        length;
                }
            }
        }
    };
    laptop.machine.inside(|| tokio::runtime::Runtime::new().unwrap().block_on(count));
}
