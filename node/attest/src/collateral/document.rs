//! One collateral document: verifying its signature and parsing its dates.

use data_encoding::BASE64;
use dcap_qvl::QuoteCollateralV3;
use jiff::Timestamp;
use p256::ecdsa::signature::Verifier;
use p256::ecdsa::{Signature, VerifyingKey};
use serde::{Deserialize, Serialize};
use umbra_ledger::{Fmspc, Time};
use x509_parser::certificate::X509Certificate;
use x509_parser::revocation_list::CertificateRevocationList;
use x509_parser::time::ASN1Time;

use super::{CollateralError, Stamp, Subject};
use crate::{Root, root};

/// Intel's largest documents are under 10 KiB.
const MAX_DOCUMENT: usize = 256 << 10;

/// An unverified document, in the form in which Intel's service returns it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    kind: Kind,
    /// A revocation list in DER, or JSON.
    #[serde(with = "serde_bytes")]
    body: Vec<u8>,
    /// The signature of a JSON body. A revocation list contains its own.
    #[serde(with = "serde_bytes")]
    signature: Vec<u8>,
    /// A signer's certificate and the root's, in PEM form.
    chain: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    RootCrl,
    PckCrl,
    QeIdentity,
    TcbInfo,
}

/// A document and the values parsed from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Signed {
    pub(super) stamp: Stamp,
    pub(super) document: Document,
    /// The serial number of its signer's certificate.
    signer: String,
    /// The revoked serial numbers, if this is the root's revocation list.
    revoked: Vec<String>,
}

/// The fields that are read from both kinds of JSON document.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CommonFields {
    id: String,
    issue_date: Timestamp,
    next_update: Timestamp,
    tcb_evaluation_data_number: u32,
    fmspc: Option<Fmspc>,
}

impl Document {
    /// Parses a file in dcap-qvl's JSON format.
    pub fn from_json(text: &str) -> Result<Vec<Self>, CollateralError> {
        serde_json::from_str(text).map(Self::from_bundle).map_err(malformed)
    }

    pub(crate) fn from_bundle(bundle: QuoteCollateralV3) -> Vec<Self> {
        let new = |kind, body, signature, chain| Self { kind, body, signature, chain };
        let tcb_chain = bundle.tcb_info_issuer_chain;
        let qe_chain = bundle.qe_identity_issuer_chain;
        vec![
            new(Kind::RootCrl, bundle.root_ca_crl, vec![], tcb_chain.clone()),
            new(Kind::PckCrl, bundle.pck_crl, vec![], bundle.pck_crl_issuer_chain),
            new(
                Kind::QeIdentity,
                bundle.qe_identity.into(),
                bundle.qe_identity_signature,
                qe_chain,
            ),
            new(Kind::TcbInfo, bundle.tcb_info.into(), bundle.tcb_info_signature, tcb_chain),
        ]
    }

    pub(super) fn check(&self, root: &Root) -> Result<(), CollateralError> {
        let chain = self.chain()?;
        let signer = certificate(&chain[0])?;
        let root_ca = certificate(&chain[1])?;
        let is_signed = match self.kind {
            Kind::RootCrl => self.crl()?.verify_signature(root_ca.public_key()).is_ok(),
            Kind::PckCrl => self.crl()?.verify_signature(signer.public_key()).is_ok(),
            Kind::QeIdentity | Kind::TcbInfo => {
                let key =
                    VerifyingKey::from_sec1_bytes(&signer.public_key().subject_public_key.data);
                let pair = key.ok().zip(Signature::from_slice(&self.signature).ok());
                pair.is_some_and(|(key, signature)| key.verify(&self.body, &signature).is_ok())
            }
        };
        // No signature covers the outer encoding of a certificate or a list, so parse them as
        // strictly as dcap-qvl does. Otherwise a re-encoded genuine document would be stored and
        // shut every node out, and the good copy could not replace it because it is no newer.
        let is_strict = webpki::EndEntityCert::try_from(&chain[0].as_slice().into()).is_ok()
            && (matches!(self.kind, Kind::QeIdentity | Kind::TcbInfo)
                || webpki::OwnedCertRevocationList::from_der(&self.body).is_ok());
        // The subjects must differ, or the root's list could pass for a PCK CA's.
        let is_certified = is_strict
            && root.anchors(&chain)
            && signer.subject() != root_ca.subject()
            && signer.verify_signature(Some(root_ca.public_key())).is_ok();
        (is_signed && is_certified).then_some(()).ok_or(CollateralError::Forged(root.name()))
    }

    pub(super) fn read(self) -> Result<Signed, CollateralError> {
        let chain = self.chain()?;
        let signer = certificate(&chain[usize::from(self.kind == Kind::RootCrl)])?;
        let (mut stamp, revoked) = match self.kind {
            Kind::RootCrl | Kind::PckCrl => self.read_crl()?,
            Kind::QeIdentity | Kind::TcbInfo => (self.read_json()?, Vec::new()),
        };
        // Intel has certified one key twice. A document expires with the certificate that it came
        // with, so that the expired certificate cannot be substituted for the current one.
        stamp.expires = stamp.expires.min(time(signer.validity().not_after));
        if stamp.expires <= stamp.issued {
            return Err(malformed("a document is newer than its signer's certificate"));
        }
        let pem = |der: &Vec<u8>| {
            let base64 = BASE64.encode(der);
            format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n")
        };
        let document = Self { chain: chain.iter().map(pem).collect(), ..self };
        Ok(Signed { stamp, signer: signer.serial.to_string(), revoked, document })
    }

    fn read_crl(&self) -> Result<(Stamp, Vec<String>), CollateralError> {
        let crl = self.crl()?;
        let (subject, revoked) = match self.kind {
            Kind::RootCrl => {
                let revoked = crl.iter_revoked_certificates().map(|it| it.serial().to_string());
                (Subject::RootCrl, revoked.collect())
            }
            _ => (Subject::revocations_by(crl.issuer()), Vec::new()),
        };
        let expires = crl.next_update().ok_or(malformed("a revocation list has no expiry date"))?;
        let issued = time(crl.last_update());
        Ok((Stamp { subject, evaluation: 0, issued, expires: time(expires) }, revoked))
    }

    fn read_json(&self) -> Result<Stamp, CollateralError> {
        let fields: CommonFields = serde_json::from_slice(&self.body).map_err(malformed)?;
        let subject = match (self.kind, fields.id.as_str(), fields.fmspc) {
            (Kind::TcbInfo, "TDX", Some(platform)) => Subject::TcbInfo(platform),
            (Kind::QeIdentity, "TD_QE", _) => Subject::QeIdentity,
            _ => return Err(malformed("a document is for SGX")),
        };
        let [issued, expires] = [fields.issue_date, fields.next_update]
            .map(|time| time.as_millisecond().max(0) as Time);
        Ok(Stamp { subject, evaluation: fields.tcb_evaluation_data_number, issued, expires })
    }

    fn chain(&self) -> Result<Vec<Vec<u8>>, CollateralError> {
        if self.body.len() + self.signature.len() + self.chain.len() > MAX_DOCUMENT {
            return Err(malformed("a document is larger than 256 KiB"));
        }
        let chain = root::certificates(self.chain.as_bytes()).filter(|chain| chain.len() == 2);
        chain.ok_or(malformed("an issuer chain is not two certificates in PEM form"))
    }

    fn crl(&self) -> Result<CertificateRevocationList<'_>, CollateralError> {
        match x509_parser::parse_x509_crl(&self.body) {
            Ok(([], crl)) => Ok(crl),
            _ => Err(malformed("a revocation list cannot be parsed")),
        }
    }
}

impl Signed {
    pub(super) fn revokes(&self, other: &Self) -> bool {
        self.revoked.contains(&other.signer)
    }
}

pub(super) fn bundle([tcb, qe, pck_crl, root_crl]: [&Document; 4]) -> QuoteCollateralV3 {
    QuoteCollateralV3 {
        pck_crl_issuer_chain: pck_crl.chain.clone(),
        root_ca_crl: root_crl.body.clone(),
        pck_crl: pck_crl.body.clone(),
        tcb_info_issuer_chain: tcb.chain.clone(),
        tcb_info: String::from_utf8_lossy(&tcb.body).into_owned(),
        tcb_info_signature: tcb.signature.clone(),
        qe_identity_issuer_chain: qe.chain.clone(),
        qe_identity: String::from_utf8_lossy(&qe.body).into_owned(),
        qe_identity_signature: qe.signature.clone(),
        pck_certificate_chain: None,
    }
}

pub(super) fn certificate(der: &[u8]) -> Result<X509Certificate<'_>, CollateralError> {
    let parsed = x509_parser::parse_x509_certificate(der);
    parsed.map(|(_, it)| it).map_err(|_| malformed("a certificate cannot be parsed"))
}

fn time(time: ASN1Time) -> Time {
    time.timestamp().max(0) as Time * 1000
}

fn malformed(why: impl ToString) -> CollateralError {
    CollateralError::Malformed(why.to_string())
}
