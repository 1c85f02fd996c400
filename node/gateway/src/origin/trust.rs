//! Whose word is taken for an origin's identity.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use umbra_rules::Certificates;

use crate::failure::Failure;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Trust {
    /// The system's roots, and a profile's CA if it names one.
    PublicOr(Option<Certificates>),
    /// A root that every secret accepts: its pinned CA, or without one the system's roots.
    AllOf(Vec<Option<Certificates>>),
}

impl Trust {
    /// Whether every origin that passes is one to which a secret with this pin could be sent.
    pub(crate) fn satisfies(&self, pin: Option<&Certificates>) -> bool {
        match self {
            Self::PublicOr(ca) => ca.is_none() && pin.is_none(),
            Self::AllOf(pins) => pins.iter().any(|own| is_within(own.as_ref(), pin)),
        }
    }

    /// Whether it accepts a CA that is neither public nor in `pin`, and so may be anybody's own.
    pub(crate) fn has_foreign_ca(&self, pin: Option<&Certificates>) -> bool {
        match self {
            Self::PublicOr(ca) => ca.is_some() && !is_within(ca.as_ref(), pin),
            Self::AllOf(_) => !self.satisfies(pin) && !self.satisfies(None),
        }
    }
}

/// Whether `outer` has all the roots of `inner`. `None` stands for the system's.
fn is_within(inner: Option<&Certificates>, outer: Option<&Certificates>) -> bool {
    match (inner, outer) {
        (Some(inner), Some(outer)) => inner.der().iter().all(|root| outer.der().contains(root)),
        _ => inner.is_none() && outer.is_none(),
    }
}

pub(super) struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    store: Arc<RootCertStore>,
}

impl Roots {
    pub(super) fn of_system() -> Self {
        let found = rustls_native_certs::load_native_certs();
        if found.certs.is_empty() {
            tracing::warn!(
                "the system has no root certificates; install the package ca-certificates"
            );
        }
        Self { store: store(&found.certs), certificates: found.certs }
    }

    pub(super) fn client(
        &self,
        trust: &Trust,
        offer_http2: bool,
    ) -> Result<Arc<ClientConfig>, Failure> {
        let accepted = |pin: &'_ Option<Certificates>, root: &CertificateDer<'_>| {
            pin.as_ref().map_or(&self.certificates[..], Certificates::der).contains(root)
        };
        let roots = match trust {
            Trust::PublicOr(Some(ca)) => store(self.certificates.iter().chain(ca.der())),
            Trust::PublicOr(None) => self.store.clone(),
            Trust::AllOf(pins) => match pins.iter().flatten().next() {
                Some(first) => store(
                    first.der().iter().filter(|root| pins.iter().all(|pin| accepted(pin, root))),
                ),
                None => self.store.clone(),
            },
        };
        let mut config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .map_err(|error| Failure::unavailable(error.to_string()))?
        .with_root_certificates(roots)
        .with_no_client_auth();
        config.alpn_protocols.extend(offer_http2.then(|| b"h2".to_vec()));
        config.alpn_protocols.push(b"http/1.1".to_vec());
        Ok(Arc::new(config))
    }
}

fn store<'a>(roots: impl IntoIterator<Item = &'a CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.into_iter().cloned());
    Arc::new(store)
}
