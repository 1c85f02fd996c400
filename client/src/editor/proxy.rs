//! Answering a browser's requests: checking the token, serving the front end, and passing the rest on.

use std::path::PathBuf;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Empty, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;

use super::front_end::FrontEnd;
use super::pages::{self, Mode};

type Body = Either<Full<Bytes>, Incoming>;
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The only headers that pass between the browser and the sandbox. Others could name a host to report to.
const TO_SANDBOX: [HeaderName; 7] = [
    header::CONNECTION,
    header::HOST,
    header::IF_NONE_MATCH,
    header::ORIGIN,
    header::SEC_WEBSOCKET_KEY,
    header::SEC_WEBSOCKET_VERSION,
    header::UPGRADE,
];
const FROM_SANDBOX: [HeaderName; 5] = [
    header::CONNECTION,
    header::CONTENT_TYPE,
    header::ETAG,
    header::SEC_WEBSOCKET_ACCEPT,
    header::UPGRADE,
];

/// One sandbox's editor. The outer page is at `domain`, and the editor's own at a subdomain for each [`Mode`].
pub(super) struct Site {
    pub(super) domain: String,
    pub(super) port: u16,
    pub(super) title: String,
    pub(super) folder: String,
    pub(super) token: String,
    pub(super) single_use_token: Mutex<Option<String>>,
    pub(super) front_end: FrontEnd,
    /// Leads to the server in the sandbox.
    pub(super) socket: PathBuf,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Digests are compared, so that the time taken says nothing about the token.
fn is_same(given: &str, token: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(token)
}

fn page(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Either::Left(Full::new(body.into())));
    *response.status_mut() = status;
    set(&mut response, "content-type", content_type);
    response
}

fn refusal(status: StatusCode, why: &'static str) -> Response<Body> {
    page(status, "text/plain", why)
}

fn set(response: &mut Response<Body>, name: &'static str, value: &str) {
    response
        .headers_mut()
        .insert(name, value.parse().expect("the device's own values are printable"));
}

fn only(names: &[HeaderName], headers: &HeaderMap) -> HeaderMap {
    names.iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}

impl Site {
    fn origin(&self, subdomain: &str) -> String {
        format!("http://{subdomain}{}:{}", self.domain, self.port)
    }

    pub(super) fn url(&self, token: &str) -> String {
        format!("{}/?token={token}", self.origin(""))
    }

    /// A browser sends a host's cookies to all of its ports, where other editors of the sandbox may be.
    fn cookie_name(&self) -> String {
        format!("umbra-{}", self.port)
    }

    fn has_cookie(&self, headers: &HeaderMap) -> bool {
        let mut cookies = text(headers, "cookie").split("; ").filter_map(|it| it.split_once('='));
        cookies.any(|(name, value)| name == self.cookie_name() && is_same(value, &self.token))
    }

    pub(super) async fn respond(&self, request: Request<Incoming>) -> Response<Body> {
        let origin = format!("http://{}", text(request.headers(), "host"));
        let modes = [Mode::Full, Mode::Strict];
        let [full, strict] = modes.map(|mode| self.origin(mode.subdomain()));
        let mode = modes.into_iter().find(|mode| origin == self.origin(mode.subdomain()));
        let (mut response, [policy, allowlist]) = if let Some(mode) = mode {
            let prefix = self.front_end.prefix();
            let path = request.uri().path();
            let path = path.strip_prefix(&prefix).unwrap_or(path).to_owned();
            let policy =
                pages::inner_policy(mode, &self.origin(""), &format!("{origin}{prefix}"), &path);
            (self.respond_inside(&origin, &path, request).await, policy)
        } else if origin == self.origin("") {
            (self.respond_outside(&request), pages::outer_policy(&full, &strict))
        } else {
            return refusal(StatusCode::MISDIRECTED_REQUEST, "This is not that host.");
        };
        set(&mut response, "content-security-policy", &policy);
        set(&mut response, "connection-allowlist", &allowlist);
        set(&mut response, "cross-origin-resource-policy", "same-site");
        set(&mut response, "origin-agent-cluster", "?1");
        set(&mut response, "referrer-policy", "no-referrer");
        set(&mut response, "x-content-type-options", "nosniff");
        set(&mut response, "x-dns-prefetch-control", "off");
        response
    }

    fn respond_outside(&self, request: &Request<Incoming>) -> Response<Body> {
        let given =
            request.uri().query().and_then(|it| it.strip_prefix("token=")).unwrap_or_default();
        let is_single_use = self.single_use_token.lock().take_if(|it| is_same(given, it)).is_some();
        if !is_single_use && !is_same(given, &self.token) && !self.has_cookie(request.headers()) {
            return refusal(
                StatusCode::FORBIDDEN,
                "Open the address that `umbra code` has printed.",
            );
        }
        let folder = String::from_iter(form_urlencoded::byte_serialize(self.folder.as_bytes()));
        let [full, strict] = [Mode::Full, Mode::Strict]
            .map(|mode| format!("{}/?folder={folder}", self.origin(mode.subdomain())));
        let mut response =
            page(StatusCode::OK, "text/html", pages::outer(&self.title, &full, &strict));
        let cookie = format!(
            "{}={}; Domain={}; HttpOnly; SameSite=Strict",
            self.cookie_name(),
            self.token,
            self.domain
        );
        set(&mut response, "set-cookie", &cookie);
        set(&mut response, "cache-control", "no-store");
        response
    }

    async fn respond_inside(
        &self,
        origin: &str,
        path: &str,
        request: Request<Incoming>,
    ) -> Response<Body> {
        let headers = request.headers();
        let is_foreign = !["", origin].contains(&text(headers, "origin"));
        if !self.has_cookie(headers) || is_foreign || request.method() != Method::GET {
            return refusal(
                StatusCode::FORBIDDEN,
                "Open the address that `umbra code` has printed.",
            );
        } else if text(headers, "sec-fetch-dest") == "document" {
            return refusal(StatusCode::FORBIDDEN, "The editor runs only inside its frame.");
        }
        if let Some(file) = path.strip_prefix("/static/") {
            let own = (file == "start.js").then_some(pages::START_SCRIPT.into());
            let Some(contents) = own.or_else(|| self.front_end.file(file)) else {
                return refusal(StatusCode::NOT_FOUND, "The editor has no such file.");
            };
            let mut response = page(StatusCode::OK, pages::content_type(file), contents);
            set(&mut response, "cache-control", "no-cache");
            return response;
        }
        // A service worker could answer for the whole origin, with no policy at all.
        let is_resource =
            path == "/vscode-remote-resource" && !headers.contains_key("service-worker");
        if is_resource || headers.contains_key(header::UPGRADE) {
            let failed = |_| refusal(StatusCode::BAD_GATEWAY, "The sandbox does not answer.");
            self.forward(request).await.unwrap_or_else(failed)
        } else if path == "/" {
            page(StatusCode::OK, "text/html", pages::workbench(&self.front_end.prefix()))
        } else {
            refusal(StatusCode::NOT_FOUND, "The editor has no such page.")
        }
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let stream = TokioIo::new(UnixStream::connect(&self.socket).await?);
        let (mut server, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        let mut outbound = Request::get(request.uri()).body(Empty::<Bytes>::new())?;
        *outbound.headers_mut() = only(&TO_SANDBOX, request.headers());
        let mut answer = server.send_request(outbound).await?;
        if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !request.headers().contains_key(header::UPGRADE) {
                return Err("it has switched protocols unasked".into());
            }
            let browser = hyper::upgrade::on(&mut request);
            let sandbox = hyper::upgrade::on(&mut answer);
            tokio::spawn(async {
                let mut browser = TokioIo::new(browser.await?);
                let mut sandbox = TokioIo::new(sandbox.await?);
                Ok::<_, Failure>(tokio::io::copy_bidirectional(&mut browser, &mut sandbox).await?)
            });
        }
        let (head, body) = answer.into_parts();
        let mut response = Response::new(Either::Right(body));
        *response.status_mut() = head.status;
        *response.headers_mut() = only(&FROM_SANDBOX, &head.headers);
        Ok(response)
    }
}
