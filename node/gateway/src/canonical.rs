//! The one reading of a request, which is both judged and sent.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Uri, Version};
use hyper::body::Body as _;
use umbra_rules::{Endpoint, Invalid, Permit, Reason, Refusal, Scheme, Target};

use crate::Body;
use crate::framing::FramedTwice;

/// Headers that are about one connection, and are not passed on.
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

/// Headers by which some servers take a request for one with another method, host or path.
const OVERRIDES: [&str; 5] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// How the origin must be spoken to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Protocol {
    /// HTTP/2 if its TLS offers it, and otherwise HTTP/1.1.
    Negotiated,
    /// HTTP/2 without TLS, because the client spoke it so.
    PlainHttp2,
    /// HTTP/1.1, to be upgraded.
    WebSocket,
}

pub(crate) fn target(connection: Option<&Endpoint>, head: &Parts) -> Result<Target, Refusal> {
    read(connection, head).map_err(|why| Refusal::new(Reason::AmbiguousRequest, why.0))
}

fn read(connection: Option<&Endpoint>, head: &Parts) -> Result<Target, Invalid> {
    let fault = |why: &str| Err(Invalid(why.to_owned()));
    let Parts { method, uri, headers, .. } = head;
    let scheme = connection.map_or(Scheme::Http, |endpoint| endpoint.scheme);
    if method.as_str().eq_ignore_ascii_case("CONNECT") {
        return fault("it asks for a tunnel inside a connection");
    }
    if uri.scheme_str().is_some_and(|named| !named.eq_ignore_ascii_case(scheme.as_str())) {
        return fault("its URL names another scheme than its connection has");
    }
    if headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
        > crate::MAX_HEAD_BYTES
    {
        return fault("its headers take more than 128 KiB");
    }
    let codings: Vec<String> = tokens(headers, &header::TRANSFER_ENCODING).collect();
    if (!codings.is_empty() && codings != ["chunked"])
        || head.extensions.get::<FramedTwice>().is_some()
    {
        return fault("the length of its body can be read in more than one way");
    }
    for once in [header::HOST, header::CONTENT_TYPE] {
        if headers.get_all(&once).iter().count() > 1 {
            return fault(&format!("it has more than one {once} header"));
        }
    }
    if let Some(name) = OVERRIDES.iter().find(|name| headers.contains_key(**name)) {
        return fault(&format!("its {name} header would make it another request"));
    }
    let host = headers.get(header::HOST).map(|host| host.to_str().unwrap_or("?"));
    let mut endpoint = connection.cloned();
    for authority in
        [uri.authority().map(|authority| authority.as_str()), host].into_iter().flatten()
    {
        // The text is not repeated, since it has not been scanned.
        let named = Endpoint::from_authority(scheme, authority)
            .or(Err(Invalid("its host is malformed".into())))?;
        if *endpoint.get_or_insert_with(|| named.clone()) != named {
            return fault(
                "its Host header or URL names another host or port than its connection is for",
            );
        }
    }
    let Some(endpoint) = endpoint else { return fault("it names no host") };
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

pub(crate) fn expects_continue(head: &Parts) -> bool {
    head.headers.contains_key(header::EXPECT)
}

/// The request for the origin, built from what was permitted and not from how it was spelled.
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
        // With no extension agreed, messages travel uncompressed and can be read.
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    }
    let uri = Uri::try_from(format!("{endpoint}{path}{query}"));
    let built = uri
        .map_err(http::Error::from)
        .and_then(|uri| Request::builder().method(method).uri(uri).body(body));
    let mut request =
        built.map_err(|_| Refusal::new(Reason::AmbiguousRequest, "its URL is malformed"))?;
    *request.headers_mut() = headers;
    Ok(request)
}

pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    // A client must not be able to strip the headers by which its body was read.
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
    let crumbs: Vec<&[u8]> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(b"; ".as_slice()))
    {
        headers.insert(header::COOKIE, joined);
    }
}

/// The comma-separated words of every header of that name, in lower case.
pub(crate) fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = String> + use<'a> {
    let words =
        headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|b| *b == b','));
    words
        .map(|word| String::from_utf8_lossy(word).trim().to_ascii_lowercase())
        .filter(|word| !word.is_empty())
}
