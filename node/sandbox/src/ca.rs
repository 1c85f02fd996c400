//! The CVM's certificate authority (CA), with which the forwarder terminates the sandbox's TLS.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, date_time_ymd,
};
use rustls::crypto::aws_lc_rs::kx_group;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{CipherSuite, ServerConfig};
use time::{Duration, OffsetDateTime};
use umbra_rules::Host;
use umbra_store::{AtPath, StoreError, files};

const LEAF_LIFETIME: Duration = Duration::days(7);
/// A leaf certificate is replaced after this time, so no client sees one that is about to expire.
const LEAF_RENEWAL: Duration = Duration::days(1);
const MAX_LEAVES: usize = 2048;

/// Issues a certificate for any host that the sandbox dials. The CA's key never enters the sandbox.
pub struct CertificateAuthority {
    pem: String,
    issuer: Issuer<'static, KeyPair>,
    leaf_key: KeyPair,
    leaves: Mutex<HashMap<Host, Leaf>>,
}

struct Leaf {
    issued: OffsetDateTime,
    config: Arc<ServerConfig>,
}

impl CertificateAuthority {
    /// Opens the CA in `folder` for the CVM `id`. The CA is created on first use and never changes.
    pub fn open(folder: &Path, id: &str) -> Result<Self, StoreError> {
        let key_path = folder.join("ca.key");
        let certificate_path = folder.join("ca.crt");
        let key = files::read_or_create(&key_path, || {
            Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?.serialize_der())
        })?;
        let key = KeyPair::try_from(key.as_slice()).at(&key_path)?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("Umbra CVM {id}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(2200, 1, 1);
        let pem = files::read_or_create(&certificate_path, || {
            Ok(params.self_signed(&key)?.pem().into_bytes())
        })?;
        Ok(Self {
            pem: String::from_utf8(pem.to_vec()).at(&certificate_path)?,
            issuer: Issuer::new(params, key),
            leaf_key: KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).at(&key_path)?,
            leaves: Mutex::default(),
        })
    }

    /// The CA's certificate, in PEM.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// The TLS configuration that presents a certificate for `host`.
    pub(crate) fn tls_config(
        &self,
        host: &Host,
        now: OffsetDateTime,
    ) -> io::Result<Arc<ServerConfig>> {
        let is_fresh = |leaf: &&Leaf| (Duration::ZERO..LEAF_RENEWAL).contains(&(now - leaf.issued));
        if let Some(leaf) = self.leaves.lock().get(host).filter(is_fresh) {
            return Ok(leaf.config.clone());
        }
        let config = Arc::new(self.issue(host, now).map_err(io::Error::other)?);
        let mut leaves = self.leaves.lock();
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(host.clone(), Leaf { issued: now, config: config.clone() });
        Ok(config)
    }

    fn issue(
        &self,
        host: &Host,
        now: OffsetDateTime,
    ) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
        let mut params = CertificateParams::new([host.bare()])?;
        params.distinguished_name.push(DnType::CommonName, format!("{:.64}", host.bare()));
        // rcgen derives the default serial number from the key, which all leaves share.
        params.serial_number = Some(rcgen::SerialNumber::from_slice(&umbra_ledger::random::<16>()));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_before = now - LEAF_RENEWAL;
        params.not_after = now + LEAF_LIFETIME;
        let leaf = params.signed_by(&self.leaf_key, &self.issuer)?;
        // This TLS never leaves the machine, so choose for speed. Nearly every ClientHello
        // has an X25519 key share, and a group that rustls ranks higher would cost a round trip.
        let mut provider = umbra_tls::provider();
        provider
            .cipher_suites
            .sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![leaf.into()],
                PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der()).into(),
            )?;
        config.ignore_client_order = true;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, UnixTime};
    use rustls::server::Acceptor;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    /// The leaf certificate that `server` presents to a client.
    fn leaf(server: &ServerConfig) -> CertificateDer<'static> {
        let client = ClientConfig::builder_with_provider(server.crypto_provider().clone())
            .with_safe_default_protocol_versions();
        let client =
            client.unwrap().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let mut hello = Vec::new();
        let mut acceptor = Acceptor::default();
        ClientConnection::new(client.into(), "a.test".try_into().unwrap())
            .unwrap()
            .write_tls(&mut hello)
            .unwrap();
        acceptor.read_tls(&mut hello.as_slice()).unwrap();
        let accepted = acceptor.accept().ok().flatten().unwrap();
        server.cert_resolver.resolve(accepted.client_hello()).unwrap().cert[0].clone()
    }

    #[test]
    fn leaves_are_renewed_before_they_expire() {
        let folder = tempfile::tempdir().unwrap();
        let mut roots = RootCertStore::empty();
        let first_boot = CertificateAuthority::open(folder.path(), "id").unwrap();
        roots.add(CertificateDer::from_pem_slice(first_boot.pem().as_bytes()).unwrap()).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        let is_valid = |leaf: &CertificateDer<'_>, at: OffsetDateTime| {
            let at = UnixTime::since_unix_epoch((at - OffsetDateTime::UNIX_EPOCH).unsigned_abs());
            verifier.verify_server_cert(leaf, &[], &"a.test".try_into().unwrap(), &[], at).is_ok()
        };

        let ca = CertificateAuthority::open(folder.path(), "id").unwrap();
        let start = date_time_ymd(2030, 1, 1);
        let shown_at = |now| leaf(&ca.tls_config(&"a.test".parse().unwrap(), now).unwrap());
        let first = shown_at(start);
        for now in (0..60).map(|step| start + Duration::hours(11 * step)) {
            assert!(is_valid(&shown_at(now), now), "{now}");
        }
        assert!(!is_valid(&first, start + Duration::days(8)));
    }

    #[test]
    fn leaves_are_kept_up_to_the_limit_and_then_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let ca = CertificateAuthority::open(folder.path(), "id").unwrap();
        let now = date_time_ymd(2030, 1, 1);
        let server = |n: usize| ca.tls_config(&format!("h{n}.test").parse().unwrap(), now).unwrap();
        let first = server(0);
        (1..2048).for_each(|n| drop(server(n)));
        assert!(Arc::ptr_eq(&first, &server(0)));
        (2048..5000).for_each(|n| drop(server(n)));
        assert!(!Arc::ptr_eq(&first, &server(0)) && ca.leaves.lock().len() <= 2048);
    }
}
