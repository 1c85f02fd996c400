//! Noticing an HTTP/1.1 request that has both `Content-Length` and `Transfer-Encoding`.
//!
//! hyper settles such a request by dropping the length, and does not say that it did. That is safe
//! to forward, but it is the mark of an attempt at smuggling and is to be refused and logged. So
//! this follows the connection's bytes beside hyper. If it loses track, the requests that
//! follow are refused alike.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{MAX_HEAD_BYTES, MAX_HEADERS};

/// Put among the extensions of a request that had both headers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FramedTwice;

/// What the tap has seen, for the service that gets the same requests in the same order.
#[derive(Default)]
pub(crate) struct Findings {
    /// The number, from 1, of the first request that was framed twice or could not be followed.
    suspect: AtomicU64,
    served: AtomicU64,
}

impl Findings {
    pub(crate) fn on_next_request(&self) -> Option<FramedTwice> {
        let number = self.served.fetch_add(1, Ordering::Relaxed) + 1;
        (1..=number).contains(&self.suspect.load(Ordering::Relaxed)).then_some(FramedTwice)
    }
}

pub(crate) struct Tap<T> {
    io: T,
    findings: Arc<Findings>,
    requests: u64,
    /// Bytes of body to pass over before `next`.
    skip: u64,
    next: Expected,
    /// The part of `next` that has come.
    partial: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expected {
    Head,
    ChunkSize,
    Trailer,
    Nothing,
}

impl<T> Tap<T> {
    pub(crate) fn new(io: T, findings: Arc<Findings>) -> Self {
        Self { io, findings, requests: 0, skip: 0, next: Expected::Head, partial: Vec::new() }
    }

    fn follow(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.next != Expected::Nothing {
            let skipped = self.skip.min(bytes.len() as u64);
            self.skip -= skipped;
            let rest = &bytes[skipped as usize..];
            let line;
            (line, bytes) =
                rest.split_at(memchr::memchr(b'\n', rest).map_or(rest.len(), |at| at + 1));
            self.partial.extend_from_slice(line);
            if self.partial.len() > MAX_HEAD_BYTES {
                self.next = Expected::Nothing;
            } else if line.ends_with(b"\n") {
                self.end_of_line();
            }
        }
        // A connection that never had a head speaks HTTP/2.
        let suspect = &self.findings.suspect;
        if self.next == Expected::Nothing
            && self.requests > 0
            && suspect.load(Ordering::Relaxed) == 0
        {
            suspect.store(self.requests + 1, Ordering::Relaxed);
        }
    }

    fn end_of_line(&mut self) {
        let blank = self.partial.trim_ascii().is_empty();
        let ends_head = self.partial.ends_with(b"\n\r\n") || self.partial.ends_with(b"\n\n");
        (self.skip, self.next) = match self.next {
            Expected::Head | Expected::Trailer if blank => (0, Expected::Head),
            Expected::Head if !ends_head => return,
            Expected::Head => self.head().unwrap_or((0, Expected::Nothing)),
            Expected::ChunkSize => match httparse::parse_chunk_size(&self.partial) {
                Ok(httparse::Status::Complete((_, 0))) => (0, Expected::Trailer),
                Ok(httparse::Status::Complete((_, size))) => {
                    (size.saturating_add(2), Expected::ChunkSize)
                }
                _ => (0, Expected::Nothing),
            },
            unchanged => (0, unchanged),
        };
        self.partial.clear();
    }

    fn head(&mut self) -> Option<(u64, Expected)> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(&self.partial).ok()?;
        self.requests += 1;
        let header = |name: &str| {
            request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))
        };
        match (header("content-length"), header("transfer-encoding")) {
            (Some(_), Some(_)) => {
                self.findings.suspect.store(self.requests, Ordering::Relaxed);
                None
            }
            (Some(length), None) => {
                Some((str::from_utf8(length.value).ok()?.trim().parse().ok()?, Expected::Head))
            }
            (None, Some(_)) => Some((0, Expected::ChunkSize)),
            (None, None) => Some((0, Expected::Head)),
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Tap<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        std::task::ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        self.follow(&buf.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Tap<T> {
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
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_head_counts_however_the_bytes_are_cut() {
        let twice = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\ncontent-LENGTH: 3\r\n\r\n";
        let sized = format!("PUT / HTTP/1.1\r\nContent-Length: {}\r\n\r\n{twice}", twice.len());
        let chunked = format!(
            "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{:x};a=b\r\n{twice}\r\n0\r\nT: v\r\n\r\n",
            twice.len()
        );
        let connection = format!("GET / HTTP/1.1\r\n\r\n{sized}\r\n{chunked}{twice}");
        for size in 1..connection.len() {
            let findings = Arc::new(Findings::default());
            let mut tap = Tap::new((), findings.clone());
            connection.as_bytes().chunks(size).for_each(|chunk| tap.follow(chunk));
            let found = [(); 4].map(|()| findings.on_next_request().is_some());
            assert_eq!(found, [false, false, false, true], "in pieces of {size}");
        }
    }

    #[test]
    fn requests_after_a_body_that_only_hyper_can_follow_are_suspect() {
        let suspects = |last_chunk: &str| {
            let findings = Arc::new(Findings::default());
            let head = "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
            let connection = format!("{head}{last_chunk}\r\n\r\n").repeat(3);
            Tap::new((), findings.clone()).follow(connection.as_bytes());
            [(); 3].map(|()| findings.on_next_request().is_some())
        };
        assert_eq!(suspects("0"), [false; 3]);
        assert_eq!(suspects(&"0".repeat(17)), [false, true, true]);
    }
}
