//! A node's end of the mesh.

mod dialer;
mod guests;
mod neighbours;
mod reactor;
mod serve;
mod swarm;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use libp2p::Multiaddr;
use reactor::Reactor;
pub use serve::Incoming;
use serve::Server;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use umbra_attest::Model;
use umbra_ledger::{PublicKey, SigningKey, Team};
use umbra_store::{AuditLog, Replica};

use crate::network::{Gate, Network, Port};
use crate::{Credential, Link, MeshError, handover};

/// How many relayed streams may wait to become connections.
const MAX_RELAYED: usize = 256;
/// How long a node that is ending tries to hand over its log. A provider waits longer before it kills.
const HANDOVER: Duration = Duration::from_secs(10);

/// What a node joins the mesh with.
pub struct NodeConfig {
    /// Its key.
    pub key: SigningKey,
    /// Its enrolment and its source of quotes.
    pub credential: Credential,
    /// Its replica.
    pub replica: Arc<Replica>,
    /// Its audit log.
    pub log: Arc<AuditLog>,
    /// Where it listens.
    pub listen: Vec<Multiaddr>,
    /// Where it looks for the team while it has no link to a node.
    pub seeds: Vec<Multiaddr>,
}

/// A handle to a running node's part in the mesh. The node leaves when the last one is dropped.
#[derive(Debug, Clone)]
pub struct Mesh {
    key: PublicKey,
    is_dialing: watch::Receiver<bool>,
    links: watch::Receiver<Vec<Link>>,
    addresses: watch::Receiver<Vec<Multiaddr>>,
    dismissed: watch::Receiver<bool>,
    missed: watch::Receiver<BTreeSet<Model>>,
}

impl Mesh {
    /// Starts listening and dialling. `serve` is given each request that is not about the ledger,
    /// and must not block.
    pub async fn start(
        config: NodeConfig,
        serve: impl Fn(Incoming) + Send + Sync + 'static,
    ) -> Result<Self, MeshError> {
        let key = config.key.clone();
        let listen = config.listen.clone();
        Self::start_on(config, serve, |port| swarm::Swarm::listen(&key, listen, port)).await
    }

    /// The same on any network.
    #[doc(hidden)]
    pub async fn start_on<N: Network>(
        NodeConfig { key, credential, replica, log, seeds, .. }: NodeConfig,
        serve: impl Fn(Incoming) + Send + Sync + 'static,
        network: impl FnOnce(Port) -> Result<N, MeshError>,
    ) -> Result<Self, MeshError> {
        log.record_start();
        let gate = Gate::new(key.public(), credential, replica.clone(), Some(log.clone()));
        let (nodes, links) = watch::channel(Vec::new());
        let (arrived, relayed) = mpsc::channel(MAX_RELAYED);
        let accept = serve::acceptor(Arc::new(Server {
            gate: gate.clone(),
            replica: replica.clone(),
            log: log.clone(),
            links: links.clone(),
            arrived,
            hand_on: Box::new(serve),
            redeeming: Default::default(),
            syncing: Default::default(),
        }));
        let network = network(Port { gate: gate.clone(), accept, links: links.clone(), relayed })?;
        let reactor = Reactor::new(network, (gate.clone(), log), seeds, nodes);
        let mut mesh = Self {
            key: key.public(),
            is_dialing: reactor.is_dialing.subscribe(),
            links,
            addresses: reactor.addresses.subscribe(),
            dismissed: gate.identity.dismissed.subscribe(),
            missed: gate.identity.missed.subscribe(),
        };
        tokio::spawn(async move {
            let witnessing = std::pin::pin!(guests::witness_joins(&replica, &key));
            futures::future::select(std::pin::pin!(reactor.run()), witnessing).await;
        });
        let listening = timeout(Duration::from_secs(10), mesh.addresses.changed()).await;
        listening
            .map_err(|_| std::io::Error::other("no address to listen on came up"))?
            .map_err(std::io::Error::other)?;
        Ok(mesh)
    }

    /// Logs that the node is ending, and gives its chains to another node. Says whether one has them.
    pub async fn hand_over_log(&self, team: Option<&Team>, log: &AuditLog) -> bool {
        log.record_stop();
        let Some(team) = team else { return false };
        let is_dialing = self.is_dialing.clone();
        let handover = handover::hand_over(team, log, &self.key, self.links(), is_dialing);
        timeout(HANDOVER, handover).await.unwrap_or(false)
    }

    /// The links to other nodes.
    pub fn links(&self) -> watch::Receiver<Vec<Link>> {
        self.links.clone()
    }

    /// Resolves once a peer has shown that the team has no more place for this node.
    pub async fn dismissed(&self) {
        let _ = self.dismissed.clone().wait_for(|dismissed| *dismissed).await;
    }

    /// Whether that has happened.
    pub fn is_dismissed(&self) -> bool {
        *self.dismissed.borrow()
    }

    /// The models of known peers that were refused for want of current collateral.
    pub fn missed_models(&self) -> watch::Receiver<BTreeSet<Model>> {
        self.missed.clone()
    }

    /// Where the node listens.
    pub fn addresses(&self) -> watch::Receiver<Vec<Multiaddr>> {
        self.addresses.clone()
    }
}
