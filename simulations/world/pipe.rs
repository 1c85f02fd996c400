//! A connection and its streams, in place of TCP, TLS and yamux.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{AsyncRead, AsyncWrite, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::net::{self, Addr};
use crate::{promises, trace};

/// One end of a connection.
#[derive(Debug, Clone)]
pub(crate) struct End {
    pub(crate) here: Addr,
    pub(crate) there: Addr,
    pub(crate) closed: CancellationToken,
    /// When the last packet from this end arrives. Later packets cannot overtake it.
    last: Arc<Mutex<Instant>>,
}

impl End {
    pub(crate) fn new(here: Addr, there: Addr, boot: &CancellationToken) -> Self {
        Self { here, there, closed: boot.child_token(), last: Arc::new(Instant::now().into()) }
    }

    /// Accounts for sending `bytes`, and returns their arrival time.
    pub(crate) fn send(&self, bytes: &[u8]) -> Instant {
        promises::no_secret_in(bytes);
        trace::digest((self.here, self.there, bytes));
        trace::add("bytes sent", bytes.len() as u64);
        let mut last = self.last.lock();
        *last = net::arrival(self.here, self.there).max(*last);
        *last
    }
}

/// An arrival time and bytes. A packet with no bytes ends the stream.
type Packet = (Instant, Vec<u8>);

/// One end of a stream.
pub(crate) struct Pipe {
    end: End,
    is_handshake: bool,
    outgoing: Option<mpsc::UnboundedSender<Packet>>,
    incoming: Pin<Box<dyn AsyncRead + Send>>,
}

impl Pipe {
    pub(crate) fn between(ends: [&End; 2], is_handshake: bool) -> [Self; 2] {
        let (to_first, at_first) = mpsc::unbounded_channel();
        let (to_second, at_second) = mpsc::unbounded_channel();
        [(ends[0], to_second, at_first), (ends[1], to_first, at_second)].map(|(end, to, from)| {
            let inbox = Inbox { packets: from, closed: end.closed.clone() };
            let packets = futures::stream::try_unfold(inbox, receive);
            let incoming = Box::pin(Box::pin(packets).into_async_read());
            Self { end: end.clone(), is_handshake, outgoing: Some(to), incoming }
        })
    }

    fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let open = self.outgoing.as_ref().filter(|_| !self.end.closed.is_cancelled());
        let outgoing = open.ok_or(io::ErrorKind::BrokenPipe)?;
        if self.is_handshake {
            promises::nothing_private_in(bytes);
        }
        let _ = outgoing.send((self.end.send(bytes), bytes.to_vec()));
        Ok(bytes.len())
    }

    fn finish(&mut self) {
        let _ = self.send(&[]);
        self.outgoing = None;
    }
}

struct Inbox {
    packets: mpsc::UnboundedReceiver<Packet>,
    closed: CancellationToken,
}

async fn receive(mut inbox: Inbox) -> io::Result<Option<(Vec<u8>, Inbox)>> {
    let Inbox { packets: from, closed } = &mut inbox;
    let next = async {
        let Some((arrival, bytes)) = from.recv().await else { return std::future::pending().await };
        sleep_until(arrival).await;
        bytes
    };
    let bytes = closed.run_until_cancelled(next).await.filter(|_| !closed.is_cancelled());
    let bytes = bytes.ok_or(io::ErrorKind::ConnectionReset)?;
    Ok((!bytes.is_empty()).then_some((bytes, inbox)))
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.incoming.as_mut().poll_read(cx, bytes)
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(self.send(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.finish();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.finish();
    }
}
