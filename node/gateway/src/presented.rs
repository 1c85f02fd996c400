//! The credentials that a sandbox itself presents to a host that has an injection.
//!
//! With a key of its own, an agent could use that host to upload to a stranger's account. So only
//! what the origin has issued to this sandbox goes on.

use std::collections::BTreeSet;

use data_encoding::BASE64;
use http::Uri;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use umbra_rules::{Host, Injection, PLACEHOLDER, Policy};

use crate::issued::{Issued, Kind};

/// How the names of headers and query parameters that hold credentials end, in letters alone.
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
/// The longest word that is taken for a scheme such as `Bearer`, and not for a part of a credential.
const MAX_SCHEME: usize = 16;

/// Judges the credentials in one request.
pub(crate) struct Presented<'a> {
    pub(crate) policy: &'a Policy,
    pub(crate) issued: &'a Issued,
    pub(crate) host: &'a Host,
}

impl Presented<'_> {
    /// Whether a request with these headers gets an injection that matches it.
    pub(crate) fn calls_for(&self, injection: &Injection, headers: &HeaderMap) -> bool {
        let mut values =
            headers.get_all(injection.header.as_str()).iter().map(HeaderValue::as_bytes);
        match injection.needs_placeholder() {
            true => values.any(|value| self.is_placeholder(value)),
            // The origin has said that this request is to carry that token.
            false => !values.any(|value| self.issued.has(self.host, Kind::LfsHeader, value)),
        }
    }

    /// Whether a header holds a token for which a secret has been traded.
    pub(crate) fn has_token(&self, headers: &HeaderMap) -> bool {
        let mut credentials = headers.iter().filter(|(name, _)| self.is_credential(name));
        credentials.any(|(_, value)| self.is_token(value.as_bytes()))
    }

    /// Takes out each credential that the origin has not issued. Gives the names of the headers and
    /// parameters that lost more than a placeholder.
    pub(crate) fn drop_foreign(&self, head: &mut Parts) -> BTreeSet<String> {
        let mut dropped = BTreeSet::new();
        let names = head.headers.keys().filter(|name| self.is_credential(name));
        for name in names.cloned().collect::<Vec<_>>() {
            let values: Vec<HeaderValue> = head.headers.get_all(&name).iter().cloned().collect();
            head.headers.remove(&name);
            for value in values {
                let kept = self.issued_part(&name, &value);
                if kept.as_ref() != Some(&value) && !self.is_placeholder(value.as_bytes()) {
                    dropped.insert(name.to_string());
                }
                if let Some(kept) = kept {
                    head.headers.append(&name, kept);
                }
            }
        }
        if drop_from_subprotocols(&mut head.headers) {
            dropped.insert(header::SEC_WEBSOCKET_PROTOCOL.to_string());
        }
        self.drop_from_query(&mut head.uri, &mut dropped);
        dropped
    }

    fn issued_part(&self, name: &HeaderName, value: &HeaderValue) -> Option<HeaderValue> {
        let bytes = value.as_bytes();
        if self.is_token(bytes) || self.issued.has(self.host, Kind::LfsHeader, bytes) {
            return Some(value.clone());
        }
        if name != header::COOKIE {
            return None;
        }
        let cookies = bytes.split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
        let kept: Vec<&[u8]> = cookies.filter(|it| self.issued.has_cookie(self.host, it)).collect();
        HeaderValue::from_bytes(&kept.join(b"; ".as_slice())).ok().filter(|_| !kept.is_empty())
    }

    fn drop_from_query(&self, uri: &mut Uri, dropped: &mut BTreeSet<String>) {
        let Some(query) = uri.query() else { return };
        let mut kept = Vec::new();
        let mut is_changed = false;
        // Some servers take a semicolon for an ampersand.
        for parameter in query.split_inclusive(['&', ';']) {
            let pair = form_urlencoded::parse(parameter.trim_end_matches(';').as_bytes()).next();
            let foreign = pair.filter(|(name, value)| {
                is_credential_parameter(name) && !self.is_token(value.as_bytes())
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

    fn is_credential(&self, name: &HeaderName) -> bool {
        // CGI gives `x_api_key` and `x-api-key` to a program under one name.
        let is_injected =
            |injection: &Injection| letters(injection.header.as_str()).eq(letters(name.as_str()));
        name == header::COOKIE
            || is_named_like_a_credential(name.as_str())
            || self.policy.injections_at(self.host).any(is_injected)
    }

    fn is_token(&self, value: &[u8]) -> bool {
        self.issued.has(self.host, Kind::Token, without_scheme(value))
    }

    /// Whether it holds Umbra's placeholder, or is the value of one of the profiles' variables.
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

/// A browser cannot set a WebSocket's headers, so some APIs take a key as a subprotocol, such as
/// `openai-insecure-api-key.KEY`. Says whether there was one.
fn drop_from_subprotocols(headers: &mut HeaderMap) -> bool {
    let is_key = |protocol: &&[u8]| {
        let mut parts = protocol.split(|byte| *byte == b'.').rev().skip(1);
        parts.any(|part| is_named_like_a_credential(&String::from_utf8_lossy(part)))
    };
    let values = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter();
    let protocols = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let (keys, others): (Vec<_>, Vec<_>) = protocols.map(<[u8]>::trim_ascii).partition(is_key);
    if keys.is_empty() {
        return false;
    }
    match HeaderValue::from_bytes(&others.join(b", ".as_slice())) {
        Ok(kept) if !kept.is_empty() => headers.insert(header::SEC_WEBSOCKET_PROTOCOL, kept),
        _ => headers.remove(header::SEC_WEBSOCKET_PROTOCOL),
    };
    true
}

fn is_named_like_a_credential(name: &str) -> bool {
    let spelled: String = letters(name).collect();
    CREDENTIAL_NAMES.iter().any(|ending| spelled.ends_with(ending))
}

/// A parameter's whole name counts, since one such as `X-Amz-Security-Token` is part of a URL
/// that the origin has signed.
fn is_credential_parameter(name: &str) -> bool {
    let spelled: String = letters(name).collect();
    spelled == "oauthtoken" || CREDENTIAL_NAMES.contains(&spelled.as_str())
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase())
}

/// `Bearer abc` without its first word.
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

    fn with_presented(test: impl FnOnce(&Presented<'_>)) {
        let items = ProfileFile::parse(PROFILE.as_bytes()).unwrap().items;
        let policy = Policy::compose(&[Layer::new("p".parse().unwrap(), &items)]);
        let issued = Issued::default();
        let here = ["a.test".parse().unwrap()];
        issued.add(&here, Kind::Token, b"session");
        issued.add(&here, Kind::LfsHeader, b"RemoteAuth lfs");
        issued.add(&["b.test".parse().unwrap()], Kind::Token, b"for-b");
        issued.add_cookie(&"a.test".parse().unwrap(), b"sid=\"1\"; Path=/");
        test(&Presented { policy: &policy, issued: &issued, host: &"a.test".parse().unwrap() });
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
        with_presented(|presented| {
            let dropped = Vec::from_iter(presented.drop_foreign(&mut request)).join(" ");
            let expected =
                "Private_Token access_token authorization cookie private-token x_api_key x_own";
            assert_eq!(dropped, expected);
        });
        assert_eq!(request.headers, head("/", &[&kept[..], &["cookie: sid=1"]].concat()).headers);
        assert_eq!(request.uri, "/p?a=1&api_key=session&b=;");
    }

    #[test]
    fn a_key_is_taken_out_of_a_websockets_subprotocols() {
        let offered = "sec-websocket-protocol: realtime, openai-insecure-api-key.theirs, v1.auth";
        let mut request = head("/", &[offered]);
        with_presented(|presented| assert_eq!(presented.drop_foreign(&mut request).len(), 1));
        assert_eq!(request.headers["sec-websocket-protocol"], "realtime, v1.auth");
    }

    #[test]
    fn an_injection_replaces_a_placeholder_or_else_all_but_an_lfs_token() {
        with_presented(|presented| {
            let gets = |line: &str| {
                let headers = head("/", &[line]).headers;
                let mut injections = presented.policy.injections_at(presented.host);
                let injection = injections.find(|it| line.starts_with(it.header.as_str()));
                presented.calls_for(injection.unwrap(), &headers)
            };
            let basic = format!("authorization: Basic {}", BASE64.encode(b"me:sk-stand-in"));
            assert!(gets("authorization: token umbra-proxy-injected") && gets(&basic));
            assert!(!gets("authorization: Bearer session") && !gets("authorization"));
            assert!(gets("x-own") && gets("x-own: session") && !gets("x-own: RemoteAuth lfs"));
        });
    }
}
