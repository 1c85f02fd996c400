//! Runs yamux on its own task. libp2p's adapter would wake every protocol of a connection for each
//! frame, and cannot let a stream's window grow.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use futures::io::BufWriter;
use futures::{AsyncRead, AsyncWrite, FutureExt};
use libp2p::core::muxing::{StreamMuxer, StreamMuxerEvent};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, yield_now};
use yamux::{Connection, ConnectionError, Mode, Stream};

use crate::attested::handshake::Side;
use crate::link::MAX_STREAMS;

/// How much all windows of a connection may grow beyond their initial 256 KiB, for long round
/// trips.
const WINDOW_GROWTH: usize = 128 << 20;
/// With its header, a frame fills four TLS records.
const FRAME: usize = (64 << 10) - 12;

pub(crate) struct Muxer {
    /// `None` once the connection is closing.
    stream_requests: Option<mpsc::Sender<oneshot::Sender<Stream>>>,
    opened: Option<oneshot::Receiver<Stream>>,
    accepted: mpsc::Receiver<Stream>,
    task: JoinHandle<Result<(), ConnectionError>>,
}

impl Muxer {
    pub(crate) fn new(
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        side: Side,
    ) -> Self {
        // Exceeding yamux's own limit would close the connection, so set it well above the links'
        // limit.
        let mut config = yamux::Config::default();
        let streams = 2 * MAX_STREAMS + 1024;
        let window = streams * yamux::DEFAULT_CREDIT as usize + WINDOW_GROWTH;
        config.set_max_connection_receive_window(Some(window));
        config.set_max_num_streams(streams).set_split_send_size(FRAME);
        let io = Batching { io: BufWriter::with_capacity(FRAME + 12, io), has_waited: false };
        let mode = if side == Side::Dialer { Mode::Client } else { Mode::Server };
        let connection = Connection::new(io, config, mode);
        let (stream_requests, wanted) = mpsc::channel(1);
        let (accept, accepted) = mpsc::channel(MAX_STREAMS);
        let task = tokio::spawn(drive(connection, wanted, accept));
        Self { stream_requests: Some(stream_requests), opened: None, accepted, task }
    }
}

async fn drive(
    mut connection: Connection<impl AsyncRead + AsyncWrite + Unpin>,
    mut wanted: mpsc::Receiver<oneshot::Sender<Stream>>,
    accept: mpsc::Sender<Stream>,
) -> Result<(), ConnectionError> {
    let mut opening = None;
    poll_fn(|cx| {
        loop {
            if opening.is_none() {
                match wanted.poll_recv(cx) {
                    Poll::Ready(None) => return Poll::Ready(Ok::<_, ConnectionError>(())),
                    Poll::Ready(next) => opening = next,
                    Poll::Pending => {}
                }
            }
            if opening.is_some()
                && let Poll::Ready(stream) = connection.poll_new_outbound(cx)?
            {
                opening.take().map(|it| it.send(stream));
                continue;
            }
            // If the queue is full, the stream is dropped and the peer sees a reset.
            let stream =
                ready!(connection.poll_next_inbound(cx)).ok_or(ConnectionError::Closed)??;
            let _ = accept.try_send(stream);
        }
    })
    .await?;
    poll_fn(|cx| connection.poll_close(cx)).await
}

impl StreamMuxer for Muxer {
    type Substream = Stream;
    type Error = ConnectionError;

    fn poll_inbound(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Stream, Self::Error>> {
        self.accepted.poll_recv(cx).map(|stream| stream.ok_or(ConnectionError::Closed))
    }

    fn poll_outbound(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Stream, Self::Error>> {
        let Self { stream_requests, opened, .. } = self.get_mut();
        let waiting = opened.get_or_insert_with(|| {
            let (opening, opened) = oneshot::channel();
            let _ = stream_requests.as_ref().map(|it| it.try_send(opening));
            opened
        });
        let stream = ready!(waiting.poll_unpin(cx));
        *opened = None;
        Poll::Ready(stream.map_err(|_| ConnectionError::Closed))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.stream_requests = None;
        // The task drops its end of the channel when it finishes.
        while ready!(self.accepted.poll_recv(cx)).is_some() {}
        Poll::Ready(Ok(()))
    }

    /// There are no events: `poll_inbound` reports that the connection has closed.
    fn poll(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Result<StreamMuxerEvent, Self::Error>> {
        Poll::Pending
    }
}

impl Drop for Muxer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Batches frames. yamux flushes after each frame, and reads only when it has nothing more to
/// write. This type ignores those flushes and flushes on a read instead, so that all waiting frames
/// go out in one TLS record and one system call.
struct Batching<T> {
    io: BufWriter<T>,
    /// Whether this task has yielded once, so that other tasks could add frames to the batch.
    has_waited: bool,
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for Batching<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.has_waited = !self.has_waited && !self.io.buffer().is_empty();
        if self.has_waited {
            let _ = pin!(yield_now()).poll(cx);
        } else {
            // If the flush is incomplete, the task is woken when the socket is writable, and reads
            // again.
            let _ = Pin::new(&mut self.io).poll_flush(cx)?;
        }
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Batching<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_close(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio_util::compat::TokioAsyncReadCompatExt;

    use super::*;

    const FIRST_WINDOW: u32 = 256 << 10;
    const DATA: u8 = 0;
    const WINDOW_UPDATE: u8 = 1;
    const PING: u8 = 2;
    const SYN: u8 = 1;
    const ACK: u8 = 2;

    /// A peer that writes raw yamux frames to a muxer.
    struct Sender(DuplexStream, Muxer);

    impl Sender {
        async fn send(&mut self, kind: u8, flags: u8, stream: u32, value: u32) {
            let header = [[0, kind, 0, flags], stream.to_be_bytes(), value.to_be_bytes()];
            self.0.write_all(header.as_flattened()).await.unwrap();
        }

        /// The value of the next frame of that kind and stream.
        async fn next(&mut self, kind: u8, stream: u32) -> u32 {
            loop {
                let mut header = [0; 12];
                self.0.read_exact(&mut header).await.unwrap();
                if header[1] == kind && header[4..8] == stream.to_be_bytes() {
                    return u32::from_be_bytes(header[8..].try_into().unwrap());
                }
            }
        }

        /// Sends `total` bytes to a reader that keeps up. Returns the largest window update, which
        /// is at least half of the window, and the stream, which holds its window until it is
        /// dropped.
        async fn flood(&mut self, id: u32, total: u32) -> (u32, Stream) {
            self.send(WINDOW_UPDATE, SYN, id, 0).await;
            let mut stream = self.1.accepted.recv().await.unwrap();
            let write = async {
                let mut credit = FIRST_WINDOW;
                let mut most = 0;
                let piece = vec![0; 64 << 10];
                for _ in 0..total as usize / piece.len() {
                    while (credit as usize) < piece.len() {
                        let more = self.next(WINDOW_UPDATE, id).await;
                        (credit, most) = (credit + more, most.max(more));
                    }
                    self.send(DATA, 0, id, piece.len() as u32).await;
                    self.0.write_all(&piece).await.unwrap();
                    credit -= piece.len() as u32;
                }
                most
            };
            let mut sink = futures::io::sink();
            let most = tokio::select! {
                most = write => most,
                ended = futures::io::copy(&mut stream, &mut sink) => panic!("{ended:?}"),
            };
            (most, stream)
        }
    }

    #[tokio::test]
    async fn the_windows_of_a_connection_grow_up_to_the_limit_between_them() {
        let (near, far) = tokio::io::duplex(1 << 20);
        let mut sender = Sender(far, Muxer::new(near.compat(), Side::Listener));
        // A window grows whenever half of it is used within two round trips, so fake a long round
        // trip.
        let ping = sender.next(PING, 0).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        sender.send(PING, ACK, 0, ping).await;

        let (most, _first) = sender.flood(1, 1 << 30).await;
        assert!(most > 64 << 20 && most <= (128 << 20) + FIRST_WINDOW, "{most}");
        assert!(sender.flood(3, 16 << 20).await.0 <= FIRST_WINDOW);
    }
}
