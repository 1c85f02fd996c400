//! Keeping hosts told, so that they obey a record whether or not its author is still online.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Host, Team};

use crate::Node;

const PACE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// How often a host is told when there is no news, in case it has lost what it knew.
const REFRESH: Duration = Duration::from_secs(30);

/// A gateway tells every host, and a dev node its own.
pub(crate) async fn keep_telling(node: &Node) {
    let mut watch = node.replica.watch();
    loop {
        let team = watch.borrow_and_update().clone();
        let tell = async |host| {
            let told = umbra_mesh::hosts::tell(host, &node.key, &node.replica).await;
            told.inspect_err(|error| tracing::debug!("cannot tell a host: {error}")).is_ok()
        };
        let hosts = team
            .iter()
            .flat_map(|team| team.hosts.values().filter(|host| is_ours(node, team, host)));
        let told = join_all(hosts.map(tell).collect::<Vec<_>>()).await;
        let _ = timeout(if told.contains(&false) { RETRY } else { REFRESH }, watch.changed()).await;
        sleep(PACE).await;
    }
}

fn is_ours(node: &Node, team: &Team, host: &Host) -> bool {
    team.cvms
        .get(&node.cvm)
        .is_some_and(|cvm| cvm.is_on(host) || (cvm.role == CvmRole::Gateway && !host.removed))
}
