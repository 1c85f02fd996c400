//! The forwarder accepts the sandbox's connections, terminates TLS, and passes them to a gateway.
//!
//! It enforces no policy. It only guesses each connection's endpoint and protocol. A wrong guess is
//! safe, because the gateway checks the endpoint that it is told and connects to nothing else.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Response, StatusCode, header};
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::net::{RecvFlags, recv};
use time::OffsetDateTime;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use umbra_rules::{Endpoint, Host, Policy, Scheme};
use umbra_store::Clock;

use crate::SandboxError;
use crate::ca::CertificateAuthority;
use crate::container::Sandbox;
use crate::copy::{self, read_ahead};
use crate::dns::FakeDns;
use crate::failure::Context;

const MAX_CONNECTIONS: usize = 10_000;
const MAX_CONNECT_HEAD: usize = 16 << 10;
/// How long an HTTP client may take to send its first bytes, or to finish its TLS handshake.
const HTTP_TIMEOUT: Duration = Duration::from_secs(60);
/// Any other client that is silent for this long is assumed to wait for the server to speak first.
const SNIFF_TIMEOUT: Duration = Duration::from_millis(500);
const TLS_HANDSHAKE: u8 = 0x16;

/// Connects the forwarder to a gateway.
pub trait Egress: Send + Sync + 'static {
    /// A stream to a gateway.
    type Stream: AsyncRead + AsyncWrite + Send + Unpin;

    /// This node's copy of the policy, which is used only to guess a connection's protocol.
    fn policy(&self) -> Arc<Policy>;

    /// Opens a stream for a connection to `endpoint`. `None` is for plain HTTP, where each request
    /// names its host. The error says why no gateway can be reached.
    fn open(
        &self,
        endpoint: Option<Endpoint>,
    ) -> impl Future<Output = Result<Self::Stream, String>> + Send;
}

/// Serves the sandbox's DNS, forwarder and proxy ports until the returned tasks are dropped.
pub async fn forward(
    sandbox: &Sandbox,
    ca: Arc<CertificateAuthority>,
    egress: Arc<impl Egress>,
    clock: Clock,
) -> Result<JoinSet<()>, SandboxError> {
    let sockets = sandbox.listen().await?;
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let forwarder = Arc::new(Forwarder { dns: FakeDns::default(), ca, egress, clock, slots });
    let mut tasks = JoinSet::new();
    let dns = UdpSocket::from_std(sockets.dns).context("listen inside the sandbox")?;
    tasks.spawn(forwarder.clone().serve_dns(dns));
    for (listener, is_proxy) in [(sockets.forwarder, false), (sockets.proxy, true)] {
        let listener = TcpListener::from_std(listener).context("listen inside the sandbox")?;
        tasks.spawn(forwarder.clone().accept(listener, is_proxy));
    }
    Ok(tasks)
}

struct Forwarder<E> {
    dns: FakeDns,
    ca: Arc<CertificateAuthority>,
    egress: Arc<E>,
    clock: Clock,
    slots: Arc<Semaphore>,
}

impl<E: Egress> Forwarder<E> {
    async fn serve_dns(self: Arc<Self>, socket: UdpSocket) {
        let mut datagram = [0; 1500];
        loop {
            if let Ok((length, client)) = socket.recv_from(&mut datagram).await
                && let Some(response) = self.dns.respond(&datagram[..length])
            {
                let _ = socket.send_to(&response, client).await;
            }
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, is_proxy: bool) {
        while let Ok(slot) = self.slots.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                // The node has probably run out of file descriptors. Wait for some to be closed.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let forwarder = self.clone();
            tokio::spawn(async move {
                let _ = client.set_nodelay(true);
                let served = if is_proxy {
                    forwarder.proxied(client).await
                } else {
                    forwarder.redirected(client).await
                };
                if let Err(error) = served {
                    tracing::debug!("a connection from the sandbox failed: {error}");
                }
                drop(slot);
            });
        }
    }

    /// Serves a connection that nftables has redirected from a fake or a literal address.
    async fn redirected(&self, client: TcpStream) -> io::Result<()> {
        let original = rustix::net::sockopt::ip_original_dst(&client)?;
        self.detect_and_forward(client, self.dns.host(*original.ip()), original.port()).await
    }

    /// Serves a connection to the HTTP proxy port.
    async fn proxied(&self, mut client: TcpStream) -> io::Result<()> {
        if !timeout(HTTP_TIMEOUT, starts_with_connect(&client)).await?? {
            return self.to_gateway(client, None).await;
        }
        match timeout(HTTP_TIMEOUT, connect_target(&mut client)).await?? {
            Some(Endpoint { host, port, .. }) => {
                client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
                self.detect_and_forward(client, Some(host), port).await
            }
            None => {
                let refusal = b"HTTP/1.1 400 CONNECT needs HOST:PORT\r\nContent-Length: 0\r\n\r\n";
                client.write_all(refusal).await
            }
        }
    }

    /// Detects the client's protocol, terminates TLS if it is used, and forwards the connection.
    async fn detect_and_forward(
        &self,
        client: TcpStream,
        host: Option<Host>,
        port: u16,
    ) -> io::Result<()> {
        let policy = self.egress.policy();
        let expects = |scheme| host.as_ref().is_some_and(|host| policy.expects(scheme, host, port));
        let is_web = expects(Scheme::Https) || expects(Scheme::Http);
        let scheme = match expects(Scheme::Tcp) && !is_web {
            true => Scheme::Tcp,
            false => {
                let expects_http = (is_web || [80, 443].contains(&port)) && !expects(Scheme::Tcp);
                sniff(&client, if expects_http { HTTP_TIMEOUT } else { SNIFF_TIMEOUT }).await?
            }
        };
        if scheme != Scheme::Https {
            return self.to_gateway(client, host.map(|host| Endpoint { scheme, host, port })).await;
        }
        let handshake = async {
            let hello = LazyConfigAcceptor::new(Default::default(), read_ahead(client)).await?;
            let server_name = hello.client_hello().server_name().and_then(|name| name.parse().ok());
            let host =
                server_name.or(host).ok_or_else(|| io::Error::other("the client names no host"))?;
            let now = OffsetDateTime::UNIX_EPOCH + Duration::from_millis(self.clock.now());
            let config = self.ca.tls_config(&host, now)?;
            io::Result::Ok((hello.into_stream(config).await?, host))
        };
        let (mut client, host) = timeout(HTTP_TIMEOUT, handshake).await??;
        // A client may also wait for the server to speak first inside TLS, as in IMAP.
        let is_server_first =
            !is_web && port != 443 && timeout(SNIFF_TIMEOUT, client.fill_buf()).await.is_err();
        let scheme = if is_server_first && !policy.expects(Scheme::Tcp, &host, port) {
            Scheme::Tcp
        } else {
            scheme
        };
        self.to_gateway(client, Some(Endpoint { scheme, host, port })).await
    }

    async fn to_gateway(
        &self,
        client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        endpoint: Option<Endpoint>,
    ) -> io::Result<()> {
        let is_tunnel = endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme == Scheme::Tcp);
        match self.egress.open(endpoint).await {
            Ok(gateway) => copy::bidirectional(client, gateway).await,
            Err(why) if is_tunnel => Err(io::Error::other(why)),
            Err(why) => timeout(HTTP_TIMEOUT, respond_unavailable(client, why)).await?,
        }
    }
}

/// Whether the client's first bytes are `CONNECT `. The bytes are left in the socket.
async fn starts_with_connect(client: &TcpStream) -> io::Result<bool> {
    const CONNECT: &[u8; 8] = b"CONNECT ";
    let mut start = [0; CONNECT.len()];
    loop {
        let is_open = !client.ready(Interest::READABLE).await?.is_read_closed();
        // `WouldBlock` clears the readiness, so the next round waits for more bytes.
        let peek = || match recv(client, &mut start, RecvFlags::PEEK)?.0 {
            seen @ 1..8 if is_open && CONNECT.starts_with(&start[..seen]) => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            _ => Ok(&start == CONNECT),
        };
        match client.try_io(Interest::READABLE, peek) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

/// Guesses the protocol from the client's first bytes. A client that stays silent is plain TCP.
async fn sniff(client: &TcpStream, limit: Duration) -> io::Result<Scheme> {
    let mut start = [0; 24];
    let Ok(seen) = timeout(limit, client.peek(&mut start)).await else { return Ok(Scheme::Tcp) };
    let start = &start[..seen?];
    let method = start.split(|byte| *byte == b' ').next().unwrap_or_default();
    match start.first() {
        None => Err(io::ErrorKind::UnexpectedEof.into()),
        Some(&TLS_HANDSHAKE) => Ok(Scheme::Https),
        Some(_) if method.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte)) => {
            Ok(Scheme::Http)
        }
        Some(_) => Ok(Scheme::Tcp),
    }
}

/// Reads a `CONNECT` request and returns its target. Bytes after the request stay in the socket.
pub(crate) async fn connect_target(client: &mut TcpStream) -> io::Result<Option<Endpoint>> {
    let mut head = Vec::new();
    let mut ahead = [0; 1024];
    while head.len() < MAX_CONNECT_HEAD {
        let before = head.len();
        let seen = client.peek(&mut ahead).await?;
        head.extend_from_slice(&ahead[..seen]);
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&head) {
            Ok(httparse::Status::Complete(length)) => {
                client.read_exact(&mut ahead[..length - before]).await?;
                let parse = |target| Endpoint::from_authority(Scheme::Tcp, target).ok();
                return Ok(request.path.and_then(parse));
            }
            Ok(httparse::Status::Partial) if seen > 0 => {
                client.read_exact(&mut ahead[..seen]).await?
            }
            _ => break,
        };
    }
    Ok(None)
}

/// Responds to one request with a 503 that says why no gateway can be reached.
async fn respond_unavailable(
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    why: String,
) -> io::Result<()> {
    let text = format!(
        "Umbra cannot send this request: {why}, and without a gateway the sandbox is closed.\n\
         A person can see why, outside the sandbox, with `umbra cvm list`, and start one with `umbra up`.\n"
    );
    let requested = Arc::new(tokio::sync::Notify::new());
    let service = hyper::service::service_fn(|_| {
        requested.notify_one();
        let response = Response::builder()
            .status(StatusCode::SERVICE_UNAVAILABLE)
            .header("proxy-status", "umbra; error=destination_unavailable")
            .header(header::CONTENT_TYPE, "text/plain; charset=utf-8");
        std::future::ready(response.body(Full::new(bytes::Bytes::from(text.clone()))))
    });
    let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    let mut connection = std::pin::pin!(server.serve_connection(TokioIo::new(client), service));
    tokio::select! {
        ended = connection.as_mut() => return ended.map_err(io::Error::other),
        () = requested.notified() => {}
    }
    // Close the connection, so that the client's next request tries for a gateway again.
    connection.as_mut().graceful_shutdown();
    connection.await.map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_partial_connect_waits_for_more_bytes_or_the_end_of_the_stream() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (rest, expected) in [("ECT a.test:1", true), ("X", false), ("", false)] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (server, _) = listener.accept().await.unwrap();
            client.write_all(b"CONN").await.unwrap();
            let mut verdict = std::pin::pin!(starts_with_connect(&server));
            assert!(timeout(Duration::from_millis(10), &mut verdict).await.is_err());
            client.write_all(rest.as_bytes()).await.unwrap();
            drop(client);
            assert_eq!(verdict.await.unwrap(), expected);
        }
    }
}
