//! TLS to origins and to an upstream proxy.

use std::io;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use umbra_rules::{Certificates, Endpoint};

use crate::failure::Failure;
use crate::trust::Trust;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// The system's root certificates.
pub(crate) struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    store: Arc<RootCertStore>,
}

impl Roots {
    pub(crate) fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        Self { store: store(&certificates), certificates }
    }

    pub(super) fn client_config(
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
        let mut config = ClientConfig::builder_with_provider(umbra_tls::provider().into())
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

pub(super) async fn handshake(
    config: &Arc<ClientConfig>,
    endpoint: &Endpoint,
    io: Box<dyn Io>,
) -> io::Result<TlsStream<Box<dyn Io>>> {
    let name = ServerName::try_from(endpoint.host.bare()).map_err(io::Error::other)?;
    TlsConnector::from(config.clone()).connect(name, io).await
}
