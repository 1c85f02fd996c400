//! Attested libp2p connections between a team's devices and nodes, and the protocols on them.
//!
//! Attestation is the transport's security upgrade, so no protocol can run on a connection that has
//! not passed it. This crate serves the ledger, the audit log and relays, and passes other requests
//! to its caller. It may not touch a sandbox, a secret's value or the system clock.
//!
//! Each module imports only those above it:
//!
//! | Module | Job |
//! |---|---|
//! | [`wire`] | Frames and messages |
//! | `attested` | The handshake, and the rules for admitting a peer |
//! | `link`, `requests` | An attested connection, and the typed requests on it |
//! | `transport` | TCP, WebSockets, TLS and yamux, assembled for libp2p |
//! | `protocols` | Sync, audit logs, relays, re-attestation, hosts and unlocking |
//! | `client`, `node` | A device's end ([`Client`]) and a node's end ([`Mesh`]) |

mod attested;
mod client;
#[cfg(fuzzing)]
pub mod fuzz;
mod link;
mod node;
mod protocols;
mod requests;
#[cfg(test)]
mod tests;
mod transport;
pub mod wire;

pub use attested::admission::{Admitted, Credential, Peer, Refusal};
pub use client::Client;
pub use libp2p::Multiaddr;
pub use link::{Link, Stream};
#[doc(hidden)]
pub use node::network;
pub use node::{Incoming, Mesh, NodeConfig};
pub use protocols::sync::Synced;
pub use protocols::{hosts, unlock};
pub use requests::{Call, Responder, TypedStream};
pub use transport::address::Address;
use umbra_ledger::{Hash, LedgerError, PublicKey};
use umbra_store::StoreError;

/// Why a connection or a request failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum MeshError {
    #[error("the peer is not admitted: {0}")]
    NotAdmitted(#[from] Refusal),
    #[error("the peer's earlier quote no longer passes")]
    Resumption,
    #[error("the peer refused: {0}")]
    Forbidden(String),
    #[error("the peer failed: {0}")]
    Failed(String),
    #[error("the peer has too many quotes to make; try again in a moment")]
    Busy,
    #[error(
        "the ledger is too large to send until it has a checkpoint; the admins should run `umbra sync`"
    )]
    LedgerTooLarge,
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
    /// Whether one side deliberately refused the other, as opposed to a failure.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::NotAdmitted(_) | Self::Forbidden(_))
    }

    /// The peer's base, if it was refused because this side has records that void it.
    pub fn void_checkpoint(&self) -> Option<Hash> {
        match self {
            Self::Store(StoreError::Ledger(LedgerError::VoidCheckpoint(base))) => Some(*base),
            _ => None,
        }
    }

    /// Whether either side has too many quotes to make.
    fn is_busy(&self) -> bool {
        matches!(self, Self::Busy | Self::Quote(umbra_attest::QuoteError::Busy))
    }
}

/// Runs `work`, which may block on the disk, while the runtime's other threads take over this
/// thread's tasks. The simulator's runtime has one thread, where `block_in_place` would panic.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}

/// The libp2p peer id of `key`.
pub fn peer_id(key: &PublicKey) -> Option<libp2p::PeerId> {
    let key = libp2p::identity::ed25519::PublicKey::try_from_bytes(&key.0).ok()?;
    Some(libp2p::identity::PublicKey::from(key).to_peer_id())
}

/// The key of `peer`. An Ed25519 peer id contains the key itself, not a hash of it.
fn key_of(peer: &libp2p::PeerId) -> Option<PublicKey> {
    let key = libp2p::identity::PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
    Some(PublicKey(key.try_into_ed25519().ok()?.to_bytes()))
}

/// Removes the peer id from `address`, so that a dial accepts whichever node listens there now.
pub fn without_peer_id(address: Multiaddr) -> Multiaddr {
    address.iter().filter(|part| !matches!(part, libp2p::multiaddr::Protocol::P2p(_))).collect()
}
