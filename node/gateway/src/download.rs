//! Forwarding a response to the sandbox, with the secrets of its host masked.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::response::Parts;
use http::{Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use umbra_rules::{Mask, Masker};

use crate::body::{Body, full};
use crate::canonical::{self, tokens};
use crate::credentials::capture::{BodyCapture, Capture};
use crate::decompress::{DecodeError, Decompressor};
use crate::failure::Failure;
use crate::grpc;
use crate::range::{self, Trim, WidenedRange};
use crate::traffic_log::Exchange;
use crate::watch::PolicyWatch;

/// The masker holds back the end of each chunk. After this much silence it releases what it can.
const FLUSH_AFTER: Duration = Duration::from_millis(40);

/// How a response will be processed. For a host with no secrets, it is forwarded unchanged.
pub(crate) struct ResponsePlan {
    /// Set if the response is masked.
    range: Option<WidenedRange>,
    /// Set if the host has an injection.
    capture: Option<Capture>,
}

impl ResponsePlan {
    /// Makes the plan, and adjusts `request` so that its response can be masked.
    pub(crate) fn new(watch: &PolicyWatch, request: &mut Request<Body>) -> Self {
        let range = watch.mask().map(|mask| {
            let method = request.method().clone();
            let headers = request.headers_mut();
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove("grpc-accept-encoding");
            WidenedRange::request(&method, headers, mask.reach() as u64)
        });
        Self { range, capture: Capture::of(watch, request) }
    }

    pub(crate) async fn forward(
        self,
        response: Response<Incoming>,
        exchange: Arc<Exchange>,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, source) = response.into_parts();
        let mask = exchange.watch.mask();
        tracing::debug!(status = head.status.as_u16(), masked = mask.is_some(), "origin responded");
        let decompressor = match source.is_end_stream() {
            true => None,
            false => decompressor(&mut head.headers, mask.is_some())?,
        };
        canonical::strip_hop_by_hop(&mut head.headers);
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            canonical::mark_upgrade(&mut head.headers);
        }
        let trim = self.range.map(|range| range.response(&mut head)).transpose()?.flatten();
        if trim.is_some() && decompressor.is_some() {
            return Err(range::unmaskable());
        }
        let capture = self.capture.and_then(|capture| capture.read_head(&head));
        if let Some(mask) = &mask {
            mask_head(mask, &mut head);
        }
        head.version = Version::HTTP_11;
        exchange.update(|outcome| outcome.status = Some(head.status.as_u16()));
        if source.is_end_stream() {
            return Ok(Response::from_parts(head, full(Bytes::new())));
        }
        let is_grpc = tokens(&head.headers, &header::CONTENT_TYPE)
            .any(|kind| kind.starts_with("application/grpc"));
        let memory = decompressor.as_ref().map_or(0, Decompressor::memory);
        let download = Download {
            _memory: exchange.watch.context.resources.reserve(memory).await?,
            source: Some(source),
            decompressor,
            capture,
            masker: mask.map(Masker::new),
            flushed: false,
            // A range may start inside a message, so an apparent boundary could be inside a secret.
            grpc: (is_grpc && trim.is_none()).then(grpc::Framing::default),
            trim,
            trailers: None,
        };
        let frames = futures::stream::try_unfold(
            (download, exchange),
            |(mut download, exchange)| async move {
                let next = exchange.unless_revoked(download.next(&exchange.watch)).await?;
                let Some(frame) = next else { return Ok(None) };
                exchange.update(|outcome| {
                    outcome.bytes_in += frame.data_ref().map_or(0, Bytes::len) as u64
                });
                Ok(Some((frame, (download, exchange))))
            },
        );
        Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
    }
}

/// The decompressor for any transfer coding and, if the body is masked, for its content codings.
fn decompressor(headers: &mut HeaderMap, masked: bool) -> Result<Option<Decompressor>, Failure> {
    if masked && tokens(headers, &grpc::ENCODING).any(|coding| coding != "identity") {
        return Err(undecodable(DecodeError::UnknownCoding));
    }
    let content = tokens(headers, &header::CONTENT_ENCODING).filter(|_| masked);
    let transfer = tokens(headers, &header::TRANSFER_ENCODING).filter(|coding| coding != "chunked");
    let decompressor = Decompressor::new(content.chain(transfer)).map_err(undecodable)?;
    if decompressor.is_some() || headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if masked {
        headers.remove(header::CONTENT_ENCODING);
    }
    Ok(decompressor)
}

fn undecodable(why: DecodeError) -> Failure {
    Failure::origin(format!("the response cannot be checked for secrets: {why}"))
}

fn mask_head(mask: &Mask, head: &mut Parts) {
    let phrase = head.extensions.get::<ReasonPhrase>();
    if phrase.is_some_and(|phrase| mask.apply(phrase.as_bytes()).is_some()) {
        head.extensions.remove::<ReasonPhrase>();
    }
    mask_fields(mask, &mut head.headers);
}

fn mask_fields(mask: &Mask, fields: &mut HeaderMap) {
    let named: Vec<HeaderName> =
        fields.keys().filter(|name| mask.is_in_name(name.as_str())).cloned().collect();
    for name in named {
        fields.remove(name);
    }
    for value in fields.values_mut() {
        if let Some(masked) = mask.apply(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

struct Download {
    /// `None` once the origin's body has ended.
    source: Option<Incoming>,
    decompressor: Option<Decompressor>,
    capture: Option<BodyCapture>,
    masker: Option<Masker>,
    /// Whether the masker has already released what it can during the current silence.
    flushed: bool,
    trim: Option<Trim>,
    grpc: Option<grpc::Framing>,
    trailers: Option<HeaderMap>,
    _memory: OwnedSemaphorePermit,
}

impl Download {
    async fn next(&mut self, watch: &PolicyWatch) -> Result<Option<Frame<Bytes>>, Failure> {
        while let Some(mut data) = self.next_masked(watch).await? {
            if let Some(trim) = &mut self.trim {
                data = trim.apply(data);
            }
            if !data.is_empty() {
                return Ok(Some(Frame::data(data)));
            }
        }
        if let (Some(mask), Some(trailers)) = (watch.mask(), &mut self.trailers) {
            mask_fields(&mask, trailers);
        }
        Ok(self.trailers.take().map(Frame::trailers))
    }

    /// The next piece of the body, which may be empty, or `None` at its end.
    async fn next_masked(&mut self, watch: &PolicyWatch) -> Result<Option<Bytes>, Failure> {
        let is_holding = self.masker.as_ref().is_some_and(Masker::is_holding);
        let next = match is_holding && !self.flushed && watch.is_origin_trusted() {
            true => timeout(FLUSH_AFTER, self.next_plain()).await.ok(),
            false => Some(self.next_plain().await),
        };
        self.flushed = next.is_none();
        if let (Some(masker), Some(mask)) = (&mut self.masker, watch.mask()) {
            masker.widen(mask);
        }
        let Some(next) = next else {
            // The mask may have gained a secret during the pause.
            let masker = self.masker.as_mut().filter(|_| watch.is_origin_trusted());
            return Ok(Some(masker.map(Masker::flush_on_pause).unwrap_or_default().into()));
        };
        let plain = next?;
        let is_last = self.decompressor.is_none()
            && self.source.as_ref().is_some_and(Incoming::is_end_stream);
        if let (Some(capture), Some(plain)) = (&mut self.capture, &plain) {
            capture.push(plain);
        }
        if let Some(capture) = self.capture.take_if(|_| is_last || plain.is_none()) {
            capture.finish();
        }
        let Some(plain) = plain else {
            return Ok(self.masker.take().map(|mut masker| masker.finish().into()));
        };
        let Some(masker) = &mut self.masker else { return Ok(Some(plain)) };
        let ends_message =
            is_last || self.grpc.as_mut().is_some_and(|framing| framing.ends_a_message(&plain));
        let masked = masker.push(&plain).map_or(plain, Bytes::from);
        if ends_message {
            return Ok(Some([&masked[..], &masker.finish()].concat().into()));
        }
        Ok(Some(masked))
    }

    async fn next_plain(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(source) = &mut self.source {
            if let Some(decompressor) = &mut self.decompressor
                && let Some(piece) = decompressor.next().await.map_err(undecodable)?
            {
                return Ok(Some(piece));
            }
            let frame = source.frame().await.transpose();
            let frame = frame.map_err(|_| Failure::origin("the response was cut short"))?;
            match (frame.map(Frame::into_data), &mut self.decompressor) {
                (Some(Ok(data)), Some(decompressor)) => decompressor.feed(data),
                (Some(Ok(data)), None) => return Ok(Some(data)),
                (end, decompressor) => {
                    decompressor
                        .as_ref()
                        .map_or(Ok(()), Decompressor::finish)
                        .map_err(undecodable)?;
                    self.trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    self.source = None;
                }
            }
        }
        Ok(None)
    }
}
