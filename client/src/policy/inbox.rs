//! What waits for this member at the gateways: held requests, and news of access requests.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;

use futures::future::join_all;
use tokio::time::sleep;
use umbra_ledger::act::Reject;
use umbra_ledger::{Cvm, CvmId, Hash, HeldRequest, Time, Verdict};
use umbra_mesh::MeshError;
use umbra_mesh::wire::Inbox;

use super::{AccessRequest, Policies};
use crate::node::{REDIAL, for_each_running};
use crate::{Client, Error, Result};

/// A request of one of this member's sandboxes that a gateway holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Held {
    /// The hash of `request`.
    pub id: Hash,
    /// What it would do.
    pub request: HeldRequest,
    gateway: CvmId,
}

/// What waits at all the gateways together.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Waiting {
    /// The held requests, oldest first.
    pub held: Vec<Held>,
    /// When each CVM last filed an access request.
    pub last_filed: BTreeMap<CvmId, Time>,
}

impl Waiting {
    fn merge(inboxes: &BTreeMap<CvmId, Inbox>) -> Self {
        let mut all = Self::default();
        for (gateway, inbox) in inboxes {
            let held =
                |it: &HeldRequest| Held { id: it.id(), request: it.clone(), gateway: *gateway };
            all.held.extend(inbox.held.iter().map(held));
            for (cvm, time) in &inbox.last_filed {
                let last = all.last_filed.entry(*cvm).or_default();
                *last = *time.max(last);
            }
        }
        all.held.sort_by_key(|held| (held.request.time, held.id));
        all
    }
}

fn running_gateways(client: &Client) -> Vec<Cvm> {
    let is_running = |cvm: &&Cvm| cvm.should_be_reachable(client.now()) && !client.config().offline;
    client.team().gateways().filter(is_running).cloned().collect()
}

/// The requests that the gateways which answer hold for this member, oldest first.
pub async fn held(client: &Client) -> Vec<Held> {
    let fetch = async |gateway: &Cvm| {
        Some((gateway.id, client.link_to(gateway).await.ok()?.inbox().await.ok()?))
    };
    let inboxes = join_all(running_gateways(client).iter().map(fetch)).await;
    Waiting::merge(&inboxes.into_iter().flatten().collect()).held
}

/// Passes what waits to `on_change`, at once and whenever it changes. It follows the team's gateways
/// through outages and reports nothing, so it can run while a session has the terminal.
pub async fn watch(client: &Client, on_change: impl Fn(&Waiting)) -> Infallible {
    let inboxes = RefCell::new(BTreeMap::new());
    let update = |gateway: CvmId, inbox: Inbox| {
        let is_new = inboxes.borrow().get(&gateway) != Some(&inbox);
        if is_new {
            inboxes.borrow_mut().insert(gateway, inbox);
            on_change(&Waiting::merge(&inboxes.borrow()));
        }
    };
    let watch_one = async |gateway: &Cvm| {
        if let Ok(link) = client.dial(gateway).await {
            let follow_ledger =
                async { while client.device.sync_next_change(&link).await.is_ok() {} };
            tokio::select! {
                _ = link.watch_inbox(|inbox| update(gateway.id, inbox)) => {}
                _ = client.device.guard(&link) => {}
                () = follow_ledger => {}
            }
            update(gateway.id, Inbox::default());
        } else {
            // The gateway may have been replaced, which another node can tell.
            client.reconnect().await;
        }
        sleep(REDIAL).await;
    };
    for_each_running(client, || running_gateways(client), watch_one).await
}

/// Signs a verdict on a held request, and gives it to the gateway that holds it.
pub async fn answer(client: &Client, held: &Held, is_approved: bool) -> Result<()> {
    let team = client.team();
    let cvm = held.request.cvm;
    let verdict = Verdict::sign(&client.device.key, &team.id, &cvm, held.request.id(), is_approved);
    let gateway = team.cvms.get(&held.gateway).ok_or(Error::NoLogSource)?;
    Ok(client.link_to(gateway).await?.answer_held(cvm, verdict).await?)
}

/// Signs the denial of an access request, and gives it to every gateway that answers, because the
/// sandbox may be waiting at any of them. The member's own proposal to allow it is withdrawn.
pub async fn deny(client: &Client, request: &AccessRequest) -> Result<()> {
    let verdict =
        Verdict::sign(&client.device.key, &client.team().id, &request.cvm, request.id, false);
    let send =
        async |gateway: &Cvm| client.link_to(gateway).await?.deny_filed(request.cvm, verdict).await;
    let outcomes = join_all(running_gateways(client).iter().map(send)).await;
    let outcome: Option<Result<(), MeshError>> = outcomes.into_iter().reduce(Result::or);
    outcome.ok_or(Error::NoLogSource)??;
    let rule = request.rule(Policies::current(client).get(request.cvm)).ok();
    let proposal = rule.and_then(|rule| request.proposal(client, &rule));
    let me = client.member()?.id;
    let is_own =
        |id: &Hash| client.team().proposals.iter().any(|it| it.id == *id && it.author == me);
    if let Some(proposal) = proposal.filter(is_own) {
        client.submit(Reject { proposal }).await?;
    }
    Ok(())
}
