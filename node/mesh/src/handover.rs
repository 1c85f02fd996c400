//! A node that is ending gives another the entries that only it holds.
//!
//! ```text
//! ending node                        peer
//! its own chains and their lengths ->
//!                                  <-    those that it lacks
//! pages of segments, an empty page ->
//!                                  <-    stored
//! ```

use std::time::Duration;

use futures::future::{join_all, select_ok};
use tokio::sync::watch;
use tokio::time::sleep;
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::{Chain, Segment};
use umbra_ledger::{PublicKey, Team};
use umbra_store::{AuditLog, Listing, StoreError};

use crate::audit::{CHAINS_PER_REQUEST, may_read};
use crate::wire::{self, Declined, Request};
use crate::{Admitted, Link, MeshError, Stream, blocking};

/// How often the peers are asked before they are given up on. Meanwhile they copy as they always do.
const ATTEMPTS: usize = 5;
const RETRY: Duration = Duration::from_millis(100);

/// Gives the chains of `own` to a gateway, or else to the dev nodes. Says whether any took them.
pub(crate) async fn hand_over(
    team: &Team,
    log: &AuditLog,
    own: &PublicKey,
    mut links: watch::Receiver<Vec<Link>>,
    mut is_dialing: watch::Receiver<bool>,
) -> bool {
    let mut is_with_dev_nodes = false;
    let mut attempts = 0;
    while attempts < ATTEMPTS {
        let (gateways, dev_nodes): (Vec<Link>, Vec<Link>) =
            (links.borrow_and_update().iter().cloned())
                .partition(|link| matches!(link.peer().node(), Some((_, CvmRole::Gateway))));
        let Ok(chains) = blocking(|| own_chains(log, own)) else { break };
        let give = |link| Box::pin(give(link, team, log, &chains));
        if !gateways.is_empty() {
            if select_ok(gateways.iter().map(give)).await.is_ok() {
                return true;
            }
        } else if !is_with_dev_nodes && !dev_nodes.is_empty() {
            is_with_dev_nodes =
                join_all(dev_nodes.iter().map(give)).await.iter().any(Result::is_ok);
            if is_with_dev_nodes {
                continue;
            }
        } else {
            // A termination closes every link, and the node is then let in again for this.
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
        attempts += 1;
        sleep(RETRY).await;
    }
    is_with_dev_nodes
}

fn own_chains(log: &AuditLog, own: &PublicKey) -> Result<Vec<(Chain, u64)>, StoreError> {
    // On a full disk, what has been committed is still worth giving.
    let _ = log.flush();
    let mut chains = Vec::new();
    let mut listing = Listing { more: true, ..Listing::default() };
    while listing.more {
        listing = log.chains(listing.cursor)?;
        chains.extend(listing.chains.iter().filter(|(chain, _)| chain.node == *own));
    }
    Ok(chains)
}

async fn give(
    link: &Link,
    team: &Team,
    log: &AuditLog,
    chains: &[(Chain, u64)],
) -> Result<(), MeshError> {
    let is_for_peer = |(chain, _): &(Chain, u64)| may_read(link.peer(), team, chain);
    let offered = Vec::from_iter(chains.iter().copied().filter(is_for_peer));
    for offered in offered.chunks(CHAINS_PER_REQUEST) {
        let request = Request::HandOver(offered.to_vec());
        let (mut wanted, mut stream): (Vec<(Chain, u64)>, _) = link.ask(&request).await?;
        wanted.retain(is_for_peer);
        loop {
            let page = blocking(|| log.segments(&mut wanted))?;
            wire::answer(&mut stream, Ok(&page)).await?;
            if page.is_empty() {
                break;
            }
        }
        stream.answer::<()>().await?;
    }
    Ok(())
}

/// Takes in the chains that `peer` has written itself.
pub(crate) async fn serve(
    log: &AuditLog,
    team: &Team,
    peer: &Admitted,
    mut offered: Vec<(Chain, u64)>,
    stream: &mut Stream,
) -> Result<(), MeshError> {
    offered.retain(|(chain, _)| chain.node == *peer.key());
    wire::answer(stream, Ok(log.missing(&offered)?)).await?;
    loop {
        let mut page: Vec<Segment> = stream.answer().await?;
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
    wire::answer(stream, stored).await
}
