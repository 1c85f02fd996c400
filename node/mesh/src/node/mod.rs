//! A node's end of the mesh: one task that owns the swarm, keeps links up and spreads news.

mod dialer;
mod serve;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use dialer::Dialer;
use futures::{FutureExt, StreamExt};
use libp2p::gossipsub::{self, IdentTopic, MessageAcceptance, MessageId};
use libp2p::swarm::{ConnectionId, NetworkBehaviour, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Swarm, Transport, connection_limits, ping};
pub use serve::Incoming;
use serve::Server;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use umbra_attest::Model;

use umbra_ledger::{Domain, Hash, SigningKey, cbor};
use umbra_store::{AuditLog, Replica};

use crate::nodes_only::NodesOnly;
use crate::streams::{Linked, Streams};
use crate::transport::{self, Relayed};
use crate::upgrade::Gate;
use crate::{Credential, Link, MeshError, Refusal, audit, relay, vigil};

const TOPIC: &str = "umbra/1/heads";
/// How often a link syncs when no news prompts it.
const ANTI_ENTROPY: Duration = Duration::from_secs(30);
/// A link is closed after two pings in a row have gone unanswered.
const PING: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PENDING_HANDSHAKES: u32 = 256;
const MAX_CONNECTIONS: u32 = 4096;
const MAX_CONNECTIONS_PER_PEER: u32 = 256;
/// How many announcements may wait for one link's next sync.
const MAX_NEWS: usize = 64;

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
        let NodeConfig { key, credential, replica, log, listen, seeds } = config;
        let gate = Gate::new(&key, credential, replica.clone(), Some(log.clone()));
        let ((nodes, links), own) = (watch::channel(Vec::new()), key.public());
        let (arrived, relayed) = mpsc::channel(MAX_PENDING_HANDSHAKES as usize);
        let (hand_on, redeeming) = (Box::new(serve), Default::default());
        let server = Server {
            gate: gate.clone(),
            replica: replica.clone(),
            log: log.clone(),
            links: links.clone(),
            arrived,
            hand_on,
            redeeming,
        };
        let open = move |peer| {
            let links = links.borrow().clone();
            async move { relay::open(&links, own, crate::key_of(&peer).ok_or(Refusal::Unknown)?).await }.boxed()
        };
        let carrier = Relayed::new(open, Some(relayed)).or_transport(transport::direct(true));
        let limits = connection_limits::ConnectionLimits::default()
            .with_max_pending_incoming(Some(MAX_PENDING_HANDSHAKES))
            .with_max_established_incoming(Some(MAX_CONNECTIONS))
            .with_max_established_per_peer(Some(MAX_CONNECTIONS_PER_PEER));
        let mut swarm = gate.swarm(
            carrier.map(|io, _| io.into_inner()).boxed(),
            Behaviour {
                limits: connection_limits::Behaviour::new(limits),
                streams: Streams::new(gate.clone(), serve::acceptor(Arc::new(server))),
                gossip: NodesOnly::new(gate.clone(), gossip()),
                ping: ping::Behaviour::new(
                    ping::Config::new().with_interval(PING).with_timeout(PING_TIMEOUT),
                ),
            },
        )?;
        for address in listen {
            swarm.listen_on(address.clone()).map_err(|error| {
                let cause = std::error::Error::source(&error)
                    .map_or(error.to_string(), ToString::to_string);
                MeshError::Listen(address, cause)
            })?;
        }
        let (validated, judged) = mpsc::channel(MAX_NEWS);
        let reactor = Reactor {
            swarm,
            dialer: Dialer::new(key.public(), seeds),
            replica,
            links: HashMap::new(),
            nodes,
            gate: gate.clone(),
            log,
            addresses: watch::Sender::default(),
            validated,
            tasks: JoinSet::new(),
        };
        let mut mesh = Self {
            links: reactor.nodes.subscribe(),
            addresses: reactor.addresses.subscribe(),
            dismissed: gate.identity.dismissed.subscribe(),
            missed: gate.identity.missed.subscribe(),
        };
        tokio::spawn(reactor.run(judged));
        let listening = timeout(Duration::from_secs(10), mesh.addresses.changed()).await;
        listening
            .map_err(|_| std::io::Error::other("no address to listen on came up"))?
            .map_err(std::io::Error::other)?;
        Ok(mesh)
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

#[derive(NetworkBehaviour)]
struct Behaviour {
    limits: connection_limits::Behaviour,
    streams: Streams,
    gossip: NodesOnly<gossipsub::Behaviour>,
    ping: ping::Behaviour,
}

/// Announcements are unsigned hints, named by their content: the records that they prompt a node
/// to fetch are what it checks. One is passed on only once this node can serve those records.
fn gossip() -> gossipsub::Behaviour {
    let config = gossipsub::ConfigBuilder::default()
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .validate_messages()
        .message_id_fn(|message| MessageId::new(&Hash::of(Domain::Body, &message.data).0))
        .build()
        .expect("the settings are fixed and valid");
    let mut gossip = gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, config)
        .expect("anonymous messages go with anonymous validation");
    gossip.subscribe(&IdentTopic::new(TOPIC)).expect("no filter forbids the topic");
    gossip
}

/// An announcement, and the peer that it came from.
type News = (MessageId, PeerId);
/// Makes one link sync, perhaps for an announcement that waits on it.
type Prompt = mpsc::Sender<Option<News>>;

struct Reactor {
    swarm: Swarm<Behaviour>,
    dialer: Dialer,
    replica: Arc<Replica>,
    /// Each link, and for a node's the way to make it sync.
    links: HashMap<ConnectionId, (Link, Option<Prompt>)>,
    /// The links to nodes.
    nodes: watch::Sender<Vec<Link>>,
    gate: Arc<Gate>,
    log: Arc<AuditLog>,
    addresses: watch::Sender<Vec<Multiaddr>>,
    validated: mpsc::Sender<News>,
    /// One for each link to a node. It ends with its link, or says why that must close.
    tasks: JoinSet<Option<(ConnectionId, MeshError)>>,
}

impl Reactor {
    async fn run(mut self, mut validated: mpsc::Receiver<News>) {
        let mut team = self.replica.watch();
        let mut word = self.replica.freshness().watch();
        let mut collateral = self.replica.collateral().watch();
        let mut next_dial = Instant::now();
        loop {
            tokio::select! {
                event = self.swarm.select_next_some() => if !self.on_event(event) { continue },
                Ok(()) = team.changed() => self.on_change(),
                Some((id, source)) = validated.recv() => {
                    self.gossip().report_message_validation_result(&id, &source, MessageAcceptance::Accept);
                    continue;
                }
                Ok(()) = word.changed() => self.pass_on_word(),
                Ok(()) = collateral.changed() => self.prompt_all(),
                Some(Ok(ended)) = self.tasks.join_next() => if let Some((connection, why)) = ended {
                    self.close(connection, why);
                    self.on_links_changed();
                },
                () = sleep_until(next_dial) => {}
                () = self.addresses.closed() => return,
            }
            let mut linked = HashMap::new();
            for link in self.nodes.borrow().iter() {
                *linked.entry(*link.peer().key()).or_default() |= !link.is_relayed();
            }
            let (dials, next) =
                self.dialer.poll(self.replica.team().as_deref(), &linked, Instant::now());
            next_dial = next;
            for dial in dials {
                let id = dial.connection_id();
                if let Err(error) = self.swarm.dial(dial) {
                    self.dialer.ended(id, Some(crate::client::cause(&error)), Instant::now());
                    next_dial = next_dial.min(Instant::now() + PING);
                }
            }
        }
    }

    /// Says whether the event may have changed whom to dial.
    fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) -> bool {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Streams(Linked(connection, link))) => {
                self.dialer.ended(connection, None, Instant::now());
                let (prompt, is_node) = (
                    link.peer().node().map(|_| self.tend(connection, link.clone())),
                    link.peer().node().is_some(),
                );
                if !matches!(link.peer().peer(), crate::Peer::Guest) {
                    self.gate.note(
                        link.peer(),
                        "peer.admit",
                        if is_node { "as a node" } else { "as a device" }.into(),
                    );
                }
                self.links.insert(connection, (link, prompt));
                self.on_links_changed();
                return is_node;
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => {
                self.links.remove(&connection_id);
                self.on_links_changed();
                return true;
            }
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(event)) => self.on_gossip(event),
            // A device is spared: a laptop that sleeps, or a suspended command, may yet come back.
            SwarmEvent::Behaviour(BehaviourEvent::Ping(ping))
                if ping.result.is_err()
                    && self
                        .links
                        .get(&ping.connection)
                        .is_some_and(|(link, _)| link.peer().node().is_some()) =>
            {
                self.swarm.close_connection(ping.connection);
            }
            SwarmEvent::NewListenAddr { .. } | SwarmEvent::ExpiredListenAddr { .. } => {
                self.addresses.send_replace(self.swarm.listeners().cloned().collect());
            }
            SwarmEvent::OutgoingConnectionError { connection_id, error, .. } => {
                self.dialer.ended(
                    connection_id,
                    Some(crate::client::cause(&error)),
                    Instant::now(),
                );
                return true;
            }
            _ => {}
        }
        false
    }

    fn on_gossip(&mut self, event: gossipsub::Event) {
        let (source, news) = match event {
            gossipsub::Event::Message { propagation_source: source, message_id, message } => {
                if self.replica.team().is_some_and(|team| cbor::encode(&team.heads) == message.data)
                {
                    self.gossip().report_message_validation_result(
                        &message_id,
                        &source,
                        MessageAcceptance::Accept,
                    );
                    return;
                }
                (source, Some((message_id, source)))
            }
            // What was announced before the subscription was known would be missed otherwise.
            gossipsub::Event::Subscribed { peer_id, .. } => (peer_id, None),
            _ => return,
        };
        let key = crate::key_of(&source);
        let links = self.links.values().filter(|(link, _)| Some(*link.peer().key()) == key);
        // Of several, an older one may lead to an address that the peer has left.
        if let Some((_, Some(prompt))) =
            links.max_by_key(|(link, _)| (!link.is_relayed(), link.id()))
        {
            // A full queue means that a sync is due anyway.
            let _ = prompt.try_send(news);
        }
    }

    /// Under a staleness limit, the neighbours are told at once that an admin has been heard from.
    fn pass_on_word(&self) {
        if self.replica.team().is_some_and(|team| team.staleness_limit.is_some()) {
            self.prompt_all();
        }
    }

    fn prompt_all(&self) {
        for prompt in self.links.values().filter_map(|(_, prompt)| prompt.as_ref()) {
            let _ = prompt.try_send(None);
        }
    }

    fn close(&mut self, connection: ConnectionId, why: impl std::fmt::Display) {
        if let Some((link, _)) = self.links.remove(&connection) {
            tracing::warn!("closing the connection to {:?}: {why}", link.peer().key());
            self.gate.note(link.peer(), "peer.close", why.to_string());
            self.swarm.close_connection(connection);
        }
    }

    fn on_change(&mut self) {
        if let Some(team) = self.replica.team() {
            // It fails if no node is listening, or if this is news that has gone round already.
            let _ = self.gossip().publish(IdentTopic::new(TOPIC), cbor::encode(&team.heads));
        }
        self.on_links_changed();
    }

    /// Closes the links whose peers the ledger no longer trusts, and says which nodes are left.
    fn on_links_changed(&mut self) {
        let team = self.replica.team();
        let withdrawn = self.links.iter().filter_map(|(connection, (link, _))| {
            Some((*connection, link.peer().withdrawn(team.as_ref()?)?))
        });
        for (connection, why) in withdrawn.collect::<Vec<_>>() {
            self.close(connection, why);
        }
        let nodes =
            self.links.values().map(|(link, _)| link).filter(|link| link.peer().node().is_some());
        let mut nodes: Vec<Link> = nodes.cloned().collect();
        nodes.sort_by_key(Link::id);
        self.nodes.send_if_modified(|old| {
            std::mem::replace(old, nodes).iter().map(Link::id).ne(old.iter().map(Link::id))
        });
    }

    /// Starts what runs on a link to a node for as long as that lasts.
    fn tend(&mut self, connection: ConnectionId, link: Link) -> Prompt {
        let (prompt, prompted) = mpsc::channel(MAX_NEWS);
        let (replica, log, validated, own) =
            (self.replica.clone(), self.log.clone(), self.validated.clone(), self.gate.key);
        self.tasks.spawn(async move {
tokio::select! {
                () = keep_synced(&link, &replica, prompted, validated) => None,
                () = audit::keep_copying(&link, &replica, &log, &own) => None,
                () = link.given_up() => Some((connection, MeshError::Unreachable("it is silent".into()))),
                why = vigil::keep(link.clone(), replica.clone(), own) => Some((connection, why)),
            }
});
        prompt
    }

    fn gossip(&mut self) -> &mut gossipsub::Behaviour {
        &mut self.swarm.behaviour_mut().gossip.inner
    }
}

/// Syncs with a node at once, whenever it has news, and now and then regardless.
async fn keep_synced(
    link: &Link,
    replica: &Replica,
    mut prompted: mpsc::Receiver<Option<News>>,
    validated: mpsc::Sender<News>,
) {
    let mut waiting = Vec::new();
    loop {
        let pause = match link.sync(replica).await {
            Ok(_) => {
                for news in waiting.drain(..).flatten() {
                    let _ = validated.send(news).await;
                }
                ANTI_ENTROPY
            }
            Err(error) => {
                tracing::warn!("cannot sync with {:?}: {error}", link.peer().key());
                waiting.clear();
                Duration::from_secs(2)
            }
        };
        if timeout(pause, prompted.recv_many(&mut waiting, MAX_NEWS)).await == Ok(0) {
            return;
        }
    }
}
