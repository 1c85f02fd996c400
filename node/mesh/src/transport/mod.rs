//! Builds a libp2p connection: a carrier, TLS, the handshake and yamux. `upgrade.rs` joins them.

pub(crate) mod address;
pub(crate) mod carrier;
pub(crate) mod muxer;
pub(crate) mod nodes_only;
pub(crate) mod pending;
pub(crate) mod streams;
pub(crate) mod tls;
pub(crate) mod upgrade;
