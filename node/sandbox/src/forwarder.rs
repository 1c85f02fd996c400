//! Taking the sandbox's connections, removing their TLS, and passing them to a gateway.
//!
//! It decides nothing. Whatever it makes of a connection, the gateway judges what it is told and
//! connects only to that.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Response, StatusCode, header};
use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use umbra_rules::{Endpoint, Host, Policy, Scheme};

use crate::carry::{self, ReadAhead};
use crate::dns::Names;
use crate::{Authority, Doing, Sandbox, SandboxError};

const MAX_CONNECTIONS: usize = 10_000;
const MAX_CONNECT_HEAD: usize = 16 << 10;
/// How long a client that should speak HTTP may take to begin, and to finish its TLS handshake.
const GREETING: Duration = Duration::from_secs(60);
/// How long any other client may be silent before it is taken to be waiting for the server.
const SILENCE: Duration = Duration::from_millis(500);
const TLS_HANDSHAKE: u8 = 0x16;

/// The way out of a sandbox.
pub trait Egress: Send + Sync + 'static {
    /// A stream to a gateway.
    type Stream: AsyncRead + AsyncWrite + Send + Unpin;

    /// The policy as this node knows it, from which to guess what a connection will speak.
    fn policy(&self) -> Arc<Policy>;

    /// Opens a stream for a connection to `endpoint`, or for plain HTTP that names its own hosts.
    /// The error says why no gateway can be reached.
    fn open(
        &self,
        endpoint: Option<Endpoint>,
    ) -> impl Future<Output = Result<Self::Stream, String>> + Send;
}

/// Listens inside the sandbox, and serves it until the result is dropped.
pub async fn forward(
    sandbox: &Sandbox,
    authority: Arc<Authority>,
    egress: Arc<impl Egress>,
) -> Result<JoinSet<()>, SandboxError> {
    let sockets = sandbox.listen().await?;
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let forwarder = Arc::new(Forwarder { names: Names::default(), authority, egress, slots });
    let mut tasks = JoinSet::new();
    let dns = UdpSocket::from_std(sockets.dns).doing("listen inside the sandbox")?;
    tasks.spawn(forwarder.clone().resolve(dns));
    for (listener, is_proxy) in [(sockets.forwarder, false), (sockets.proxy, true)] {
        let listener = TcpListener::from_std(listener).doing("listen inside the sandbox")?;
        tasks.spawn(forwarder.clone().accept(listener, is_proxy));
    }
    Ok(tasks)
}

struct Forwarder<E> {
    names: Names,
    authority: Arc<Authority>,
    egress: Arc<E>,
    slots: Arc<Semaphore>,
}

impl<E: Egress> Forwarder<E> {
    async fn resolve(self: Arc<Self>, socket: UdpSocket) {
        let mut datagram = [0; 1500];
        loop {
            if let Ok((length, client)) = socket.recv_from(&mut datagram).await
                && let Some(response) = self.names.answer(&datagram[..length])
            {
                let _ = socket.send_to(&response, client).await;
            }
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, is_proxy: bool) {
        while let Ok(slot) = self.slots.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                // Out of descriptors, most likely. Some will be freed.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let forwarder = self.clone();
            tokio::spawn(async move {
                let _ = client.set_nodelay(true);
                let served = if is_proxy {
                    forwarder.proxied(client).await
                } else {
                    forwarder.caught(client).await
                };
                if let Err(error) = served {
                    tracing::debug!("a sandbox's connection ended badly: {error}");
                }
                drop(slot);
            });
        }
    }

    /// A connection that was meant for a made-up address.
    async fn caught(&self, client: TcpStream) -> io::Result<()> {
        let meant = rustix::net::sockopt::ip_original_dst(&client)?;
        self.carry(client, self.names.host(*meant.ip()), meant.port()).await
    }

    /// A connection to the explicit proxy port.
    async fn proxied(&self, mut client: TcpStream) -> io::Result<()> {
        let mut start = [0; 8];
        let connects = async {
            loop {
                match client.peek(&mut start).await? {
                    seen @ 1..8 if b"CONNECT ".starts_with(&start[..seen]) => {
                        sleep(Duration::from_millis(5)).await
                    }
                    _ => return io::Result::Ok(&start == b"CONNECT "),
                }
            }
        };
        if !timeout(GREETING, connects).await?? {
            return self.pass(client, None).await;
        }
        match timeout(GREETING, connect_target(&mut client)).await?? {
            Some(Endpoint { host, port, .. }) => {
                client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
                self.carry(client, Some(host), port).await
            }
            None => {
                client
                    .write_all(b"HTTP/1.1 400 CONNECT needs HOST:PORT\r\nContent-Length: 0\r\n\r\n")
                    .await
            }
        }
    }

    async fn carry(&self, client: TcpStream, host: Option<Host>, port: u16) -> io::Result<()> {
        let policy = self.egress.policy();
        let expects = |scheme| host.as_ref().is_some_and(|host| policy.expects(scheme, host, port));
        let web = expects(Scheme::Https) || expects(Scheme::Http);
        let scheme = match expects(Scheme::Tcp) && !web {
            true => Scheme::Tcp,
            false => {
                let patient = (web || [80, 443].contains(&port)) && !expects(Scheme::Tcp);
                sniff(&client, if patient { GREETING } else { SILENCE }).await?
            }
        };
        if scheme != Scheme::Https {
            return self.pass(client, host.map(|host| Endpoint { scheme, host, port })).await;
        }
        let handshake = async {
            let hello = LazyConfigAcceptor::new(Default::default(), ReadAhead::new(client)).await?;
            let named = hello.client_hello().server_name().and_then(|name| name.parse().ok());
            let host =
                named.or(host).ok_or_else(|| io::Error::other("the client names no host"))?;
            let config = self.authority.server_for(&host, time::OffsetDateTime::now_utc())?;
            io::Result::Ok((hello.into_stream(config).await?, host))
        };
        let (mut client, host) = timeout(GREETING, handshake).await??;
        // Under TLS too, as for IMAP, the client may be waiting for the server.
        let waits = !web && port != 443 && timeout(SILENCE, client.fill_buf()).await.is_err();
        let scheme =
            if waits && !policy.expects(Scheme::Tcp, &host, port) { Scheme::Tcp } else { scheme };
        self.pass(client, Some(Endpoint { scheme, host, port })).await
    }

    async fn pass(
        &self,
        client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        endpoint: Option<Endpoint>,
    ) -> io::Result<()> {
        let tunnel = endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme == Scheme::Tcp);
        match self.egress.open(endpoint).await {
            Ok(gateway) => carry::both_ways(client, gateway).await,
            Err(why) if tunnel => Err(io::Error::other(why)),
            Err(why) => timeout(GREETING, closed(client, why)).await?,
        }
    }
}

/// What a client's first bytes say that it speaks.
async fn sniff(client: &TcpStream, patience: Duration) -> io::Result<Scheme> {
    let mut start = [0; 24];
    let Ok(seen) = timeout(patience, client.peek(&mut start)).await else { return Ok(Scheme::Tcp) };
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

/// Reads a `CONNECT` request to its last byte and no further.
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
                return Ok(request
                    .path
                    .and_then(|target| Endpoint::from_authority(Scheme::Tcp, target).ok()));
            }
            Ok(httparse::Status::Partial) if seen > 0 => {
                client.read_exact(&mut ahead[..seen]).await?
            }
            _ => break,
        };
    }
    Ok(None)
}

/// Answers one request with the reason why there is no way out.
async fn closed(
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    why: String,
) -> io::Result<()> {
    let text = format!(
        "Umbra cannot send this request: {why}, and without a gateway the sandbox is closed.\n\
         A person can see why, outside the sandbox, with `umbra cvm list`, and start one with `umbra up`.\n"
    );
    let asked = Arc::new(tokio::sync::Notify::new());
    let answer = hyper::service::service_fn(|_| {
        asked.notify_one();
        let mut response = Response::new(Full::new(bytes::Bytes::from(text.clone())));
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        let headers = response.headers_mut();
        headers.insert(
            "proxy-status",
            header::HeaderValue::from_static("umbra; error=destination_unavailable"),
        );
        headers.insert(
            header::CONTENT_TYPE,
            header::HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        async { Ok::<_, Infallible>(response) }
    });
    let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    let mut connection = std::pin::pin!(server.serve_connection(TokioIo::new(client), answer));
    tokio::select! {
        ended = connection.as_mut() => return ended.map_err(io::Error::other),
        () = asked.notified() => {}
    }
    // The client's next request gets a new connection, which may find a gateway.
    connection.as_mut().graceful_shutdown();
    connection.await.map_err(io::Error::other)
}
