//! The emulator's stand-in for Intel's certificates, revocation lists and TCB documents.
//!
//! Everything here is a pure function of the team's id, so it is never stored or sent.

use dcap_qvl::QuoteCollateralV3;
use p256::ecdsa::signature::Signer;
use p256::ecdsa::{Signature, SigningKey};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer,
    CustomExtension, DnType, IsCa, KeyIdMethod, KeyUsagePurpose, RevokedCertParams, date_time_ymd,
};
use serde_json::json;
use sha2::{Digest, Sha256};
use time::OffsetDateTime;
use umbra_ledger::{TeamId, Time};
use yasna::DERWriter;
use yasna::models::ObjectIdentifier;

use super::Defect;

pub(super) const QE_PRODUCT: u16 = 2;
const SGX_EXTENSION: [u64; 7] = [1, 2, 840, 113741, 1, 13, 1];
const CURRENT_SVN: u8 = 2;
const GOOD_SERIAL: u64 = 4;
const REVOKED_SERIAL: u64 = 13;
const FIRST_YEAR: i32 = 2020;
const LAST_YEAR: i32 = 2200;
const FIXED: &str = "the emulator's certificates are made from fixed, valid parameters";

/// One edition of the emulator's collateral. Every node has the default edition built in.
#[derive(Debug, Clone, Copy)]
pub struct Edition {
    /// When the edition was signed.
    pub issued: Time,
    /// When the edition expires.
    pub expires: Time,
    /// The TCB evaluation number.
    pub evaluation: u32,
    /// The defect that the edition reports for previously good machines: revoked or out of date.
    pub finding: Option<Defect>,
}

impl Default for Edition {
    fn default() -> Self {
        let [issued, expires] = [FIRST_YEAR, LAST_YEAR]
            .map(|year| date_time_ymd(year, 1, 1).unix_timestamp() as Time * 1000);
        Self { issued, expires, evaluation: 1, finding: None }
    }
}

/// A P-256 key. Its signatures are deterministic.
pub(super) struct Key {
    private: SigningKey,
    public: Box<[u8]>,
}

impl Key {
    pub(super) fn derive(team: &TeamId, purpose: &str) -> Self {
        let mut scalar = Sha256::digest(format!("umbra/1/emulated/{purpose}/{team}"));
        // Keeps the scalar between 1 and the order of the curve.
        scalar[0] = 1;
        let private = SigningKey::from_slice(&scalar).expect("the scalar is in range");
        Self { public: private.verifying_key().to_sec1_bytes(), private }
    }

    /// The public point without its SEC1 tag, as quotes carry it.
    pub(super) fn coordinates(&self) -> [u8; 64] {
        self.public[1..].try_into().expect("an uncompressed point has two 32-byte coordinates")
    }

    pub(super) fn sign_raw(&self, message: &[u8]) -> [u8; 64] {
        let signature: Signature = self.private.sign(message);
        signature.to_bytes().into()
    }
}

impl rcgen::PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let signature: Signature = self.private.sign(message);
        Ok(signature.to_der().as_bytes().to_vec())
    }
}

type Authority = CertifiedIssuer<'static, Key>;

pub(super) struct Pki {
    team: TeamId,
    root: Authority,
    platform_ca: Authority,
}

impl Pki {
    pub(super) fn of(team: &TeamId) -> Self {
        let authority = |name, serial| {
            let mut params = params(name, serial);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            params
        };
        let root = Authority::self_signed(authority("Root CA", 1), Key::derive(team, "root"))
            .expect(FIXED);
        let key = Key::derive(team, "platform-ca");
        let platform_ca =
            Authority::signed_by(authority("Platform CA", 2), key, &root).expect(FIXED);
        Self { team: *team, root, platform_ca }
    }

    pub(super) fn root_der(&self) -> Vec<u8> {
        self.root.der().to_vec()
    }

    /// A platform's certification key, and its chain in PEM form.
    pub(super) fn platform(&self, defect: Option<Defect>) -> (Key, String) {
        let serial = if defect == Some(Defect::Revoked) { REVOKED_SERIAL } else { GOOD_SERIAL };
        let mut params = params("PCK Certificate", serial);
        let svn = CURRENT_SVN - u8::from(defect == Some(Defect::OutOfDate));
        params.custom_extensions =
            vec![CustomExtension::from_oid_content(&SGX_EXTENSION, sgx_extension(svn))];
        let key = Key::derive(&self.team, "platform");
        let leaf = params.signed_by(&key, &self.platform_ca).expect(FIXED);
        (key, leaf.pem() + &self.platform_ca.pem() + &self.root.pem())
    }

    pub(super) fn collateral(&self, edition: &Edition) -> QuoteCollateralV3 {
        let key = Key::derive(&self.team, "tcb");
        let chain = params("TCB Signing", 3).signed_by(&key, &self.root).expect(FIXED).pem()
            + &self.root.pem();
        let tcb_info = tcb_info(edition);
        let qe_identity = qe_identity(edition);
        let revoked = [REVOKED_SERIAL, GOOD_SERIAL];
        let revoked = &revoked[..=usize::from(edition.finding == Some(Defect::Revoked))];
        QuoteCollateralV3 {
            pck_crl_issuer_chain: self.platform_ca.pem() + &self.root.pem(),
            root_ca_crl: crl(&self.root, edition, &[]),
            pck_crl: crl(&self.platform_ca, edition, revoked),
            tcb_info_issuer_chain: chain.clone(),
            tcb_info_signature: key.sign_raw(tcb_info.as_bytes()).into(),
            tcb_info,
            qe_identity_issuer_chain: chain,
            qe_identity_signature: key.sign_raw(qe_identity.as_bytes()).into(),
            qe_identity,
            pck_certificate_chain: None,
        }
    }
}

fn params(name: &str, serial: u64) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Umbra Emulator {name}"));
    params.serial_number = Some(serial.into());
    params.not_before = date_time_ymd(FIRST_YEAR, 1, 1);
    params.not_after = date_time_ymd(LAST_YEAR, 1, 1);
    params
}

fn crl(authority: &Authority, edition: &Edition, serials: &[u64]) -> Vec<u8> {
    let time = |time: Time| OffsetDateTime::UNIX_EPOCH + std::time::Duration::from_millis(time);
    let revoked = serials.iter().map(|serial| RevokedCertParams {
        serial_number: (*serial).into(),
        revocation_time: time(edition.issued),
        reason_code: None,
        invalidity_date: None,
    });
    let list = CertificateRevocationListParams {
        this_update: time(edition.issued),
        next_update: time(edition.expires),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: revoked.collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    list.signed_by(authority).expect(FIXED).der().to_vec()
}

/// The PCK certificate extension that gives the platform's model and security versions.
fn sgx_extension(svn: u8) -> Vec<u8> {
    fn field(writer: DERWriter<'_>, arcs: &[u64], value: impl FnOnce(DERWriter<'_>)) {
        writer.write_sequence(|pair| {
            pair.next().write_oid(&ObjectIdentifier::new([&SGX_EXTENSION, arcs].concat()));
            value(pair.next());
        });
    }
    yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            field(fields.next(), &[1], |ppid| ppid.write_bytes(&[0; 16]));
            field(fields.next(), &[2], |tcb| {
                tcb.write_sequence(|versions| {
                    field(versions.next(), &[2, 17], |pce_svn| pce_svn.write_u8(svn));
                    field(versions.next(), &[2, 18], |cpu_svn| cpu_svn.write_bytes(&[svn; 16]));
                });
            });
            field(fields.next(), &[3], |pce_id| pce_id.write_bytes(&[0; 2]));
            field(fields.next(), &[4], |fmspc| fmspc.write_bytes(&[0; 6]));
            field(fields.next(), &[5], |sgx_type| sgx_type.write_enum(0));
        });
    })
}

fn date(time: Time) -> String {
    jiff::Timestamp::from_second(time as i64 / 1000).unwrap_or_default().to_string()
}

fn zeros(bytes: usize) -> String {
    "00".repeat(bytes)
}

fn tcb_info(edition: &Edition) -> String {
    let current = CURRENT_SVN + u8::from(edition.finding == Some(Defect::OutOfDate));
    let level = |svn: u8, status| {
        let sgx = vec![json!({"svn": svn}); 16];
        let tdx = vec![json!({"svn": 0}); 16];
        json!({
            "tcb": {"sgxtcbcomponents": sgx, "pcesvn": svn, "tdxtcbcomponents": tdx},
            "tcbDate": date(edition.issued),
            "tcbStatus": status,
        })
    };
    json!({
        "id": "TDX",
        "version": 3,
        "issueDate": date(edition.issued),
        "nextUpdate": date(edition.expires),
        "fmspc": zeros(6),
        "pceId": zeros(2),
        "tcbType": 0,
        "tcbEvaluationDataNumber": edition.evaluation,
        "tdxModule": {"mrsigner": zeros(48), "attributes": zeros(8), "attributesMask": "FF".repeat(8)},
        "tcbLevels": [level(current, "UpToDate"), level(CURRENT_SVN - 1, "OutOfDate")],
    })
    .to_string()
}

fn qe_identity(edition: &Edition) -> String {
    json!({
        "id": "TD_QE",
        "version": 2,
        "issueDate": date(edition.issued),
        "nextUpdate": date(edition.expires),
        "tcbEvaluationDataNumber": edition.evaluation,
        "miscselect": zeros(4),
        "miscselectMask": "FF".repeat(4),
        "attributes": zeros(16),
        "attributesMask": "FF".repeat(16),
        "mrsigner": zeros(32),
        "isvprodid": QE_PRODUCT,
        "tcbLevels": [{"tcb": {"isvsvn": 0}, "tcbDate": date(edition.issued), "tcbStatus": "UpToDate"}],
    })
    .to_string()
}
