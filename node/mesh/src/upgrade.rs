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

use crate::gate::Gate;
use crate::handshake::{Channel, Side};
use crate::link::MAX_STREAMS;
use crate::lobby::{Lobby, Seat};
use crate::muxer::Muxer;
use crate::transport::Io;
use crate::{Admitted, MeshError, Refusal, tls};

pub(crate) const SECURITY: &str = "/umbra/attested-tls/1";
const MULTIPLEXER: &str = "/yamux/1.0.0";
const EXPORTER_LABEL: &[u8] = b"EXPORTER-umbra-attested-tls-1";
/// For TLS and the handshake together, which may have a whole outline to carry.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// rustls by itself asks for 4 KiB at a time.
const READ_AHEAD: usize = 64 << 10;

type Upgrading = BoxFuture<'static, Result<(PeerId, StreamMuxerBox), MeshError>>;

/// What turns one side's sockets into attested connections.
pub(crate) struct Upgrade {
    gate: Arc<Gate>,
    own: PeerId,
    client: TlsConnector,
    server: TlsAcceptor,
    /// libp2p passes only a peer id from the upgrade to the behaviours. The rest waits here.
    passed: Mutex<HashMap<PeerId, (Passed, Instant)>>,
}

/// A peer, and if this side has dialled it, the team by which it was judged.
pub(crate) type Passed = (Arc<Admitted>, Option<Arc<Team>>);

impl Upgrade {
    pub(crate) fn new(key: &SigningKey, gate: Arc<Gate>) -> Result<Arc<Self>, MeshError> {
        Ok(Arc::new(Self {
            gate,
            own: tls::keypair(key).public().to_peer_id(),
            client: tls::client(key)?.into(),
            server: tls::server(key)?.into(),
            passed: Mutex::default(),
        }))
    }

    pub(crate) fn passed(&self, peer: &PeerId) -> Option<Passed> {
        self.passed.lock().get(peer).map(|(passed, _)| passed.clone())
    }

    /// A swarm whose every connection passes through this.
    pub(crate) fn swarm<B: NetworkBehaviour>(
        self: &Arc<Self>,
        carrier: Boxed<Box<dyn Io>>,
        behaviour: B,
    ) -> Swarm<B> {
        let config = swarm::Config::with_tokio_executor()
            .with_substream_upgrade_protocol_override(Version::V1Lazy)
            .with_max_negotiating_inbound_streams(MAX_STREAMS);
        let transport = Attesting { carrier, upgrade: self.clone(), lobby: Arc::default() };
        Swarm::new(transport.boxed(), behaviour, self.own, config)
    }

    /// Only a connection that was made from the other side has a seat.
    async fn run(
        &self,
        socket: impl Future<Output = io::Result<Box<dyn Io>>>,
        seat: Option<&Seat>,
    ) -> Result<(PeerId, StreamMuxerBox), MeshError> {
        let side = if seat.is_some() { Side::Listener } else { Side::Dialer };
        let socket = BufReader::with_capacity(READ_AHEAD, socket.await?);
        let socket = agree(socket, side, SECURITY).await?;
        let mut stream: TlsStream<_> = match side {
            Side::Dialer => self.client.connect(tls::nameless(), socket).await?.into(),
            Side::Listener => self.server.accept(socket).await?.into(),
        };
        let (peer, channel) = self.channel(&stream, side).ok_or(Refusal::Unknown)?;
        let charge = |bytes: &[u8]| seat.iter().for_each(|seat| seat.charge(bytes.len()));
        let recognise = || seat.iter().for_each(|seat| seat.recognise(channel.remote));
        let mut io = InspectReader::new((&mut stream).compat(), charge);
        let (admitted, team) = self.gate.attest(&mut io, channel, recognise).await?;
        let muxer = Muxer::new(agree(stream, side, MULTIPLEXER).await?, side);
        let mut passed = self.passed.lock();
        passed.retain(|_, (_, since)| since.elapsed() < HANDSHAKE_TIMEOUT);
        passed.insert(
            peer,
            ((Arc::new(admitted), Some(team).filter(|_| seat.is_none())), Instant::now()),
        );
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
        let channel = Channel { side, exporter: exporter.ok()?, local: self.gate.key, remote };
        Some((crate::peer_id(&remote)?, channel))
    }
}

/// Agrees on `protocol`, at no cost of a round trip.
pub(crate) async fn agree<T: Io>(
    io: T,
    side: Side,
    protocol: &'static str,
) -> io::Result<impl Io + use<T>> {
    let agreed = match side {
        Side::Dialer => dialer_select_proto(io, [protocol], Version::V1Lazy).await,
        Side::Listener => listener_select_proto(io, [protocol]).await,
    };
    Ok(agreed?.1)
}

/// A carrier with the upgrade on top. libp2p's own builder would leave a stranger who stalls a
/// WebSocket's opening out of the lobby, and would flatten a refusal into text.
struct Attesting {
    carrier: Boxed<Box<dyn Io>>,
    upgrade: Arc<Upgrade>,
    lobby: Arc<Lobby>,
}

impl Attesting {
    fn upgrading(
        &self,
        socket: impl Future<Output = io::Result<Box<dyn Io>>> + Send + 'static,
        seat: Option<Seat>,
    ) -> Upgrading {
        let upgrade = self.upgrade.clone();
        let upgrading = async move {
            let evicted = futures::future::OptionFuture::from(seat.as_ref().map(Seat::evicted));
            let unreachable = |why: &str| MeshError::Unreachable(why.into());
            tokio::select! {
                biased;
                Some(()) = evicted => Err(unreachable("it had to make way")),
                outcome = timeout(HANDSHAKE_TIMEOUT, upgrade.run(socket, seat.as_ref())) => {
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
        let seat = match &event {
            TransportEvent::Incoming { send_back_addr, .. } => {
                Some(self.lobby.enter(send_back_addr))
            }
            _ => None,
        };
        Poll::Ready(event.map_upgrade(|socket| self.upgrading(socket, seat)).map_err(Into::into))
    }
}

/// Why a dial failed. Of several addresses, a peer's answer at one says more than silence at another.
pub(crate) fn failure(error: swarm::DialError) -> MeshError {
    let swarm::DialError::Transport(attempts) = error else {
        return MeshError::Unreachable(innermost(&error));
    };
    let failures = attempts.into_iter().map(|(address, error)| {
        let cause = match error {
            TransportError::Other(error) => match error.downcast::<MeshError>() {
                Ok(MeshError::Io(error)) | Err(error) => innermost(&error),
                Ok(answer) => return answer,
            },
            TransportError::MultiaddrNotSupported(_) => {
                "the address is not one such as /ip4/HOST/tcp/PORT or /dns/NAME/tcp/443/tls/ws"
                    .into()
            }
        };
        MeshError::Unreachable(format!("{address}: {cause}"))
    });
    let telling = failures.min_by_key(|it| matches!(it, MeshError::Unreachable(_)));
    telling.unwrap_or(MeshError::Unreachable("it has no address".into()))
}

/// libp2p wraps a cause in many layers that say nothing.
pub(crate) fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error).to_string()
}
