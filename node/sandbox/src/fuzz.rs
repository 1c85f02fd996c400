//! The private parts of this crate that the fuzzers call.

use std::net::Ipv4Addr;

use tokio::net::TcpStream;
use umbra_rules::{Endpoint, Host};

/// A sandbox's DNS.
#[derive(Debug, Default)]
pub struct Names(crate::dns::FakeDns);

impl Names {
    /// The response to a datagram, if it is a query.
    pub fn answer(&self, datagram: &[u8]) -> Option<Vec<u8>> {
        self.0.respond(datagram)
    }

    /// The name behind a fake address, or any other address as it is.
    pub fn host(&self, address: Ipv4Addr) -> Option<Host> {
        self.0.host(address)
    }
}

/// Reads a `CONNECT` request as the forwarder does.
pub async fn connect_target(client: &mut TcpStream) -> Option<Endpoint> {
    crate::forwarder::connect_target(client).await.ok()?
}
