//! A request's destination, in the single form that is both checked and forwarded.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::{Host, Invalid, Method, RequestPath, Scheme};

/// Where a connection goes.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    /// The protocol.
    pub scheme: Scheme,
    /// The host.
    pub host: Host,
    /// The port.
    pub port: u16,
}

impl Endpoint {
    /// Parses `host` or `host:port` from a `Host` header or a URL.
    pub fn from_authority(scheme: Scheme, authority: &str) -> Result<Self, Invalid> {
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.contains(']') => {
                let digits = port.bytes().all(|b| b.is_ascii_digit());
                (host, port.parse().ok().filter(|port| digits && *port != 0))
            }
            _ => (authority, scheme.default_port()),
        };
        if host.contains(':') && !host.starts_with('[') {
            return Err(Invalid("the host is malformed".into()));
        }
        let host = host.parse()?;
        let port =
            port.ok_or_else(|| Invalid("the port is not a number from 1 to 65535".into()))?;
        Ok(Self { scheme, host, port })
    }

    /// `host` for the scheme's default port, and otherwise `host:port`.
    pub fn authority(&self) -> String {
        match self.scheme.default_port() == Some(self.port) {
            true => self.host.to_string(),
            false => format!("{}:{}", self.host, self.port),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority())
    }
}

/// One HTTP request or one TCP tunnel, as rules see it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    /// The scheme, host and port.
    pub endpoint: Endpoint,
    /// The method and path. A tunnel has neither.
    pub request: Option<(Method, RequestPath)>,
}

impl Target {
    /// Parses a URL as a client would send it. Returns the target, and the path with its query. The
    /// outer error means that no client could send the URL, and the inner that a gateway refuses
    /// it.
    pub fn from_url(method: Method, url: &str) -> Result<(Result<Self, Invalid>, String), Invalid> {
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(|| {
            Invalid(format!("{url:?} is not a URL: start it with https://, http:// or tcp://"))
        })?;
        let scheme = Scheme::from_str(scheme)?;
        let rest = rest.split('#').next().unwrap_or_default();
        let (authority, resource) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let slash = if resource.starts_with('/') { "" } else { "/" };
        let resource = format!("{slash}{}", escape_whitespace(resource));
        let target = Endpoint::from_authority(scheme, authority).and_then(|endpoint| {
            let path = resource.split('?').next().unwrap_or_default();
            let request = if scheme == Scheme::Tcp { None } else { Some((method, path.parse()?)) };
            Ok(Self { endpoint, request })
        });
        Ok((target, resource))
    }

    /// The same target, with `change` applied to its path.
    pub(crate) fn with_path(&self, change: impl Fn(&RequestPath) -> RequestPath) -> Self {
        let request = self.request.as_ref().map(|(method, path)| (method.clone(), change(path)));
        Self { endpoint: self.endpoint.clone(), request }
    }
}

/// Escapes whitespace as a client would. A trailing space would otherwise be lost on re-parsing.
fn escape_whitespace(resource: &str) -> String {
    let escape = |it: char| match it.is_whitespace() {
        true => utf8_percent_encode(&it.to_string(), NON_ALPHANUMERIC).to_string(),
        false => it.into(),
    };
    resource.chars().map(escape).collect()
}

/// A method and a URL, which [`Target::from_url`] reads back.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.request {
            Some((method, path)) => write!(f, "{method} {}{}", self.endpoint, path.as_str()),
            None => write!(f, "CONNECT {}", self.endpoint),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_in_a_urls_path_are_escaped_as_a_client_would() {
        let read = |url| Target::from_url("GET".parse().unwrap(), url).unwrap().0;
        let shown = |url| read(url).unwrap().to_string();
        assert_eq!(shown("https://a.test/a b ?q"), "GET https://a.test/a%20b%20");
        assert_eq!(shown("https://a.test/a\u{a0}#f"), "GET https://a.test/a%C2%A0");
        assert!(read("https://a.test/a\tb").is_err());
    }

    #[test]
    fn an_authority_has_one_reading_or_none() {
        let read = |text| Endpoint::from_authority(Scheme::Https, text).map(|e| e.authority());
        assert_eq!(read("A.example.:443").unwrap(), "a.example");
        assert_eq!(read("[::1]:8443").unwrap(), "[::1]:8443");
        assert_eq!(read("[::1]").unwrap(), "[::1]");
        for text in ["a:", "a:0", "a:+1", "a:65536", "a:1:2", "::1:443", "u:p@a", "u@a"] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
