//! Opening one connection to an origin, directly or through an upstream proxy.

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
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use umbra_rules::{Endpoint, Scheme};

use super::tls::{Io, handshake};
use super::upstream::Upstream;
use crate::failure::Failure;

/// Applies once to TCP together with a proxy's tunnel, and once to the TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The delay before the next address is tried in parallel, as in Happy Eyeballs (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Opens connections for one route. hyper's pool clones it, so the settings are shared.
#[derive(Clone)]
pub(super) struct Connector(pub(super) Arc<Destination>);

pub(super) struct Destination {
    pub(super) endpoint: Endpoint,
    /// The addresses that were checked. No others are dialled.
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) upstream: Option<Upstream>,
    pub(super) tls: Arc<ClientConfig>,
    pub(super) carries_secret: bool,
}

impl Connector {
    /// Whether this connector dials exactly these addresses, in any order.
    pub(super) fn dials(&self, addresses: &[SocketAddr]) -> bool {
        self.0.addresses.len() == addresses.len()
            && addresses.iter().all(|it| self.0.addresses.contains(it))
    }

    /// The `Proxy-Authorization` for each request, if an upstream proxy relays them as plain HTTP.
    pub(super) fn relay_credentials(&self) -> Option<&HeaderValue> {
        self.relay()?.credentials.as_ref()
    }

    fn relay(&self) -> Option<&Upstream> {
        self.0.upstream.as_ref().filter(|upstream| upstream.tunnel_to.is_none())
    }

    pub(super) async fn connect_tcp(&self) -> Result<Box<dyn Io>, Failure> {
        match &self.0.upstream {
            Some(upstream) => with_timeout(upstream.connect()).await,
            None => with_timeout(dial(&self.0.addresses)).await,
        }
    }

    async fn connect(self) -> Result<Established, Failure> {
        let Destination { endpoint, tls, carries_secret, .. } = &*self.0;
        let io = self.connect_tcp().await?;
        if endpoint.scheme != Scheme::Https {
            let relayed = self.relay().is_some();
            return Ok(Established { io: TokioIo::new(io), http2: false, relayed });
        }
        let stream = async {
            handshake(tls, endpoint, io).await.map_err(|error| tls_failure(&error, *carries_secret))
        };
        let stream = with_timeout(stream).await?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Established { io: TokioIo::new(Box::new(stream)), http2, relayed: false })
    }
}

async fn with_timeout<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(CONNECT_TIMEOUT, work).await.map_err(|_| {
        Failure::timeout("connection_timeout", "the origin did not answer within 30 s")
    })?
}

async fn dial(addresses: &[SocketAddr]) -> Result<Box<dyn Io>, Failure> {
    let attempt = async |address: SocketAddr, delay: Duration| {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true).map(|()| tcp)
    };
    let mut attempts = FuturesUnordered::new();
    for (index, address) in addresses.iter().enumerate() {
        attempts.push(attempt(*address, ATTEMPT_DELAY * index as u32));
    }
    let mut cause = io::ErrorKind::AddrNotAvailable;
    while let Some(outcome) = attempts.next().await {
        match outcome {
            // Without a buffer, rustls would read only 4 KiB at a time.
            Ok(tcp) => return Ok(Box::new(tokio::io::BufReader::with_capacity(64 << 10, tcp))),
            Err(error) => cause = error.kind(),
        }
    }
    let kind = match cause {
        io::ErrorKind::ConnectionRefused => "connection_refused",
        _ => "destination_unavailable",
    };
    Err(Failure::bad_gateway(kind, format!("the origin cannot be reached: {cause}")))
}

fn tls_failure(error: &io::Error, carries_secret: bool) -> Failure {
    let Some(rustls::Error::InvalidCertificate(why)) =
        error.get_ref().and_then(|inner| inner.downcast_ref())
    else {
        let cause = format!("TLS with the origin failed: {error}");
        return Failure::bad_gateway("tls_protocol_error", cause);
    };
    let fix = match carries_secret {
        true => {
            "A secret is sent only to an origin that is certified by the CA from `umbra secret set --ca`, or without one by the public roots"
        }
        false => "A private CA can be given under private_hosts in a profile",
    };
    let cause = format!("the origin's certificate does not verify ({why}). {fix}");
    Failure::bad_gateway("tls_certificate_error", cause)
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
            // Many servers end a body by closing TCP without a TLS `close_notify`. hyper still
            // detects truncation if the body has a length or is chunked.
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

    use super::super::tls::Roots;
    use super::*;
    use crate::trust::Trust;

    #[tokio::test]
    async fn the_address_that_was_checked_is_dialled_whatever_the_name_resolves_to_next() {
        let [checked, rebound] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let authority = format!("localhost:{}", rebound.local_addr().unwrap().port());
        let endpoint = Endpoint::from_authority(Scheme::Http, &authority).unwrap();
        let tls = Roots::new(Vec::new()).client_config(&Trust::PublicOr(None), true).unwrap();
        let addresses = vec![checked.local_addr().unwrap()];
        let to = Destination { endpoint, addresses, upstream: None, tls, carries_secret: false };

        let _connection = Connector(Arc::new(to)).connect().await.unwrap();
        checked.accept().unwrap();
        rebound.set_nonblocking(true).unwrap();
        assert_eq!(rebound.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
