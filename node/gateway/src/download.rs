//! A response on its way in, with every injected value masked.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::response::Parts;
use http::{Response, StatusCode, Version};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use umbra_rules::{Mask, Masker};

use crate::canonical::{self, tokens};
use crate::decompress::{Decompressor, Unreadable};
use crate::failure::Failure;
use crate::grant::Grant;
use crate::logbook::Exchange;
use crate::{Body, grpc, whole};

/// How long a response may be silent before the text that the masker holds back is let go.
const PAUSE: Duration = Duration::from_millis(40);

pub(crate) async fn pass_on(
    response: Response<Incoming>,
    mask: Option<Arc<Mask>>,
    grant: &Grant,
    exchange: Arc<Exchange>,
) -> Result<Response<Body>, Failure> {
    let (mut head, source) = response.into_parts();
    let decompressor = if source.is_end_stream() {
        None
    } else {
        decompressor(&mut head.headers, mask.is_some())?
    };
    canonical::strip_hop_by_hop(&mut head.headers);
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        canonical::mark_upgrade(&mut head.headers);
    }
    mask.iter().for_each(|mask| mask_head(mask, &mut head));
    head.version = Version::HTTP_11;
    exchange.update(|outcome| outcome.status = Some(head.status.as_u16()));
    if source.is_end_stream() {
        return Ok(Response::from_parts(head, whole(Bytes::new())));
    }
    let is_grpc = tokens(&head.headers, &header::CONTENT_TYPE)
        .any(|kind| kind.starts_with("application/grpc"));
    let download = Download {
        _memory: grant.share.reserve(decompressor.as_ref().map_or(0, Decompressor::memory)).await?,
        source: Some(source),
        decompressor,
        masker: mask.clone().map(Masker::new),
        mask,
        relented: false,
        grpc: is_grpc.then(grpc::Framing::default),
        trailers: None,
    };
    let frames =
        futures::stream::try_unfold((download, exchange), |(mut download, exchange)| async move {
            let Some(frame) = exchange.unless_cut(download.next()).await? else { return Ok(None) };
            exchange.update(|outcome| {
                outcome.bytes_in += frame.data_ref().map_or(0, Bytes::len) as u64
            });
            Ok(Some((frame, (download, exchange))))
        });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}

/// What must be undone: any transfer coding, and the content's own if it has to be masked.
fn decompressor(headers: &mut HeaderMap, masked: bool) -> Result<Option<Decompressor>, Failure> {
    if masked
        && tokens(headers, &HeaderName::from_static("grpc-encoding"))
            .any(|coding| coding != "identity")
    {
        return Err(unreadable(Unreadable::Coding));
    }
    let content = tokens(headers, &header::CONTENT_ENCODING).filter(|_| masked);
    let transfer = tokens(headers, &header::TRANSFER_ENCODING).filter(|coding| coding != "chunked");
    let decompressor = Decompressor::new(content.chain(transfer)).map_err(unreadable)?;
    if decompressor.is_some() || headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if masked {
        headers.remove(header::CONTENT_ENCODING);
    }
    Ok(decompressor)
}

fn unreadable(why: Unreadable) -> Failure {
    Failure::origin(format!("the response cannot be checked for the injected secret: {why}"))
}

fn mask_head(mask: &Mask, head: &mut Parts) {
    if head
        .extensions
        .get::<ReasonPhrase>()
        .is_some_and(|phrase| mask.apply(phrase.as_bytes()).is_some())
    {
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
    /// `None` once it has ended.
    source: Option<Incoming>,
    decompressor: Option<Decompressor>,
    masker: Option<Masker>,
    mask: Option<Arc<Mask>>,
    /// Whether the masker has given up all that it can during the present pause.
    relented: bool,
    grpc: Option<grpc::Framing>,
    trailers: Option<HeaderMap>,
    _memory: OwnedSemaphorePermit,
}

impl Download {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        loop {
            let may_relent = !self.relented && self.masker.as_ref().is_some_and(Masker::is_holding);
            let next = match may_relent {
                true => timeout(PAUSE, self.next_plain()).await.ok(),
                false => Some(self.next_plain().await),
            };
            self.relented = next.is_none();
            let data = match (next.transpose()?, &mut self.masker) {
                (Some(None), _) => break,
                (Some(Some(plain)), None) => plain,
                (Some(Some(plain)), Some(masker)) => {
                    let is_last = self.decompressor.is_none()
                        && self.source.as_ref().is_some_and(Incoming::is_end_stream);
                    let ends_message = is_last
                        || self.grpc.as_mut().is_some_and(|framing| framing.ends_a_message(&plain));
                    let masked = masker.push(&plain).map_or(plain, Bytes::from);
                    if ends_message {
                        [&masked[..], &masker.finish()].concat().into()
                    } else {
                        masked
                    }
                }
                (None, masker) => masker.as_mut().map(Masker::relent).unwrap_or_default().into(),
            };
            if !data.is_empty() {
                return Ok(Some(Frame::data(data)));
            }
        }
        let rest =
            self.masker.take().map(|mut masker| masker.finish()).filter(|rest| !rest.is_empty());
        Ok(rest
            .map(|rest| Frame::data(rest.into()))
            .or_else(|| self.trailers.take().map(Frame::trailers)))
    }

    async fn next_plain(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(source) = &mut self.source {
            if let Some(decompressor) = &mut self.decompressor
                && let Some(piece) = decompressor.next().await.map_err(unreadable)?
            {
                return Ok(Some(piece));
            }
            let frame = source
                .frame()
                .await
                .transpose()
                .map_err(|_| Failure::origin("the response broke off"))?;
            match (frame.map(Frame::into_data), &mut self.decompressor) {
                (Some(Ok(data)), Some(decompressor)) => decompressor.feed(data),
                (Some(Ok(data)), None) => return Ok(Some(data)),
                (end, decompressor) => {
                    decompressor.iter().try_for_each(Decompressor::finish).map_err(unreadable)?;
                    self.trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    if let (Some(mask), Some(trailers)) = (&self.mask, &mut self.trailers) {
                        mask_fields(mask, trailers);
                    }
                    self.source = None;
                }
            }
        }
        Ok(None)
    }
}
