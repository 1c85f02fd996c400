//! Disk keys: a node seals its own to each new key holder, and a gateway unlocks other gateways.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::{AddKeyHolders, CvmRole};
use umbra_ledger::{Cvm, DiskKey, SealedDiskKey, Team};
use umbra_mesh::unlock::Locked;

use crate::Node;

const POLL: Duration = Duration::from_secs(10);

/// Seals the disk key to every device and gateway that may unlock this node. Never returns.
pub(crate) async fn keep_sharing(node: &Node, key: Option<&DiskKey>) {
    let Some(key) = key else { return std::future::pending().await };
    let act = |team: &Team| {
        let kept = missing_seals(node, team, key).filter(|kept| !kept.is_empty())?;
        Some(AddKeyHolders { cvm: node.cvm, disk_keys: kept }.into())
    };
    node.keep_signing("seal the disk key to a new key holder", act).await;
}

fn missing_seals(node: &Node, team: &Team, key: &DiskKey) -> Option<Vec<SealedDiskKey>> {
    let own = team
        .cvms
        .get(&node.cvm)
        .filter(|it| it.node().is_some_and(|it| it.key == node.key.public()))?;
    let judge = node.replica.verifier();
    let collateral = node.replica.collateral().get();
    let others = team.gateways().filter(|it| own.role == CvmRole::Gateway && it.id != own.id);
    let gateways = others.filter_map(|gateway| {
        let enrolled = gateway.node().filter(|it| !own.has_key_holder(&it.key))?;
        judge.attest_enrolment(team, &collateral, gateway, enrolled, node.replica.now()).ok()?;
        Some(enrolled.key)
    });
    let devices = team.key_holders(own.role, own.owner).filter(|it| !own.has_key_holder(it));
    Some(devices.chain(gateways).filter_map(|holder| key.seal_for(&team.id, holder).ok()).collect())
}

/// Unlocks the gateways that have restarted. A locked node cannot announce itself, so this polls
/// each gateway that has no link. Never returns.
pub(crate) async fn keep_unlocking_gateways(node: &Node) {
    loop {
        sleep(POLL).await;
        let Some(team) = node.replica.team() else { continue };
        let links = node.mesh.links().borrow().clone();
        let is_linked = |cvm: &Cvm| links.iter().any(|it| it.leads_to(cvm));
        let absent = team.gateways().filter(|it| it.should_run() && !is_linked(it));
        let attempts = absent.map(|gateway| timeout(2 * POLL, unlock(node, &team, gateway)));
        join_all(Vec::from_iter(attempts)).await;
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
