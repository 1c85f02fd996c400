//! Carrying a stream to a node that the asker cannot dial, through any chain of direct links.
//!
//! libp2p's own relay cannot be chained, and a chain is what a team across networks often is. There
//! is no routing table: the request searches depth first, gateways first, and since they are
//! linked to one another it seldom goes past two. A node behind NAT is reached over the links
//! that it has dialled. What the stream carries is the two ends' own TLS.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use umbra_ledger::PublicKey;
use umbra_ledger::act::CvmRole;

use crate::wire::{self, Request};
use crate::{Link, MeshError, Stream};

const MAX_HOPS: u8 = 8;
/// How many nodes one search may ask.
const MAX_VISITED: usize = 64;
const SILENCE: Duration = Duration::from_millis(800);
const BUFFER: usize = 32 << 10;

/// A search for the way to a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Search {
    to: PublicKey,
    /// The nodes that have been asked already.
    visited: Vec<PublicKey>,
    hops: u8,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    /// The rest of the stream leads to the node.
    Connected,
    /// With the nodes that have been asked by now.
    NotFound(Vec<PublicKey>),
}

/// A stream to the node `to`, by way of `links`.
pub(crate) async fn open(
    links: &[Link],
    own: PublicKey,
    to: PublicKey,
) -> Result<Stream, MeshError> {
    let found = Search { to, visited: vec![own], hops: 0 }.through(links).await;
    found.map_err(|_| MeshError::Unreachable("no node has a way to it".into()))
}

impl Search {
    async fn through(mut self, links: &[Link]) -> Result<Stream, Vec<PublicKey>> {
        let mut direct: Vec<&Link> = links.iter().filter(|link| !link.is_relayed()).collect();
        let is_gateway =
            |link: &Link| link.peer().node().is_some_and(|(_, role)| role == CvmRole::Gateway);
        // The node that is sought has dialled those that are nearest to it.
        direct.sort_by_cached_key(|link| {
            let key = link.peer().key();
            (*key != self.to, !is_gateway(link), key.distance(&self.to))
        });
        self.hops = self.hops.saturating_add(1);
        for (left, link) in (0..direct.len()).rev().zip(direct) {
            let key = *link.peer().key();
            let has_room = self.hops < MAX_HOPS && self.visited.len() < MAX_VISITED;
            if key == self.to || (has_room && !self.visited.contains(&key)) {
                self.visited.push(key);
                let request = Request::Relay(self.clone());
                let answer = tokio::select! {
                    answer = link.ask(&request) => answer,
                    () = is_silent(link), if left > 0 => continue,
                };
                match answer {
                    Ok((Answer::Connected, stream)) => return Ok(stream),
                    Ok((Answer::NotFound(visited), _)) if visited.len() > self.visited.len() => {
                        self.visited = visited
                    }
                    _ => {}
                }
            }
        }
        Err(self.visited)
    }

    /// Takes the stream in as a connection if this is the node, and otherwise passes it on.
    pub(crate) async fn serve(
        mut self,
        mut stream: Stream,
        own: &PublicKey,
        (links, arrived): (&watch::Receiver<Vec<Link>>, &mpsc::Sender<Stream>),
    ) -> Result<(), MeshError> {
        if self.to == *own {
            wire::answer(&mut stream, Ok(Answer::Connected)).await?;
            // Past the limit it is dropped, which its sender sees as a reset.
            let _ = arrived.try_send(stream);
            return Ok(());
        }
        self.visited.truncate(MAX_VISITED);
        let links = links.borrow().clone();
        let found = self.through(&links).await;
        drop(links);
        match found {
            Ok(mut onward) => {
                wire::answer(&mut stream, Ok(Answer::Connected)).await?;
                tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut onward, BUFFER, BUFFER)
                    .await?;
                Ok(())
            }
            Err(visited) => wire::answer(&mut stream, Ok(Answer::NotFound(visited))).await,
        }
    }
}

/// Resolves if a neighbour is slow to answer even an empty request, and is not just searching.
async fn is_silent(link: &Link) {
    sleep(SILENCE / 4).await;
    if timeout(SILENCE, link.propagate(Vec::new())).await.is_ok() {
        std::future::pending().await
    }
}
