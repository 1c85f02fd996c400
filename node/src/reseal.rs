//! A gateway passing secrets on to other gateways, where their setters have accepted the image.

use umbra_ledger::act::Reseal;
use umbra_ledger::{Hash, OpeningKey, Seal, Team};

use crate::Node;

/// How many seals go in one record. The largest value takes 64 KiB.
const MAX_SEALS: usize = 100;

/// Runs for as long as the node does.
pub(crate) async fn keep_resealing(node: &Node, key: &OpeningKey) {
    let act = |team: &Team| {
        let seals = due(node, team, key);
        (!seals.is_empty()).then(|| Reseal { seals }.into())
    };
    node.keep_signing("pass secrets on to a new gateway", act).await;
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
            let sealed = owed.filter_map(|(secret, value)| {
                Some((
                    secret.record,
                    enrolled.seal(&team.id, &secret.setter, &secret.binding, &value).ok()?,
                ))
            });
            seals.extend(sealed.take(MAX_SEALS - seals.len()));
        }
    }
    seals
}
