//! A gateway passing secrets on to other gateways, where their setters have accepted the image and place.

use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::Reseal;
use umbra_ledger::{Cvm, Hash, OpeningKey, Seal, Secret, Team};
use umbra_mesh::hosts::is_in_its_place;
use umbra_rules::SecretValue;

use crate::Node;

/// How many seals go in one record. The largest value takes 64 KiB.
pub(crate) const MAX_SEALS: usize = 100;
/// Should a record not count, it would be signed again; this keeps that from being a flood.
const PACE: Duration = Duration::from_secs(1);
/// How soon a host is asked again that has not confirmed a gateway. Each time, the wait doubles.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// Runs for as long as the node does.
pub(crate) async fn keep_resealing(node: &Node, key: &OpeningKey) {
    let mut watch = node.replica.watch();
    let mut collateral = node.replica.collateral().watch();
    let mut retry = FIRST_RETRY;
    loop {
        let team = watch.borrow_and_update().clone();
        let (mut seals, is_unconfirmed) = match team {
            Some(team) => due(node, &team, key).await,
            None => Default::default(),
        };
        if !seals.is_empty() {
            seals.truncate(MAX_SEALS);
            node.sign("pass secrets on to a new gateway", Reseal { seals }.into());
            sleep(PACE).await;
        }
        let change = async {
            tokio::select! {
                _ = watch.changed() => {}
                _ = collateral.changed() => {}
            }
        };
        let wait = if is_unconfirmed { retry } else { Duration::MAX };
        retry = match timeout(wait, change).await {
            Ok(()) => FIRST_RETRY,
            Err(_) => LAST_RETRY.min(2 * retry),
        };
    }
}

/// The seals to sign, and whether more are waiting for a host to confirm a gateway.
async fn due(node: &Node, team: &Team, key: &OpeningKey) -> (Vec<(Hash, Seal)>, bool) {
    let mut seals = Vec::new();
    let mut is_unconfirmed = false;
    for gateway in Vec::from_iter(team.gateways()) {
        let owed = block_in_place(|| owed(node, team, gateway, key));
        if owed.is_empty() {
            continue;
        } else if is_in_its_place(team, gateway, &node.key, &node.replica).await {
            seals.extend(owed.iter().filter_map(|(it, value)| seal(team, gateway, it, value)));
        } else {
            is_unconfirmed = true;
        }
    }
    (seals, is_unconfirmed)
}

/// The secrets that this gateway holds, and that `gateway` lacks and may be given.
fn owed<'a>(
    node: &Node,
    team: &'a Team,
    gateway: &Cvm,
    key: &OpeningKey,
) -> Vec<(&'a Secret, SecretValue)> {
    let lacking =
        team.secrets.iter().filter(|it| !it.is_held_by(gateway) && team.may_hold(gateway, it));
    let owed = lacking.filter_map(|secret| Some((secret, key.open(&team.id, secret).ok()?)));
    let owed = Vec::from_iter(owed.take(MAX_SEALS));
    let is_attested = || {
        let collateral = node.replica.collateral().get();
        gateway.node().is_some_and(|enrolled| {
            let judge = node.replica.verifier();
            judge.attest_enrolment(team, &collateral, gateway, enrolled, umbra_store::now()).is_ok()
        })
    };
    if !owed.is_empty() && is_attested() { owed } else { Vec::new() }
}

/// An entry of a [`Reseal`].
pub(crate) fn seal(
    team: &Team,
    gateway: &Cvm,
    secret: &Secret,
    value: &SecretValue,
) -> Option<(Hash, Seal)> {
    let seal = gateway.node()?.seal(&team.id, &secret.setter, &secret.binding, value).ok()?;
    Some((secret.record, seal))
}
