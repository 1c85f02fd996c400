//! A gateway reseals secrets to other gateways, if the setter has accepted their image and place.

use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::Reseal;
use umbra_ledger::{Cvm, Hash, OpeningKey, Seal, Secret, Team};
use umbra_mesh::hosts::is_confirmed_by_host;
use umbra_rules::SecretValue;

use crate::Node;
use crate::background::SIGNING_PAUSE;

/// How many seals go in one record. The largest value takes 64 KiB.
pub(crate) const MAX_SEALS: usize = 100;
/// The first wait before asking a host again to confirm a gateway. The wait doubles each time.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Runs for as long as the node does.
pub(crate) async fn keep_resealing(node: &Node, key: &OpeningKey) {
    let mut watch = node.replica.watch();
    let mut collateral = node.replica.collateral().watch();
    let mut retry = FIRST_RETRY;
    loop {
        let team = watch.borrow_and_update().clone();
        let (mut seals, is_unconfirmed) = match team {
            Some(team) => due_seals(node, &team, key).await,
            None => Default::default(),
        };
        if !seals.is_empty() {
            seals.truncate(MAX_SEALS);
            node.sign("reseal secrets to a new gateway", Reseal { seals }.into());
            sleep(SIGNING_PAUSE).await;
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
            Err(_) => LONGEST_RETRY.min(2 * retry),
        };
    }
}

/// The seals to sign, and whether more are waiting for a host to confirm a gateway.
async fn due_seals(node: &Node, team: &Team, key: &OpeningKey) -> (Vec<(Hash, Seal)>, bool) {
    let mut seals = Vec::new();
    let mut is_unconfirmed = false;
    for gateway in Vec::from_iter(team.gateways()) {
        let missing = block_in_place(|| missing_secrets(node, team, gateway, key));
        if missing.is_empty() {
            continue;
        } else if is_confirmed_by_host(team, gateway, &node.key, &node.replica).await {
            seals.extend(missing.iter().filter_map(|(it, value)| seal(team, gateway, it, value)));
        } else {
            is_unconfirmed = true;
        }
    }
    (seals, is_unconfirmed)
}

/// The secrets that this gateway holds, and that `gateway` lacks and may receive.
fn missing_secrets<'a>(
    node: &Node,
    team: &'a Team,
    gateway: &Cvm,
    key: &OpeningKey,
) -> Vec<(&'a Secret, SecretValue)> {
    let lacking =
        team.secrets.iter().filter(|it| !it.is_held_by(gateway) && team.may_hold(gateway, it));
    let missing = lacking.filter_map(|secret| Some((secret, key.open(&team.id, secret).ok()?)));
    let missing = Vec::from_iter(missing.take(MAX_SEALS));
    let is_attested = || {
        let collateral = node.replica.collateral().get();
        gateway.node().is_some_and(|enrolled| {
            let judge = node.replica.verifier();
            judge.attest_enrolment(team, &collateral, gateway, enrolled, node.replica.now()).is_ok()
        })
    };
    if !missing.is_empty() && is_attested() { missing } else { Vec::new() }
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
