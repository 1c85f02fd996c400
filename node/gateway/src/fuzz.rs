//! What the fuzzers need of this crate's insides.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use umbra_rules::{Policy, Refusal, Scanner, Target};

use crate::decompress::Decompressor;
use crate::framing::{Findings, Tap};
use crate::inspect::Inspector;
use crate::issued::{Carries, Issued, Issuing};
use crate::presented::Presented;
use crate::range::Widened;
pub use crate::websocket::fuzz::websocket_frames;
use crate::{canonical, grpc};

/// How each request on a connection of plain HTTP/1 is read.
pub async fn requests(from: impl AsyncRead + Unpin) -> Vec<Result<Target, Refusal>> {
    let findings = Arc::new(Findings::default());
    let targets = Mutex::new(Vec::new());
    let tap = Tap::new(tokio::io::join(from, tokio::io::sink()), findings.clone());
    let service = service_fn(|request: Request<Incoming>| {
        let (mut head, body) = request.into_parts();
        findings.on_next_request().map(|found| head.extensions.insert(found));
        targets.lock().push(canonical::target(None, &head));
        async {
            let _ = body.collect().await;
            Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
        }
    });
    let mut server = http1::Builder::new();
    let _ = server.half_close(true).serve_connection(TokioIo::new(tap), service).await;
    targets.into_inner()
}

/// Each gRPC message that is not empty, whether it is compressed, and whether it is whole.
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

/// A body with its codings undone, or `None` if it is refused or grows past `limit`.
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

/// The `Content-Range` and the body that a sandbox gets for `range`, when the origin answers so.
pub fn trim(
    range: HeaderValue,
    content_range: HeaderValue,
    margin: u64,
    chunks: &[&[u8]],
) -> Option<(HeaderValue, Vec<u8>)> {
    let mut headers = HeaderMap::from_iter([(header::RANGE, range)]);
    let widened = Widened::request(&Method::GET, &mut headers, margin);
    let response = Response::builder().status(206).header(header::CONTENT_RANGE, content_range);
    let (mut head, ()) = response.body(()).ok()?.into_parts();
    let mut trim = widened.response(&mut head).ok()??;
    let body = chunks.iter().flat_map(|chunk| trim.apply(Bytes::copy_from_slice(chunk))).collect();
    Some((head.headers.remove(header::CONTENT_RANGE)?, body))
}

/// What is left of a request that has `credential` as its authorization, cookies and query, once a
/// login at its host has been answered with `set_cookie` and `chunks`.
pub fn credentials(
    policy: &Policy,
    set_cookie: &[u8],
    chunks: &[&[u8]],
    credential: &str,
) -> Option<(Uri, HeaderMap)> {
    let host = "a.test".parse().ok()?;
    let issued = Arc::new(Issued::default());
    let mut login = Request::post("/login").body(crate::whole("")).ok()?;
    let mut issuing = Issuing::new(issued.clone(), &host, &[], &mut login);
    issuing.expect_tokens(&login, Carries::FilledPlaceholder);
    let answer = Response::builder().header(header::SET_COOKIE, set_cookie).body(()).ok()?;
    let mut reader = issuing.read_head(&answer.into_parts().0)?;
    chunks.iter().for_each(|chunk| reader.push(chunk));
    reader.finish();
    let request = Request::get(format!("/?{}", credential.replace(' ', "+")))
        .header(header::AUTHORIZATION, credential)
        .header(header::COOKIE, credential);
    let (mut head, ()) = request.body(()).ok()?.into_parts();
    Presented { policy, issued: &issued, host: &host }.drop_foreign(&mut head);
    Some((head.uri, head.headers))
}

/// Scans a body in every form that `headers` give it.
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
