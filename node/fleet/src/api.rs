//! A client for a provider's HTTP API, with timeouts, retries and a limit on response size.

use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use url::{Host, Url};
use zeroize::Zeroizing;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RESPONSE: usize = 8 << 20;
pub(crate) const ATTEMPTS: u32 = 6;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const MAX_RETRY: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The most characters of a provider's text that an error quotes.
const MAX_TEXT: usize = 600;

/// A message for the user that says why something failed and what to do about it.
pub(crate) type Cause = String;

/// A client for one endpoint. It follows no redirect, so a credential goes nowhere else.
pub(crate) struct Api {
    client: Client,
    endpoint: Url,
}

impl Api {
    pub(crate) fn new(endpoint: &Endpoint) -> Result<Self, Cause> {
        let mut client = Client::builder()
            .no_hickory_dns()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT);
        if endpoint.is_plain_http() {
            // A proxy would send the credential off this machine unencrypted.
            client = client.no_proxy().tls_certs_only([]);
        }
        Ok(Self { client: client.build().map_err(network_error)?, endpoint: endpoint.0.clone() })
    }

    /// A request for `path`, below the endpoint's own.
    pub(crate) fn request(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
    ) -> RequestBuilder {
        let mut url = self.endpoint.clone();
        url.set_path(&format!("{}/{path}", self.endpoint.path().trim_end_matches('/')));
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.client.request(method, url)
    }
}

/// Sends an idempotent request, and retries it after a network error or a transient failure.
pub(crate) async fn send(
    request: &RequestBuilder,
    token: Option<&Secret>,
    is_transient: fn(&Response) -> bool,
) -> Result<Response, Cause> {
    let mut attempt = 1;
    loop {
        let copy = request.try_clone().ok_or("the request cannot be made; check the settings")?;
        let retry_after = match send_once(copy, token).await {
            Ok(response) if !is_transient(&response) => return Ok(response),
            outcome if attempt == ATTEMPTS => return outcome,
            outcome => outcome.ok().and_then(|it| it.header(RETRY_AFTER.as_str())?.parse().ok()),
        };
        let backoff = FIRST_RETRY * (1 << (attempt - 1));
        pause(backoff.max(Duration::from_secs(retry_after.unwrap_or(0))).min(MAX_RETRY)).await;
        attempt += 1;
    }
}

/// Sends a request once. After an error, it is unknown whether the provider has acted on it.
pub(crate) async fn send_once(
    mut request: RequestBuilder,
    token: Option<&Secret>,
) -> Result<Response, Cause> {
    if let Some(token) = token {
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.expose()))
            .map_err(|_| "the token has a character that HTTP cannot carry")?;
        header.set_sensitive(true);
        request = request.header(AUTHORIZATION, header);
    }
    let mut response = request.send().await.map_err(network_error)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(network_error)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_RESPONSE {
            return Err(format!(
                "the response is over {} MiB; check `endpoint`",
                MAX_RESPONSE >> 20
            ));
        }
    }
    let mut body = String::from_utf8_lossy(&body).into_owned();
    if let Some(token) = token.filter(|_| !response.status().is_success()) {
        body = body.replace(token.expose(), "[token]");
    }
    Ok(Response { status: response.status().as_u16(), headers: response.headers().clone(), body })
}

fn network_error(error: reqwest::Error) -> Cause {
    // Leave the URL out, because the URL of a resumable upload is a credential.
    let error = error.without_url();
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let why = chain.last().map(ToString::to_string).unwrap_or_default();
    format!("the API does not answer ({}); check the network and `endpoint`", sanitize(&why))
}

/// A response whose body has been read in full.
pub(crate) struct Response {
    pub(crate) status: u16,
    headers: HeaderMap,
    pub(crate) body: String,
}

impl Response {
    pub(crate) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Whether the status code alone shows that a retry may succeed.
    pub(crate) fn is_busy(&self) -> bool {
        matches!(self.status, 408 | 429 | 500 | 502 | 503 | 504)
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T, Cause> {
        serde_json::from_str(&self.body).map_err(|why| {
            format!(
                "the response cannot be read ({}); check `endpoint`",
                sanitize(&why.to_string())
            )
        })
    }
}

/// Paces the polling of a slow operation, and ends it at a timeout. The APIs have no notifications.
pub(crate) struct Poller {
    since: Instant,
    paused: Duration,
    limit: Duration,
}

impl Poller {
    pub(crate) fn with_timeout(limit: Duration) -> Self {
        Self { since: Instant::now(), paused: Duration::ZERO, limit }
    }

    /// Sleeps until the next poll. After the timeout it fails with `what`, such as "it is STAGING".
    pub(crate) async fn wait(&mut self, what: &str) -> Result<(), Cause> {
        if self.paused.max(self.since.elapsed()) >= self.limit {
            let what = sanitize(what);
            let seconds = self.limit.as_secs();
            return Err(format!("{what} after {seconds} s; run the command again to continue"));
        }
        self.paused += POLL_INTERVAL;
        pause(POLL_INTERVAL).await;
        Ok(())
    }
}

/// The mock servers measure time in requests, so tests do not sleep.
async fn pause(time: Duration) {
    if !cfg!(test) {
        tokio::time::sleep(time).await;
    }
}

/// Makes a provider's text safe to show: one short line, with any ticket in it redacted.
pub(crate) fn sanitize(text: &str) -> String {
    let is_hidden =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut parts = text.trim().split("umbra1");
    let mut redacted = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_alphanumeric());
        // The name of a project or a bucket may also start with `umbra1`, but is shorter.
        let is_ticket = part.len() - rest.len() > 63;
        redacted.extend(if is_ticket { ["[ticket]", rest] } else { ["umbra1", part] });
    }
    redacted.chars().map(|c| if is_hidden(c) { ' ' } else { c }).take(MAX_TEXT).collect()
}

/// The URL of an API: HTTPS, or plain HTTP on loopback.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Endpoint(Url);

impl Endpoint {
    pub(crate) fn is_plain_http(&self) -> bool {
        self.0.scheme() == "http"
    }
}

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).map_err(|_| "an endpoint is a URL, such as https://HOST")?;
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        if url.scheme() != "https" && !(url.scheme() == "http" && is_loopback) {
            Err("an endpoint must be https, or http on loopback")
        } else if url.authority().contains('@') || url.query().or(url.fragment()).is_some() {
            Err("an endpoint has no user, password, query or fragment")
        } else {
            Ok(Self(url))
        }
    }
}

/// A credential, or a setting that may hold one.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Secret(Zeroizing<String>);

impl Secret {
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Secret {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match Zeroizing::new(text).trim() {
            "" => Err("a token or its command cannot be empty"),
            text => Ok(Self(Zeroizing::new(text.into()))),
        }
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("[hidden]")
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_providers_message_is_truncated_at_the_limit() {
        for length in [600, 1_000_000] {
            assert_eq!(super::sanitize(&"é".repeat(length)), "é".repeat(600));
        }
    }
}
