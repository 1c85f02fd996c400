//! Handover: before a node shuts down, it gives a peer the audit entries that only it holds.
//!
//! ```text
//! node                               peer
//! its own chains and their lengths ->
//!                                  <-    those that it lacks
//! pages of segments, an empty page ->
//!                                  <-    stored
//! ```

use std::time::Duration;

use futures::future::{join_all, select_ok};
use tokio::sync::watch;
use tokio::time::timeout;
use umbra_ledger::audit::{Chain, Segment};
use umbra_ledger::{PublicKey, Team};
use umbra_store::{AuditLog, Listing, StoreError};

use crate::protocols::audit::{CHAINS_PER_REQUEST, may_read};
use crate::wire::Declined;
use crate::{Admitted, Link, MeshError, Responder, blocking};

/// How many times to try. Meanwhile the peers keep copying the log as usual.
const ATTEMPTS: usize = 5;
const RETRY: Duration = Duration::from_millis(100);

/// Gives the chains written by `own` to one gateway or, without a gateway, to every linked dev
/// node. Returns whether any peer stored them.
pub(crate) async fn hand_over(
    team: &Team,
    log: &AuditLog,
    own: &PublicKey,
    mut links: watch::Receiver<Vec<Link>>,
    mut is_dialing: watch::Receiver<bool>,
) -> bool {
    let mut dev_node_has_them = false;
    let mut attempts = 0;
    while attempts < ATTEMPTS {
        let (gateways, dev_nodes): (Vec<Link>, Vec<Link>) =
            links.borrow_and_update().iter().cloned().partition(|link| link.peer().is_gateway());
        let Ok(chains) = blocking(|| own_chains(log, own)) else { break };
        let send_chains = |link| Box::pin(send_chains(link, team, log, &chains));
        if !gateways.is_empty() {
            if select_ok(gateways.iter().map(send_chains)).await.is_ok() {
                return true;
            }
        } else if !dev_node_has_them && !dev_nodes.is_empty() {
            dev_node_has_them =
                join_all(dev_nodes.iter().map(send_chains)).await.iter().any(Result::is_ok);
            if dev_node_has_them {
                continue;
            }
        } else {
            // Peers close their links to a terminated node, but then admit it again for the
            // handover. So wait for the dials that are under way.
            tokio::select! {
                biased;
                Ok(()) = links.changed() => continue,
                _ = is_dialing.wait_for(|is_dialing| !is_dialing) => {}
            }
            if links.has_changed().unwrap_or(false) {
                continue;
            }
            break;
        }
        // The usual failure is a link that the gateway has just closed, and a new one follows at once.
        attempts += usize::from(!matches!(timeout(RETRY, links.changed()).await, Ok(Ok(()))));
    }
    dev_node_has_them
}

fn own_chains(log: &AuditLog, own: &PublicKey) -> Result<Vec<(Chain, u64)>, StoreError> {
    // If the disk is full, still hand over the entries that were committed earlier.
    let _ = log.flush();
    let mut chains = Vec::new();
    let mut listing = Listing { more: true, ..Listing::default() };
    while listing.more {
        listing = log.chains(listing.cursor)?;
        chains.extend(listing.chains.iter().filter(|(chain, _)| chain.node == *own));
    }
    Ok(chains)
}

async fn send_chains(
    link: &Link,
    team: &Team,
    log: &AuditLog,
    chains: &[(Chain, u64)],
) -> Result<(), MeshError> {
    let may_read = may_read(link.peer(), team, log);
    let is_for_peer = |(chain, _): &(Chain, u64)| may_read(chain);
    let offered = Vec::from_iter(chains.iter().copied().filter(is_for_peer));
    for offered in offered.chunks(CHAINS_PER_REQUEST) {
        let mut stream = link.request_handover(offered.to_vec()).await?;
        let mut wanted = stream.receive().await?;
        wanted.retain(is_for_peer);
        loop {
            let page = blocking(|| log.segments(&mut wanted))?;
            let is_last = page.is_empty();
            stream.send(Ok(page)).await?;
            if is_last {
                break;
            }
        }
        stream.acknowledged().await?;
    }
    match offered.is_empty() && !link.peer().is_gateway() {
        true => Err(MeshError::Failed("it keeps none of these chains".into())),
        false => Ok(()),
    }
}

/// Serves a handover. Only the chains that `peer` itself wrote are accepted.
pub(crate) async fn serve(
    log: &AuditLog,
    team: &Team,
    peer: &Admitted,
    mut offered: Vec<(Chain, u64)>,
    mut responder: Responder<Vec<(Chain, u64)>, Vec<Segment>>,
) -> Result<(), MeshError> {
    offered.retain(|(chain, _)| chain.node == *peer.key());
    responder.send(Ok(log.missing(&offered)?)).await?;
    loop {
        let mut page = responder.receive().await?;
        if page.is_empty() {
            break;
        }
        page.retain(|segment| segment.chain.node == *peer.key());
        blocking(|| log.ingest(team, &page))?;
    }
    let stored = match log.missing(&offered)?.is_empty() {
        true => Ok(()),
        false => Err(Declined::Failed("not every segment extends what this node holds".into())),
    };
    responder.acknowledge(stored).await
}
