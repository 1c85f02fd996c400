//! Decides whether a peer may use a connection. `handshake.rs` has the exchange.

pub(crate) mod admission;
pub(crate) mod handshake;
pub(crate) mod handshaker;
pub(crate) mod identity;
pub(crate) mod messages;
