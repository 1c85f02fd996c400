//! The security upgrade: libp2p's TLS, then the handshake, and only then the multiplexer.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::io::BufReader;
use futures_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::{Boxed, DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::swarm::NetworkBehaviour;
use libp2p::{Multiaddr, PeerId, Swarm, Transport, swarm};
use multistream_select::{Version, dialer_select_proto, listener_select_proto};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::compat::FuturesAsyncReadCompatExt;
use tokio_util::io::InspectReader;
use umbra_ledger::{SigningKey, Team};

use crate::attested::handshake::{Channel, Side};
use crate::attested::handshaker::Handshaker;
use crate::link::{Io, MAX_STREAMS};
use crate::transport::muxer::Muxer;
use crate::transport::pending::{PendingHandshakes, Slot};
use crate::transport::tls;
use crate::{Admitted, MeshError, Refusal};

pub(crate) const SECURITY: &str = "/umbra/attested-tls/1";
const MULTIPLEXER: &str = "/yamux/1.0.0";
const EXPORTER_LABEL: &[u8] = b"EXPORTER-umbra-attested-tls-1";
/// The time allowed for TLS and the handshake together, which may carry a whole redacted ledger.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Without a buffer, rustls reads only 4 KiB at a time.
const READ_AHEAD: usize = 64 << 10;

type Upgrading = BoxFuture<'static, Result<(PeerId, StreamMuxerBox), MeshError>>;

/// Turns the sockets of one device or node into attested connections.
pub(crate) struct Upgrade {
    handshaker: Arc<Handshaker>,
    own: PeerId,
    client: TlsConnector,
    server: TlsAcceptor,
    /// libp2p passes only a peer id to the behaviours, which look up the rest here.
    passed: Mutex<HashMap<PeerId, Passed>>,
}

/// The outcome of a recent successful handshake.
#[derive(Clone)]
pub(crate) struct Passed {
    pub(crate) peer: Arc<Admitted>,
    /// The team that the peer was verified against, if this side dialled.
    pub(crate) team: Option<Arc<Team>>,
    at: Instant,
}

impl Upgrade {
    pub(crate) fn new(
        key: &SigningKey,
        handshaker: Arc<Handshaker>,
    ) -> Result<Arc<Self>, MeshError> {
        Ok(Arc::new(Self {
            handshaker,
            own: tls::keypair(key).public().to_peer_id(),
            client: tls::client(key)?.into(),
            server: tls::server(key)?.into(),
            passed: Mutex::default(),
        }))
    }

    pub(crate) fn passed(&self, peer: &PeerId) -> Option<Passed> {
        self.passed.lock().get(peer).cloned()
    }

    /// Builds a swarm in which every connection goes through this upgrade.
    pub(crate) fn swarm<B: NetworkBehaviour>(
        self: &Arc<Self>,
        carrier: Boxed<Box<dyn Io>>,
        behaviour: B,
    ) -> Swarm<B> {
        let config = swarm::Config::with_tokio_executor()
            .with_substream_upgrade_protocol_override(Version::V1Lazy)
            .with_max_negotiating_inbound_streams(MAX_STREAMS);
        let transport = Attesting { carrier, upgrade: self.clone(), pending: Arc::default() };
        Swarm::new(transport.boxed(), behaviour, self.own, config)
    }

    /// `slot` is `Some` for an inbound connection.
    async fn run(
        &self,
        socket: impl Future<Output = io::Result<Box<dyn Io>>>,
        slot: Option<&Slot>,
    ) -> Result<(PeerId, StreamMuxerBox), MeshError> {
        let side = if slot.is_some() { Side::Listener } else { Side::Dialer };
        let socket = BufReader::with_capacity(READ_AHEAD, socket.await?);
        let socket = negotiate(socket, side, SECURITY).await?;
        let mut stream: TlsStream<_> = match side {
            Side::Dialer => self.client.connect(tls::no_server_name(), socket).await?.into(),
            Side::Listener => self.server.accept(socket).await?.into(),
        };
        let (peer, channel) = self.channel(&stream, side).ok_or(Refusal::Unknown)?;
        let charge = |bytes: &[u8]| slot.iter().for_each(|slot| slot.charge(bytes.len()));
        let recognise = || slot.iter().for_each(|slot| slot.recognise(channel.remote));
        let mut io = InspectReader::new((&mut stream).compat(), charge);
        let (admitted, team) = self.handshaker.attest(&mut io, channel, recognise).await?;
        let muxer = Muxer::new(negotiate(stream, side, MULTIPLEXER).await?, side);
        let mut passed = self.passed.lock();
        passed.retain(|_, it| it.at.elapsed() < HANDSHAKE_TIMEOUT);
        let team = (side == Side::Dialer).then_some(team);
        passed.insert(peer, Passed { peer: Arc::new(admitted), team, at: Instant::now() });
        Ok((peer, StreamMuxerBox::new(muxer)))
    }

    fn channel<C>(&self, stream: &TlsStream<C>, side: Side) -> Option<(PeerId, Channel)> {
        let exporter = match stream {
            TlsStream::Client(tls) => {
                tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None)
            }
            TlsStream::Server(tls) => {
                tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None)
            }
        };
        let remote = tls::peer(stream.get_ref().1)?;
        let channel =
            Channel { side, exporter: exporter.ok()?, local: self.handshaker.key, remote };
        Some((crate::peer_id(&remote)?, channel))
    }
}

/// Negotiates `protocol` without an extra round trip.
pub(crate) async fn negotiate<T: Io>(
    io: T,
    side: Side,
    protocol: &'static str,
) -> io::Result<impl Io + use<T>> {
    let negotiated = match side {
        Side::Dialer => dialer_select_proto(io, [protocol], Version::V1Lazy).await,
        Side::Listener => listener_select_proto(io, [protocol]).await,
    };
    Ok(negotiated?.1)
}

/// A carrier with the upgrade on top. libp2p's own builder is not used, because it would not count
/// a peer that stalls a WebSocket's opening as a pending handshake, and would turn a typed refusal
/// into text.
struct Attesting {
    carrier: Boxed<Box<dyn Io>>,
    upgrade: Arc<Upgrade>,
    pending: Arc<PendingHandshakes>,
}

impl Attesting {
    fn upgrading(
        &self,
        socket: impl Future<Output = io::Result<Box<dyn Io>>> + Send + 'static,
        slot: Option<Slot>,
    ) -> Upgrading {
        let upgrade = self.upgrade.clone();
        let upgrading = async move {
            let evicted = futures::future::OptionFuture::from(slot.as_ref().map(Slot::evicted));
            let unreachable = |why: &str| MeshError::Unreachable(why.into());
            tokio::select! {
                biased;
                Some(()) = evicted => Err(unreachable("too many handshakes are pending")),
                outcome = timeout(HANDSHAKE_TIMEOUT, upgrade.run(socket, slot.as_ref())) => {
                    outcome.map_err(|_| unreachable("the handshake took more than 30 s"))?
                }
            }
        };
        upgrading.boxed()
    }
}

impl Transport for Attesting {
    type Output = (PeerId, StreamMuxerBox);
    type Error = MeshError;
    type ListenerUpgrade = Upgrading;
    type Dial = Upgrading;

    fn listen_on(
        &mut self,
        id: ListenerId,
        address: Multiaddr,
    ) -> Result<(), TransportError<MeshError>> {
        self.carrier.listen_on(id, address).map_err(|error| error.map(Into::into))
    }

    fn remove_listener(&mut self, id: ListenerId) -> bool {
        self.carrier.remove_listener(id)
    }

    fn dial(
        &mut self,
        address: Multiaddr,
        options: DialOpts,
    ) -> Result<Upgrading, TransportError<MeshError>> {
        let socket = self.carrier.dial(address, options).map_err(|error| error.map(Into::into))?;
        Ok(self.upgrading(socket, None))
    }

    fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<TransportEvent<Upgrading, MeshError>> {
        let event = std::task::ready!(Pin::new(&mut self.carrier).poll(cx));
        let slot = match &event {
            TransportEvent::Incoming { send_back_addr, .. } => {
                Some(self.pending.insert(send_back_addr))
            }
            _ => None,
        };
        Poll::Ready(event.map_upgrade(|socket| self.upgrading(socket, slot)).map_err(Into::into))
    }
}

/// Why a dial failed. If several addresses were tried, a peer's response takes priority over
/// silence.
pub(crate) fn failure(error: swarm::DialError) -> MeshError {
    let swarm::DialError::Transport(attempts) = error else {
        return MeshError::Unreachable(root_cause(&error));
    };
    let failures = attempts.into_iter().map(|(address, error)| {
        let cause = match error {
            TransportError::Other(error) => match error.downcast::<MeshError>() {
                Ok(MeshError::Io(error)) | Err(error) => root_cause(&error),
                Ok(response) => return response,
            },
            TransportError::MultiaddrNotSupported(_) => {
                "the address is not one such as /ip4/HOST/tcp/PORT or /dns/NAME/tcp/443/tls/ws"
                    .into()
            }
        };
        MeshError::Unreachable(format!("{address}: {cause}"))
    });
    let most_specific = failures.min_by_key(|it| matches!(it, MeshError::Unreachable(_)));
    most_specific.unwrap_or(MeshError::Unreachable("it has no address".into()))
}

/// The root cause of `error`. libp2p wraps it in many layers that add no information.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error).to_string()
}
