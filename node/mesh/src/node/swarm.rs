//! The libp2p implementation of [`Network`].

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use libp2p::gossipsub::{self, IdentTopic, MessageAcceptance, MessageId};
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::{ConnectionId, NetworkBehaviour, SwarmEvent};
use libp2p::{Multiaddr, Transport, ping};
use umbra_ledger::SigningKey;

use crate::network::{DialTarget, Event, HeadAnnouncement, Network, NodeHandles};
use crate::protocols::relay;
use crate::transport::carrier::{self, Relayed};
use crate::transport::nodes_only::NodesOnly;
use crate::transport::streams::{Linked, Streams};
use crate::transport::upgrade::{self, Upgrade};
use crate::{MeshError, Refusal, key_of, peer_id};

const TOPIC: &str = "umbra/1/heads";
/// A link is closed after two pings in a row have gone unanswered.
const PING: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Swarm {
    swarm: libp2p::Swarm<Behaviour>,
    dials: HashMap<ConnectionId, DialTarget>,
    links: HashMap<ConnectionId, LinkInfo>,
    events: VecDeque<Event>,
}

struct LinkInfo {
    id: u64,
    is_to_node: bool,
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    streams: Streams,
    gossip: NodesOnly<gossipsub::Behaviour>,
    ping: ping::Behaviour,
}

impl Swarm {
    pub(super) fn listen(
        key: &SigningKey,
        addresses: Vec<Multiaddr>,
        port: NodeHandles,
    ) -> Result<Self, MeshError> {
        let NodeHandles { handshaker, accept, links, relayed } = port;
        let own = key.public();
        let open = move |peer| {
            let links = links.borrow().clone();
            async move { relay::open(&links, own, key_of(&peer).ok_or(Refusal::Unknown)?).await }
                .boxed()
        };
        let carrier = Relayed::new(open, Some(relayed)).or_transport(carrier::direct(true));
        let upgrade = Upgrade::new(key, handshaker)?;
        let behaviour = Behaviour {
            streams: Streams::new(upgrade.clone(), accept),
            gossip: NodesOnly::new(upgrade.clone(), gossip()),
            ping: ping::Behaviour::new(
                ping::Config::new().with_interval(PING).with_timeout(PING_TIMEOUT),
            ),
        };
        let mut swarm = upgrade.swarm(carrier.map(|io, _| io.into_inner()).boxed(), behaviour);
        for address in addresses {
            let listening = swarm.listen_on(address.clone());
            listening.map_err(|error| MeshError::Listen(address, upgrade::root_cause(&error)))?;
        }
        Ok(Self { swarm, dials: HashMap::new(), links: HashMap::new(), events: VecDeque::new() })
    }

    fn gossip(&mut self) -> &mut gossipsub::Behaviour {
        &mut self.swarm.behaviour_mut().gossip.inner
    }

    fn finish_dial(&mut self, connection: ConnectionId) {
        self.events.extend(self.dials.remove(&connection).map(|it| Event::Dialled(it, None)));
    }

    fn translate(&mut self, event: SwarmEvent<BehaviourEvent>) -> Option<Event> {
        use gossipsub::Event::{Message, Subscribed};
        Some(match event {
            SwarmEvent::Behaviour(BehaviourEvent::Streams(Linked(connection, link))) => {
                let is_to_node = link.peer().node().is_some();
                self.links.insert(connection, LinkInfo { id: link.id(), is_to_node });
                self.finish_dial(connection);
                Event::Linked(link)
            }
            SwarmEvent::OutgoingConnectionError { connection_id, error, .. } => {
                Event::Dialled(self.dials.remove(&connection_id)?, Some(upgrade::failure(error)))
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => {
                // A connection can close before its link has been reported.
                self.finish_dial(connection_id);
                Event::Closed(self.links.remove(&connection_id)?.id)
            }
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(Message {
                propagation_source,
                message,
                ..
            })) => Event::Announced(HeadAnnouncement {
                id: HeadAnnouncement::id_of(&message.data),
                source: key_of(&propagation_source)?,
            }),
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(Subscribed { peer_id, .. })) => {
                Event::Subscribed(key_of(&peer_id)?)
            }
            SwarmEvent::Behaviour(BehaviourEvent::Ping(ping)) if ping.result.is_err() => {
                // Keep a device's link: a sleeping laptop or a suspended command may resume.
                if self.links.get(&ping.connection).is_some_and(|it| it.is_to_node) {
                    self.swarm.close_connection(ping.connection);
                }
                return None;
            }
            SwarmEvent::NewListenAddr { .. } | SwarmEvent::ExpiredListenAddr { .. } => {
                Event::Listening(self.swarm.listeners().cloned().collect())
            }
            _ => return None,
        })
    }
}

impl Network for Swarm {
    fn dial(&mut self, target: DialTarget) {
        let dialled = options(target.clone()).ok_or(Refusal::Unknown.into()).and_then(|options| {
            let connection = options.connection_id();
            self.swarm.dial(options).map(|()| connection).map_err(upgrade::failure)
        });
        match dialled {
            Ok(connection) => drop(self.dials.insert(connection, target)),
            Err(failure) => self.events.push_back(Event::Dialled(target, Some(failure))),
        }
    }

    fn close(&mut self, link: u64) {
        if let Some((connection, _)) = self.links.iter().find(|(_, it)| it.id == link) {
            self.swarm.close_connection(*connection);
        }
    }

    fn announce(&mut self, heads: Vec<u8>) {
        // Publishing fails harmlessly if no node is subscribed, or if these heads were already
        // gossiped.
        let _ = self.gossip().publish(IdentTopic::new(TOPIC), heads);
    }

    fn forward(&mut self, HeadAnnouncement { id, source }: HeadAnnouncement) {
        if let Some(source) = peer_id(&source) {
            let id = MessageId::new(&id.0);
            self.gossip().report_message_validation_result(&id, &source, MessageAcceptance::Accept);
        }
    }

    async fn next(&mut self) -> Event {
        loop {
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            let event = self.swarm.select_next_some().await;
            if let Some(event) = self.translate(event) {
                return event;
            }
        }
    }
}

fn options(target: DialTarget) -> Option<DialOpts> {
    let (key, addresses) = match target {
        DialTarget::Direct(key, addresses) => (key, addresses),
        DialTarget::Relayed(key) => (key, vec![carrier::relayed_address()]),
        DialTarget::AnyNode(address) => {
            return Some(DialOpts::unknown_peer_id().address(address).allocate_new_port().build());
        }
    };
    let dial = DialOpts::peer_id(peer_id(&key)?).condition(PeerCondition::Always);
    Some(dial.addresses(addresses).allocate_new_port().build())
}

/// Announcements are unsigned hints, because a node verifies the records that it then fetches. A
/// node forwards an announcement only once it can serve those records.
fn gossip() -> gossipsub::Behaviour {
    let config = gossipsub::ConfigBuilder::default()
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .validate_messages()
        .message_id_fn(|message| MessageId::new(&HeadAnnouncement::id_of(&message.data).0))
        .build()
        .expect("the settings are fixed and valid");
    let mut gossip = gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, config)
        .expect("anonymous messages go with anonymous validation");
    gossip.subscribe(&IdentTopic::new(TOPIC)).expect("no filter forbids the topic");
    gossip
}
