//! Recognising the credentials in a request, and dropping those that its origin has not issued.

use std::collections::BTreeSet;

use data_encoding::BASE64;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use umbra_rules::{Host, Injection, PLACEHOLDER, Policy};

use crate::allowlist::{Allowlist, Kind};

/// The suffixes that mark a header or a query parameter as a credential, ignoring punctuation.
const CREDENTIAL_NAMES: [&str; 20] = [
    "accesskey",
    "accesstoken",
    "apikey",
    "apitoken",
    "auth",
    "authentication",
    "authkey",
    "authorization",
    "authtoken",
    "deploytoken",
    "jobtoken",
    "password",
    "privatetoken",
    "secretkey",
    "securitytoken",
    "sessionkey",
    "sessiontoken",
    "subscriptionkey",
    "vaulttoken",
    "xtoken",
];
/// A parameter named `key` or `token` is a credential only if its value is at least this long.
const MIN_KEY: usize = 20;
/// The most cookies, parameters and subprotocols that are looked up for one request. The rest are
/// dropped.
const MAX_LOOKUPS: usize = 1000;
/// The longest first word of a header that counts as a scheme, such as `Bearer`.
const MAX_SCHEME: usize = 16;

/// Filters the credentials in a sandbox's requests to one host.
pub(crate) struct CredentialFilter<'a> {
    pub(crate) policy: &'a Policy,
    pub(crate) allowlist: &'a Allowlist,
    pub(crate) host: &'a Host,
}

/// How many more look-ups one request may cause.
struct Lookups(usize);

impl Lookups {
    fn take(&mut self) -> bool {
        self.0.checked_sub(1).map(|left| self.0 = left).is_some()
    }
}

impl CredentialFilter<'_> {
    /// Whether an injection that matches a request should be applied, given the request's headers.
    pub(crate) fn should_inject(&self, injection: &Injection, headers: &HeaderMap) -> bool {
        let mut values =
            headers.get_all(injection.header.as_str()).iter().map(HeaderValue::as_bytes);
        match injection.needs_placeholder() {
            true => values.any(|value| self.is_placeholder(value)),
            // An LFS server has told the client to send that header, so it is not replaced.
            false => !values.any(|value| self.allowlist.has(self.host, Kind::LfsHeader, value)),
        }
    }

    /// Whether a header holds a token that the origin issued in exchange for a secret.
    pub(crate) fn has_token(&self, headers: &HeaderMap) -> bool {
        let mut credentials = headers.iter().filter(|(name, _)| self.is_credential(name));
        credentials.any(|(_, value)| {
            self.allowlist.has(self.host, Kind::Token, without_scheme(value.as_bytes()))
        })
    }

    /// Drops each credential that the origin has not issued. Returns the names of the affected
    /// headers and parameters, except for headers that held only a placeholder.
    pub(crate) fn drop_foreign(&self, head: &mut Parts) -> BTreeSet<String> {
        let mut dropped = BTreeSet::new();
        let mut lookups = Lookups(MAX_LOOKUPS);
        let names = head.headers.keys().filter(|name| self.is_credential(name));
        for name in names.cloned().collect::<Vec<_>>() {
            let values: Vec<HeaderValue> = head.headers.get_all(&name).iter().cloned().collect();
            head.headers.remove(&name);
            for value in values {
                let kept = self.issued_part(&name, &value, &mut lookups);
                if kept.as_ref() != Some(&value) && !self.is_placeholder(value.as_bytes()) {
                    dropped.insert(name.to_string());
                }
                if let Some(kept) = kept {
                    head.headers.append(&name, kept);
                }
            }
        }
        if self.drop_from_subprotocols(&mut head.headers, &mut lookups) {
            dropped.insert(header::SEC_WEBSOCKET_PROTOCOL.to_string());
        }
        self.drop_from_query(head, &mut lookups, &mut dropped);
        dropped
    }

    fn issued_part(
        &self,
        name: &HeaderName,
        value: &HeaderValue,
        lookups: &mut Lookups,
    ) -> Option<HeaderValue> {
        let bytes = value.as_bytes();
        if self.is_token(bytes) || self.allowlist.has(self.host, Kind::LfsHeader, bytes) {
            return Some(value.clone());
        }
        if name != header::COOKIE {
            return None;
        }
        let cookies = bytes.split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
        let kept: Vec<&[u8]> = cookies
            .filter(|it| {
                !it.is_empty() && lookups.take() && self.allowlist.has_cookie(self.host, it)
            })
            .collect();
        HeaderValue::from_bytes(&kept.join(b"; ".as_slice())).ok().filter(|_| !kept.is_empty())
    }

    fn drop_from_query(
        &self,
        head: &mut Parts,
        lookups: &mut Lookups,
        dropped: &mut BTreeSet<String>,
    ) {
        let may_write = !head.method.is_safe();
        let uri = &mut head.uri;
        let Some(query) = uri.query() else { return };
        let mut kept = Vec::new();
        let mut is_changed = false;
        // Some servers also accept `;` as a separator.
        for parameter in query.split_inclusive(['&', ';']) {
            let pair = form_urlencoded::parse(parameter.trim_end_matches(';').as_bytes()).next();
            let foreign = pair.filter(|(name, value)| {
                let is_issued = || {
                    self.is_token(value.as_bytes())
                        || self.allowlist.has_parameter(self.host, uri.path(), name, value)
                };
                is_credential_parameter(name, value, may_write) && !(lookups.take() && is_issued())
            });
            match foreign {
                Some((name, _)) => {
                    dropped.insert(name.into_owned());
                    is_changed = true;
                }
                None => kept.push(parameter),
            }
        }
        if is_changed {
            let resource = format!("{}?{}", uri.path(), kept.concat());
            *uri = resource.trim_end_matches(['?', '&']).parse().unwrap_or_default();
        }
    }

    /// A browser cannot set a WebSocket's headers, so some APIs accept a key as a subprotocol.
    /// Returns whether any subprotocol was dropped.
    fn drop_from_subprotocols(&self, headers: &mut HeaderMap, lookups: &mut Lookups) -> bool {
        let is_foreign = |protocol: &&[u8]| {
            key_in_subprotocol(protocol).is_some_and(|key| !(lookups.take() && self.is_token(key)))
        };
        let values = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter();
        let protocols = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
        let (foreign, others): (Vec<_>, Vec<_>) =
            protocols.map(<[u8]>::trim_ascii).partition(is_foreign);
        if foreign.is_empty() {
            return false;
        }
        match HeaderValue::from_bytes(&others.join(b", ".as_slice())) {
            Ok(kept) if !kept.is_empty() => headers.insert(header::SEC_WEBSOCKET_PROTOCOL, kept),
            _ => headers.remove(header::SEC_WEBSOCKET_PROTOCOL),
        };
        true
    }

    fn is_credential(&self, name: &HeaderName) -> bool {
        // Punctuation is ignored, because CGI passes `x_api_key` and `x-api-key` under one name.
        let is_injected =
            |injection: &Injection| letters(injection.header.as_str()).eq(letters(name.as_str()));
        name == header::COOKIE
            || is_named_like_a_credential(name.as_str())
            || self.policy.injections_at(self.host).any(is_injected)
    }

    fn is_token(&self, value: &[u8]) -> bool {
        let token = without_scheme(value);
        [Kind::Token, Kind::AnonymousToken]
            .into_iter()
            .any(|kind| self.allowlist.has(self.host, kind, token))
    }

    /// Whether `value` holds Umbra's placeholder, or the value of a variable in `sandbox_env`.
    fn is_placeholder(&self, value: &[u8]) -> bool {
        let credential = without_scheme(value);
        let basic = BASE64.decode(credential).unwrap_or_default();
        let mut parts = basic.splitn(2, |byte| *byte == b':').chain([credential]);
        parts.any(|part| {
            let is_variable = |(_, value): (_, &str)| !part.is_empty() && value.as_bytes() == part;
            memchr::memmem::find(part, PLACEHOLDER.as_bytes()).is_some()
                || self.policy.environment().any(is_variable)
        })
    }
}

/// The `KEY` in a subprotocol such as `openai-insecure-api-key.KEY`.
fn key_in_subprotocol(protocol: &[u8]) -> Option<&[u8]> {
    let mut rest = protocol;
    loop {
        let dot = memchr::memchr(b'.', rest)?;
        let name = String::from_utf8_lossy(&rest[..dot]);
        rest = &rest[dot + 1..];
        if is_named_like_a_credential(&name) {
            return Some(rest);
        }
    }
}

fn is_named_like_a_credential(name: &str) -> bool {
    let spelled: String = letters(name).collect();
    CREDENTIAL_NAMES.iter().any(|ending| spelled.ends_with(ending))
}

/// Whether a query parameter counts as a credential. `may_write` is false for methods like `GET`.
pub(crate) fn is_credential_parameter(name: &str, value: &str, may_write: bool) -> bool {
    match letters(name).collect::<String>().as_str() {
        // These names are also used for object keys, page tokens and signed downloads.
        "key" | "token" => may_write && looks_like_a_key(value),
        // This is part of a presigned URL, and is useless without the signature.
        "xamzsecuritytoken" => false,
        _ => is_named_like_a_credential(name) && !["true", "false", "0", "1"].contains(&value),
    }
}

fn looks_like_a_key(value: &str) -> bool {
    let is_jwt = value.starts_with("eyJ");
    let is_word = value.chars().all(|it| it.is_ascii_alphanumeric() || "-_=".contains(it));
    value.len() >= MIN_KEY && (is_jwt || is_word)
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase())
}

/// Removes an authentication scheme, so that `Bearer abc` becomes `abc`.
pub(crate) fn without_scheme(value: &[u8]) -> &[u8] {
    let scheme = value.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    match &value[scheme..] {
        [b' ', rest @ ..] if scheme <= MAX_SCHEME => rest.trim_ascii(),
        _ => value,
    }
}

#[cfg(test)]
mod tests {
    use http::Request;
    use umbra_rules::{Layer, ProfileFile};

    use super::*;

    const PROFILE: &str = r#"
        sandbox_env = { KEY = "sk-stand-in" }
        secret_injections = [
          { match = { host = "a.test" }, header = "authorization", when = "placeholder", value_from = { user_secret = "s" } },
          { match = { host = "a.test", paths = ["/elsewhere"] }, header = "x-own", value_from = { user_secret = "s" } },
        ]"#;

    fn with_filter(test: impl FnOnce(&CredentialFilter<'_>)) {
        let items = ProfileFile::parse(PROFILE.as_bytes()).unwrap().items;
        let policy = Policy::compose(&[Layer::new("p".parse().unwrap(), &items)]);
        let allowlist = Allowlist::default();
        let here = ["a.test".parse().unwrap()];
        allowlist.add(&here, Kind::Token, b"session");
        allowlist.add(&here, Kind::LfsHeader, b"RemoteAuth lfs");
        allowlist.add(&["b.test".parse().unwrap()], Kind::Token, b"for-b");
        allowlist.add_parameter(&"a.test".parse().unwrap(), "/signed", "auth", "granted");
        allowlist.add_cookie(&"a.test".parse().unwrap(), b"sid=\"1\"; Path=/");
        test(&CredentialFilter {
            policy: &policy,
            allowlist: &allowlist,
            host: &"a.test".parse().unwrap(),
        });
    }

    fn head(resource: &str, lines: &[&str]) -> Parts {
        let headers = lines.iter().filter_map(|line| line.split_once(": "));
        let request =
            headers.fold(Request::get(resource), |it, (name, value)| it.header(name, value));
        request.body(()).unwrap().into_parts().0
    }

    #[test]
    fn only_what_the_origin_has_issued_is_left_of_the_credentials() {
        let kept = [
            "authorization: Bearer session",
            "x-auth-token: RemoteAuth lfs",
            "idempotency-key: 1",
            "x-csrf-token: 1",
        ];
        let foreign = [
            "authorization: Bearer theirs",
            "authorization: Bearer for-b",
            "authorization: their-key session",
            "x_api_key: theirs",
            "private-token: theirs",
            "x_own: theirs",
            "x-goog-api-key: umbra-proxy-injected",
            "cookie: sid=2; sid=1; other=1",
        ];
        let query = "/p?a=1&access%5Ftoken=theirs&api_key=session&b=;Private_Token=theirs";
        let mut request = head(query, &[&kept[..], &foreign].concat());
        with_filter(|filter| {
            let dropped = Vec::from_iter(filter.drop_foreign(&mut request)).join(" ");
            let expected =
                "Private_Token access_token authorization cookie private-token x_api_key x_own";
            assert_eq!(dropped, expected);
        });
        assert_eq!(request.headers, head("/", &[&kept[..], &["cookie: sid=1"]].concat()).headers);
        assert_eq!(request.uri, "/p?a=1&api_key=session&b=;");
    }

    #[test]
    fn a_key_is_taken_out_of_a_websockets_subprotocols() {
        let offered = "sec-websocket-protocol: realtime, openai-insecure-api-key.theirs, v1.auth, api-key.session";
        let mut request = head("/", &[offered]);
        with_filter(|filter| assert_eq!(filter.drop_foreign(&mut request).len(), 1));
        assert_eq!(request.headers["sec-websocket-protocol"], "realtime, v1.auth, api-key.session");
    }

    #[test]
    fn an_injection_replaces_a_placeholder_or_else_all_but_an_lfs_token() {
        with_filter(|filter| {
            let gets = |line: &str| {
                let headers = head("/", &[line]).headers;
                let mut injections = filter.policy.injections_at(filter.host);
                let injection = injections.find(|it| line.starts_with(it.header.as_str()));
                filter.should_inject(injection.unwrap(), &headers)
            };
            let basic = format!("authorization: Basic {}", BASE64.encode(b"me:sk-stand-in"));
            assert!(gets("authorization: token umbra-proxy-injected") && gets(&basic));
            assert!(!gets("authorization: Bearer session") && !gets("authorization"));
            assert!(gets("x-own") && gets("x-own: session") && !gets("x-own: RemoteAuth lfs"));
        });
    }

    #[test]
    fn a_key_is_taken_out_of_a_query_and_signed_urls_and_page_tokens_stay() {
        let stays = |method: &str, resource: &str| {
            let resource = resource.replace("LONG", "0123456789abcdef0123456789abcdef");
            let mut request = head(&resource, &[]);
            request.method = method.parse().unwrap();
            with_filter(|filter| drop(filter.drop_foreign(&mut request)));
            request.uri == *resource
        };
        for resource in ["/?x-api-key=a", "/?oauth_token=a", "/?auth=granted", "/signed?auth=a"] {
            assert!(!stays("GET", resource), "{resource}");
        }
        for resource in ["/?key=LONG", "/?token=LONG"] {
            assert!(!stays("POST", resource) && stays("GET", resource), "{resource}");
        }
        let ordinary = "/?page_token=LONG&key=logs/LONG&X-Amz-Security-Token=LONG&use_auth=true";
        assert!(stays("POST", ordinary) && stays("PUT", "/signed?auth=granted"));
    }

    #[test]
    fn cookies_are_looked_up_to_the_limit_and_the_rest_are_dropped() {
        let is_kept_after = |others: String| {
            let mut request = head("/", &[&format!("cookie: {others}sid=1")]);
            with_filter(|filter| drop(filter.drop_foreign(&mut request)));
            request.headers.contains_key("cookie")
        };
        assert!(
            is_kept_after("a;".repeat(MAX_LOOKUPS - 1)) && is_kept_after(";".repeat(128 << 10))
        );
        assert!(!is_kept_after("a;".repeat(MAX_LOOKUPS)));
    }
}
