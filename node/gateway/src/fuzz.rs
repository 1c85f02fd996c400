//! Entry points into this crate's parsers, for the fuzzers.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use umbra_rules::{Policy, Refusal, Scanner, Target};

use crate::allowlist::Allowlist;
use crate::body::full;
use crate::credentials::capture::{Auth, Capture};
use crate::credentials::filter::CredentialFilter;
use crate::decompress::Decompressor;
use crate::inspect::Inspector;
use crate::range::WidenedRange;
pub use crate::websocket::fuzz::websocket_frames;
use crate::{canonical, grpc};

/// The target of each request on a plain HTTP/1 connection. Panics if hyper lets a request through
/// with two lengths, which [`canonical::outbound`] relies on it not to do.
pub async fn requests(from: impl AsyncRead + Unpin) -> Vec<Result<Target, Refusal>> {
    let targets = Mutex::new(Vec::new());
    let service = service_fn(|request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let lengths = head.headers.get_all(header::CONTENT_LENGTH).iter().count();
        assert!(lengths + usize::from(head.headers.contains_key(header::TRANSFER_ENCODING)) <= 1);
        targets.lock().push(canonical::target(None, &head));
        async {
            let _ = body.collect().await;
            Ok::<_, Infallible>(Response::new(full("")))
        }
    });
    let io = TokioIo::new(tokio::io::join(from, tokio::io::sink()));
    let _ = http1::Builder::new().half_close(true).serve_connection(io, service).await;
    targets.into_inner()
}

/// Each non-empty gRPC message: its bytes, whether it is compressed, and whether it is complete.
pub fn grpc_messages(chunks: &[&[u8]]) -> Vec<(Vec<u8>, bool, bool)> {
    let mut framing = grpc::Framing::default();
    let mut messages: Vec<(Vec<u8>, bool, bool)> = Vec::new();
    for mut chunk in chunks.iter().copied().map(Bytes::copy_from_slice) {
        while let Some(part) = framing.next(&mut chunk) {
            let (begun, ..) = messages.pop_if(|(_, _, whole)| !*whole).unwrap_or_default();
            messages.push(([begun, part.bytes.into()].concat(), part.compressed, part.last));
        }
    }
    messages
}

/// The decompressed body, or `None` if it is refused or grows past `limit`.
pub async fn decompress(codings: &str, chunks: &[&[u8]], limit: usize) -> Option<Vec<u8>> {
    let mut decompressor = Decompressor::new(codings.split(',').map(str::to_owned)).ok()??;
    let mut plain = Vec::new();
    for chunk in chunks {
        decompressor.feed(Bytes::copy_from_slice(chunk));
        while let Some(piece) = decompressor.next().await.ok()? {
            plain.extend(Some(piece).filter(|piece| plain.len() + piece.len() <= limit)?);
        }
    }
    decompressor.finish().ok().map(|()| plain)
}

/// The `Content-Range` and the body that a sandbox gets for `range`, given the origin's response.
pub fn trim(
    range: HeaderValue,
    content_range: HeaderValue,
    margin: u64,
    chunks: &[&[u8]],
) -> Option<(HeaderValue, Vec<u8>)> {
    let mut headers = HeaderMap::from_iter([(header::RANGE, range)]);
    let widened = WidenedRange::request(&Method::GET, &mut headers, margin);
    let response = Response::builder().status(206).header(header::CONTENT_RANGE, content_range);
    let (mut head, ()) = response.body(()).ok()?.into_parts();
    let mut trim = widened.response(&mut head).ok()??;
    let body = chunks.iter().flat_map(|chunk| trim.apply(Bytes::copy_from_slice(chunk))).collect();
    Some((head.headers.remove(header::CONTENT_RANGE)?, body))
}

/// Filters a request that has `credential` as its authorization, cookies and query, after a login
/// at the same host whose response had `set_cookie` and the body `chunks`.
pub fn credentials(
    policy: &Policy,
    set_cookie: &[u8],
    chunks: &[&[u8]],
    credential: &str,
) -> Option<(Uri, HeaderMap)> {
    let host = "a.test".parse().ok()?;
    let allowlist = Arc::new(Allowlist::default());
    let mut login = Request::post("/login").body(full("")).ok()?;
    let mut capture = Capture::new(allowlist.clone(), &host, &[], &mut login);
    capture.expect_tokens(&login, Auth::FilledPlaceholder);
    let response = Response::builder().header(header::SET_COOKIE, set_cookie).body(()).ok()?;
    let mut reader = capture.read_head(&response.into_parts().0)?;
    chunks.iter().for_each(|chunk| reader.push(chunk));
    reader.finish();
    let request = Request::get(format!("/?{}", credential.replace(' ', "+")))
        .header(header::AUTHORIZATION, credential)
        .header(header::COOKIE, credential);
    let (mut head, ()) = request.body(()).ok()?.into_parts();
    CredentialFilter { policy, allowlist: &allowlist, host: &host }.drop_foreign(&mut head);
    Some((head.uri, head.headers))
}

/// Scans a body under every coding and charset that `headers` declare.
pub async fn inspect(
    scanner: &Scanner,
    headers: &HeaderMap,
    chunks: &[&[u8]],
) -> Result<(), Refusal> {
    let mut inspector = Inspector::new(scanner, headers, false, None)?;
    for chunk in chunks {
        let _ = inspector.push(Bytes::copy_from_slice(chunk)).await?;
    }
    inspector.finish()
}
