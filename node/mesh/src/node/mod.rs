//! A node's end of the mesh.

mod dialer;
mod joins;
mod neighbours;
pub mod network;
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

use self::network::{Handshaker, Network, NodeHandles};
use crate::protocols::handover;
use crate::{Credential, Link, MeshError};

/// How many relayed streams may wait to become connections.
const MAX_RELAYED: usize = 256;
/// How long a node tries to hand over its log. Providers wait longer than this before they kill it.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_SYNCS_TIMEOUT: Duration = Duration::from_millis(500);

/// What a node needs to join the mesh.
pub struct NodeConfig {
    /// The node's key.
    pub key: SigningKey,
    /// The node's enrolment and its source of quotes.
    pub credential: Credential,
    /// The node's replica of the ledger.
    pub replica: Arc<Replica>,
    /// The node's audit log.
    pub log: Arc<AuditLog>,
    /// The addresses to listen on.
    pub listen: Vec<Multiaddr>,
    /// The addresses to dial while the node has no link to another node.
    pub seeds: Vec<Multiaddr>,
}

/// A handle to a running node's end of the mesh, which stops when the last handle is dropped.
#[derive(Debug, Clone)]
pub struct Mesh {
    key: PublicKey,
    is_dialing: watch::Receiver<bool>,
    links: watch::Receiver<Vec<Link>>,
    addresses: watch::Receiver<Vec<Multiaddr>>,
    cvm_gone: watch::Receiver<bool>,
    missed_models: watch::Receiver<BTreeSet<Model>>,
    has_devices: watch::Receiver<bool>,
    served_syncs: watch::Sender<()>,
}

impl Mesh {
    /// Starts listening and dialling. `serve` receives each request that the mesh does not serve
    /// itself, and must not block.
    pub async fn start(
        config: NodeConfig,
        serve: impl Fn(Incoming) + Send + Sync + 'static,
    ) -> Result<Self, MeshError> {
        let key = config.key.clone();
        let listen = config.listen.clone();
        Self::start_on(config, serve, |port| swarm::Swarm::listen(&key, listen, port)).await
    }

    /// Like [`Mesh::start`], on any [`Network`].
    #[doc(hidden)]
    pub async fn start_on<N: Network>(
        NodeConfig { key, credential, replica, log, seeds, .. }: NodeConfig,
        serve: impl Fn(Incoming) + Send + Sync + 'static,
        network: impl FnOnce(NodeHandles) -> Result<N, MeshError>,
    ) -> Result<Self, MeshError> {
        log.record_start();
        let handshaker =
            Handshaker::new(key.public(), credential, replica.clone(), Some(log.clone()));
        let (nodes, links) = watch::channel(Vec::new());
        let (arrived, relayed) = mpsc::channel(MAX_RELAYED);
        let served_syncs = watch::Sender::default();
        let accept = serve::acceptor(Arc::new(Server {
            served_syncs: served_syncs.clone(),
            handshaker: handshaker.clone(),
            replica: replica.clone(),
            log: log.clone(),
            links: links.clone(),
            arrived,
            serve_other: Box::new(serve),
            redeeming: Default::default(),
            syncing: Default::default(),
        }));
        let network = network(NodeHandles {
            handshaker: handshaker.clone(),
            accept,
            links: links.clone(),
            relayed,
        })?;
        let reactor = Reactor::new(network, handshaker.clone(), log, seeds, nodes);
        let mut mesh = Self {
            key: key.public(),
            is_dialing: reactor.is_dialing.subscribe(),
            links,
            addresses: reactor.addresses.subscribe(),
            cvm_gone: handshaker.identity.cvm_gone.subscribe(),
            missed_models: handshaker.identity.missed_models.subscribe(),
            has_devices: reactor.has_devices.subscribe(),
            served_syncs,
        };
        tokio::spawn(async move {
            let witnessing = std::pin::pin!(joins::witness_joins(&replica, &key));
            futures::future::select(std::pin::pin!(reactor.run()), witnessing).await;
        });
        let listening = timeout(Duration::from_secs(10), mesh.addresses.changed()).await;
        listening
            .map_err(|_| std::io::Error::other("no address to listen on came up"))?
            .map_err(std::io::Error::other)?;
        Ok(mesh)
    }

    /// Lets the record that terminates this node spread before the node stops. Waits, for half a
    /// second at most, until its sender has been acknowledged, every linked node has the record,
    /// and every device has finished its requests and disconnected.
    pub async fn finish_syncs(&self, replica: &Replica) {
        let finish = async {
            self.served_syncs.closed().await;
            let links = self.links.borrow().clone();
            futures::future::join_all(Vec::from_iter(links.iter().map(|it| it.sync(replica))))
                .await;
            let _ = self.has_devices.clone().wait_for(|has_devices| !has_devices).await;
        };
        let _ = timeout(LAST_SYNCS_TIMEOUT, finish).await;
    }

    /// Logs the node's stop, and gives its chains to another node. Returns whether one stored them.
    pub async fn hand_over_log(&self, team: Option<&Team>, log: &AuditLog) -> bool {
        log.record_stop();
        let Some(team) = team else { return false };
        let is_dialing = self.is_dialing.clone();
        let handover = handover::hand_over(team, log, &self.key, self.links(), is_dialing);
        timeout(HANDOVER_TIMEOUT, handover).await.unwrap_or(false)
    }

    /// The links to other nodes.
    pub fn links(&self) -> watch::Receiver<Vec<Link>> {
        self.links.clone()
    }

    /// Resolves once a peer has shown, in a handshake, that this node's CVM is gone.
    pub async fn cvm_gone(&self) {
        let _ = self.cvm_gone.clone().wait_for(|cvm_gone| *cvm_gone).await;
    }

    /// Whether a device is connected.
    pub fn has_devices(&self) -> bool {
        *self.has_devices.borrow()
    }

    /// Whether [`Mesh::cvm_gone`] has resolved.
    pub fn is_cvm_gone(&self) -> bool {
        *self.cvm_gone.borrow()
    }

    /// The platform models of known peers that were refused because current collateral was missing.
    pub fn missed_models(&self) -> watch::Receiver<BTreeSet<Model>> {
        self.missed_models.clone()
    }

    /// Where the node listens.
    pub fn addresses(&self) -> watch::Receiver<Vec<Multiaddr>> {
        self.addresses.clone()
    }
}
