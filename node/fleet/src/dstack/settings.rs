//! The settings that `umbra provider configure dstack` stores.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::Deserialize;
use url::Host;

use crate::api::{Endpoint, Secret};

/// How to reach a dstack-vmm server and its machines.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct DstackSettings {
    pub(super) endpoint: Endpoint,
    pub(super) token: Option<Secret>,
    pub(super) os_image: String,
    pub(super) address: Address,
    #[serde(default)]
    pub(super) ports: Ports,
    pub(super) bind: Option<IpAddr>,
}

impl DstackSettings {
    /// Each setting's key and help text.
    pub const KEYS: &[(&str, &str)] = &[
        ("endpoint", "The URL of dstack-vmm's API: https, or http on loopback (required)"),
        ("token", "One of the server's auth.tokens, if it requires a token"),
        ("os-image", "The server's name for dstack's OS image (required)"),
        ("address", "The DNS name or IP address at which members reach the server (required)"),
        ("ports", "The server's ports, of which each machine takes one [default: 14000-14999]"),
        ("bind", "The server's own address on which those ports are opened [default: 0.0.0.0]"),
    ];
}

/// The server's address as a multiaddr prefix, such as `/dns/tdx.example.com`.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Address(pub(super) String);

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.parse().map(Host::Ipv6).or_else(|_| Host::parse(&text)) {
            Ok(Host::Ipv4(ip)) => Ok(Self(format!("/ip4/{ip}"))),
            Ok(Host::Ipv6(ip)) => Ok(Self(format!("/ip6/{ip}"))),
            Ok(Host::Domain(name)) => Ok(Self(format!("/dns/{name}"))),
            Err(_) => Err("`address` is a DNS name or an IP address, with no scheme or port"),
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Ports(pub(super) RangeInclusive<u16>);

/// This range is within the ports that dstack-vmm allows by default.
impl Default for Ports {
    fn default() -> Self {
        Self(14000..=14999)
    }
}

impl TryFrom<String> for Ports {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.parse(), last.parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err("`ports` is a range, such as 14000-14999"),
        }
    }
}
