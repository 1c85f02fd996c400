//! An attested connection, and the streams on it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::{AsyncRead as _, AsyncWrite as _};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use umbra_ledger::Cvm;
use umbra_ledger::act::CvmRole;

use crate::transport::Io;
use crate::wire::{self, Request};
use crate::{Admitted, MeshError};

/// How many streams one side may have open on a connection. More wait for their turn.
pub(crate) const MAX_STREAMS: usize = 6000;
/// How long a peer may take to open a stream or to send the next frame of an answer.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
const SMALL: usize = 4096;
/// A link that is this old has answered pings, since a dead one is closed sooner.
const PROVEN: Duration = Duration::from_secs(15);

/// A wish for a new stream.
pub type Opening = oneshot::Sender<Result<Box<dyn Io>, String>>;

/// A handle to one attested connection.
#[derive(Debug, Clone)]
pub struct Link {
    peer: Arc<Admitted>,
    openings: mpsc::Sender<Opening>,
    slots: Arc<Semaphore>,
    id: u64,
    is_relayed: bool,
    closing: Arc<Notify>,
    made: Instant,
    /// Has a receiver for each of a sandbox's connections that this side has opened.
    egress: watch::Sender<()>,
}

impl Link {
    /// A link to `peer`, whose network is to open the streams that are wished for.
    #[doc(hidden)]
    pub fn new(peer: Arc<Admitted>, is_relayed: bool) -> (Self, mpsc::Receiver<Opening>) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let closing = Arc::default();
        let (openings, requested) = mpsc::channel(MAX_STREAMS);
        (
            Self {
                peer,
                openings,
                slots: Arc::new(Semaphore::new(MAX_STREAMS)),
                id,
                is_relayed,
                closing,
                made: Instant::now(),
                egress: watch::Sender::default(),
            },
            requested,
        )
    }

    /// What tells it from this process's other links.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether it runs through other nodes.
    pub fn is_relayed(&self) -> bool {
        self.is_relayed
    }

    /// Whether it is a relayed link to a gateway that carries no sandbox's connection, and `other`
    /// is a direct one that has long been beside it. A gateway cannot tell this of a dev node.
    pub(crate) fn gives_way_to(&self, other: &Self) -> bool {
        (self.is_relayed && !other.is_relayed && self.peer.key() == other.peer.key())
            && matches!(self.peer.node(), Some((_, CvmRole::Gateway)))
            && self.made.max(other.made).elapsed() > PROVEN
            && self.egress.receiver_count() == 0
    }

    /// Has a node give up its link to another, with every stream on it.
    pub fn close(&self) {
        self.closing.notify_one();
    }

    pub(crate) async fn given_up(&self) {
        self.closing.notified().await;
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Admitted {
        &self.peer
    }

    /// Whether that is the node of `cvm`.
    pub fn leads_to(&self, cvm: &Cvm) -> bool {
        self.peer.node().is_some_and(|(id, _)| id == cvm.id)
    }

    /// Opens a stream and sends `request`, without waiting for the peer.
    pub async fn open(&self, request: &Request) -> Result<Stream, MeshError> {
        let _egress = matches!(request, Request::Egress(_)).then(|| self.egress.subscribe());
        let open = async {
            let slot = self.slots.clone().acquire_owned().await.ok()?;
            let (opening, opened) = oneshot::channel();
            self.openings.send(opening).await.ok()?;
            let stream = |io| Stream { io, is_bulk: false, _slot: Some(slot), _egress };
            Some(opened.await.ok()?.map(stream))
        };
        let opened = patiently(async { Ok(open.await) }).await?;
        let opened = opened.unwrap_or_else(|| Err("the connection has closed".into()));
        let mut stream = opened.map_err(MeshError::Unreachable)?;
        wire::send(&mut stream, request).await?;
        Ok(stream)
    }

    /// Sends `request` and waits for its first answer.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<(T, Stream), MeshError> {
        let mut stream = self.open(request).await?;
        Ok((stream.answer().await?, stream))
    }
}

pub(crate) async fn patiently<T>(
    work: impl Future<Output = Result<T, MeshError>>,
) -> Result<T, MeshError> {
    timeout(PATIENCE, work)
        .await
        .map_err(|_| MeshError::Unreachable("the peer was silent for 30 s".into()))?
}

/// One stream of an attested connection.
pub struct Stream {
    io: Box<dyn Io>,
    /// Whether the last read was a large one.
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

    /// Waits for the next answer.
    pub async fn answer<T: DeserializeOwned>(&mut self) -> Result<T, MeshError> {
        patiently(wire::answered(self)).await
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // The buffer has to be zeroed first, so a small message is spared most of that.
        let room = buf.remaining().min(if self.is_bulk { usize::MAX } else { SMALL });
        let read = ready!(Pin::new(&mut self.io).poll_read(cx, buf.initialize_unfilled_to(room)))?;
        buf.advance(read);
        self.is_bulk = read >= SMALL;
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
