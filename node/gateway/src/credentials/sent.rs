//! Recording a request, to recognise the values that its response only echoes and does not issue.

use std::sync::Arc;

use http::{HeaderMap, Request, header};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use memchr::memmem;
use parking_lot::Mutex;

use crate::body::Body;
use crate::canonical::tokens;

/// The largest request body whose response can issue credentials other than cookies.
pub(super) const MAX_REQUEST: usize = 64 << 10;
/// How many layers of escapes are decoded, as for JSON in a form, or a URL in a URL.
const MAX_LAYERS: usize = 4;

/// A copy of one request, which is filled in as its body is sent.
pub(super) struct SentRequest(Arc<Mutex<State>>);

enum State {
    Sending {
        head: Vec<u8>,
        body: Vec<u8>,
        is_json: bool,
    },
    /// The request as it was sent, and again after decoding each further layer of escapes.
    Decoded(Vec<Vec<u8>>),
    /// The request could not be recorded or decoded, so it might contain any value.
    Unknown,
}

impl SentRequest {
    pub(super) fn record(request: &mut Request<Body>) -> Self {
        let headers = request.headers();
        let mut head = request.uri().to_string().into_bytes();
        head.extend(values(headers));
        let is_json = tokens(headers, &header::CONTENT_TYPE).any(|kind| kind.contains("json"));
        let state = Arc::new(Mutex::new(match headers.contains_key(header::CONTENT_ENCODING) {
            true => State::Unknown,
            false => State::Sending { head, body: Vec::new(), is_json },
        }));
        if !request.body().is_end_stream() {
            let state = state.clone();
            let body = std::mem::take(request.body_mut()).map_frame(move |frame| {
                state.lock().add(&frame);
                frame
            });
            *request.body_mut() = body.boxed_unsync();
        }
        Self(state)
    }

    /// Whether the request certainly does not contain `token`, even under URL or JSON escapes.
    pub(super) fn lacks(&self, token: &[u8]) -> bool {
        let mut state = self.0.lock();
        if let State::Sending { head, body, is_json } = &*state {
            *state = decodings(head, body, *is_json).map_or(State::Unknown, State::Decoded);
        }
        let State::Decoded(decodings) = &*state else { return false };
        decodings.iter().all(|text| memmem::find(text, token).is_none())
    }
}

impl State {
    fn add(&mut self, frame: &Frame<bytes::Bytes>) {
        let data = frame.data_ref().map_or(&[][..], |data| data);
        match self {
            Self::Sending { head, body, .. } if body.len() + data.len() <= MAX_REQUEST => {
                body.extend_from_slice(data);
                head.extend(frame.trailers_ref().into_iter().flat_map(values));
            }
            _ => *self = Self::Unknown,
        }
    }
}

fn values(fields: &HeaderMap) -> impl Iterator<Item = &u8> {
    fields.values().flat_map(|value| value.as_bytes())
}

/// Returns `None` if the origin might decode the request in a way that is not covered here.
fn decodings(head: &[u8], body: &[u8], is_json: bool) -> Option<Vec<Vec<u8>>> {
    let should_be_json =
        (is_json && !body.is_empty()) || matches!(body.trim_ascii_start(), [b'{' | b'[', ..]);
    if should_be_json && serde_json::from_slice::<serde_json::Value>(body).is_err() {
        return None;
    }
    let mut decodings = vec![[head, body].concat()];
    for _ in 0..=MAX_LAYERS {
        let last = decodings.last()?;
        let next = unescaped(last);
        if next == *last {
            return Some(decodings);
        }
        decodings.push(next);
    }
    None
}

/// Decodes one layer of escapes, and removes the zero bytes of ASCII text in UTF-16. This does not
/// parse the text, because a parser would keep only one of two fields with the same name.
fn unescaped(text: &[u8]) -> Vec<u8> {
    let decoded: Vec<u8> = percent_encoding::percent_decode(text).filter(|it| *it != 0).collect();
    let mut plain = Vec::with_capacity(decoded.len());
    let mut rest = &decoded[..];
    while let Some(&byte) = rest.split_off_first() {
        let escape = match (byte, rest) {
            (b'\\', [b'u', digits @ ..]) => code_point(digits).map(|character| (character, 5)),
            (b'\\', [escaped @ (b'"' | b'/' | b'\\'), ..]) => Some((char::from(*escaped), 1)),
            _ => None,
        };
        match escape {
            Some((character, length)) => {
                plain.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
                rest = &rest[length..];
            }
            None => plain.push(byte),
        }
    }
    plain
}

fn code_point(digits: &[u8]) -> Option<char> {
    char::from_u32(u32::from_str_radix(str::from_utf8(digits.get(..4)?).ok()?, 16).ok()?)
}
