//! Relays a stream to a node that the requester cannot dial, through any chain of direct links.
//!
//! A team that spans networks often needs a chain of relays, which libp2p's own relay cannot do.
//! There is no routing table. A request searches depth first, gateways first, and seldom passes
//! more than two gateways, because they are linked to each other. A node behind NAT is reached over
//! the links that it dialled. The stream carries the two ends' own TLS, so a relay cannot read it.

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use umbra_ledger::PublicKey;

use crate::wire::{Search, SearchResult};
use crate::{Link, MeshError, Responder, Stream};

const MAX_HOPS: u8 = 8;
/// How many nodes one search may visit.
const MAX_VISITED: usize = 64;
const PROBE_TIMEOUT: Duration = Duration::from_millis(800);
const BUFFER: usize = 32 << 10;

/// Opens a stream to the node `to`, relayed by the peers of `links`.
pub(crate) async fn open(
    links: &[Link],
    own: PublicKey,
    to: PublicKey,
) -> Result<Stream, MeshError> {
    let found = continue_search(Search { to, visited: vec![own], hops: 0 }, links).await;
    found.map_err(|_| MeshError::Unreachable("no node can relay to it".into()))
}

/// Tries each direct link in turn. On failure, returns the nodes visited so far.
async fn continue_search(mut search: Search, links: &[Link]) -> Result<Stream, Vec<PublicKey>> {
    let mut direct: Vec<&Link> = links.iter().filter(|link| !link.is_relayed()).collect();
    // The target dials the nodes whose keys are nearest its own, so try those first.
    direct.sort_by_cached_key(|link| {
        let key = link.peer().key();
        (*key != search.to, !link.peer().is_gateway(), key.distance(&search.to))
    });
    search.hops = search.hops.saturating_add(1);
    for (remaining, link) in (0..direct.len()).rev().zip(direct) {
        let key = *link.peer().key();
        let may_continue = search.hops < MAX_HOPS && search.visited.len() < MAX_VISITED;
        if key == search.to || (may_continue && !search.visited.contains(&key)) {
            search.visited.push(key);
            let response = tokio::select! {
                response = link.relay(search.clone()) => response,
                () = is_silent(link), if remaining > 0 => continue,
            };
            match response {
                Ok((SearchResult::Connected, stream)) => return Ok(stream),
                Ok((SearchResult::NotFound(visited), _))
                    if visited.len() > search.visited.len() =>
                {
                    search.visited = visited
                }
                _ => {}
            }
        }
    }
    Err(search.visited)
}

/// Sends the stream to `arrived` if this node is the target, and otherwise relays it onward.
pub(crate) async fn serve(
    mut search: Search,
    mut responder: Responder<SearchResult>,
    own: &PublicKey,
    links: &watch::Receiver<Vec<Link>>,
    arrived: &mpsc::Sender<Stream>,
) -> Result<(), MeshError> {
    if search.to == *own {
        responder.send(Ok(SearchResult::Connected)).await?;
        // If the queue is full, the stream is dropped and the peer sees a reset.
        let _ = arrived.try_send(responder.into_stream());
        return Ok(());
    }
    search.visited.truncate(MAX_VISITED);
    let links = links.borrow().clone();
    let found = continue_search(search, &links).await;
    drop(links);
    match found {
        Ok(mut onward) => {
            responder.send(Ok(SearchResult::Connected)).await?;
            let stream = &mut responder.into_stream();
            tokio::io::copy_bidirectional_with_sizes(stream, &mut onward, BUFFER, BUFFER).await?;
            Ok(())
        }
        Err(visited) => responder.send(Ok(SearchResult::NotFound(visited))).await,
    }
}

/// Resolves if a neighbour does not respond to an empty request in time. This distinguishes a dead
/// neighbour from one that is still searching.
async fn is_silent(link: &Link) {
    sleep(PROBE_TIMEOUT / 4).await;
    if timeout(PROBE_TIMEOUT, link.propagate(Vec::new())).await.is_ok() {
        std::future::pending().await
    }
}
