//! Finding the credentials that a response issues, and adding them to the allowlist.
//!
//! A credential in a response is not always issued by the origin: an agent can make a host echo an
//! attacker's key. So only four sources count: cookies, redirect URLs, the headers and URLs in a
//! Git LFS batch response, and the tokens in the response to a token exchange, such as a login.

use std::sync::Arc;

use http::{Method, Request, Uri, header, response};
use hyper::body::Body as _;
use umbra_rules::{Host, HostPattern, JsonError, JsonEvent, JsonPosition, JsonStream, JsonVisitor};

use super::filter::{CredentialFilter, is_credential_parameter, without_scheme};
use super::sent::SentRequest;
use crate::allowlist::{Allowlist, Kind};
use crate::body::Body;
use crate::canonical::tokens;
use crate::watch::PolicyWatch;

/// The longest token, and the longest response body that is read if it is not JSON.
const MAX_TOKEN: usize = 16 << 10;
/// The most tokens that one token exchange can issue.
const MAX_EXCHANGED_TOKENS: usize = 32;
/// The most headers and URL parameters that one LFS batch or redirect can issue.
const MAX_URL_AND_LFS_VALUES: usize = 4000;
/// The parameters of a token request to a container registry. None of them is a credential.
const REGISTRY_PARAMETERS: [&str; 5] =
    ["account", "client_id", "offline_token", "scope", "service"];
/// A request is a login if one of the last two segments of its path contains one of these.
const LOGIN_WORDS: [&str; 7] = ["auth", "login", "refresh", "renew", "session", "signin", "token"];
/// The suffixes that mark a field or a header as holding a token.
const TOKEN_NAMES: [&str; 12] = [
    "access",
    "auth",
    "authorization",
    "bearer",
    "credential",
    "jwt",
    "key",
    "session",
    "sessionid",
    "sid",
    "ticket",
    "token",
];

/// Captures the credentials in the response to one request.
pub(crate) struct Capture {
    allowlist: Arc<Allowlist>,
    host: Host,
    /// The hosts at which captured tokens are valid: `host`, and the hosts of the injected secrets.
    scope: Vec<HostPattern>,
    path: String,
    sent: SentRequest,
    is_lfs_batch: bool,
    values_left: usize,
    exchange: Option<TokenExchange>,
}

/// How a request is authenticated, from the weakest sign of a token exchange to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Auth {
    Anonymous,
    /// An injected secret, or a token that was issued in exchange for one.
    Credential,
    /// A secret that replaced a placeholder. Such an injection is for clients that exchange tokens.
    FilledPlaceholder,
    /// The same, and the injection names this exact path.
    FilledPlaceholderForPath,
}

struct TokenExchange {
    kind: Kind,
    /// Whether the response could be a file that the agent has stored there, as for most `GET`s.
    may_be_file: bool,
    reads_any_type: bool,
    tokens_left: usize,
}

impl Auth {
    /// Returns `None` if no token in the response may be trusted.
    fn of(watch: &PolicyWatch, request: &Request<Body>) -> Option<Self> {
        let PolicyWatch { permit, context, .. } = watch;
        // A model says whatever it is told to.
        if permit.provider_limits().is_some() {
            return None;
        }
        let used = permit.injections().iter().filter(|(name, it)| watch.secrets.uses(name, it));
        let secrets = used.map(|(_, injection)| {
            let mut paths = injection.requests.path_patterns();
            match injection.needs_placeholder() {
                true if paths.any(|path| path.as_str() == request.uri().path()) => {
                    Self::FilledPlaceholderForPath
                }
                true => Self::FilledPlaceholder,
                false => Self::Credential,
            }
        });
        let host = &permit.target().endpoint.host;
        let allowlist = &context.resources.allowlist;
        let filter = CredentialFilter { policy: &context.policy, allowlist, host };
        secrets
            .max()
            .or_else(|| filter.has_token(request.headers()).then_some(Self::Credential))
            .or_else(|| permit.drops_credentials().then_some(Self::Anonymous))
    }
}

impl Capture {
    /// Returns `None` if the request's host has no injection.
    pub(crate) fn of(watch: &PolicyWatch, request: &mut Request<Body>) -> Option<Self> {
        let host = &watch.permit.target().endpoint.host;
        watch.context.policy.injections_at(host).next()?;
        let allowlist = watch.context.resources.allowlist.clone();
        let mut capture = Self::new(allowlist, host, &watch.secrets.hosts, request);
        if let Some(auth) = Auth::of(watch, request) {
            capture.expect_tokens(request, auth);
        }
        Some(capture)
    }

    pub(crate) fn new(
        allowlist: Arc<Allowlist>,
        host: &Host,
        secrets_hosts: &[HostPattern],
        request: &mut Request<Body>,
    ) -> Self {
        let path = request.uri().path().to_owned();
        Self {
            allowlist,
            host: host.clone(),
            scope: [&[HostPattern::Exact(host.clone())], secrets_hosts].concat(),
            sent: SentRequest::record(request),
            is_lfs_batch: request.method() == Method::POST && path.ends_with("/objects/batch"),
            path,
            values_left: MAX_URL_AND_LFS_VALUES,
            exchange: None,
        }
    }

    /// Decides whether the request is a token exchange. A filled placeholder alone is not enough,
    /// because the agent can put one into a request that reads or updates a stored item.
    pub(crate) fn expect_tokens(&mut self, request: &Request<Body>, auth: Auth) {
        let method = request.method();
        let segments = self.path.trim_end_matches('/').rsplit('/').take(2);
        let is_login = [Method::GET, Method::POST, Method::PUT].contains(method)
            && segments
                .map(str::to_ascii_lowercase)
                .any(|segment| LOGIN_WORDS.iter().any(|word| segment.contains(word)));
        let is_exchange = match auth {
            Auth::Anonymous => self.asks_for_anonymous_token(request, is_login),
            Auth::Credential => is_login,
            Auth::FilledPlaceholder => is_login || method == Method::POST,
            Auth::FilledPlaceholderForPath => true,
        };
        self.exchange = is_exchange.then_some(TokenExchange {
            kind: if auth == Auth::Anonymous { Kind::AnonymousToken } else { Kind::Token },
            may_be_file: method == Method::GET && auth != Auth::FilledPlaceholderForPath,
            reads_any_type: method != Method::GET || auth >= Auth::FilledPlaceholder,
            tokens_left: MAX_EXCHANGED_TOKENS,
        });
    }

    /// Whether this is a request for a registry's anonymous token. It must have no room for an
    /// attacker's password, and its path must be the registry's own and not a user's file.
    fn asks_for_anonymous_token(&self, request: &Request<Body>, is_login: bool) -> bool {
        let query = request.uri().query().unwrap_or_default();
        let is_shallow = self.path.trim_matches('/').split('/').count() <= 2;
        request.method() == Method::GET
            && request.body().is_end_stream()
            && form_urlencoded::parse(query.as_bytes())
                .all(|(name, _)| REGISTRY_PARAMETERS.contains(&&*name))
            && ((is_login && is_shallow)
                || self.allowlist.has(&self.host, Kind::Realm, self.path.as_bytes()))
    }

    /// Captures the credentials in the head. Returns a reader if the body may issue more.
    pub(crate) fn read_head(mut self, head: &response::Parts) -> Option<BodyCapture> {
        for cookie in head.headers.get_all(header::SET_COOKIE) {
            self.allowlist.add_cookie(&self.host, cookie.as_bytes());
        }
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(location) = text(header::LOCATION) {
            self.capture_url(location);
        }
        if let Some(challenge) = text(header::WWW_AUTHENTICATE) {
            self.capture_realm(challenge);
        }
        if !head.status.is_success() {
            return None;
        }
        let is_stored_file = head.headers.contains_key(header::LAST_MODIFIED);
        self.exchange.take_if(|exchange| exchange.may_be_file && is_stored_file);
        for (name, value) in &head.headers {
            self.capture_token(name.as_str(), value.as_bytes());
        }
        let content_type = tokens(&head.headers, &header::CONTENT_TYPE).next();
        let media_type = content_type.as_deref().and_then(|it| it.split(';').next()).map(str::trim);
        let is_json = media_type.is_none_or(|it| it == "application/json");
        let is_lfs = media_type == Some("application/vnd.git-lfs+json")
            || (is_json && self.path.ends_with("/lfs/objects/batch"));
        self.is_lfs_batch &= is_lfs && !is_stored_file;
        self.exchange.take_if(|exchange| !exchange.reads_any_type && !is_json);
        (self.is_lfs_batch || self.exchange.is_some()).then(|| BodyCapture {
            capture: self,
            json: Some(JsonStream::new(MAX_TOKEN)),
            text: Some(Vec::new()),
        })
    }

    /// Captures `value` if this is a token exchange, `name` marks a token, and it is not an echo.
    fn capture_token(&mut self, name: &str, value: &[u8]) {
        let Some(exchange) = self.exchange.as_mut().filter(|exchange| exchange.tokens_left > 0)
        else {
            return;
        };
        let token = without_scheme(value);
        if TOKEN_NAMES.iter().any(|ending| name.ends_with(ending)) {
            exchange.tokens_left -= 1;
            if self.sent.lacks(token) {
                self.allowlist.add(&self.scope, exchange.kind, token);
            }
        }
    }

    /// Whether an LFS header or a URL parameter is within the limit, and is not an echo.
    fn counts_as_issued(&mut self, value: &[u8]) -> bool {
        let Some(left) = self.values_left.checked_sub(1) else { return false };
        self.values_left = left;
        self.sent.lacks(without_scheme(value))
    }

    /// Captures the credentials in the query of a URL to which the origin sends the client.
    fn capture_url(&mut self, url: &str) {
        let Some((host, url)) = self.resolve(url) else { return };
        for (name, value) in form_urlencoded::parse(url.query().unwrap_or_default().as_bytes()) {
            if is_credential_parameter(&name, &value, true)
                && self.counts_as_issued(value.as_bytes())
            {
                self.allowlist.add_parameter(&host, url.path(), &name, &value);
            }
        }
    }

    /// Captures the token endpoint from a challenge such as `Bearer realm="https://a.test/token"`.
    fn capture_realm(&self, challenge: &str) {
        let realm = challenge.split("realm=\"").nth(1).and_then(|rest| rest.split('"').next());
        if let Some((host, url)) =
            realm.filter(|it| it.contains("://")).and_then(|it| self.resolve(it))
        {
            self.allowlist.add(&[HostPattern::Exact(host)], Kind::Realm, url.path().as_bytes());
        }
    }

    /// Resolves a URL reference against this request. Returns `None` if its host is out of scope.
    fn resolve(&self, reference: &str) -> Option<(Host, Uri)> {
        let before_query = reference.split('?').next()?;
        let base = match before_query.as_bytes() {
            [] => &self.path,
            [b'/', b'/', ..] => "https:",
            [b'/', ..] => "",
            _ if before_query.contains("://") => "",
            _ => &self.path[..=self.path.rfind('/')?],
        };
        let url: Uri = format!("{base}{reference}").parse().ok()?;
        let host = url.host().map_or(Some(self.host.clone()), |host| host.parse().ok())?;
        self.scope.iter().any(|hosts| hosts.matches(&host)).then_some((host, url))
    }
}

impl JsonVisitor for Capture {
    type Error = JsonError;

    fn visit(&mut self, at: JsonPosition<'_>, event: JsonEvent<'_>) -> Result<(), JsonError> {
        let JsonEvent::Text(value) = event else { return Ok(()) };
        if self.is_lfs_batch && at.above(1) == "header" && at.above(3) == "actions" {
            if self.counts_as_issued(value) {
                self.allowlist.add(&self.scope, Kind::LfsHeader, value);
            }
        } else if self.is_lfs_batch && at.above(0) == "href" && at.above(2) == "actions" {
            self.capture_url(&String::from_utf8_lossy(value));
        } else if !at.in_array {
            // Arrays are skipped: they list what the host stores, which the agent may have written.
            self.capture_token(at.above(0), value);
        }
        Ok(())
    }
}

/// Reads a response body, and captures each credential before the sandbox has received all of it.
pub(crate) struct BodyCapture {
    capture: Capture,
    /// `None` once the body has turned out not to be JSON.
    json: Option<JsonStream>,
    /// The body so far, until it exceeds `MAX_TOKEN`.
    text: Option<Vec<u8>>,
}

impl BodyCapture {
    pub(crate) fn push(&mut self, chunk: &[u8]) {
        self.json.take_if(|json| json.push(chunk, &mut self.capture).is_err());
        self.text.take_if(|text| text.len() + chunk.len() > MAX_TOKEN);
        if let Some(text) = &mut self.text {
            text.extend_from_slice(chunk);
        }
    }

    /// Reads a body that is not a JSON object as a bare token, and as a form.
    pub(crate) fn finish(mut self) {
        let Some(text) = self.text.filter(|_| self.json.is_none()) else { return };
        let ([b'"', text @ .., b'"'] | text) = text.trim_ascii();
        self.capture.capture_token("token", text);
        for (name, value) in form_urlencoded::parse(text) {
            self.capture.capture_token(&name.to_ascii_lowercase(), value.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use http::Response;
    use http_body_util::BodyExt;

    use super::super::sent::MAX_REQUEST;
    use super::Auth::*;
    use super::*;

    const JSON: &str = "content-type: application/json";
    const TEXT: &str = "content-type: text/plain";
    const LFS: &str = "content-type: application/vnd.git-lfs+json";
    const STORED: &str = "last-modified: Thu, 01 Jan 2026 00:00:00 GMT";
    const TOKEN: &str = r#"{"data": {"accessToken": "t0ken"}}"#;
    const BATCH: &str =
        r#"{"objects": [{"actions": {"upload": {"header": {"Authorization": "Basic t0ken"}}}}]}"#;

    /// Captures from a response with one header. `request` is `METHOD PATH [BODY]`.
    fn exchange(
        allowlist: &Arc<Allowlist>,
        auth: Auth,
        request: &str,
        header: &str,
        response: &str,
    ) {
        let mut words = request.splitn(3, ' ');
        let request = Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
        let mut request = request.body(crate::body::full(words.collect::<String>())).unwrap();
        let mut capture = Capture::new(allowlist.clone(), &host(), &[], &mut request);
        capture.expect_tokens(&request, auth);
        block_on(request.into_body().collect()).unwrap();
        let (name, value) = header.split_once(": ").unwrap();
        let (head, ()) = Response::builder().header(name, value).body(()).unwrap().into_parts();
        if let Some(mut reader) = capture.read_head(&head) {
            response.as_bytes().chunks(3).for_each(|chunk| reader.push(chunk));
            reader.finish();
        }
    }

    fn host() -> Host {
        "a.test".parse().unwrap()
    }

    /// Whether the response issues `t0ken`.
    fn issues(auth: Auth, request: &str, header: &str, response: &str) -> bool {
        let allowlist = Arc::default();
        exchange(&allowlist, auth, request, header, response);
        let kind = if auth == Anonymous { Kind::AnonymousToken } else { Kind::Token };
        allowlist.has(&host(), kind, b"t0ken")
            || allowlist.has(&host(), Kind::LfsHeader, b"Basic t0ken")
            || allowlist.has_parameter(&host(), "/files/1", "auth", "t0ken")
    }

    #[test]
    fn a_token_exchange_issues_tokens() {
        assert!(issues(Credential, "GET /v2/token", JSON, TOKEN));
        assert!(issues(Credential, "POST /oauth/x", TEXT, "scope=a&access_token=t0ken"));
        assert!(issues(FilledPlaceholder, "POST /exchange a=b", JSON, TOKEN));
        assert!(issues(FilledPlaceholder, r#"POST /exchange {"a": "\u0062"}"#, TEXT, "t0ken\n"));
        assert!(issues(FilledPlaceholder, "GET /token", TEXT, "t0ken"));
        assert!(issues(FilledPlaceholderForPath, "GET /exchange", STORED, TOKEN));
    }

    #[test]
    fn an_lfs_batch_issues_the_headers_that_it_was_not_sent() {
        assert!(issues(Credential, "POST /x/objects/batch {}", LFS, BATCH));
        assert!(issues(Anonymous, "POST /info/lfs/objects/batch {}", JSON, BATCH));
        assert!(!issues(Credential, "POST /x/objects/batch {}", JSON, BATCH));
        assert!(!issues(Credential, "GET /raw/objects/batch", LFS, BATCH));
        assert!(!issues(Credential, "POST /raw/lfs/objects/batch", STORED, BATCH));
        assert!(!issues(Credential, &format!("POST /info/lfs/objects/batch {BATCH}"), LFS, BATCH));
    }

    #[test]
    fn what_a_host_has_stored_is_not_issued() {
        assert!(!issues(Credential, "POST /items", JSON, TOKEN));
        assert!(!issues(Credential, "GET /raw/token", TEXT, TOKEN));
        for request in ["GET /items/1", "PATCH /items/1 {}", "PUT /items/1 {}", "PATCH /sessions/1"]
        {
            assert!(!issues(FilledPlaceholder, request, JSON, TOKEN), "{request}");
        }
        for auth in [Anonymous, Credential, FilledPlaceholder] {
            assert!(issues(auth, "GET /raw/token", "age: 1", TOKEN));
            assert!(!issues(auth, "GET /raw/token", STORED, TOKEN));
        }
        let listed = r#"{"title": "t0ken", "all": [{"token": "t0ken"}]}"#;
        assert!(!issues(FilledPlaceholder, "POST /login", JSON, listed));
    }

    #[test]
    fn what_a_host_repeats_is_not_issued_however_it_was_spelled() {
        let deep = format!(r#"{{"x": "t\u0030ken", "y": {}{}}}"#, "[".repeat(129), "]".repeat(129));
        for sent in [
            "?x=t%30ken",
            "?x=t%2530ken",
            r#" {"x": "t\u0030ken", "x": 1}"#,
            r#" {"x": "t\x30ken"}"#,
            " json=%22t%5Cu0030ken%22",
            " t\x000\0k\0e\0n\0",
            &format!(" {deep}"),
        ] {
            let request = format!("POST /login{sent}");
            assert!(!issues(FilledPlaceholder, &request, JSON, TOKEN), "{sent}");
        }
    }

    #[test]
    fn a_registry_issues_an_anonymous_token_but_none_for_a_strangers_password() {
        assert!(issues(
            Anonymous,
            "GET /token?service=a.test&scope=repository:a:pull",
            JSON,
            TOKEN
        ));
        for request in
            ["GET /token?user=a&pw=b", "POST /token", "GET /token pw=b", "GET /a/b/token"]
        {
            assert!(!issues(Anonymous, request, JSON, TOKEN), "{request}");
        }
        let allowlist = Arc::default();
        let challenge = r#"www-authenticate: Bearer realm="https://a.test/a/b/token",service="a""#;
        exchange(&allowlist, Anonymous, "GET /v2/", challenge, "");
        exchange(&allowlist, Anonymous, "GET /a/b/token", JSON, TOKEN);
        assert!(allowlist.has(&host(), Kind::AnonymousToken, b"t0ken"));
    }

    #[test]
    fn a_location_issues_its_parameters_for_its_own_path() {
        let leads = |request, to: &str| issues(Anonymous, request, &format!("location: {to}"), "");
        for place in ["https://a.test/files/1", "//a.test/files/1", "/files/1", "1", ""] {
            assert!(leads("GET /files/1", &format!("{place}?a=b&auth=t0ken")), "{place}");
        }
        assert!(!leads("GET /", "/files/2?auth=t0ken"));
        assert!(!leads("GET /", "https://b.test/files/1?auth=t0ken"));
        assert!(!leads("GET /go?to=/files/1%3Fauth%3Dt%2530ken", "/files/1?auth=t0ken"));
        let batch = r#"{"objects": [{"actions": {"upload": {"href": "/files/1?auth=t0ken"}}}]}"#;
        assert!(issues(Anonymous, "POST /objects/batch", LFS, batch));
    }

    #[test]
    fn a_token_exchange_is_read_up_to_the_limits_on_its_request_and_its_response() {
        let exchange =
            |request: &str, response: &str| issues(FilledPlaceholder, request, JSON, response);
        let request = |size| format!("POST /login {}", "x".repeat(size));
        assert!(exchange(&request(MAX_REQUEST), TOKEN));
        assert!(!exchange(&request(MAX_REQUEST + 1), TOKEN));
        let after = |count| format!(r#"{{{}"token": "t0ken"}}"#, r#""key": "k", "#.repeat(count));
        assert!(exchange("POST /login", &after(MAX_EXCHANGED_TOKENS - 1)));
        assert!(!exchange("POST /login", &after(MAX_EXCHANGED_TOKENS)));
        let padded = |size| format!("t0ken{}", " ".repeat(size - 5));
        assert!(exchange("POST /login", &padded(MAX_TOKEN)));
        assert!(!exchange("POST /login", &padded(MAX_TOKEN + 1)));
    }

    #[test]
    fn an_lfs_batch_is_read_up_to_the_limit_on_its_headers() {
        let after = |count| {
            let others = format!(r#"{}"Authorization""#, r#""a": "1", "#.repeat(count));
            let batch = BATCH.replace(r#""Authorization""#, &others);
            issues(Anonymous, "POST /objects/batch", LFS, &batch)
        };
        assert!(after(MAX_URL_AND_LFS_VALUES - 1) && !after(MAX_URL_AND_LFS_VALUES));
    }
}
