//! Hosts with a non-public address or a private certificate authority.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{HostPattern, Invalid};

const MAX_PEM: usize = 64 << 10;

/// An entry of `private_hosts`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PrivateHost {
    /// The hosts that may have non-public addresses.
    pub host: HostPattern,
    /// The address to use instead of DNS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Pin>,
    /// Extra CAs to trust for this host, only for requests that carry no secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<Certificates>,
}

impl fmt::Display for PrivateHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.fmt(f)?;
        self.address.iter().try_for_each(|address| write!(f, " at {address}"))?;
        self.ca.iter().try_for_each(|ca| write!(f, " trusting CA {}", ca.fingerprint()))
    }
}

/// An IP address and an optional port, to connect to instead of what DNS returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Pin(IpAddr, Option<u16>);

impl Pin {
    /// Where a request for `port` is sent.
    pub fn for_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.0, self.1.unwrap_or(port))
    }
}

impl FromStr for Pin {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        match (text.trim_matches(['[', ']']).parse(), text.parse::<SocketAddr>()) {
            (Ok(ip), _) => Ok(Self(ip, None)),
            (_, Ok(socket)) if socket.port() != 0 => Ok(Self(socket.ip(), Some(socket.port()))),
            _ => Err(Invalid(format!("{text:?} is not an address: write IP or IP:PORT"))),
        }
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(port) => SocketAddr::new(self.0, port).fmt(f),
            None => self.0.fmt(f),
        }
    }
}

/// Certificates parsed from PEM. Anything else in the text, such as a private key, is dropped.
#[derive(Debug, Clone, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Certificates(Vec<CertificateDer<'static>>);

impl Certificates {
    /// The certificates.
    pub fn der(&self) -> &[CertificateDer<'static>] {
        &self.0
    }

    /// A short digest, by which a person can tell two CAs apart.
    pub fn fingerprint(&self) -> String {
        use sha2::{Digest, Sha256};
        let digest = self.0.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
        data_encoding::HEXLOWER.encode(&digest[..8])
    }
}

impl FromStr for Certificates {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > MAX_PEM {
            return Err(Invalid("the CA is longer than 64 KiB".into()));
        }
        let pem = text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let is_anchor = |der: &CertificateDer<'_>| webpki::anchor_from_trusted_cert(der).is_ok();
        match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(found) if !found.is_empty() && found.iter().all(is_anchor) => Ok(Self(found)),
            _ => Err(Invalid(
                "the CA is not a certificate in PEM form (-----BEGIN CERTIFICATE-----)".into(),
            )),
        }
    }
}

impl fmt::Display for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for der in &self.0 {
            writeln!(f, "-----BEGIN CERTIFICATE-----")?;
            der.chunks(48)
                .try_for_each(|line| writeln!(f, "{}", data_encoding::BASE64.encode(line)))?;
            writeln!(f, "-----END CERTIFICATE-----")?;
        }
        Ok(())
    }
}
