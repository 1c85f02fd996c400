//! The libp2p behaviour that turns each connection into a [`Link`].
//!
//! Streams pass directly between a connection's task and their users, bypassing the swarm's event
//! loop, and any number may be opening at once.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use libp2p::core::transport::PortUse;
use libp2p::core::upgrade::ReadyUpgrade;
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::swarm::handler::ConnectionEvent;
use libp2p::swarm::{
    ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm,
    NetworkBehaviour, SubstreamProtocol, ToSwarm,
};
use libp2p::{PeerId, StreamProtocol};
use tokio::sync::mpsc;

use crate::link::{Io, StreamRequest};
use crate::transport::carrier::is_relayed;
use crate::transport::upgrade::Upgrade;
use crate::{Admitted, Link, Refusal};

const PROTOCOL: StreamProtocol = StreamProtocol::new("/umbra/stream/1");
/// These are not left to libp2p's `connection_limits`, which remembers every peer that it has ever seen.
const MAX_INBOUND_CONNECTIONS: usize = 4096;
const MAX_CONNECTIONS_PER_PEER: usize = 256;

/// Receives each stream that a peer opens. It must not block.
pub type Accept = Arc<dyn Fn(Arc<Admitted>, Box<dyn Io>) + Send + Sync>;

/// A connection has been established.
#[derive(Debug)]
pub(crate) struct Linked(pub(crate) ConnectionId, pub(crate) Link);

pub(crate) struct Streams {
    upgrade: Arc<Upgrade>,
    accept: Accept,
    /// Connections that another behaviour may yet deny.
    tentative: Vec<Linked>,
    established: VecDeque<Linked>,
    inbound: usize,
    per_peer: HashMap<PeerId, usize>,
}

impl Streams {
    pub(crate) fn new(upgrade: Arc<Upgrade>, accept: Accept) -> Self {
        Self {
            upgrade,
            accept,
            tentative: Vec::new(),
            established: VecDeque::new(),
            inbound: 0,
            per_peer: HashMap::new(),
        }
    }

    fn handler(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        if self.per_peer.get(&peer) >= Some(&MAX_CONNECTIONS_PER_PEER) {
            return Err(ConnectionDenied::new("the peer has too many connections"));
        }
        let passed = self.upgrade.passed(&peer);
        let peer = passed.ok_or_else(|| ConnectionDenied::new(Refusal::Unknown))?.peer;
        let (link, requested) = Link::new(peer.clone(), is_relayed(address));
        self.tentative.push(Linked(connection, link));
        Ok(Handler { peer, requested, is_held: true, accept: self.accept.clone() })
    }
}

impl NetworkBehaviour for Streams {
    type ConnectionHandler = Handler;
    type ToSwarm = Linked;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        address: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        if self.inbound >= MAX_INBOUND_CONNECTIONS {
            return Err(ConnectionDenied::new("the node has too many connections"));
        }
        self.handler(connection, peer, address)
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        self.handler(connection, peer, address)
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        match event {
            FromSwarm::ConnectionEstablished(event) => {
                self.inbound += usize::from(event.endpoint.is_listener());
                self.per_peer.insert(event.peer_id, event.other_established + 1);
                let linked =
                    self.tentative.drain(..).find(|Linked(id, _)| *id == event.connection_id);
                self.established.extend(linked);
            }
            FromSwarm::ConnectionClosed(event) => {
                self.inbound -= usize::from(event.endpoint.is_listener());
                match event.remaining_established {
                    0 => self.per_peer.remove(&event.peer_id),
                    remaining => self.per_peer.insert(event.peer_id, remaining),
                };
            }
            _ => {}
        }
    }

    fn on_connection_handler_event(&mut self, _: PeerId, _: ConnectionId, event: Infallible) {
        match event {}
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Linked, Infallible>> {
        self.established
            .pop_front()
            .map_or(Poll::Pending, |linked| Poll::Ready(ToSwarm::GenerateEvent(linked)))
    }
}

pub(crate) struct Handler {
    peer: Arc<Admitted>,
    requested: mpsc::Receiver<StreamRequest>,
    /// Whether anyone still holds the link.
    is_held: bool,
    accept: Accept,
}

impl ConnectionHandler for Handler {
    type FromBehaviour = Infallible;
    type ToBehaviour = Infallible;
    type InboundProtocol = ReadyUpgrade<StreamProtocol>;
    type OutboundProtocol = ReadyUpgrade<StreamProtocol>;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = StreamRequest;

    fn listen_protocol(&self) -> SubstreamProtocol<Self::InboundProtocol> {
        SubstreamProtocol::new(ReadyUpgrade::new(PROTOCOL), ())
    }

    fn connection_keep_alive(&self) -> bool {
        self.is_held
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<ConnectionHandlerEvent<Self::OutboundProtocol, StreamRequest, Infallible>> {
        match std::task::ready!(self.requested.poll_recv(cx)) {
            Some(opening) => Poll::Ready(ConnectionHandlerEvent::OutboundSubstreamRequest {
                protocol: SubstreamProtocol::new(ReadyUpgrade::new(PROTOCOL), opening),
            }),
            None => {
                self.is_held = false;
                Poll::Pending
            }
        }
    }

    fn on_behaviour_event(&mut self, event: Infallible) {
        match event {}
    }

    fn on_connection_event(
        &mut self,
        event: ConnectionEvent<
            '_,
            Self::InboundProtocol,
            Self::OutboundProtocol,
            (),
            StreamRequest,
        >,
    ) {
        // Sending fails if the requester of a stream has stopped waiting, which is harmless.
        match event {
            ConnectionEvent::FullyNegotiatedInbound(opened) => {
                (self.accept)(self.peer.clone(), Box::new(opened.protocol));
            }
            ConnectionEvent::FullyNegotiatedOutbound(opened) => {
                drop(opened.info.send(Ok(Box::new(opened.protocol))))
            }
            ConnectionEvent::DialUpgradeError(failed) => {
                drop(failed.info.send(Err(failed.error.to_string())))
            }
            _ => {}
        }
    }
}
