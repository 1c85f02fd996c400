//! An attested connection, and the streams on it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::{AsyncRead as _, AsyncWrite as _};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use umbra_ledger::Cvm;

use crate::wire::{self, Request};
use crate::{Admitted, MeshError};

/// How many streams one side may have open on a connection. Further streams wait for a free slot.
pub(crate) const MAX_STREAMS: usize = 6000;
/// How long a peer may take to open a stream or to send its next frame.
pub(crate) const PEER_TIMEOUT: Duration = Duration::from_secs(30);
const SMALL_READ: usize = 4096;
/// A link of this age must have answered pings, because a dead link is closed sooner.
const STABLE_AGE: Duration = Duration::from_secs(15);

/// A two-way byte stream.
pub trait Io: futures::AsyncRead + futures::AsyncWrite + Send + Unpin {}
impl<T: futures::AsyncRead + futures::AsyncWrite + Send + Unpin> Io for T {}

/// Asks the network to open a stream, and receives the stream or the reason for a failure.
pub type StreamRequest = oneshot::Sender<Result<Box<dyn Io>, String>>;

/// A handle to one attested connection.
#[derive(Debug, Clone)]
pub struct Link {
    peer: Arc<Admitted>,
    stream_requests: mpsc::Sender<StreamRequest>,
    slots: Arc<Semaphore>,
    id: u64,
    is_relayed: bool,
    closing: Arc<Notify>,
    created: Instant,
    /// Each open egress stream holds a receiver, so the number of receivers counts those streams.
    egress: watch::Sender<()>,
}

impl Link {
    /// Creates a link to `peer`. The network must serve the returned requests for new streams.
    #[doc(hidden)]
    pub fn new(peer: Arc<Admitted>, is_relayed: bool) -> (Self, mpsc::Receiver<StreamRequest>) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (stream_requests, requested) = mpsc::channel(MAX_STREAMS);
        let link = Self {
            peer,
            stream_requests,
            slots: Arc::new(Semaphore::new(MAX_STREAMS)),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            is_relayed,
            closing: Arc::default(),
            created: Instant::now(),
            egress: watch::Sender::default(),
        };
        (link, requested)
    }

    /// An id that is unique within this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether other nodes relay the link.
    pub fn is_relayed(&self) -> bool {
        self.is_relayed
    }

    /// Whether this is an unused relayed link to a gateway, and `other` is a stable direct link to
    /// the same gateway. Only the side that opens egress streams knows that a link is unused.
    pub(crate) fn is_superseded_by(&self, other: &Self) -> bool {
        (self.is_relayed && !other.is_relayed && self.peer.key() == other.peer.key())
            && self.peer.is_gateway()
            && self.created.max(other.created).elapsed() > STABLE_AGE
            && self.egress.receiver_count() == 0
    }

    /// On a node, closes this link to another node, with all of its streams.
    pub fn close(&self) {
        self.closing.notify_one();
    }

    pub(crate) async fn close_requested(&self) {
        self.closing.notified().await;
    }

    /// The peer at the other end.
    pub fn peer(&self) -> &Admitted {
        &self.peer
    }

    /// Whether the peer is the node of `cvm`.
    pub fn leads_to(&self, cvm: &Cvm) -> bool {
        self.peer.node().is_some_and(|(id, _)| id == cvm.id)
    }

    /// Opens an untyped stream and sends `request`. Outside of tests, use the request's own method.
    #[doc(hidden)]
    pub async fn open(&self, request: &Request) -> Result<Stream, MeshError> {
        let _egress = matches!(request, Request::Egress(_)).then(|| self.egress.subscribe());
        let open = async {
            let slot = self.slots.clone().acquire_owned().await.ok()?;
            let (opening, opened) = oneshot::channel();
            self.stream_requests.send(opening).await.ok()?;
            let stream = |io| Stream { io, is_bulk: false, _slot: Some(slot), _egress };
            Some(opened.await.ok()?.map(stream))
        };
        let opened = with_timeout(async { Ok(open.await) }).await?;
        let opened = opened.unwrap_or_else(|| Err("the connection has closed".into()));
        let mut stream = opened.map_err(MeshError::Unreachable)?;
        wire::send(&mut stream, request).await?;
        Ok(stream)
    }
}

/// Fails `work` if it takes longer than [`PEER_TIMEOUT`].
pub(crate) async fn with_timeout<T>(
    work: impl Future<Output = Result<T, MeshError>>,
) -> Result<T, MeshError> {
    timeout(PEER_TIMEOUT, work)
        .await
        .map_err(|_| MeshError::Unreachable("the peer was silent for 30 s".into()))?
}

/// One stream of an attested connection.
pub struct Stream {
    io: Box<dyn Io>,
    /// Whether the last read filled [`SMALL_READ`], which suggests that much more will follow.
    is_bulk: bool,
    _slot: Option<OwnedSemaphorePermit>,
    _egress: Option<watch::Receiver<()>>,
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Stream")
    }
}

impl Stream {
    pub(crate) fn accepted(io: Box<dyn Io>) -> Self {
        Self { io, is_bulk: false, _slot: None, _egress: None }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // The buffer must be zeroed before the read, so use only a small part of it for small
        // messages.
        let length = buf.remaining().min(if self.is_bulk { usize::MAX } else { SMALL_READ });
        let read =
            ready!(Pin::new(&mut self.io).poll_read(cx, buf.initialize_unfilled_to(length)))?;
        buf.advance(read);
        self.is_bulk = read >= SMALL_READ;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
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
        Pin::new(&mut self.io).poll_close(cx)
    }
}
