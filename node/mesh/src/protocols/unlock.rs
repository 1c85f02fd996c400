//! Releases a disk key to a locked node. The node's own key is on its locked disk, so it cannot
//! take part in the mesh yet.
//!
//! ```text
//! key holder            locked node
//! greeting        ->
//!                 <-    offer: a key made at this boot, and a quote over it
//! release         ->
//!                 <-    whether the disk has opened
//! ```
//!
//! Every connection gets the same offer, so unknown peers cannot make the node spend time on
//! quotes. Replaying an old offer gains nothing, because its private key was lost when that boot
//! ended.

use std::collections::VecDeque;
use std::time::Duration;

use futures::future::abortable;
use futures::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use umbra_attest::{Model, Rejection, ReportData};
use umbra_ledger::{Cvm, CvmId, DiskKey, Evidence, OpeningKey, Release, SealingKey, Team, TeamId};
use umbra_store::Replica;

use crate::wire::{self, Declined};
use crate::{Address, MeshError, Multiaddr, Refusal};

/// Framed like multistream-select, so that a node that is not locked disconnects at once.
const GREETING: &[u8; 17] = b"\x10/umbra/unlock/1\n";
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a key holder has to verify the offer, which may include fetching collateral.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(90);
const FORMAT_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_CONNECTIONS: usize = 4096;

/// A locked node's request for its disk key, which it sends on every connection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyRequest {
    /// A key made at this boot, to which the disk key must be sealed.
    pub key: SealingKey,
    /// A quote over the [`report_data`] of `key`.
    pub evidence: Evidence,
}

/// The report data that binds an offer's quote to its key.
pub fn report_data(team: &TeamId, key: &SealingKey) -> ReportData {
    ReportData::over("umbra/1/unlock", &[&team.0, &key.0])
}

/// A connection to a node that claims to be locked. Nothing has been verified yet.
#[derive(Debug)]
pub struct Locked {
    socket: TcpStream,
    /// The node's unverified offer.
    pub offer: KeyRequest,
}

impl Locked {
    /// Tries all `addresses` at once, and returns the first locked node that responds.
    pub async fn find(addresses: &[Multiaddr]) -> Option<Self> {
        let mut attempts: FuturesUnordered<_> = addresses
            .iter()
            .map(|address| timeout(RESPONSE_TIMEOUT, Self::greet(address)))
            .collect();
        loop {
            if let Ok(Some(locked)) = attempts.next().await? {
                return Some(locked);
            }
        }
    }

    async fn greet(address: &Multiaddr) -> Option<Self> {
        let address: Address = crate::without_peer_id(address.clone()).to_string().parse().ok()?;
        let mut socket = address.connect().await.ok()?;
        socket.write_all(GREETING).await.ok()?;
        let offer = wire::receive(&mut socket, wire::MAX_REDACTED_PAGE).await.ok()?;
        Some(Self { socket, offer })
    }

    /// Sends `key` to the node, if its quote proves that it is `cvm` running the right image.
    pub async fn unlock(
        mut self,
        replica: &Replica,
        cvm: &Cvm,
        key: &DiskKey,
    ) -> Result<(), MeshError> {
        let team = replica.team().ok_or(Refusal::Unknown)?;
        if !cvm.should_run() {
            return Err(Refusal::CvmGone.into());
        }
        match self.attest(replica, &team, cvm) {
            // A locked node has no collateral to send, and may be the team's first on its platform.
            Err(why @ (Rejection::NoCollateral(_) | Rejection::Expired(..))) => {
                let source = umbra_attest::source(team.pccs.as_ref(), team.attestation);
                let source = source.ok_or(Refusal::from(why))?;
                let model = Model::of_quote(&self.offer.evidence.quote).map_err(Refusal::from)?;
                let root = replica.verifier().root(team.attestation);
                let fetched =
                    umbra_attest::fetch(root, &source, model, team.tcb.least_evaluation).await?;
                block_in_place(|| replica.collateral().keep(&fetched))?;
                self.attest(replica, &team, cvm)
            }
            judged => judged,
        }
        .map_err(Refusal::from)?;
        let launch =
            block_in_place(|| replica.ledger().map(|it| it.get(&cvm.id.record()).cloned()))?;
        let release =
            key.release(cvm, launch.ok_or(Refusal::Unknown)?.raw().clone(), &self.offer.key);
        let release = release.map_err(|error| MeshError::Protocol(error.to_string()))?;
        wire::send(&mut self.socket, &release).await?;
        (timeout(FORMAT_TIMEOUT, wire::read_response(&mut self.socket)).await)
            .map_err(|_| MeshError::Unreachable("its disk is not open after 10 minutes".into()))?
    }

    fn attest(&self, replica: &Replica, team: &Team, cvm: &Cvm) -> Result<(), Rejection> {
        let expected = report_data(&team.id, &self.offer.key);
        let collateral = replica.collateral().get();
        replica
            .verifier()
            .attest(team, &collateral, cvm, &self.offer.evidence, &expected, replica.now())
            .map(drop)
    }
}

/// The locked node's side. Serves key holders until one sends the key of `cvm` and `open` accepts
/// it. The second argument of `open` says whether a blank disk may be formatted.
pub async fn await_key(
    listener: TcpListener,
    offer: &KeyRequest,
    opening: &OpeningKey,
    cvm: &CvmId,
    mut open: impl FnMut(&DiskKey, bool) -> Result<(), String>,
) -> DiskKey {
    let mut connections = FuturesUnordered::new();
    let mut handles = VecDeque::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    // Drop the oldest connections, so that peers that stall cannot lock a key
                    // holder out.
                    let (receiving, handle) = abortable(receive_release(socket, offer));
                    connections.push(receiving);
                    handles.push_back(handle);
                    let excess = handles.len().saturating_sub(MAX_CONNECTIONS);
                    handles.drain(..excess).for_each(|it| it.abort());
                }
                Err(_) => sleep(Duration::from_millis(10)).await,
            },
            Some(received) = connections.next() => {
                let Ok(Some((mut socket, release))) = received else { continue };
                let opened = match release.open(opening, cvm) {
                    Some((key, is_first)) => block_in_place(|| open(&key, is_first)).map(|()| key),
                    None => Err("that is not this CVM's disk key".into()),
                };
                let response = opened.as_ref().map(drop).map_err(String::clone);
                let response = response.map_err(Declined::Forbidden);
                let _ = timeout(RESPONSE_TIMEOUT, wire::respond(&mut socket, response)).await;
                if let Ok(key) = opened {
                    return key;
                }
            }
        }
    }
}

async fn receive_release(
    mut socket: TcpStream,
    offer: &KeyRequest,
) -> Option<(TcpStream, Release)> {
    let mut greeting = [0; GREETING.len()];
    timeout(RESPONSE_TIMEOUT, socket.read_exact(&mut greeting)).await.ok()?.ok()?;
    let exchange = async {
        wire::send(&mut socket, Some(offer).filter(|_| greeting == *GREETING)?).await.ok()?;
        wire::receive(&mut socket, wire::MAX_REQUEST).await.ok()
    };
    let release = timeout(VERIFY_TIMEOUT, exchange).await.ok()??;
    Some((socket, release))
}
