//! The credentials that origins have issued to one sandbox, which it may therefore send back.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use umbra_rules::{Host, HostPattern};

/// This many of the most recently issued or used credentials are always remembered.
const CAPACITY: usize = 20_000;
/// The most labels in a domain for which a credential is valid. This bounds the cost of a look-up,
/// because the sandbox chooses the host.
const MAX_LABELS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// A cookie's name and value.
    Cookie,
    /// A token that the origin issued in exchange for a secret.
    Token,
    /// A token that anybody can get. Unlike a `Token`, it cannot be exchanged for further tokens.
    AnonymousToken,
    /// The whole value of a header that an LFS server has told its client to send.
    LfsHeader,
    /// A path, with a parameter that the origin has put into a URL for that path.
    Parameter,
    /// Not a credential: a path that the origin has named as its token endpoint.
    Realm,
}

/// Stores only hashes under a random key, never a credential itself.
#[derive(Default)]
pub(crate) struct Allowlist {
    key: RandomState,
    generations: Mutex<Generations>,
}

/// An approximate LRU set: when `newer` is full, it replaces `older`.
#[derive(Default)]
struct Generations {
    newer: HashSet<u64>,
    older: HashSet<u64>,
}

impl Generations {
    fn insert(&mut self, hash: u64) {
        if self.newer.len() == CAPACITY {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(hash);
    }
}

impl Allowlist {
    /// Adds a credential that is valid at `hosts`.
    pub(crate) fn add(&self, hosts: &[HostPattern], kind: Kind, credential: &[u8]) {
        let mut generations = self.generations.lock();
        for hosts in hosts {
            generations.insert(self.key.hash_one((hosts, kind, credential)));
        }
    }

    pub(crate) fn has(&self, host: &Host, kind: Kind, credential: &[u8]) -> bool {
        let mut generations = self.generations.lock();
        let mut hashes = host
            .patterns()
            .take(1 + MAX_LABELS)
            .map(|hosts| self.key.hash_one((&hosts, kind, credential)));
        let known = hashes
            .find(|hash| generations.newer.contains(hash) || generations.older.contains(hash));
        known.map(|hash| generations.insert(hash)).is_some()
    }

    /// Adds the cookie of a `Set-Cookie` header. Its path and expiry are left to the client.
    pub(crate) fn add_cookie(&self, host: &Host, set_cookie: &[u8]) {
        let mut parts = set_cookie.split(|byte| *byte == b';').map(name_and_value);
        let Some((name, value)) = parts.next() else { return };
        let domain = parts.rfind(|(attribute, _)| attribute.eq_ignore_ascii_case(b"domain"));
        let domain = domain.and_then(|(_, domain)| {
            str::from_utf8(domain).ok()?.trim_start_matches('.').parse::<Host>().ok()
        });
        let mut hosts = vec![HostPattern::Exact(host.clone())];
        if let Some(domain) = domain {
            let within = [HostPattern::Exact(domain.clone()), HostPattern::Below(domain)];
            if within.iter().any(|pattern| pattern.matches(host)) {
                hosts.extend(within);
            }
        }
        self.add(&hosts, Kind::Cookie, &[name, value].join(&b'='));
    }

    /// Adds a query parameter from a URL that the origin has issued. It is valid only for `path`.
    pub(crate) fn add_parameter(&self, host: &Host, path: &str, name: &str, value: &str) {
        let hosts = [HostPattern::Exact(host.clone())];
        self.add(&hosts, Kind::Parameter, format!("{path}?{name}={value}").as_bytes());
    }

    pub(crate) fn has_parameter(&self, host: &Host, path: &str, name: &str, value: &str) -> bool {
        self.has(host, Kind::Parameter, format!("{path}?{name}={value}").as_bytes())
    }

    /// Whether `name=value` was set as a cookie, or its value was issued as a token.
    pub(crate) fn has_cookie(&self, host: &Host, cookie: &[u8]) -> bool {
        let (name, value) = name_and_value(cookie);
        self.has(host, Kind::Cookie, &[name, value].join(&b'='))
            || self.has(host, Kind::Token, value)
    }
}

/// Splits `name=value`. Removes the value's quotes, because some clients keep them and some do not.
fn name_and_value(pair: &[u8]) -> (&[u8], &[u8]) {
    let mut halves = pair.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
    let name = halves.next().unwrap_or_default();
    match halves.next().unwrap_or_default() {
        [b'"', value @ .., b'"'] | value => (name, value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_is_good_at_its_host_or_within_a_domain_that_holds_that_host() {
        let allowlist = Allowlist::default();
        let host = "www.a.test".parse().unwrap();
        for line in ["own=1", "wide=1; Secure; Domain=.A.test", "foreign=1; domain=b.test"] {
            allowlist.add_cookie(&host, line.as_bytes());
        }
        let has =
            |host: &str, it: &str| allowlist.has_cookie(&host.parse().unwrap(), it.as_bytes());
        assert!(has("www.a.test", "own=1") && has("a.test", "wide=1") && has("x.a.test", "wide=1"));
        assert!(!has("a.test", "own=1") && !has("b.test", "foreign=1"));
    }

    #[test]
    fn a_credential_is_good_within_a_domain_of_up_to_eight_labels() {
        let host: Host = format!("{}test", "a.".repeat(100)).parse().unwrap();
        let is_good_within = |labels: usize| {
            let allowlist = Allowlist::default();
            let domain = format!("*.{}test", "a.".repeat(labels - 1)).parse().unwrap();
            allowlist.add(&[domain], Kind::Token, b"t");
            allowlist.has(&host, Kind::Token, b"t")
        };
        assert!(is_good_within(MAX_LABELS) && !is_good_within(MAX_LABELS + 1));
    }

    #[test]
    fn issued_credentials_are_remembered_up_to_the_limit_and_one_in_use_for_good() {
        let allowlist = Allowlist::default();
        let host: Host = "a.test".parse().unwrap();
        let has = |number: usize| allowlist.has(&host, Kind::Token, &number.to_be_bytes());
        let count = 5 * CAPACITY;
        for number in 0..count {
            allowlist.add(&[HostPattern::Exact(host.clone())], Kind::Token, &number.to_be_bytes());
            assert!(number % 10_000 != 0 || has(0));
        }
        assert!(has(count - CAPACITY + 10) && !has(count - 2 * CAPACITY - 1));
    }
}
