//! What a node needs of a network. `node::swarm` gives it by libp2p, and the simulator in memory.
//!
//! All of this may change in any release.

use std::sync::Arc;

use libp2p::Multiaddr;
use tokio::sync::{mpsc, watch};
use umbra_ledger::{Hash, PublicKey};

pub use crate::gate::Gate;
pub use crate::handshake::{Channel, Side};
pub use crate::link::Opening;
pub use crate::streams::Accept;
pub use crate::transport::Io;
pub use crate::upgrade::HANDSHAKE_TIMEOUT;
use crate::{Link, MeshError, Stream};

/// Makes attested links, notices those that have gone silent, and gossips among nodes.
pub trait Network: Send + 'static {
    /// Tries for a link. [`Event::Dialled`] follows.
    fn dial(&mut self, way: Way);
    /// Closes the link with this id.
    fn close(&mut self, link: u64);
    /// Starts news on its way round.
    fn announce(&mut self, heads: Vec<u8>);
    /// Lets news that was heard go on.
    fn pass_on(&mut self, news: HeadAnnouncement);
    /// Waits for something to happen. Nothing is lost if the wait is given up.
    fn next(&mut self) -> impl Future<Output = Event> + Send;
}

/// What a network is given of its node.
pub struct Port {
    /// Every connection must pass this.
    pub gate: Arc<Gate>,
    /// Takes the streams that peers open.
    pub accept: Accept,
    /// The links to nodes, through which others can be reached.
    pub links: watch::Receiver<Vec<Link>>,
    /// The streams that other nodes have relayed to this one.
    pub relayed: mpsc::Receiver<Stream>,
}

/// One way to get a link.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Way {
    /// To a node at its addresses.
    Direct(PublicKey, Vec<Multiaddr>),
    /// To a node through others.
    Relayed(PublicKey),
    /// To whichever node listens there now.
    Anyone(Multiaddr),
}

/// That some node has other heads.
#[derive(Debug, Clone, Copy)]
pub struct HeadAnnouncement {
    /// The hash of the heads, as they were announced.
    pub id: Hash,
    /// The neighbour that it came from.
    pub source: PublicKey,
}

/// What happens on a network.
#[derive(Debug)]
pub enum Event {
    /// The node listens here now.
    Listening(Vec<Multiaddr>),
    /// A connection, made by either side, has passed the handshake.
    Linked(Link),
    /// A dial has ended, after its link or with this failure.
    Dialled(Way, Option<MeshError>),
    /// The link with this id has closed.
    Closed(u64),
    /// News has come for the first time.
    Heard(HeadAnnouncement),
    /// A neighbour has joined gossip.
    Subscribed(PublicKey),
}

impl HeadAnnouncement {
    /// News is named by its content, so the same heads go round only once.
    pub fn id_of(heads: &[u8]) -> Hash {
        Hash::of(umbra_ledger::Domain::Body, heads)
    }
}
