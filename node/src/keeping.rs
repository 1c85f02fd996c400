//! Disk keys: sealing a node's own to each new holder, and releasing other gateways'.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::{AddKeyHolders, CvmRole};
use umbra_ledger::{Cvm, DiskKey, SealedDiskKey, Team};
use umbra_mesh::unlock::Locked;

use crate::Node;

const LOOK: Duration = Duration::from_secs(10);

/// Sees to it that whoever may unlock this node can. Runs for as long as the node does.
pub(crate) async fn share(node: &Node, key: Option<&DiskKey>) {
    let Some(key) = key else { return std::future::pending().await };
    let act = |team: &Team| {
        let kept = due(node, team, key).filter(|kept| !kept.is_empty())?;
        Some(AddKeyHolders { cvm: node.cvm, disk_keys: kept }.into())
    };
    node.keep_signing("give the disk key to a new keeper", act).await;
}

fn due(node: &Node, team: &Team, key: &DiskKey) -> Option<Vec<SealedDiskKey>> {
    let own = team
        .cvms
        .get(&node.cvm)
        .filter(|it| it.node().is_some_and(|it| it.key == node.key.public()))?;
    let judge = node.replica.verifier();
    let collateral = node.replica.collateral().get();
    let others = team.gateways().filter(|it| own.role == CvmRole::Gateway && it.id != own.id);
    let gateways = others.filter_map(|gateway| {
        let enrolled = gateway.node().filter(|it| !own.has_key_holder(&it.key))?;
        judge.attest_enrolment(team, &collateral, gateway, enrolled, umbra_store::now()).ok()?;
        Some(enrolled.key)
    });
    let devices = team.key_holders(own.role, own.owner).filter(|it| !own.has_key_holder(it));
    Some(devices.chain(gateways).filter_map(|holder| key.seal_for(&team.id, holder).ok()).collect())
}

/// Unlocks the gateways that have restarted. Runs for as long as the node does.
pub(crate) async fn release(node: &Node) {
    loop {
        sleep(LOOK).await;
        let (Some(team), links) = (node.replica.team(), node.mesh.links().borrow().clone()) else {
            continue;
        };
        let is_linked = |cvm: &Cvm| links.iter().any(|it| it.leads_to(cvm));
        let absent = team.gateways().filter(|it| it.should_run() && !is_linked(it));
        join_all(
            absent
                .map(|gateway| timeout(2 * LOOK, unlock(node, &team, gateway)))
                .collect::<Vec<_>>(),
        )
        .await;
    }
}

async fn unlock(node: &Node, team: &Team, gateway: &Cvm) -> Option<()> {
    let key = gateway.disk_key(&team.id, &node.key)?;
    let addresses: Vec<_> =
        gateway.node()?.addresses.iter().filter_map(|it| it.parse().ok()).collect();
    match Locked::find(&addresses).await?.unlock(&node.replica, gateway, &key).await {
        Ok(()) => tracing::info!("unlocked {}", gateway.name),
        Err(error) => tracing::warn!("cannot unlock {}: {error}", gateway.name),
    }
    Some(())
}
