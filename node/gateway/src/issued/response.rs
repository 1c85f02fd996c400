//! Finding the credentials that a response issues.
//!
//! Not all that a response holds has been issued: an agent can have a host repeat a stranger's key.
//! So only four things count: cookies, the URLs that it sends the client to, the headers in an LFS
//! batch, and the tokens in the answer to a trade.

use std::sync::Arc;

use http::{Method, Request, Uri, header, response};
use hyper::body::Body as _;
use umbra_rules::{Host, HostPattern, JsonError, JsonEvent, JsonPosition, JsonStream, JsonVisitor};

use super::sent::Sent;
use super::{Issued, Kind};
use crate::Body;
use crate::canonical::tokens;
use crate::grant::{Grant, Watch};
use crate::presented::{is_credential_parameter, without_scheme};

/// The longest token, and the longest answer that is not JSON.
const MAX_TOKEN: usize = 16 << 10;
/// The most tokens that the answer to a trade can give.
const MAX_TRADED_TOKENS: usize = 32;
/// The most headers and parameters that an LFS batch or a redirect can give.
const MAX_HANDED_OUT: usize = 4000;
/// The parameters with which a registry is asked for a token. None of them is a credential.
const REGISTRY_PARAMETERS: [&str; 5] =
    ["account", "client_id", "offline_token", "scope", "service"];
/// What the path of a request for a token has in one of its last two segments.
const LOGIN_WORDS: [&str; 7] = ["auth", "login", "refresh", "renew", "session", "signin", "token"];
/// How the names of the fields and headers that hold a token end.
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

/// One request to a host that has an injection, until its response begins.
pub(crate) struct Issuing {
    issued: Arc<Issued>,
    host: Host,
    /// Where its tokens are good: at its host, and at the other hosts of the secrets that it carries.
    scope: Vec<HostPattern>,
    path: String,
    sent: Sent,
    is_lfs_batch: bool,
    handouts_left: usize,
    trade: Option<Trade>,
}

/// What a request carries, from the least sign of a trade to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Carries {
    Nothing,
    /// A secret, or a token that was traded for one.
    Credential,
    /// A secret in the place of a placeholder, so the host's client trades somewhere.
    FilledPlaceholder,
    /// The same, by an injection that names this very path.
    FilledPlaceholderForPath,
}

struct Trade {
    gives: Kind,
    /// The answer to a `GET` may be a file that the agent wrote.
    may_be_file: bool,
    reads_any_type: bool,
    tokens_left: usize,
}

impl Carries {
    /// `None` if its answer is not to be believed.
    fn of(grant: &Grant, watch: &Watch, request: &Request<Body>) -> Option<Self> {
        let permit = &watch.permit;
        // A model says whatever it is told to.
        if permit.provider_limits().is_some() {
            return None;
        }
        let used = permit.injections().iter().filter(|(profile, injection)| {
            watch
                .credentials
                .injections
                .iter()
                .any(|(name, id)| name == profile && *id == injection.id)
        });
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
        let presented = grant.presented_to(&permit.target().endpoint.host);
        secrets
            .max()
            .or_else(|| presented.has_token(request.headers()).then_some(Self::Credential))
            .or_else(|| permit.drops_credentials().then_some(Self::Nothing))
    }
}

impl Issuing {
    /// `None` if the request's host has no injection.
    pub(crate) fn of(grant: &Grant, watch: &Watch, request: &mut Request<Body>) -> Option<Self> {
        let host = &watch.permit.target().endpoint.host;
        grant.policy.injections_at(host).next()?;
        let mut issuing =
            Self::new(grant.share.issued.clone(), host, &watch.credentials.hosts, request);
        if let Some(carries) = Carries::of(grant, watch, request) {
            issuing.expect_tokens(request, carries);
        }
        Some(issuing)
    }

    pub(crate) fn new(
        issued: Arc<Issued>,
        host: &Host,
        secrets_hosts: &[HostPattern],
        request: &mut Request<Body>,
    ) -> Self {
        let path = request.uri().path().to_owned();
        Self {
            issued,
            host: host.clone(),
            scope: [&[HostPattern::Exact(host.clone())], secrets_hosts].concat(),
            sent: Sent::record(request),
            is_lfs_batch: request.method() == Method::POST && path.ends_with("/objects/batch"),
            path,
            handouts_left: MAX_HANDED_OUT,
            trade: None,
        }
    }

    /// Takes the request for a trade, if it looks like one. The agent can put the placeholder into
    /// any request, so that alone does not make one of a request that reads or updates an item.
    pub(crate) fn expect_tokens(&mut self, request: &Request<Body>, carries: Carries) {
        let method = request.method();
        let segments = self.path.trim_end_matches('/').rsplit('/').take(2);
        let is_login = [Method::GET, Method::POST, Method::PUT].contains(method)
            && segments
                .map(str::to_ascii_lowercase)
                .any(|segment| LOGIN_WORDS.iter().any(|word| segment.contains(word)));
        let is_trade = match carries {
            Carries::Nothing => self.asks_for_anonymous_token(request, is_login),
            Carries::Credential => is_login,
            Carries::FilledPlaceholder => is_login || method == Method::POST,
            Carries::FilledPlaceholderForPath => true,
        };
        self.trade = is_trade.then_some(Trade {
            gives: if carries == Carries::Nothing { Kind::AnonymousToken } else { Kind::Token },
            may_be_file: method == Method::GET && carries != Carries::FilledPlaceholderForPath,
            reads_any_type: method != Method::GET || carries >= Carries::FilledPlaceholder,
            tokens_left: MAX_TRADED_TOKENS,
        });
    }

    /// A registry gives a token to anybody. Such a request has no room for a stranger's password,
    /// and its path is the registry's own, and not one deep among its users' files.
    fn asks_for_anonymous_token(&self, request: &Request<Body>, is_login: bool) -> bool {
        let query = request.uri().query().unwrap_or_default();
        let is_shallow = self.path.trim_matches('/').split('/').count() <= 2;
        request.method() == Method::GET
            && request.body().is_end_stream()
            && form_urlencoded::parse(query.as_bytes())
                .all(|(name, _)| REGISTRY_PARAMETERS.contains(&&*name))
            && ((is_login && is_shallow)
                || self.issued.has(&self.host, Kind::Realm, self.path.as_bytes()))
    }

    /// Notes what the head issues, and gives a reader if the body may issue more.
    pub(crate) fn read_head(mut self, head: &response::Parts) -> Option<BodyReader> {
        for cookie in head.headers.get_all(header::SET_COOKIE) {
            self.issued.add_cookie(&self.host, cookie.as_bytes());
        }
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(location) = text(header::LOCATION) {
            self.offer_url(location);
        }
        if let Some(challenge) = text(header::WWW_AUTHENTICATE) {
            self.note_realm(challenge);
        }
        if !head.status.is_success() {
            return None;
        }
        let is_stored_file = head.headers.contains_key(header::LAST_MODIFIED);
        self.trade.take_if(|trade| trade.may_be_file && is_stored_file);
        for (name, value) in &head.headers {
            self.offer(name.as_str(), value.as_bytes());
        }
        let content_type = tokens(&head.headers, &header::CONTENT_TYPE).next();
        let media_type = content_type.as_deref().and_then(|it| it.split(';').next()).map(str::trim);
        let is_json = media_type.is_none_or(|it| it == "application/json");
        let is_lfs = media_type == Some("application/vnd.git-lfs+json")
            || (is_json && self.path.ends_with("/lfs/objects/batch"));
        self.is_lfs_batch &= is_lfs && !is_stored_file;
        self.trade.take_if(|trade| !trade.reads_any_type && !is_json);
        (self.is_lfs_batch || self.trade.is_some()).then(|| BodyReader {
            issuing: self,
            json: Some(JsonStream::new(MAX_TOKEN)),
            text: Some(Vec::new()),
        })
    }

    /// Notes `value` if this is a trade, `name` is that of a token, and the sandbox did not send it.
    fn offer(&mut self, name: &str, value: &[u8]) {
        let Some(trade) = self.trade.as_mut().filter(|trade| trade.tokens_left > 0) else { return };
        let token = without_scheme(value);
        if TOKEN_NAMES.iter().any(|ending| name.ends_with(ending)) {
            trade.tokens_left -= 1;
            if self.sent.lacks(token) {
                self.issued.add(&self.scope, trade.gives, token);
            }
        }
    }

    /// Whether one more header or parameter counts: the sandbox did not send it.
    fn hands_out(&mut self, value: &[u8]) -> bool {
        let Some(left) = self.handouts_left.checked_sub(1) else { return false };
        self.handouts_left = left;
        self.sent.lacks(without_scheme(value))
    }

    /// Notes the credentials in the query of a URL to which the origin sends the client.
    fn offer_url(&mut self, url: &str) {
        let Some((host, url)) = self.resolve(url) else { return };
        for (name, value) in form_urlencoded::parse(url.query().unwrap_or_default().as_bytes()) {
            if is_credential_parameter(&name, &value, true) && self.hands_out(value.as_bytes()) {
                self.issued.add_parameter(&host, url.path(), &name, &value);
            }
        }
    }

    /// Notes where a challenge such as `Bearer realm="https://a.test/token"` says that tokens are.
    fn note_realm(&self, challenge: &str) {
        let realm = challenge.split("realm=\"").nth(1).and_then(|rest| rest.split('"').next());
        if let Some((host, url)) =
            realm.filter(|it| it.contains("://")).and_then(|it| self.resolve(it))
        {
            self.issued.add(&[HostPattern::Exact(host)], Kind::Realm, url.path().as_bytes());
        }
    }

    /// Where a reference leads from this request, if the origin speaks for that host.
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

impl JsonVisitor for Issuing {
    type Error = JsonError;

    fn visit(&mut self, at: JsonPosition<'_>, event: JsonEvent<'_>) -> Result<(), JsonError> {
        let JsonEvent::Text(value) = event else { return Ok(()) };
        if self.is_lfs_batch && at.above(1) == "header" && at.above(3) == "actions" {
            if self.hands_out(value) {
                self.issued.add(&self.scope, Kind::LfsHeader, value);
            }
        } else if self.is_lfs_batch && at.above(0) == "href" && at.above(2) == "actions" {
            self.offer_url(&String::from_utf8_lossy(value));
        } else if !at.in_array {
            // A list holds what is stored at the host, and the agent may have put that there.
            self.offer(at.above(0), value);
        }
        Ok(())
    }
}

/// Reads a response's body. It notes each credential before the sandbox can have the whole of it.
pub(crate) struct BodyReader {
    issuing: Issuing,
    /// `None` once the body has turned out not to be JSON.
    json: Option<JsonStream>,
    /// The body, while it is short.
    text: Option<Vec<u8>>,
}

impl BodyReader {
    pub(crate) fn push(&mut self, chunk: &[u8]) {
        self.json.take_if(|json| json.push(chunk, &mut self.issuing).is_err());
        self.text.take_if(|text| text.len() + chunk.len() > MAX_TOKEN);
        self.text.iter_mut().for_each(|text| text.extend_from_slice(chunk));
    }

    /// A body that is not a JSON object is a form, or the token alone.
    pub(crate) fn finish(mut self) {
        let Some(text) = self.text.filter(|_| self.json.is_none()) else { return };
        let ([b'"', text @ .., b'"'] | text) = text.trim_ascii();
        self.issuing.offer("token", text);
        for (name, value) in form_urlencoded::parse(text) {
            self.issuing.offer(&name.to_ascii_lowercase(), value.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use http::Response;
    use http_body_util::BodyExt;

    use super::super::sent::MAX_REQUEST;
    use super::Carries::*;
    use super::*;

    const JSON: &str = "content-type: application/json";
    const TEXT: &str = "content-type: text/plain";
    const LFS: &str = "content-type: application/vnd.git-lfs+json";
    const STORED: &str = "last-modified: Thu, 01 Jan 2026 00:00:00 GMT";
    const TOKEN: &str = r#"{"data": {"accessToken": "t0ken"}}"#;
    const BATCH: &str =
        r#"{"objects": [{"actions": {"upload": {"header": {"Authorization": "Basic t0ken"}}}}]}"#;

    /// Shows `issued` an answer to `METHOD PATH [BODY]`, with one header.
    fn exchange(issued: &Arc<Issued>, carries: Carries, request: &str, header: &str, answer: &str) {
        let mut words = request.splitn(3, ' ');
        let request = Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
        let mut request = request.body(crate::whole(words.collect::<String>())).unwrap();
        let mut issuing = Issuing::new(issued.clone(), &host(), &[], &mut request);
        issuing.expect_tokens(&request, carries);
        block_on(request.into_body().collect()).unwrap();
        let (name, value) = header.split_once(": ").unwrap();
        let response = Response::builder().header(name, value).body(());
        if let Some(mut reader) = issuing.read_head(&response.unwrap().into_parts().0) {
            answer.as_bytes().chunks(3).for_each(|chunk| reader.push(chunk));
            reader.finish();
        }
    }

    fn host() -> Host {
        "a.test".parse().unwrap()
    }

    /// Whether the answer issues `t0ken`.
    fn issues(carries: Carries, request: &str, header: &str, answer: &str) -> bool {
        let issued = Arc::default();
        exchange(&issued, carries, request, header, answer);
        let kind = if carries == Nothing { Kind::AnonymousToken } else { Kind::Token };
        issued.has(&host(), kind, b"t0ken")
            || issued.has(&host(), Kind::LfsHeader, b"Basic t0ken")
            || issued.has_parameter(&host(), "/files/1", "auth", "t0ken")
    }

    #[test]
    fn a_trade_issues_tokens() {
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
        assert!(issues(Nothing, "POST /info/lfs/objects/batch {}", JSON, BATCH));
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
        for carries in [Nothing, Credential, FilledPlaceholder] {
            assert!(issues(carries, "GET /raw/token", "age: 1", TOKEN));
            assert!(!issues(carries, "GET /raw/token", STORED, TOKEN));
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
            assert!(
                !issues(FilledPlaceholder, &format!("POST /login{sent}"), JSON, TOKEN),
                "{sent}"
            );
        }
    }

    #[test]
    fn a_registry_issues_an_anonymous_token_but_none_for_a_strangers_password() {
        assert!(issues(Nothing, "GET /token?service=a.test&scope=repository:a:pull", JSON, TOKEN));
        for request in
            ["GET /token?user=a&pw=b", "POST /token", "GET /token pw=b", "GET /a/b/token"]
        {
            assert!(!issues(Nothing, request, JSON, TOKEN), "{request}");
        }
        let issued = Arc::default();
        let challenge = r#"www-authenticate: Bearer realm="https://a.test/a/b/token",service="a""#;
        exchange(&issued, Nothing, "GET /v2/", challenge, "");
        exchange(&issued, Nothing, "GET /a/b/token", JSON, TOKEN);
        assert!(issued.has(&host(), Kind::AnonymousToken, b"t0ken"));
    }

    #[test]
    fn a_location_issues_its_parameters_for_its_own_path() {
        let leads = |request, to: &str| issues(Nothing, request, &format!("location: {to}"), "");
        for place in ["https://a.test/files/1", "//a.test/files/1", "/files/1", "1", ""] {
            assert!(leads("GET /files/1", &format!("{place}?a=b&auth=t0ken")), "{place}");
        }
        assert!(!leads("GET /", "/files/2?auth=t0ken"));
        assert!(!leads("GET /", "https://b.test/files/1?auth=t0ken"));
        assert!(!leads("GET /go?to=/files/1%3Fauth%3Dt%2530ken", "/files/1?auth=t0ken"));
        let batch = r#"{"objects": [{"actions": {"upload": {"href": "/files/1?auth=t0ken"}}}]}"#;
        assert!(issues(Nothing, "POST /objects/batch", LFS, batch));
    }

    #[test]
    fn a_trade_is_read_up_to_the_limits_on_its_request_and_its_answer() {
        let trade = |request: &str, answer: &str| issues(FilledPlaceholder, request, JSON, answer);
        let request = |size| format!("POST /login {}", "x".repeat(size));
        assert!(trade(&request(MAX_REQUEST), TOKEN));
        assert!(!trade(&request(MAX_REQUEST + 1), TOKEN));
        let after = |count| format!(r#"{{{}"token": "t0ken"}}"#, r#""key": "k", "#.repeat(count));
        assert!(trade("POST /login", &after(MAX_TRADED_TOKENS - 1)));
        assert!(!trade("POST /login", &after(MAX_TRADED_TOKENS)));
        let padded = |size| format!("t0ken{}", " ".repeat(size - 5));
        assert!(trade("POST /login", &padded(MAX_TOKEN)));
        assert!(!trade("POST /login", &padded(MAX_TOKEN + 1)));
    }

    #[test]
    fn an_lfs_batch_is_read_up_to_the_limit_on_its_headers() {
        let after = |count| {
            let others = format!(r#"{}"Authorization""#, r#""a": "1", "#.repeat(count));
            issues(
                Nothing,
                "POST /objects/batch",
                LFS,
                &BATCH.replace(r#""Authorization""#, &others),
            )
        };
        assert!(after(MAX_HANDED_OUT - 1) && !after(MAX_HANDED_OUT));
    }
}
