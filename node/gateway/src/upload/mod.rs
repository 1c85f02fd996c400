//! Forwarding the body of a request. No byte is sent to the origin before it has been scanned.

mod peek;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header;
use http::request::Parts;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use umbra_rules::{Candidates, Content, MAX_BUFFERED_BODY, Progress, Reason, Refusal, Scanner};

use crate::body::{Body, full};
use crate::failure::Failure;
use crate::inspect::{self, Inspector};
use crate::resources::Resources;
use crate::traffic_log::Exchange;

/// How long a body that is held for checking may take to arrive.
const HOLD_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the rest of an unused body is read and discarded, so that the client gets to see the
/// response. HTTP/2 needs this too: curl reports a failure if its upload is reset.
const LINGER: Duration = Duration::from_secs(5);
/// The most bytes that are held while a possible pattern match is undecided.
const MAX_UNDECIDED: usize = 2 * MAX_BUFFERED_BODY;

/// A body from a sandbox, or the body of a dry run.
type Source = Either<Incoming, Full<Bytes>>;

#[derive(Default)]
pub(crate) struct Upload {
    /// `None` once the body has ended.
    source: Option<Source>,
    scanner: Option<Scanner>,
    inspector: Option<Inspector>,
    /// Bytes that have been read, and that the scanner has not cleared yet.
    held: Vec<u8>,
    /// Frames that the scanner has cleared, and that have not been sent yet.
    ready: VecDeque<Frame<Bytes>>,
    memory: Option<OwnedSemaphorePermit>,
    /// Covers the frames that have been queued by reading ahead.
    peek_memory: Option<OwnedSemaphorePermit>,
}

impl Upload {
    pub(crate) fn new(body: Source) -> Self {
        let mut upload = Self::default();
        upload.source = Some(body).filter(|body| !body.is_end_stream());
        upload
    }

    /// Sets up the scan. A small body of known length, or a body that a rule must read, is read and
    /// scanned whole now. Any other body is scanned later, as it streams.
    pub(crate) async fn begin_scan(
        &mut self,
        resources: &Resources,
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
        self.memory = Some(resources.reserve(memory).await?);
        if to_hold.is_some() {
            self.held.reserve(length.unwrap_or(0));
            if let Some(inspector) = &mut self.inspector {
                inspector.gather();
            }
            timeout(HOLD_TIMEOUT, self.hold(resources)).await.map_err(|_| too_slow())??;
        }
        Ok(())
    }

    async fn hold(&mut self, resources: &Resources) -> Result<(), Failure> {
        while self.source.is_some() && self.held.len() <= MAX_BUFFERED_BODY {
            self.read(resources, false).await?;
        }
        Ok(())
    }

    /// Scans and discards the rest of the body, for a dry run.
    pub(crate) async fn scan_to_end(&mut self, resources: &Resources) -> Result<(), Failure> {
        while self.source.is_some() {
            self.read(resources, true).await?;
        }
        Ok(())
    }

    /// Whether the request has no body.
    pub(crate) fn is_empty(&self) -> bool {
        self.source.is_none() && self.ready.is_empty()
    }

    /// Reads the rest of a body that will not be forwarded, for up to 5 minutes.
    pub(crate) async fn discard(&mut self) {
        if let Some(mut rest) = self.source.take() {
            let _ = timeout(HOLD_TIMEOUT, async { while let Some(Ok(_)) = rest.frame().await {} })
                .await;
        }
    }

    /// Reads a body for the internal API. Returns `None` if it is broken or over `limit`.
    pub(crate) async fn read_unscanned(&mut self, limit: usize) -> Option<Vec<u8>> {
        let mut body = Vec::new();
        while body.len() <= limit {
            let Some(source) = &mut self.source else { return Some(body) };
            let Some(frame) = source.frame().await else { return Some(body) };
            body.extend(frame.ok()?.into_data().unwrap_or_default());
        }
        None
    }

    /// The whole body, if it has been read and a rule reads its fields.
    pub(crate) fn content<'a>(&'a self, head: &'a Parts) -> Option<Content<'a>> {
        Some(Content {
            bytes: self.inspector.as_ref().filter(|_| self.source.is_none())?.content()?,
            content_type: head.headers.get(header::CONTENT_TYPE)?.to_str().ok()?,
            query: head.uri.query().unwrap_or_default(),
        })
    }

    /// Reads and scans one frame. Without `release`, clean data is held until the body ends.
    async fn read(&mut self, resources: &Resources, release: bool) -> Result<(), Failure> {
        let Some(source) = &mut self.source else { return Ok(()) };
        let frame = source.frame().await.transpose();
        let frame = frame.map_err(|_| Failure::client("its body was cut short"))?;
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
            progress = resources.run_scan(scan).await?;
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

    /// Returns the body for the origin, which scans each frame before it yields it.
    pub(crate) fn into_body(mut self, exchange: &Arc<Exchange>) -> Body {
        self.log_matches(exchange);
        if self.is_empty() {
            return full(Bytes::new());
        }
        let frames = futures::stream::try_unfold(
            (self, exchange.clone()),
            |(mut upload, exchange)| async move {
                while upload.ready.is_empty() && upload.source.is_some() {
                    exchange
                        .unless_revoked(upload.read(&exchange.watch.context.resources, true))
                        .await?;
                    upload.log_matches(&exchange);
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

    fn log_matches(&mut self, exchange: &Exchange) {
        exchange.note(&self.inspector.as_mut().map(Inspector::noted).unwrap_or_default());
        exchange.note(self.scanner.as_ref().map_or(&[], Scanner::log_matches));
    }
}

fn too_slow() -> Failure {
    Failure::client("its body did not arrive within 5 minutes")
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.source.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(timeout(LINGER, async move {
                // Polling the body before the response is sent would make hyper send `100
                // Continue`.
                tokio::time::sleep(Duration::from_millis(20)).await;
                while let Some(Ok(_)) = rest.frame().await {}
            }));
        }
    }
}
