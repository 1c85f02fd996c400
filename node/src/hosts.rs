//! Sends hosts new records, so that a record takes effect even if its author has gone offline.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Host, Team};

use crate::Node;

const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// How often a host is updated when nothing has changed, in case it has lost its records.
const REFRESH: Duration = Duration::from_secs(30);

/// A gateway updates every host, and a dev node updates its own. Never returns.
pub(crate) async fn keep_hosts_updated(node: &Node) {
    let mut watch = node.replica.watch();
    loop {
        let no_unsent_stop = node.unsent_stop.read().await;
        let team = watch.borrow_and_update().clone();
        let tell = async |host| {
            let outcomes = umbra_mesh::hosts::update(host, &node.key, &node.replica).await;
            outcomes.inspect_err(|error| tracing::debug!("cannot update a host: {error}")).is_ok()
        };
        let hosts = team
            .iter()
            .flat_map(|team| team.hosts.values().filter(|host| should_update(node, team, host)));
        let outcomes = join_all(hosts.map(tell).collect::<Vec<_>>()).await;
        drop(no_unsent_stop);
        let _ =
            timeout(if outcomes.contains(&false) { RETRY } else { REFRESH }, watch.changed()).await;
        sleep(PAUSE).await;
    }
}

fn should_update(node: &Node, team: &Team, host: &Host) -> bool {
    team.cvms
        .get(&node.cvm)
        .is_some_and(|cvm| cvm.is_on(host) || (cvm.role == CvmRole::Gateway && !host.removed))
}
