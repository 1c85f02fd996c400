//! The interface between a node and its network. `swarm.rs` implements it with libp2p, and the
//! simulator implements it in memory.
//!
//! This module is not a stable API.

use std::sync::Arc;

use libp2p::Multiaddr;
use tokio::sync::{mpsc, watch};
use umbra_ledger::{Hash, PublicKey};

pub use crate::attested::handshake::{Channel, Side};
pub use crate::attested::handshaker::Handshaker;
pub use crate::link::{Io, StreamRequest};
pub use crate::transport::streams::Accept;
pub use crate::transport::upgrade::HANDSHAKE_TIMEOUT;
use crate::{Link, MeshError, Stream};

/// Makes attested links, closes silent ones, and gossips among nodes.
pub trait Network: Send + 'static {
    /// Starts a dial. [`Event::Dialled`] reports its outcome.
    fn dial(&mut self, target: DialTarget);
    /// Closes the link with this id.
    fn close(&mut self, link: u64);
    /// Publishes a head announcement.
    fn announce(&mut self, heads: Vec<u8>);
    /// Forwards a received announcement to other neighbours.
    fn forward(&mut self, announcement: HeadAnnouncement);
    /// Waits for the next event. The future is cancel-safe.
    fn next(&mut self) -> impl Future<Output = Event> + Send;
}

/// The parts of a node that its network uses.
pub struct NodeHandles {
    /// Every connection must pass this handshake.
    pub handshaker: Arc<Handshaker>,
    /// Receives the streams that peers open.
    pub accept: Accept,
    /// The links to nodes, which can relay to other nodes.
    pub links: watch::Receiver<Vec<Link>>,
    /// The streams that other nodes have relayed to this one.
    pub relayed: mpsc::Receiver<Stream>,
}

/// What to dial.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum DialTarget {
    /// A node, at its own addresses.
    Direct(PublicKey, Vec<Multiaddr>),
    /// A node, relayed by other nodes.
    Relayed(PublicKey),
    /// Whichever node listens at this address.
    AnyNode(Multiaddr),
}

/// A gossip message that a node's heads have changed.
#[derive(Debug, Clone, Copy)]
pub struct HeadAnnouncement {
    /// The hash of the heads, as they were announced.
    pub id: Hash,
    /// The neighbour that delivered the announcement.
    pub source: PublicKey,
}

/// What happens on a network.
#[derive(Debug)]
pub enum Event {
    /// The node's listening addresses have changed to these.
    Listening(Vec<Multiaddr>),
    /// A connection, made by either side, has passed the handshake.
    Linked(Link),
    /// A dial has failed with this error, or has succeeded and its link has been reported.
    Dialled(DialTarget, Option<MeshError>),
    /// The link with this id has closed.
    Closed(u64),
    /// An announcement has arrived for the first time.
    Announced(HeadAnnouncement),
    /// A neighbour has joined gossip.
    Subscribed(PublicKey),
}

impl HeadAnnouncement {
    /// An announcement's id is the hash of its content, so the same heads are gossiped only once.
    pub fn id_of(heads: &[u8]) -> Hash {
        Hash::of(umbra_ledger::Domain::Body, heads)
    }
}
