//! The canonical form of a request. Policy is checked against this form, and the request to the
//! origin is built from it, so the origin cannot interpret the request differently.
//!
//! That includes the length of the body. hyper refuses invalid or differing `Content-Length`s.
//! Given both `Content-Length` and `Transfer-Encoding`, it removes the length, reads the body as
//! chunked and closes the connection afterwards. [`outbound`] then frames the body anew.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Version};
use hyper::body::Body as _;
use umbra_rules::{Endpoint, Invalid, Permit, Reason, Refusal, Scheme, Target};

use crate::body::Body;

pub(crate) const MAX_HEADERS: usize = 256;
pub(crate) const MAX_HEAD_BYTES: usize = 128 << 10;

/// Headers that apply to a single connection, and are not forwarded.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Headers with which some servers let a client override the request's method or URL.
const OVERRIDES: [&str; 5] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// The protocol to use with the origin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Protocol {
    /// HTTP/2 if the origin offers it in the TLS handshake, and otherwise HTTP/1.1.
    Negotiated,
    /// HTTP/2 without TLS (h2c), because the client used that.
    PlainHttp2,
    /// HTTP/1.1, to be upgraded.
    WebSocket,
}

/// Parses what a request is aimed at. `connection` is the endpoint that its connection is for.
pub(crate) fn target(connection: Option<&Endpoint>, head: &Parts) -> Result<Target, Refusal> {
    parse_target(connection, head).map_err(|why| Refusal::new(Reason::AmbiguousRequest, why.0))
}

fn parse_target(connection: Option<&Endpoint>, head: &Parts) -> Result<Target, Invalid> {
    let invalid = |why: &str| Err(Invalid(why.to_owned()));
    let Parts { method, uri, headers, .. } = head;
    let scheme = connection.map_or(Scheme::Http, |endpoint| endpoint.scheme);
    if method.as_str().eq_ignore_ascii_case("CONNECT") {
        return invalid("it asks for a tunnel inside a connection");
    }
    if uri.scheme_str().is_some_and(|named| !named.eq_ignore_ascii_case(scheme.as_str())) {
        return invalid("its URL has a different scheme from its connection");
    }
    if headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
        > MAX_HEAD_BYTES
    {
        return invalid("its headers take more than 128 KiB");
    }
    let codings: Vec<String> = tokens(headers, &header::TRANSFER_ENCODING).collect();
    if !codings.is_empty() && codings != ["chunked"] {
        return invalid("it has a transfer coding other than a single chunked");
    }
    for once in [header::HOST, header::CONTENT_TYPE] {
        if headers.get_all(&once).iter().count() > 1 {
            return invalid(&format!("it has more than one {once} header"));
        }
    }
    if let Some(name) = OVERRIDES.iter().find(|name| headers.contains_key(**name)) {
        return invalid(&format!("its {name} header would override its method or URL"));
    }
    let host = headers.get(header::HOST).map(|host| host.to_str().unwrap_or("?"));
    let mut endpoint = connection.cloned();
    for authority in
        [uri.authority().map(|authority| authority.as_str()), host].into_iter().flatten()
    {
        // The error does not quote the authority, which has not been scanned for secrets.
        let named = Endpoint::from_authority(scheme, authority)
            .or(Err(Invalid("its host is malformed".into())))?;
        if *endpoint.get_or_insert_with(|| named.clone()) != named {
            return invalid(
                "its Host header or URL names a different host or port from its connection",
            );
        }
    }
    let Some(endpoint) = endpoint else { return invalid("it names no host") };
    let method = method.as_str().parse().or(Err(Invalid("its method is malformed".into())))?;
    Ok(Target { endpoint, request: Some((method, uri.path().parse()?)) })
}

pub(crate) fn protocol(target: &Target, head: &Parts) -> Protocol {
    if head.version == Version::HTTP_2 && target.endpoint.scheme == Scheme::Http {
        Protocol::PlainHttp2
    } else if head.method == Method::GET
        && tokens(&head.headers, &header::UPGRADE).any(|to| to == "websocket")
    {
        Protocol::WebSocket
    } else {
        Protocol::Negotiated
    }
}

pub(crate) fn malformed_url() -> Refusal {
    Refusal::new(Reason::AmbiguousRequest, "its URL is malformed")
}

/// Builds the request for the origin. Its method, host and path come from the permit.
pub(crate) fn outbound(
    head: Parts,
    permit: &Permit,
    protocol: Protocol,
    body: Body,
) -> Result<Request<Body>, Refusal> {
    let Target { endpoint, request } = permit.target();
    let (method, path) =
        request.as_ref().map_or(("GET", "/"), |(method, path)| (method.as_str(), path.as_str()));
    let query = head.uri.query().map_or_else(String::new, |query| format!("?{query}"));
    let mut headers = head.headers;
    let takes_trailers = tokens(&headers, &header::TE).any(|coding| coding == "trailers");
    strip_hop_by_hop(&mut headers);
    for dropped in [header::HOST, header::EXPECT] {
        headers.remove(dropped);
    }
    join_cookies(&mut headers);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if !body.is_end_stream() && !headers.contains_key(header::CONTENT_LENGTH) {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if protocol == Protocol::WebSocket {
        mark_upgrade(&mut headers);
        // Without extensions, messages are not compressed, so the gateway can scan them.
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    }
    let request = Request::builder().method(method).uri(format!("{endpoint}{path}{query}"));
    let mut request = request.body(body).map_err(|_| malformed_url())?;
    *request.headers_mut() = headers;
    Ok(request)
}

pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    // `Connection: content-encoding` must not remove a header that the scan has relied on.
    let named: Vec<String> =
        tokens(headers, &header::CONNECTION).filter(|name| !name.starts_with("content-")).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub(crate) fn mark_upgrade(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// HTTP/2 may split the cookies over several headers, and HTTP/1.1 may not.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<&[u8]> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(b"; ".as_slice()))
    {
        headers.insert(header::COOKIE, joined);
    }
}

/// The comma-separated tokens of all headers with this name, in lower case.
pub(crate) fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = String> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(|token| String::from_utf8_lossy(token).trim().to_ascii_lowercase())
        .filter(|token| !token.is_empty())
}
