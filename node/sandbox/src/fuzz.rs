//! What the fuzzers need of this crate's insides.

use std::net::Ipv4Addr;

use tokio::net::TcpStream;
use umbra_rules::{Endpoint, Host};

/// A sandbox's DNS.
#[derive(Debug, Default)]
pub struct Names(crate::dns::Names);

impl Names {
    /// The response to a datagram, if it is a query.
    pub fn answer(&self, datagram: &[u8]) -> Option<Vec<u8>> {
        self.0.answer(datagram)
    }

    /// The host that a sandbox means by `address`.
    pub fn host(&self, address: Ipv4Addr) -> Option<Host> {
        self.0.host(address)
    }
}

/// Reads a `CONNECT` request as the forwarder does.
pub async fn connect_target(client: &mut TcpStream) -> Option<Endpoint> {
    crate::forwarder::connect_target(client).await.ok()?
}
