//! TLS to a PCCS that has its own CA, or a self-signed certificate.
//!
//! Intel's installer makes a self-signed certificate of X.509 version 1, with no host name, which no chain
//! verifier accepts. So a server may also present exactly a certificate that the team has named.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use umbra_rules::Certificates;

#[derive(Debug)]
struct Verifier {
    named: Certificates,
    chains: Arc<WebPkiServerVerifier>,
}

/// A configuration that trusts only `ca`.
pub(super) fn client_config(ca: &Certificates) -> anyhow::Result<ClientConfig> {
    let provider = Arc::new(umbra_tls::provider());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca.der().iter().cloned());
    let chains =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
    let verifier = Arc::new(Verifier { named: ca.clone(), chains });
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.named.der().iter().any(|it| it == leaf) {
            true => Ok(ServerCertVerified::assertion()),
            false => self.chains.verify_server_cert(leaf, others, name, ocsp, now),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let (_, leaf) =
            x509_parser::parse_x509_certificate(leaf).or(Err(CertificateError::BadEncoding))?;
        let algorithms = umbra_tls::provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(
            message,
            &leaf.public_key().raw.into(),
            signed,
            &algorithms,
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
