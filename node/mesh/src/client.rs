//! A device's end of the mesh: it dials, and neither listens nor gossips.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use libp2p::core::transport::Boxed;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::swarm::{DialError, SwarmEvent};
use libp2p::{Multiaddr, Transport};
use umbra_ledger::{PublicKey, SigningKey, Team};
use umbra_store::Replica;

use crate::streams::{Linked, Streams};
use crate::transport::{self, Io, Relayed};
use crate::upgrade::Gate;
use crate::{Credential, Link, MeshError, Refusal, relay};

/// Makes attested connections to a team's nodes.
#[derive(Clone)]
pub struct Client {
    key: SigningKey,
    credential: Credential,
    replica: Arc<Replica>,
}

impl Client {
    /// A client that judges nodes by `replica`, and by what they can show that it lacks.
    pub fn new(key: SigningKey, credential: Credential, replica: Arc<Replica>) -> Self {
        Self { key, credential, replica }
    }

    /// Connects to the node at `address`, and verifies it. With the link comes the team by which
    /// it was judged, which has no profiles or secrets if the replica was behind.
    pub async fn connect(&self, address: &Multiaddr) -> Result<(Link, Arc<Team>), MeshError> {
        let may_need_tls =
            address.iter().any(|part| matches!(part, Protocol::Tls | Protocol::Wss(_)));
        self.dial(transport::direct(may_need_tls), address).await
    }

    /// Connects to the node that has `key`, by way of the node at the end of `link` and any others.
    pub async fn connect_through(&self, link: &Link, key: &PublicKey) -> Result<Link, MeshError> {
        let mut stream =
            Some(relay::open(std::slice::from_ref(link), self.key.public(), *key).await?);
        let once =
            move |_| std::future::ready(stream.take().ok_or(Refusal::Unknown.into())).boxed();
        let address = transport::relayed_address()
            .with(Protocol::P2p(crate::peer_id(key).ok_or(Refusal::Unknown)?));
        Ok(self.dial(Relayed::new(once, None).boxed(), &address).await?.0)
    }

    async fn dial(
        &self,
        carrier: Boxed<Box<dyn Io>>,
        address: &Multiaddr,
    ) -> Result<(Link, Arc<Team>), MeshError> {
        let gate = Gate::new(&self.key, self.credential.clone(), self.replica.clone(), None);
        // A device serves nothing, so a stream that a node opens is dropped.
        let streams = Streams::new(gate.clone(), Arc::new(|_, _| {}));
        let mut swarm = gate.swarm(carrier, Behaviour { streams, ping: Default::default() })?;
        let unreachable =
            |error: DialError| MeshError::Unreachable(format!("{address}: {}", cause(&error)));
        let dial = DialOpts::unknown_peer_id().address(address.clone()).allocate_new_port();
        swarm.dial(dial.build()).map_err(unreachable)?;
        let link = loop {
            match swarm.select_next_some().await {
                SwarmEvent::Behaviour(BehaviourEvent::Streams(Linked(_, link))) => break link,
                SwarmEvent::OutgoingConnectionError { error, .. } => {
                    return Err(gate
                        .last_dial
                        .lock()
                        .take()
                        .and_then(Result::err)
                        .unwrap_or(unreachable(error)));
                }
                _ => {}
            }
        };
        let team = gate.last_dial.lock().take().ok_or(Refusal::Unknown)??;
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

    /// Keeps a link that lasts attested. Resolves with the reason why it may no longer be used.
    pub async fn guard(&self, link: &Link) -> MeshError {
        crate::vigil::keep(link.clone(), self.replica.clone(), self.key.public()).await
    }
}

#[derive(libp2p::swarm::NetworkBehaviour)]
struct Behaviour {
    streams: Streams,
    ping: libp2p::ping::Behaviour,
}

/// The innermost cause, which libp2p wraps in many layers that say nothing.
pub(crate) fn cause(error: &DialError) -> String {
    let mut error: &dyn std::error::Error = match error {
        DialError::Transport(attempts) => match attempts.first() {
            Some((_, libp2p::TransportError::Other(error))) => error,
            _ => return "the address is not one such as /ip4/HOST/tcp/PORT or /dns/NAME/tcp/443/tls/ws".into(),
        },
        other => other,
    };
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
