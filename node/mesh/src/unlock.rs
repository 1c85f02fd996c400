//! Releasing a disk key to a locked node, which has no key of its own yet and so is no peer.
//!
//! ```text
//! holder                locked node
//! greeting        ->
//!                 <-    offer: a key made at this boot, and a quote over it
//! release         ->
//!                 <-    whether the disk has opened
//! ```
//!
//! The offer is the same for everyone, so strangers cost no quote. One that is replayed gains
//! nothing: its key has ended with its boot.

use std::collections::VecDeque;
use std::time::Duration;

use futures::future::abortable;
use futures::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use umbra_attest::{INTEL_PCS, Model, Rejection, ReportData};
use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, CvmId, DiskKey, Evidence, OpeningKey, Release, SealingKey, Team, TeamId};
use umbra_store::Replica;

use crate::Address;
use crate::wire::{self, Declined};
use crate::{MeshError, Multiaddr, Refusal};

/// In the form of multistream-select, so that a node that is not locked hangs up at once.
const GREETING: &[u8; 17] = b"\x10/umbra/unlock/1\n";
const ANSWER: Duration = Duration::from_secs(3);
/// How long a holder has to judge the offer, for which it may need to fetch collateral.
const JUDGING: Duration = Duration::from_secs(90);
const FORMATTING: Duration = Duration::from_secs(600);
const MAX_KEEPERS: usize = 4096;

/// What a locked node shows to whoever asks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Offer {
    /// The key to which the disk key is to be sealed.
    pub key: SealingKey,
    /// A quote that carries [`report_data`] of that.
    pub evidence: Evidence,
}

/// What the quote of an offer carries.
pub fn report_data(team: &TeamId, key: &SealingKey) -> ReportData {
    ReportData::over("umbra/1/unlock", &[&team.0, &key.0])
}

/// A node that says that it is locked. Nothing is believed of it yet.
#[derive(Debug)]
pub struct Locked {
    socket: TcpStream,
    /// What it has shown.
    pub offer: Offer,
}

impl Locked {
    /// The first of `addresses` at which a locked node answers.
    pub async fn find(addresses: &[Multiaddr]) -> Option<Self> {
        let mut attempts: FuturesUnordered<_> =
            addresses.iter().map(|address| timeout(ANSWER, Self::greet(address))).collect();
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
        let offer = wire::receive(&mut socket, wire::MAX_OUTLINE_PAGE).await.ok()?;
        Some(Self { socket, offer })
    }

    /// Gives it `key`, if its quote is that of `cvm` running its image.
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
            // A locked node holds no collateral, and may be the team's first on its platform.
            Err(why @ (Rejection::NoCollateral(_) | Rejection::Expired(..))) => {
                let intel = (team.attestation == Attestation::Tdx).then_some(INTEL_PCS);
                let url = team.pccs.as_deref().or(intel).ok_or(Refusal::from(why))?;
                let model = Model::of_quote(&self.offer.evidence.quote).map_err(Refusal::from)?;
                let root = replica.verifier().root(team.attestation);
                let fetched =
                    umbra_attest::fetch(root, url, model, team.tcb.least_evaluation).await?;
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
        (timeout(FORMATTING, wire::answered(&mut self.socket)).await)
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

/// The locked node's side. Serves keepers until one has brought the key of `cvm` and `open` has
/// taken it. That is also told whether a blank disk may be formatted.
pub async fn await_key(
    listener: TcpListener,
    (offer, opening): (&Offer, &OpeningKey),
    cvm: &CvmId,
    mut open: impl FnMut(&DiskKey, bool) -> Result<(), String>,
) -> DiskKey {
    let mut keepers = FuturesUnordered::new();
    let mut ages = VecDeque::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    // The oldest makes room, so that strangers who stall cannot keep a holder out.
                    let (hearing, handle) = abortable(hear(socket, offer));
                    keepers.push(hearing);
                    ages.push_back(handle);
                    ages.drain(..ages.len().saturating_sub(MAX_KEEPERS)).for_each(|it| it.abort());
                }
                Err(_) => sleep(Duration::from_millis(10)).await,
            },
            Some(heard) = keepers.next() => {
                let Ok(Some((mut socket, release))) = heard else { continue };
                let opened = match release.open(opening, cvm) {
                    Some((key, is_first)) => block_in_place(|| open(&key, is_first)).map(|()| key),
                    None => Err("that is not this CVM's disk key".into()),
                };
                let answer = opened.as_ref().map(drop).map_err(|why| Declined::Forbidden(why.clone()));
                let _ = timeout(ANSWER, wire::answer(&mut socket, answer)).await;
                if let Ok(key) = opened {
                    return key;
                }
            }
        }
    }
}

async fn hear(mut socket: TcpStream, offer: &Offer) -> Option<(TcpStream, Release)> {
    let mut greeting = [0; GREETING.len()];
    timeout(ANSWER, socket.read_exact(&mut greeting)).await.ok()?.ok()?;
    let exchange = async {
        wire::send(&mut socket, Some(offer).filter(|_| greeting == *GREETING)?).await.ok()?;
        wire::receive(&mut socket, wire::MAX_OPENING).await.ok()
    };
    let release = timeout(JUDGING, exchange).await.ok()??;
    Some((socket, release))
}
