//! The carriers of a connection: TCP, WebSockets, and streams relayed by other nodes. The same
//! end-to-end security upgrade runs on each.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{self, BoxFuture, FutureExt};
use libp2p::core::transport::timeout::TransportTimeout;
use libp2p::core::transport::{Boxed, DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::multiaddr::Protocol;
use libp2p::{Multiaddr, PeerId, Transport, dns, tcp, websocket};
use tokio::sync::mpsc;
use tokio_util::compat::TokioAsyncReadCompatExt;

use crate::link::Io;
use crate::{MeshError, Stream};

/// After this long, TCP's own retries are so far apart that a new attempt is quicker.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on unsent bytes in the kernel. Without it, a download on a slow network would queue
/// seconds of data ahead of a keystroke or a record, where the multiplexer cannot interleave them.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 32 << 10;

/// Our messages hold a few TLS records. An unknown peer can make a node allocate this much.
const MAX_WEBSOCKET_MESSAGE: usize = 128 << 10;

/// TCP and WebSockets, to IP addresses and DNS names. With `may_need_tls`, loads the system's root
/// certificates, to reach a WebSocket behind a proxy that terminates TLS.
pub(crate) fn direct(may_need_tls: bool) -> Boxed<Box<dyn Io>> {
    let sockets = || {
        let tcp = tcp::tokio::Transport::new(tcp::Config::new().nodelay(true)).map(|socket, _| {
            #[cfg(target_os = "linux")]
            let _ = socket2::SockRef::from(&socket.0).set_tcp_notsent_lowat(MAX_UNSENT);
            socket
        });
        TransportTimeout::with_outgoing_timeout(tcp, CONNECT_TIMEOUT).boxed()
    };
    // A machine without a DNS resolver can still dial IP addresses.
    let named =
        || dns::tokio::Transport::system(sockets()).map_or_else(|_| sockets(), Transport::boxed);
    let mut websockets = websocket::Config::new(named());
    websockets.set_max_data_size(MAX_WEBSOCKET_MESSAGE);
    if may_need_tls {
        let mut trust = websocket::tls::Config::builder();
        for root in rustls_native_certs::load_native_certs().certs {
            let _ = trust.add_trust(&websocket::tls::Certificate::new(root.to_vec()));
        }
        websockets.set_tls_config(trust.finish());
    }
    websockets.or_transport(named()).map(|io, _| Box::new(io) as Box<dyn Io>).boxed()
}

/// The address prefix that selects the [`Relayed`] transport.
pub(crate) fn relayed_address() -> Multiaddr {
    Protocol::P2pCircuit.into()
}

pub(crate) fn is_relayed(address: &Multiaddr) -> bool {
    address.iter().next() == Some(Protocol::P2pCircuit)
}

/// The transport whose connections are streams through other nodes.
pub(crate) struct Relayed<F> {
    /// Opens a relayed stream to a peer.
    open: F,
    /// The streams that other nodes have relayed to this node.
    arrived: Option<mpsc::Receiver<Stream>>,
    listener: ListenerId,
}

impl<F: FnMut(PeerId) -> BoxFuture<'static, Result<Stream, MeshError>>> Relayed<F> {
    pub(crate) fn new(open: F, arrived: Option<mpsc::Receiver<Stream>>) -> Self {
        Self { open, arrived, listener: ListenerId::next() }
    }
}

impl<F> Transport for Relayed<F>
where
    F: FnMut(PeerId) -> BoxFuture<'static, Result<Stream, MeshError>> + Unpin,
{
    type Output = Box<dyn Io>;
    type Error = io::Error;
    type ListenerUpgrade = future::Ready<io::Result<Self::Output>>;
    type Dial = BoxFuture<'static, io::Result<Self::Output>>;

    fn listen_on(
        &mut self,
        _: ListenerId,
        address: Multiaddr,
    ) -> Result<(), TransportError<io::Error>> {
        Err(TransportError::MultiaddrNotSupported(address))
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(
        &mut self,
        address: Multiaddr,
        _: DialOpts,
    ) -> Result<Self::Dial, TransportError<io::Error>> {
        match address.iter().last() {
            Some(Protocol::P2p(peer)) if is_relayed(&address) => {
                let opened = (self.open)(peer);
                Ok(async { Ok(Box::new(opened.await.map_err(io::Error::other)?.compat()) as _) }
                    .boxed())
            }
            _ => Err(TransportError::MultiaddrNotSupported(address)),
        }
    }

    fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        match self.arrived.as_mut().map(|arrived| arrived.poll_recv(cx)) {
            Some(Poll::Ready(Some(stream))) => Poll::Ready(TransportEvent::Incoming {
                listener_id: self.listener,
                upgrade: future::ok(Box::new(stream.compat())),
                local_addr: relayed_address(),
                send_back_addr: relayed_address(),
            }),
            _ => Poll::Pending,
        }
    }
}
