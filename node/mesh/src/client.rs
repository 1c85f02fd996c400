//! A device's end of the mesh. A device dials nodes, but does not listen or gossip.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use libp2p::core::transport::Boxed;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::SwarmEvent;
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::{Multiaddr, Transport};
use umbra_ledger::{PublicKey, SigningKey, Team};
use umbra_store::{QuoteCache, Replica};

use crate::attested::handshaker::Handshaker;
use crate::link::Io;
use crate::protocols::{reattestation, relay};
use crate::transport::carrier::{self, Relayed};
use crate::transport::streams::{Linked, Streams};
use crate::transport::upgrade::{Upgrade, failure};
use crate::{Credential, Link, MeshError, Refusal};

/// Makes attested connections to a team's nodes.
#[derive(Clone)]
pub struct Client {
    key: SigningKey,
    credential: Credential,
    replica: Arc<Replica>,
    quotes: Option<QuoteCache>,
}

impl Client {
    /// Creates a client that verifies nodes against `replica`, plus any newer records that a node
    /// shows during the handshake.
    pub fn new(key: SigningKey, credential: Credential, replica: Arc<Replica>) -> Self {
        Self { key, credential, replica, quotes: None }
    }

    /// Keeps the quotes that it verifies in `quotes`, and resumes connections by them.
    pub fn resuming(self, quotes: QuoteCache) -> Self {
        Self { quotes: Some(quotes), ..self }
    }

    /// Connects to the node at `address` and verifies it. Also returns the team that the node was
    /// verified against. If the replica was behind, that team has no profiles or secrets.
    pub async fn connect(&self, address: &Multiaddr) -> Result<(Link, Arc<Team>), MeshError> {
        let may_need_tls =
            address.iter().any(|part| matches!(part, Protocol::Tls | Protocol::Wss(_)));
        with_new_quote_if_needed(|| self.dial(carrier::direct(may_need_tls), address)).await
    }

    /// Connects to the node that has `key`, relayed by the peer of `link` and any further nodes.
    pub async fn connect_through(&self, link: &Link, key: &PublicKey) -> Result<Link, MeshError> {
        with_new_quote_if_needed(|| self.dial_through(link, key)).await
    }

    async fn dial_through(&self, link: &Link, key: &PublicKey) -> Result<Link, MeshError> {
        let mut stream =
            Some(relay::open(std::slice::from_ref(link), self.key.public(), *key).await?);
        let once =
            move |_| std::future::ready(stream.take().ok_or(Refusal::Unknown.into())).boxed();
        let address = carrier::relayed_address()
            .with(Protocol::P2p(crate::peer_id(key).ok_or(Refusal::Unknown)?));
        Ok(self.dial(Relayed::new(once, None).boxed(), &address).await?.0)
    }

    async fn dial(
        &self,
        carrier: Boxed<Box<dyn Io>>,
        address: &Multiaddr,
    ) -> Result<(Link, Arc<Team>), MeshError> {
        let handshaker =
            Handshaker::new(self.key.public(), self.credential.clone(), self.replica.clone(), None);
        self.quotes.iter().for_each(|it| _ = handshaker.identity.quotes.set(it.clone()));
        let upgrade = Upgrade::new(&self.key, handshaker)?;
        // A device serves no requests, so it drops any stream that a node opens.
        let streams = Streams::new(upgrade.clone(), Arc::new(|_, _| {}));
        let mut swarm = upgrade.swarm(carrier, Behaviour { streams, ping: Default::default() });
        let dial = DialOpts::unknown_peer_id().address(address.clone()).allocate_new_port();
        swarm.dial(dial.build()).map_err(failure)?;
        let link = loop {
            match swarm.select_next_some().await {
                SwarmEvent::Behaviour(BehaviourEvent::Streams(Linked(_, link))) => break link,
                SwarmEvent::OutgoingConnectionError { error, .. } => return Err(failure(error)),
                _ => {}
            }
        };
        let passed = crate::peer_id(link.peer().key()).and_then(|peer| upgrade.passed(&peer));
        let team = passed.and_then(|it| it.team).ok_or(Refusal::Unknown)?;
        tokio::spawn(async move {
            loop {
                match swarm.select_next_some().await {
                    SwarmEvent::ConnectionClosed { .. } => break,
                    SwarmEvent::Behaviour(BehaviourEvent::Ping(ping)) if ping.result.is_err() => {
                        break;
                    }
                    _ => {}
                }
            }
        });
        Ok((link, team))
    }

    /// Re-attests a long-lived link. Resolves with the reason once the link may no longer be used.
    pub async fn guard(&self, link: &Link) -> MeshError {
        reattestation::keep(link, &self.replica, &self.key.public()).await
    }
}

/// Dials again if resuming fails. A new quote may pass where the earlier one no longer does, as after
/// a platform update.
async fn with_new_quote_if_needed<T, F>(dial: impl Fn() -> F) -> Result<T, MeshError>
where
    F: Future<Output = Result<T, MeshError>>,
{
    match dial().await {
        Err(MeshError::Resumption) => dial().await,
        outcome => outcome,
    }
}

#[derive(libp2p::swarm::NetworkBehaviour)]
struct Behaviour {
    streams: Streams,
    ping: libp2p::ping::Behaviour,
}
