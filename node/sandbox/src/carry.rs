//! Moving a connection's bytes in large pieces, with no buffer kept while it is idle.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_util::io::poll_read_buf;

const PIECE: usize = 64 << 10;
const RECORD: usize = 16 << 10;

/// Copies both ways until both have ended.
pub(crate) async fn both_ways(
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
        let mut piece = poll_fn(|cx| poll_piece(&mut from, cx)).await?;
        if piece.is_empty() {
            return to.shutdown().await;
        }
        // TLS gives one record at a time. After a full one, more are likely to be waiting.
        let mut more = Ok(piece.len());
        while matches!(more, Ok(RECORD..)) && piece.len() < PIECE {
            more = poll_fn(|cx| match poll_read_buf(Pin::new(&mut from), cx, &mut piece) {
                Poll::Pending => Poll::Ready(Ok(0)),
                ready => ready,
            })
            .await;
        }
        to.write_all(&piece).await?;
        to.flush().await.and(more)?;
    }
}

/// What one read gives, which at the end is nothing.
fn poll_piece(
    from: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
) -> Poll<io::Result<BytesMut>> {
    let mut piece = BytesMut::with_capacity(PIECE);
    poll_read_buf(Pin::new(from), cx, &mut piece).map_ok(|_| piece)
}

/// A socket under rustls, which by itself asks the kernel for 4 KiB at a time.
pub(crate) struct ReadAhead<T> {
    io: T,
    ahead: Option<BytesMut>,
}

impl<T> ReadAhead<T> {
    pub(crate) fn new(io: T) -> Self {
        Self { io, ahead: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut ahead = match self.ahead.take() {
            Some(ahead) => ahead,
            None => ready!(poll_piece(&mut self.io, cx))?,
        };
        let length = ahead.len().min(buf.remaining());
        buf.put_slice(&ahead[..length]);
        ahead.advance(length);
        self.ahead = Some(ahead).filter(|rest| !rest.is_empty());
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAhead<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
