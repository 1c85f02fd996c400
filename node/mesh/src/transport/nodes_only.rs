//! Hides the connections of devices and joiners from a libp2p behaviour, such as gossip.

use std::collections::HashSet;
use std::sync::Arc;
use std::task::{Context, Poll};

use either::Either;
use libp2p::PeerId;
use libp2p::core::transport::PortUse;
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::swarm::{
    ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, THandler, THandlerInEvent,
    THandlerOutEvent, ToSwarm, dummy,
};

use crate::transport::upgrade::Upgrade;

pub(crate) struct NodesOnly<B> {
    pub(crate) inner: B,
    upgrade: Arc<Upgrade>,
    connections: HashSet<ConnectionId>,
}

impl<B: NetworkBehaviour> NodesOnly<B> {
    pub(crate) fn new(upgrade: Arc<Upgrade>, inner: B) -> Self {
        Self { inner, upgrade, connections: HashSet::new() }
    }

    fn handler(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        inner: impl FnOnce(&mut B) -> Result<THandler<B>, ConnectionDenied>,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        if self.upgrade.passed(&peer).is_none_or(|it| it.peer.node().is_none()) {
            return Ok(Either::Right(dummy::ConnectionHandler));
        }
        self.connections.insert(connection);
        inner(&mut self.inner).map(Either::Left)
    }
}

impl<B: NetworkBehaviour> NetworkBehaviour for NodesOnly<B> {
    type ConnectionHandler = Either<THandler<B>, dummy::ConnectionHandler>;
    type ToSwarm = B::ToSwarm;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.handler(connection, peer, |inner| {
            inner.handle_established_inbound_connection(connection, peer, local, remote)
        })
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        role: Endpoint,
        port: PortUse,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.handler(connection, peer, |inner| {
            inner.handle_established_outbound_connection(connection, peer, address, role, port)
        })
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        let concerns_inner = match event {
            FromSwarm::ConnectionEstablished(it) => self.connections.contains(&it.connection_id),
            FromSwarm::AddressChange(it) => self.connections.contains(&it.connection_id),
            FromSwarm::ConnectionClosed(it) => self.connections.remove(&it.connection_id),
            _ => true,
        };
        if concerns_inner {
            self.inner.on_swarm_event(event);
        }
    }

    fn on_connection_handler_event(
        &mut self,
        peer: PeerId,
        connection: ConnectionId,
        event: THandlerOutEvent<Self>,
    ) {
        let Either::Left(event) = event;
        self.inner.on_connection_handler_event(peer, connection, event);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<ToSwarm<B::ToSwarm, THandlerInEvent<Self>>> {
        self.inner.poll(cx).map(|action| action.map_in(Either::Left))
    }
}
