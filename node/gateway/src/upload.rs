//! A request's body on its way out. No byte is sent before it has been scanned.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header;
use http::request::Parts;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use umbra_rules::{Candidates, Content, MAX_BUFFERED_BODY, Progress, Reason, Refusal, Scanner};

use crate::failure::Failure;
use crate::grant::{Grant, Share};
use crate::inspect::{self, Inspector};
use crate::logbook::Exchange;
use crate::{Body, whole};

/// How long a body that is judged whole may take to arrive.
const HOLD: Duration = Duration::from_secs(300);
/// How long the rest of an unwanted body is read, so that its sender gets to see the response.
/// HTTP/2 needs this too: curl takes a stream that is reset during its upload for a failure.
const LINGER: Duration = Duration::from_secs(5);
/// The most that waits for the scanner to make up its mind.
const MAX_UNDECIDED: usize = 2 * MAX_BUFFERED_BODY;

pub(crate) struct Upload {
    /// `None` once it has ended.
    source: Option<Incoming>,
    scanner: Option<Scanner>,
    inspector: Option<Inspector>,
    /// Read, and not yet cleared.
    held: Vec<u8>,
    /// Cleared, and not yet sent.
    ready: VecDeque<Frame<Bytes>>,
    memory: Option<OwnedSemaphorePermit>,
}

impl Upload {
    pub(crate) fn new(body: Incoming) -> Self {
        Self {
            source: Some(body).filter(|body| !body.is_end_stream()),
            scanner: None,
            inspector: None,
            held: Vec::new(),
            ready: VecDeque::new(),
            memory: None,
        }
    }

    /// Gets ready to scan. A small body of known length is judged whole now, and so is one that
    /// a rule must read; any other is judged as it streams.
    pub(crate) async fn judge(
        &mut self,
        grant: &Grant,
        head: &Parts,
        scanner: &Scanner,
        rules: &Candidates<'_>,
    ) -> Result<(), Failure> {
        let Some(source) = &self.source else { return Ok(()) };
        let length = source.size_hint().exact().map(|length| length as usize);
        let to_hold = match length {
            Some(length) => Some(length).filter(|length| *length <= MAX_BUFFERED_BODY),
            None => rules.need_body().then_some(MAX_BUFFERED_BODY),
        };
        let keep_content = rules.want_body() && to_hold.is_some();
        let provider = rules.provider_limits();
        if scanner.reads_bodies() || keep_content || provider.is_some() {
            self.inspector = Some(Inspector::new(scanner, &head.headers, keep_content, provider)?);
        }
        self.scanner = Some(scanner.clone());
        let memory = self.inspector.as_ref().map_or(0, Inspector::memory) + to_hold.unwrap_or(0);
        self.memory = Some(grant.share.reserve(memory).await?);
        if to_hold.is_some() {
            let late = |_| Failure::client("its body did not arrive within 5 minutes");
            self.inspector.iter_mut().for_each(Inspector::gather);
            timeout(HOLD, self.hold(&grant.share)).await.map_err(late)??;
        }
        Ok(())
    }

    async fn hold(&mut self, share: &Share) -> Result<(), Failure> {
        while self.source.is_some() && self.held.len() <= MAX_BUFFERED_BODY {
            self.read(share, false).await?;
        }
        Ok(())
    }

    /// Reads a body that is for the gateway itself, unless it is longer than `limit`.
    pub(crate) async fn keep(&mut self, limit: usize) -> Option<Bytes> {
        Some(Limited::new(self.source.as_mut()?, limit).collect().await.ok()?.to_bytes())
    }

    /// The whole body, if it has been read and a rule wants it.
    pub(crate) fn content<'a>(&'a self, head: &'a Parts) -> Option<Content<'a>> {
        Some(Content {
            bytes: self.inspector.as_ref().filter(|_| self.source.is_none())?.content()?,
            content_type: head.headers.get(header::CONTENT_TYPE)?.to_str().ok()?,
            query: head.uri.query().unwrap_or_default(),
        })
    }

    /// Reads and scans one frame. With `release`, what is found clean becomes ready at once.
    async fn read(&mut self, share: &Share, release: bool) -> Result<(), Failure> {
        let Some(source) = &mut self.source else { return Ok(()) };
        let frame =
            source.frame().await.transpose().map_err(|_| Failure::client("its body broke off"))?;
        let mut ended = frame.is_none() || source.is_end_stream();
        let (data, trailers) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => (data, None),
            other => (Bytes::new(), other.and_then(|frame| frame.err()?.into_trailers().ok())),
        };
        let mut progress = Progress::Clean;
        if let (Some(trailers), Some(scanner)) = (&trailers, &mut self.scanner) {
            inspect::fields(scanner, "trailers", trailers)?;
            ended = true;
        }
        if let Some(inspector) = &mut self.inspector {
            let scan = async {
                let progress = inspector.push(data.clone()).await?;
                if ended { inspector.finish().map(|()| progress) } else { Ok(progress) }
            };
            progress = share.in_turn(scan).await?;
        }
        let clear = ended || (release && progress == Progress::Clean);
        if clear && self.held.is_empty() {
            self.ready.extend((!data.is_empty()).then(|| Frame::data(data)));
        } else {
            self.held.extend_from_slice(&data);
            self.ready.extend(clear.then(|| Frame::data(std::mem::take(&mut self.held).into())));
        }
        if self.held.len() > MAX_UNDECIDED {
            let detail = "its body cannot be scanned: 2 MiB of it decode to nothing";
            return Err(Refusal::new(Reason::BodyUnscannable, detail).into());
        }
        self.ready.extend(trailers.map(Frame::trailers));
        self.source.take_if(|_| ended);
        Ok(())
    }

    /// The body for the origin.
    pub(crate) fn send(mut self, exchange: &Arc<Exchange>) -> Body {
        self.report(exchange);
        if self.source.is_none() && self.ready.is_empty() {
            return whole(Bytes::new());
        }
        let frames = futures::stream::try_unfold(
            (self, exchange.clone()),
            |(mut upload, exchange)| async move {
                while upload.ready.is_empty() && upload.source.is_some() {
                    exchange.unless_cut(upload.read(exchange.watch.share(), true)).await?;
                    upload.report(&exchange);
                }
                let Some(frame) = upload.ready.pop_front() else { return Ok(None) };
                exchange.update(|outcome| {
                    outcome.bytes_out += frame.data_ref().map_or(0, Bytes::len) as u64
                });
                Ok(Some((frame, (upload, exchange))))
            },
        );
        StreamBody::new(frames).boxed_unsync()
    }

    fn report(&mut self, exchange: &Exchange) {
        exchange.note(&self.inspector.as_mut().map(Inspector::noted).unwrap_or_default());
        exchange.note(self.scanner.as_ref().map_or(&[], Scanner::log_matches));
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.source.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(timeout(LINGER, async move {
                // Asking for the body before the response is out would send a `100 Continue`.
                tokio::time::sleep(Duration::from_millis(20)).await;
                while let Some(Ok(_)) = rest.frame().await {}
            }));
        }
    }
}
