//! Copying between two streams in large chunks. An idle connection holds no buffer.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_util::io::poll_read_buf;

const CHUNK: usize = 64 << 10;
/// The most plaintext that one TLS record holds.
const TLS_RECORD: usize = 16 << 10;

/// Copies in both directions until both streams have reached their end.
pub(crate) async fn bidirectional(
    a: impl AsyncRead + AsyncWrite,
    b: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let (from_a, to_a) = tokio::io::split(a);
    let (from_b, to_b) = tokio::io::split(b);
    tokio::try_join!(one_way(from_a, to_b), one_way(from_b, to_a)).map(drop)
}

async fn one_way(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    loop {
        let mut chunk = poll_fn(|cx| poll_chunk(&mut from, cx)).await?;
        if chunk.is_empty() {
            return to.shutdown().await;
        }
        // rustls returns one record for each read. After a full record, more are likely to be
        // ready, so add them to the chunk without waiting.
        let mut more = Ok(chunk.len());
        while matches!(more, Ok(TLS_RECORD..)) && chunk.len() < CHUNK {
            more = poll_fn(|cx| match poll_read_buf(Pin::new(&mut from), cx, &mut chunk) {
                Poll::Pending => Poll::Ready(Ok(0)),
                ready => ready,
            })
            .await;
        }
        to.write_all(&chunk).await?;
        to.flush().await.and(more)?;
    }
}

/// Reads once into a new buffer, which is empty at the end of the stream.
fn poll_chunk(
    from: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
) -> Poll<io::Result<BytesMut>> {
    let mut chunk = BytesMut::with_capacity(CHUNK);
    poll_read_buf(Pin::new(from), cx, &mut chunk).map_ok(|_| chunk)
}

/// Buffers a socket's reads for rustls, which would otherwise read only 4 KiB in each system call.
pub(crate) fn read_ahead(
    socket: impl AsyncRead + AsyncWrite,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let (io, writer) = tokio::io::split(socket);
    tokio::io::join(ReadAhead { io, ahead: None }, writer)
}

/// Unlike tokio's `BufReader`, this frees its buffer whenever the buffer is empty.
struct ReadAhead<T> {
    io: T,
    ahead: Option<BytesMut>,
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut ahead = match self.ahead.take() {
            Some(ahead) => ahead,
            None => ready!(poll_chunk(&mut self.io, cx))?,
        };
        let length = ahead.len().min(buf.remaining());
        buf.put_slice(&ahead[..length]);
        ahead.advance(length);
        self.ahead = Some(ahead).filter(|rest| !rest.is_empty());
        Poll::Ready(Ok(()))
    }
}
