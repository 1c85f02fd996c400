//! The address of a machine that is dialled without libp2p.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;
use tokio::net::TcpStream;

/// A host's address. The host's nodes listen at the same name, on higher ports.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    machine: Multiaddr,
    name: String,
    /// The interface to listen on in order to be reachable at this address.
    pub interface: IpAddr,
    /// The host's own port.
    pub port: u16,
}

impl Address {
    pub(crate) async fn connect(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect((self.name.as_str(), self.port)).await
    }

    /// The address at which the host reaches one of its own ports.
    pub fn loopback(&self, port: u16) -> SocketAddr {
        let ip = match self.interface {
            ip if ip.is_loopback() => ip,
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        SocketAddr::new(ip, port)
    }

    /// The multiaddr of another port on the host.
    pub fn with_port(&self, port: u16) -> Multiaddr {
        self.machine.clone().with(Protocol::Tcp(port))
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "give an address such as /ip4/192.0.2.7/tcp/4000 or /dns/build.example.com/tcp/4000";
        let whole: Multiaddr = text.trim().parse().map_err(|_| FORM)?;
        let [machine, Protocol::Tcp(port @ 1..)] = &whole.iter().collect::<Vec<_>>()[..] else {
            return Err(FORM);
        };
        let any4 = IpAddr::from(Ipv4Addr::UNSPECIFIED);
        let any6 = IpAddr::from(Ipv6Addr::UNSPECIFIED);
        // A cloud machine's public address is often on none of its interfaces, so listen on all.
        let of_ip = |ip: IpAddr, any| (ip.to_string(), if ip.is_loopback() { ip } else { any });
        let (name, interface) = match machine {
            Protocol::Ip4(ip) if !ip.is_unspecified() => of_ip((*ip).into(), any4),
            Protocol::Ip6(ip) if !ip.is_unspecified() => of_ip((*ip).into(), any6),
            Protocol::Dns(name) | Protocol::Dns4(name) => (name.to_string(), any4),
            Protocol::Dns6(name) => (name.to_string(), any6),
            _ => return Err(FORM),
        };
        Ok(Self { machine: machine.clone().into(), name, interface, port: *port })
    }
}
