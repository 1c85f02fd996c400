//! A gateway passing secrets on to other gateways, where their setters have accepted the image.

use tokio::task::block_in_place;
use umbra_ledger::act::Reseal;
use umbra_ledger::{Hash, OpeningKey, Seal, Team};
use umbra_store::StoreError;

use crate::Node;

/// How many seals go in one record. The largest value takes 64 KiB.
const MAX_SEALS: usize = 100;

/// Runs for as long as the node does.
pub(crate) async fn keep_resealing(node: &Node, key: &OpeningKey) {
    let (mut team, mut collateral) = (node.replica.watch(), node.replica.collateral().watch());
    loop {
        let current = team.borrow_and_update().clone();
        let seals =
            block_in_place(|| current.map(|team| due(node, &team, key))).unwrap_or_default();
        if !seals.is_empty() {
            let sign =
                || node.replica.sign(&node.key, |_| Ok::<_, StoreError>(Reseal { seals }.into()));
            if let Err(error) = block_in_place(sign) {
                tracing::error!("cannot pass secrets on to a new gateway: {error}");
            }
            // Should a seal not count, it would be made again; this keeps that from being a flood.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        tokio::select! {
            _ = team.changed() => {}
            _ = collateral.changed() => {}
        }
    }
}

fn due(node: &Node, team: &Team, key: &OpeningKey) -> Vec<(Hash, Seal)> {
    let (judge, collateral, mut seals) =
        (node.replica.judge(), node.replica.collateral().get(), Vec::new());
    for gateway in team.gateways() {
        let owed =
            team.secrets.iter().filter(|it| !it.is_held_by(gateway) && team.may_hold(gateway, it));
        let mut owed =
            owed.filter_map(|secret| Some((secret, key.open(&team.id, secret).ok()?))).peekable();
        if owed.peek().is_some()
            && let Some(enrolled) = gateway.node()
            && judge
                .attest_enrolment((team, &collateral), gateway, enrolled, umbra_store::now())
                .is_ok()
        {
            seals.extend(owed.filter_map(|(secret, value)| {
                Some((
                    secret.record,
                    enrolled.seal(&team.id, &secret.setter, &secret.binding, &value).ok()?,
                ))
            }));
        }
    }
    seals.truncate(MAX_SEALS);
    seals
}
