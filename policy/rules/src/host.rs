//! Canonical hosts, and the patterns that match them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use compact_str::CompactString;
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::Invalid;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A lower-case ASCII name with no trailing dot, or an IP address in canonical form.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub struct Host(Form);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Form {
    Name(CompactString),
    Ip(IpAddr),
}

impl Host {
    /// The name, unless this is an address.
    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            Form::Name(name) => Some(name),
            Form::Ip(_) => None,
        }
    }

    /// The address, unless this is a name.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.0 {
            Form::Name(_) => None,
            Form::Ip(ip) => Some(ip),
        }
    }

    /// The name or address as TLS needs it, without the brackets around an IPv6 address.
    pub fn bare(&self) -> String {
        self.ip().map_or_else(|| self.to_string(), |ip| ip.to_string())
    }

    /// The patterns that match this host, except `*`. For `a.b.c` they are `a.b.c`, `*.c`, `*.b.c`.
    pub fn patterns(&self) -> impl Iterator<Item = HostPattern> {
        let parents = self.parents().rev();
        let below = parents.map(|name| HostPattern::Below(Self(Form::Name(name.into()))));
        std::iter::once(HostPattern::Exact(self.clone())).chain(below)
    }

    /// The parent domains, the longest first.
    pub(crate) fn parents(&self) -> impl DoubleEndedIterator<Item = &str> {
        let name = self.name().unwrap_or_default();
        name.match_indices('.').map(move |(dot, _)| &name[dot + 1..])
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self(Form::Ip(ip.to_canonical()))
    }
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = || {
            let excerpt: String = text.chars().take(80).collect();
            Invalid(format!(
                "{excerpt:?} is not a host: give a name or an IP address, with no scheme, port or path"
            ))
        };
        let text = text.trim();
        if let Ok(ip) = text.parse::<Ipv6Addr>() {
            return Ok(IpAddr::from(ip).into());
        }
        // The URL parser would decode percent-escapes, but no resolver does.
        if text.contains('%') || text.len() > 4 * MAX_NAME {
            return Err(invalid());
        }
        match url::Host::parse(text).map_err(|_| invalid())? {
            url::Host::Ipv4(ip) => Ok(IpAddr::from(ip).into()),
            url::Host::Ipv6(ip) => Ok(IpAddr::from(ip).into()),
            url::Host::Domain(mut name) => {
                if name.ends_with('.') {
                    name.pop();
                }
                let fits = name.len() <= MAX_NAME && name.split('.').all(is_label);
                fits.then_some(Self(Form::Name(name.into()))).ok_or_else(invalid)
            }
        }
    }
}

fn is_label(label: &str) -> bool {
    (1..=MAX_LABEL).contains(&label.len())
        && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Name(name) => f.write_str(name),
            Form::Ip(IpAddr::V4(ip)) => write!(f, "{ip}"),
            Form::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
        }
    }
}

/// The hosts that a rule applies to.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub enum HostPattern {
    /// One host.
    Exact(Host),
    /// `*.example.com`: subdomains at any depth, but not `example.com` itself.
    Below(Host),
    /// `*`.
    Any,
}

impl HostPattern {
    /// Whether the pattern matches `host`.
    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Exact(exact) => exact == host,
            Self::Below(parent) => host.parents().any(|name| Some(name) == parent.name()),
            Self::Any => true,
        }
    }

    /// Whether some host matches both patterns.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) | (_, Self::Any) => true,
            (Self::Exact(host), pattern) | (pattern, Self::Exact(host)) => pattern.matches(host),
            (Self::Below(a), Self::Below(b)) => a == b || self.matches(b) || other.matches(a),
        }
    }
}

impl FromStr for HostPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if text == "*" {
            return Ok(Self::Any);
        }
        let misplaced =
            || Invalid(format!("{text:?}: '*' must be alone, or first as in *.example.com"));
        match text.strip_prefix("*.") {
            Some(parent) => match parent.parse::<Host>() {
                Ok(parent) if parent.name().is_some() => Ok(Self::Below(parent)),
                _ => Err(misplaced()),
            },
            None if text.contains('*') => Err(misplaced()),
            None => text.parse().map(Self::Exact),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
            Self::Any => f.write_str("*"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_host_has_one_canonical_form() {
        for (spelling, canonical) in [
            ("API.Example.COM.", "api.example.com"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("example。com", "example.com"),
            ("127.1", "127.0.0.1"),
            ("2130706433", "127.0.0.1"),
            ("0x7f.0.0.1", "127.0.0.1"),
            ("0177.0.0.1.", "127.0.0.1"),
            ("[::ffff:127.0.0.1]", "127.0.0.1"),
            ("0:0::1", "[::1]"),
        ] {
            assert_eq!(spelling.parse::<Host>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn a_malformed_host_is_refused() {
        let long = "a".repeat(64);
        for text in ["", ".", "a..b", "a.b..", "a\0.b", "a b", "a/b", "a:1", "u@a", "%61.b", &long]
        {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_wildcard_matches_any_depth_but_not_the_apex_or_a_lookalike() {
        let pattern: HostPattern = "*.Example.com".parse().unwrap();
        let matches = |host: &str| pattern.matches(&host.parse().unwrap());
        assert!(matches("a.example.com") && matches("a.b.example.com"));
        assert!(!matches("example.com") && !matches("badexample.com"));
        assert!("a.*.com".parse::<HostPattern>().is_err());
    }
}
