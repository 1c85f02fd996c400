//! Finding the credentials that a response issues.
//!
//! Not all that a response holds has been issued: an agent can have a host repeat a stranger's key.
//! So only three things count: cookies, the headers in an LFS batch, and the tokens in the answer
//! to a request that traded a secret for them.

use std::sync::Arc;

use http::{Method, Request, header, response};
use http_body_util::BodyExt;
use memchr::memmem;
use parking_lot::Mutex;
use umbra_rules::{
    Host, HostPattern, Injection, JsonError, JsonEvent, JsonPosition, JsonStream, JsonVisitor,
};

use super::{Issued, Kind};
use crate::Body;
use crate::canonical::tokens;
use crate::grant::{Grant, Watch};
use crate::presented::without_scheme;

/// The longest token, and the longest answer that is not JSON.
const MAX_TOKEN: usize = 16 << 10;
/// The largest request that can be a trade, and the most tokens that its answer can give.
const MAX_TRADE: usize = 64 << 10;
const MAX_TRADED_TOKENS: usize = 32;
/// What the path of a request for a token has in one of its last two segments.
const LOGIN_WORDS: [&str; 5] = ["auth", "login", "session", "signin", "token"];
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
    is_lfs_batch: bool,
    trade: Option<Trade>,
}

struct Trade {
    /// What the sandbox has sent, or `None` once that is too much. Nothing in it can be issued.
    sent: Arc<Mutex<Option<Sent>>>,
    /// Whether an answer of any type is read. That to a `GET` may be a file that the agent wrote.
    reads_any_type: bool,
    tokens_left: usize,
}

struct Sent {
    head: Vec<u8>,
    body: Vec<u8>,
}

impl Issuing {
    /// `None` if the request's host has no injection.
    pub(crate) fn of(grant: &Grant, watch: &Watch, request: &mut Request<Body>) -> Option<Self> {
        let host = &watch.permit.target().endpoint.host;
        let declared = grant.policy.injections_at(host).map(Injection::needs_placeholder).max()?;
        let credentials = &watch.credentials;
        let mut issuing = Self::new(grant.share.issued.clone(), host, &credentials.hosts, request);
        let is_ours =
            !credentials.is_empty() || grant.presented_to(host).has_token(request.headers());
        // A model says whatever it is told to.
        if is_ours && watch.permit.provider_limits().is_none() {
            issuing.expect_tokens(request, declared);
        }
        Some(issuing)
    }

    pub(crate) fn new(
        issued: Arc<Issued>,
        host: &Host,
        secrets_hosts: &[HostPattern],
        request: &Request<Body>,
    ) -> Self {
        Self {
            issued,
            host: host.clone(),
            scope: [&[HostPattern::Exact(host.clone())], secrets_hosts].concat(),
            is_lfs_batch: request.method() == Method::POST
                && request.uri().path().ends_with("/objects/batch"),
            trade: None,
        }
    }

    /// For a request that carries a secret, or a token that was traded for one. It is taken for a
    /// trade if its path says so, or if a profile has `declared` that the host's client trades.
    pub(crate) fn expect_tokens(&mut self, request: &mut Request<Body>, declared: bool) {
        let segments = request.uri().path().trim_end_matches('/').rsplit('/').take(2);
        let is_login = segments
            .map(str::to_ascii_lowercase)
            .any(|segment| LOGIN_WORDS.iter().any(|word| segment.contains(word)));
        if !(declared || is_login) || request.headers().contains_key(header::CONTENT_ENCODING) {
            return;
        }
        let mut head = request.uri().to_string().into_bytes();
        head.extend(request.headers().values().flat_map(|value| value.as_bytes()));
        let sent = Arc::new(Mutex::new(Some(Sent { head, body: Vec::new() })));
        self.trade = Some(Trade {
            sent: sent.clone(),
            reads_any_type: request.method() != Method::GET || (declared && is_login),
            tokens_left: MAX_TRADED_TOKENS,
        });
        let body = std::mem::take(request.body_mut()).map_frame(move |frame| {
            let data = frame.data_ref().map_or(&[][..], |data| data);
            let mut sent = sent.lock();
            sent.take_if(|sent| sent.body.len() + data.len() > MAX_TRADE);
            sent.iter_mut().for_each(|sent| sent.body.extend_from_slice(data));
            frame
        });
        *request.body_mut() = body.boxed_unsync();
    }

    /// Notes what the head issues, and gives a reader if the body may issue more.
    pub(crate) fn read_head(mut self, head: &response::Parts) -> Option<BodyReader> {
        for cookie in head.headers.get_all(header::SET_COOKIE) {
            self.issued.add_cookie(&self.host, cookie.as_bytes());
        }
        if !head.status.is_success() {
            return None;
        }
        for (name, value) in &head.headers {
            self.offer(name.as_str(), value.as_bytes());
        }
        let content_type = tokens(&head.headers, &header::CONTENT_TYPE).next();
        let media_type = content_type.as_deref().and_then(|it| it.split(';').next()).map(str::trim);
        let is_json = media_type.is_none_or(|it| it == "application/json");
        self.is_lfs_batch &= is_json || media_type == Some("application/vnd.git-lfs+json");
        let is_stored_file = head.headers.contains_key(header::LAST_MODIFIED);
        self.trade.take_if(|trade| !trade.reads_any_type && (is_stored_file || !is_json));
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
            if trade.sent.lock().as_ref().is_some_and(|sent| !sent.holds(token)) {
                self.issued.add(&self.scope, Kind::Token, token);
            }
        }
    }
}

impl Sent {
    /// Whether `token` is in it: plain, or with the escapes of a URL or of JSON.
    fn holds(&self, token: &[u8]) -> bool {
        let json = serde_json::from_slice::<serde_json::Value>(&self.body);
        let json = json.map(|value| value.to_string().into_bytes()).unwrap_or_default();
        [&self.head, &self.body, &json].into_iter().any(|text| {
            let decoded: Vec<u8> = percent_encoding::percent_decode(text).collect();
            memmem::find(text, token).or(memmem::find(&decoded, token)).is_some()
        })
    }
}

impl JsonVisitor for Issuing {
    type Error = JsonError;

    fn visit(&mut self, at: JsonPosition<'_>, event: JsonEvent<'_>) -> Result<(), JsonError> {
        let JsonEvent::Text(value) = event else { return Ok(()) };
        if self.is_lfs_batch && at.above(1) == "header" && at.above(3) == "actions" {
            self.issued.add(&self.scope, Kind::LfsHeader, value);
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

    use super::*;

    const JSON: &str = "application/json";
    const TOKEN: &str = r#"{"data": {"accessToken": "t0ken"}}"#;

    /// Whether `t0ken` is issued by this answer to `METHOD PATH [BODY]`, which carries a secret.
    fn issues(declared: bool, request: &str, content_type: &str, answer: &str) -> bool {
        let mut words = request.splitn(3, ' ');
        let request = Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
        let mut request = request.body(crate::whole(words.collect::<String>())).unwrap();
        let issued = Arc::new(Issued::default());
        let host = "a.test".parse().unwrap();
        let mut issuing = Issuing::new(issued.clone(), &host, &[], &request);
        issuing.expect_tokens(&mut request, declared);
        block_on(request.into_body().collect()).unwrap();
        let response = Response::builder().header("content-type", content_type).body(());
        if let Some(mut reader) = issuing.read_head(&response.unwrap().into_parts().0) {
            answer.as_bytes().chunks(3).for_each(|chunk| reader.push(chunk));
            reader.finish();
        }
        issued.has(&host, Kind::Token, b"t0ken")
            || issued.has(&host, Kind::LfsHeader, b"Basic t0ken")
    }

    #[test]
    fn a_trade_and_an_lfs_batch_issue_tokens() {
        assert!(issues(false, "GET /v2/token", JSON, TOKEN));
        assert!(issues(true, "POST /exchange a=b", JSON, TOKEN));
        assert!(issues(true, "POST /exchange", "text/plain", "t0ken\n"));
        assert!(issues(false, "POST /oauth/x", "text/plain", "scope=a&access_token=t0ken"));
        let batch = r#"{"objects": [{"actions": {"upload": {"header": {"Authorization": "Basic t0ken"}}}}]}"#;
        assert!(issues(
            false,
            "POST /info/lfs/objects/batch",
            "application/vnd.git-lfs+json",
            batch
        ));
        assert!(!issues(false, "GET /raw/objects/batch", "application/vnd.git-lfs+json", batch));
    }

    #[test]
    fn what_a_host_only_repeats_or_has_stored_is_not_issued() {
        assert!(!issues(false, "POST /issues", JSON, TOKEN));
        assert!(!issues(false, "GET /raw/token", "text/plain", TOKEN));
        assert!(!issues(true, "GET /login?x=t%30ken", JSON, TOKEN));
        assert!(!issues(true, r#"POST /login {"x": "t\u0030ken"}"#, JSON, TOKEN));
        assert!(!issues(
            true,
            "POST /login",
            JSON,
            r#"{"title": "t0ken", "all": [{"token": "t0ken"}]}"#
        ));
    }

    #[test]
    fn a_trade_is_read_up_to_the_limits_on_its_request_and_its_answer() {
        let request = |size| format!("POST /login {}", "x".repeat(size));
        assert!(issues(true, &request(MAX_TRADE), JSON, TOKEN));
        assert!(!issues(true, &request(MAX_TRADE + 1), JSON, TOKEN));
        let after = |count| format!(r#"{{{}"token": "t0ken"}}"#, r#""key": "k", "#.repeat(count));
        assert!(issues(true, "POST /login", JSON, &after(MAX_TRADED_TOKENS - 1)));
        assert!(!issues(true, "POST /login", JSON, &after(MAX_TRADED_TOKENS)));
        let padded = |size| format!("t0ken{}", " ".repeat(size - 5));
        assert!(issues(true, "POST /login", JSON, &padded(MAX_TOKEN)));
        assert!(!issues(true, "POST /login", JSON, &padded(MAX_TOKEN + 1)));
    }
}
