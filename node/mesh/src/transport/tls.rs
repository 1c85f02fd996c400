//! libp2p's TLS, in which each side proves an Ed25519 key. Sessions are never resumed.
//!
//! libp2p makes and checks the certificates. The configuration is our own, because libp2p's prefers
//! ChaCha20, which has a third of the speed of AES-GCM, and writes session keys to `SSLKEYLOGFILE`.

use std::io;
use std::sync::Arc;

use libp2p::identity::Keypair;
use libp2p::tls::certificate;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    ServerConfig, SignatureScheme,
};
use umbra_ledger::{PublicKey, SigningKey};

const ALPN: &[u8] = b"libp2p";

pub(crate) fn keypair(key: &SigningKey) -> Keypair {
    Keypair::ed25519_from_bytes(*key.seed()).expect("any 32 bytes are a seed")
}

pub(crate) fn client(key: &SigningKey) -> io::Result<Arc<ClientConfig>> {
    let (provider, own) = certified(key)?;
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
    let mut config = (builder.map_err(io::Error::other)?.dangerous())
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_client_cert_resolver(own);
    config.alpn_protocols = vec![ALPN.into()];
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

pub(crate) fn server(key: &SigningKey) -> io::Result<Arc<ServerConfig>> {
    let (provider, own) = certified(key)?;
    let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
    let mut config =
        (builder.map_err(io::Error::other)?.with_client_cert_verifier(Arc::new(AnyKey)))
            .with_cert_resolver(own);
    config.alpn_protocols = vec![ALPN.into()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

fn certified(key: &SigningKey) -> io::Result<(Arc<CryptoProvider>, Arc<SingleCertAndKey>)> {
    let provider = umbra_tls::provider();
    let (certificate, private) = certificate::generate(&keypair(key)).map_err(io::Error::other)?;
    let private = provider.key_provider.load_private_key(private).map_err(io::Error::other)?;
    Ok((provider.into(), Arc::new(CertifiedKey::new(vec![certificate], private).into())))
}

/// A server name for which rustls sends no SNI, as libp2p's TLS requires.
pub(crate) fn no_server_name() -> ServerName<'static> {
    std::net::Ipv4Addr::UNSPECIFIED.into()
}

/// The key that the other side has proved.
pub(crate) fn peer(connection: &CommonState) -> Option<PublicKey> {
    crate::key_of(&certificate::parse(connection.peer_certificates()?.first()?).ok()?.peer_id())
}

/// Accepts any peer that proves a key. The handshake that follows decides whether to admit that
/// key.
#[derive(Debug)]
struct AnyKey;

fn check_chain(leaf: &CertificateDer<'_>, others: &[CertificateDer<'_>]) -> Result<(), Error> {
    match others {
        [] => Ok(certificate::parse(leaf).map(drop)?),
        _ => Err(Error::General("libp2p's TLS takes one certificate".into())),
    }
}

/// The methods that both of rustls's verifier traits have.
macro_rules! signatures {
    () => {
        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let certificate = certificate::parse(leaf)?;
            certificate.verify_signature(signed.scheme, message, signed.signature())?;
            Ok(HandshakeSignatureValid::assertion())
        }

        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ECDSA_NISTP256_SHA256, SignatureScheme::ED25519]
        }
    };
}

impl ServerCertVerifier for AnyKey {
    signatures!();

    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        check_chain(leaf, others).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyKey {
    signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        check_chain(leaf, others).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use futures_rustls::{TlsAcceptor, TlsConnector};
    use tokio_util::compat::TokioAsyncReadCompatExt;

    use super::*;

    #[tokio::test]
    async fn each_side_learns_the_others_key_under_aes_and_a_borrowed_certificate_proves_nothing() {
        let [dialer, listener] = [(); 2].map(|()| SigningKey::generate());
        let meet = async |client: Arc<ClientConfig>, server: Arc<ServerConfig>| {
            let (near, far) = tokio::io::duplex(1 << 16);
            let connect = TlsConnector::from(client).connect(no_server_name(), near.compat());
            let (near, far) =
                tokio::try_join!(connect, TlsAcceptor::from(server).accept(far.compat())).ok()?;
            let suite = near.get_ref().1.negotiated_cipher_suite()?.suite();
            Some((peer(far.get_ref().1)?, peer(near.get_ref().1)?, suite))
        };
        let client = client(&dialer).unwrap();
        let server = server(&listener).unwrap();
        let expected =
            (dialer.public(), listener.public(), rustls::CipherSuite::TLS13_AES_256_GCM_SHA384);
        assert_eq!(meet(client.clone(), server.clone()).await, Some(expected));

        let [(shown, _), (_, private)] =
            [(); 2].map(|()| certificate::generate(&keypair(&dialer)).unwrap());
        let private = server.crypto_provider().key_provider.load_private_key(private).unwrap();
        let borrowed = Arc::new(SingleCertAndKey::from(CertifiedKey::new(vec![shown], private)));
        let mut false_client = (*client).clone();
        let mut false_server = (*server).clone();
        false_client.client_auth_cert_resolver = borrowed.clone();
        false_server.cert_resolver = borrowed;
        assert_eq!(meet(false_client.into(), server).await, None);
        assert_eq!(meet(client, false_server.into()).await, None);
    }
}
