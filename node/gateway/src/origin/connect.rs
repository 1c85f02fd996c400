//! Opening one connection to an origin, directly or through a company proxy.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use http::{HeaderValue, Uri};
use hyper::rt::ReadBufCursor;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use umbra_rules::{Endpoint, Scheme};

use super::upstream::Upstream;
use crate::failure::Failure;

/// For TCP, a proxy's tunnel and TLS together.
const CONNECT: Duration = Duration::from_secs(30);
/// How long an address gets before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(250);

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Clone)]
pub(super) struct Connector(Arc<Plan>);

struct Plan {
    endpoint: Endpoint,
    addresses: Vec<SocketAddr>,
    upstream: Option<Upstream>,
    tls: Arc<ClientConfig>,
    carries_secret: bool,
}

impl Connector {
    pub(super) fn new(
        endpoint: Endpoint,
        addresses: Vec<SocketAddr>,
        upstream: Option<Upstream>,
        tls: Arc<ClientConfig>,
        carries_secret: bool,
    ) -> Self {
        Self(Arc::new(Plan { endpoint, addresses, upstream, tls, carries_secret }))
    }

    /// Whether it dials just these addresses, in whatever order.
    pub(super) fn dials(&self, addresses: &[SocketAddr]) -> bool {
        self.0.addresses.len() == addresses.len()
            && addresses.iter().all(|it| self.0.addresses.contains(it))
    }

    /// What a proxy that relays plain requests wants to see on each.
    pub(super) fn relay_credentials(&self) -> Option<&HeaderValue> {
        self.relay()?.credentials.as_ref()
    }

    fn relay(&self) -> Option<&Upstream> {
        self.0.upstream.as_ref().filter(|upstream| upstream.tunnel_to.is_none())
    }

    pub(super) async fn reach(&self) -> Result<Box<dyn Io>, Failure> {
        match &self.0.upstream {
            Some(upstream) => in_time(upstream.reach()).await,
            None => in_time(dial(&self.0.addresses)).await,
        }
    }

    async fn connect(self) -> Result<Established, Failure> {
        let Plan { endpoint, tls, carries_secret, .. } = &*self.0;
        let io = self.reach().await?;
        if endpoint.scheme != Scheme::Https {
            return Ok(Established {
                io: TokioIo::new(io),
                http2: false,
                relayed: self.relay().is_some(),
            });
        }
        let secured = async {
            secure(tls, endpoint, io).await.map_err(|error| tls_failure(&error, *carries_secret))
        };
        let secured = in_time(secured).await?;
        let http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Established { io: TokioIo::new(Box::new(secured)), http2, relayed: false })
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(CONNECT, work).await.map_err(|_| {
        Failure::timeout("connection_timeout", "the origin did not answer within 30 s")
    })?
}

async fn dial(addresses: &[SocketAddr]) -> Result<Box<dyn Io>, Failure> {
    let attempt = async |(address, turn): (SocketAddr, u32)| {
        if turn > 0 {
            sleep(STAGGER * turn).await;
        }
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true).map(|()| tcp)
    };
    let mut attempts = FuturesUnordered::new();
    for (turn, address) in addresses.iter().enumerate() {
        attempts.push(attempt((*address, turn as u32)));
    }
    let mut cause = io::ErrorKind::AddrNotAvailable;
    while let Some(outcome) = attempts.next().await {
        match outcome {
            // rustls by itself asks for 4 KiB at a time.
            Ok(tcp) => return Ok(Box::new(tokio::io::BufReader::with_capacity(64 << 10, tcp))),
            Err(error) => cause = error.kind(),
        }
    }
    let kind = if cause == io::ErrorKind::ConnectionRefused {
        "connection_refused"
    } else {
        "destination_unavailable"
    };
    Err(Failure::bad_gateway(kind, format!("the origin cannot be reached: {cause}")))
}

pub(super) async fn secure(
    tls: &Arc<ClientConfig>,
    endpoint: &Endpoint,
    io: Box<dyn Io>,
) -> io::Result<TlsStream<Box<dyn Io>>> {
    let name = ServerName::try_from(endpoint.host.bare()).map_err(io::Error::other)?;
    TlsConnector::from(tls.clone()).connect(name, io).await
}

fn tls_failure(error: &io::Error, carries_secret: bool) -> Failure {
    let Some(rustls::Error::InvalidCertificate(why)) =
        error.get_ref().and_then(|inner| inner.downcast_ref())
    else {
        return Failure::bad_gateway(
            "tls_protocol_error",
            format!("TLS with the origin failed: {error}"),
        );
    };
    let mend = match carries_secret {
        true => {
            "A secret goes only to an origin that the public roots or its own `umbra secret set --ca` vouch for"
        }
        false => "A private CA can be given under private_hosts in a profile",
    };
    Failure::bad_gateway(
        "tls_certificate_error",
        format!("the origin's certificate does not verify ({why}). {mend}"),
    )
}

impl tower_service::Service<Uri> for Connector {
    type Response = Established;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Established, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}

pub(super) struct Established {
    io: TokioIo<Box<dyn Io>>,
    http2: bool,
    relayed: bool,
}

impl Connection for Established {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.relayed);
        if self.http2 { connected.negotiated_h2() } else { connected }
    }
}

impl hyper::rt::Read for Established {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.io).poll_read(cx, buf) {
            // Many servers end a body by closing TCP without closing TLS. Where a body has a
            // length or chunks, hyper still notices that it is cut short.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            other => other,
        }
    }
}

impl hyper::rt::Write for Established {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::super::trust::{Roots, Trust};
    use super::*;

    #[tokio::test]
    async fn the_address_that_was_checked_is_dialled_whatever_the_name_resolves_to_next() {
        let [checked, rebound] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let authority = format!("localhost:{}", rebound.local_addr().unwrap().port());
        let endpoint = Endpoint::from_authority(Scheme::Http, &authority).unwrap();
        let tls = Roots::of_system().client(&Trust::PublicOr(None), true).unwrap();
        let connector =
            Connector::new(endpoint, vec![checked.local_addr().unwrap()], None, tls, false);

        let _connection = connector.connect().await.unwrap();
        checked.accept().unwrap();
        rebound.set_nonblocking(true).unwrap();
        assert_eq!(rebound.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
