//! Attested libp2p connections, and the gossip and sync that run on them.
//!
//! Attestation is the transport's security upgrade, so no protocol can run on a connection that
//! has not passed it. The handshake and sync are state machines without I/O; `gate` and `sync`
//! drive them over sockets. This crate serves the ledger, the audit log and relays; other requests
//! are handed on.

mod address;
mod admission;
mod audit;
mod client;
#[cfg(fuzzing)]
pub mod fuzz;
mod gate;
mod handover;
mod handshake;
pub mod hosts;
mod link;
mod lobby;
mod muxer;
#[doc(hidden)]
pub mod network;
mod node;
mod nodes_only;
mod relay;
mod requests;
mod streams;
mod sync;
#[cfg(test)]
mod tests;
mod tls;
mod transport;
pub mod unlock;
mod upgrade;
mod vigil;
pub mod wire;

pub use address::Address;
pub use admission::{Admitted, Credential, Peer, Refusal};
pub use client::Client;
pub use libp2p::Multiaddr;
pub use link::{Link, Stream};
pub use node::{Incoming, Mesh, NodeConfig};
pub use sync::Synced;
use umbra_ledger::PublicKey;
use umbra_store::StoreError;

/// Why a connection or a request failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum MeshError {
    #[error("the peer is not admitted: {0}")]
    NotAdmitted(#[from] Refusal),
    #[error("the peer refused: {0}")]
    Forbidden(String),
    #[error("the peer failed: {0}")]
    Failed(String),
    #[error("the peer has too many quotes to make; try again in a moment")]
    Busy,
    #[error("the peer broke the protocol: {0}")]
    Protocol(String),
    #[error("no answer: {0}")]
    Unreachable(String),
    #[error(
        "cannot listen on {0}: {1}. An address has the form /ip4/HOST/tcp/PORT, /ip6/HOST/tcp/PORT or either with /ws"
    )]
    Listen(Multiaddr, String),
    #[error("the connection broke: {0}")]
    Io(#[from] std::io::Error),
    #[error("cannot get a quote: {0}")]
    Quote(#[from] umbra_attest::QuoteError),
    #[error(transparent)]
    Collateral(#[from] umbra_attest::CollateralError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl MeshError {
    /// Whether one side judged the other and said no, as opposed to something having gone wrong.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::NotAdmitted(_) | Self::Forbidden(_))
    }

    /// Whether either side has too many quotes to make.
    fn is_busy(&self) -> bool {
        matches!(self, Self::Busy | Self::Quote(umbra_attest::QuoteError::Busy))
    }
}

/// Does work that may wait for the disk, while any other threads of the runtime take over its tasks.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}

/// The libp2p peer id that goes with a key.
pub fn peer_id(key: &PublicKey) -> Option<libp2p::PeerId> {
    let key = libp2p::identity::ed25519::PublicKey::try_from_bytes(&key.0).ok()?;
    Some(libp2p::identity::PublicKey::from(key).to_peer_id())
}

/// The key that goes with a peer id, which for Ed25519 is the key unhashed.
fn key_of(peer: &libp2p::PeerId) -> Option<PublicKey> {
    let key = libp2p::identity::PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
    Some(PublicKey(key.try_into_ed25519().ok()?.to_bytes()))
}

/// `address`, for whichever node listens there now.
pub fn without_peer_id(address: Multiaddr) -> Multiaddr {
    address.iter().filter(|part| !matches!(part, libp2p::multiaddr::Protocol::P2p(_))).collect()
}
