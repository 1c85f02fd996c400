//! One piece of collateral: checking its signature, and reading its dates.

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

/// Intel's largest are under 10 KiB.
const MAX_DOCUMENT: usize = 256 << 10;

/// A document as Intel's service gives it. Anyone may have written it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    kind: Kind,
    /// A revocation list in DER, or JSON.
    #[serde(with = "serde_bytes")]
    body: Vec<u8>,
    /// The signature of JSON. A revocation list holds its own.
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

/// A document, and what has been read from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Signed {
    pub(super) stamp: Stamp,
    pub(super) document: Document,
    /// The serial number of its signer's certificate.
    signer: String,
    /// For the root's list, the serial numbers on it.
    revoked: Vec<String>,
}

/// The fields that the two kinds of JSON share, or nearly.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heading {
    id: String,
    issue_date: Timestamp,
    next_update: Timestamp,
    tcb_evaluation_data_number: u32,
    fmspc: Option<Fmspc>,
}

impl Document {
    /// The documents of a file in dcap-qvl's JSON format.
    pub fn from_json(text: &str) -> Result<Vec<Self>, CollateralError> {
        serde_json::from_str(text).map(Self::from_bundle).map_err(malformed)
    }

    pub(crate) fn from_bundle(bundle: QuoteCollateralV3) -> Vec<Self> {
        let document = |kind, body, signature, chain| Self { kind, body, signature, chain };
        let QuoteCollateralV3 { tcb_info, tcb_info_signature, tcb_info_issuer_chain, .. } = bundle;
        let QuoteCollateralV3 { qe_identity, qe_identity_signature: signature, .. } = bundle;
        vec![
            document(Kind::RootCrl, bundle.root_ca_crl, vec![], tcb_info_issuer_chain.clone()),
            document(Kind::PckCrl, bundle.pck_crl, vec![], bundle.pck_crl_issuer_chain),
            document(
                Kind::QeIdentity,
                qe_identity.into(),
                signature,
                bundle.qe_identity_issuer_chain,
            ),
            document(Kind::TcbInfo, tcb_info.into(), tcb_info_signature, tcb_info_issuer_chain),
        ]
    }

    pub(super) fn check(&self, root: &Root) -> Result<(), CollateralError> {
        let chain = self.chain()?;
        let signer = certificate(&chain[0])?;
        let top = certificate(&chain[1])?;
        let is_signed = match self.kind {
            Kind::RootCrl => self.list()?.verify_signature(top.public_key()).is_ok(),
            Kind::PckCrl => self.list()?.verify_signature(signer.public_key()).is_ok(),
            Kind::QeIdentity | Kind::TcbInfo => {
                let key =
                    VerifyingKey::from_sec1_bytes(&signer.public_key().subject_public_key.data);
                let pair = key.ok().zip(Signature::from_slice(&self.signature).ok());
                pair.is_some_and(|(key, signature)| key.verify(&self.body, &signature).is_ok())
            }
        };
        // Nothing signs how a certificate or a list is wrapped. Wrapped so that dcap-qvl refuses it,
        // a genuine document would shut every node out, and the good copy would not be newer.
        let is_strict = webpki::EndEntityCert::try_from(&chain[0].as_slice().into()).is_ok()
            && (matches!(self.kind, Kind::QeIdentity | Kind::TcbInfo)
                || webpki::OwnedCertRevocationList::from_der(&self.body).is_ok());
        // The root would otherwise pass as its own signer, and its list as that of a PCK CA.
        let is_certified = is_strict
            && root.ends(&chain)
            && signer.subject() != top.subject()
            && signer.verify_signature(Some(top.public_key())).is_ok();
        (is_signed && is_certified).then_some(()).ok_or(CollateralError::Forged(root.name()))
    }

    pub(super) fn read(self) -> Result<Signed, CollateralError> {
        let chain = self.chain()?;
        let signer = certificate(&chain[usize::from(self.kind == Kind::RootCrl)])?;
        let (mut stamp, revoked) = match self.kind {
            Kind::RootCrl | Kind::PckCrl => self.read_list()?,
            Kind::QeIdentity | Kind::TcbInfo => (self.read_json()?, Vec::new()),
        };
        // Intel has certified one key twice, and the lapsed certificate must not stand in.
        stamp.expires = stamp.expires.min(time(signer.validity().not_after));
        if stamp.expires <= stamp.issued {
            return Err(malformed("a document is newer than its signer's certificate"));
        }
        let pem = |der: &Vec<u8>| {
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                BASE64.encode(der)
            )
        };
        let document = Self { chain: chain.iter().map(pem).collect(), ..self };
        Ok(Signed { stamp, signer: signer.serial.to_string(), revoked, document })
    }

    fn read_list(&self) -> Result<(Stamp, Vec<String>), CollateralError> {
        let list = self.list()?;

        let (subject, revoked) = match self.kind {
            Kind::RootCrl => {
                let revoked = list.iter_revoked_certificates().map(|it| it.serial().to_string());
                (Subject::RootCrl, revoked.collect())
            }
            _ => (Subject::revocations_by(list.issuer()), Vec::new()),
        };
        let expires = list.next_update().ok_or(malformed("a revocation list has no end"))?;
        let issued = time(list.last_update());
        let expires = time(expires);
        Ok((Stamp { subject, evaluation: 0, issued, expires }, revoked))
    }

    fn read_json(&self) -> Result<Stamp, CollateralError> {
        let heading: Heading = serde_json::from_slice(&self.body).map_err(malformed)?;
        let subject = match (self.kind, heading.id.as_str(), heading.fmspc) {
            (Kind::TcbInfo, "TDX", Some(platform)) => Subject::TcbInfo(platform),
            (Kind::QeIdentity, "TD_QE", _) => Subject::QeIdentity,
            _ => return Err(malformed("a document is about SGX")),
        };
        let [issued, expires] = [heading.issue_date, heading.next_update]
            .map(|time| time.as_millisecond().max(0) as Time);
        Ok(Stamp { subject, evaluation: heading.tcb_evaluation_data_number, issued, expires })
    }

    fn chain(&self) -> Result<Vec<Vec<u8>>, CollateralError> {
        if self.body.len() + self.signature.len() + self.chain.len() > MAX_DOCUMENT {
            return Err(malformed("a document is larger than 256 KiB"));
        }
        let chain = root::certificates(self.chain.as_bytes()).filter(|chain| chain.len() == 2);
        chain.ok_or(malformed("an issuer chain is not two certificates in PEM form"))
    }

    fn list(&self) -> Result<CertificateRevocationList<'_>, CollateralError> {
        match x509_parser::parse_x509_crl(&self.body) {
            Ok(([], list)) => Ok(list),
            _ => Err(malformed("a revocation list does not read")),
        }
    }
}

impl Signed {
    pub(super) fn revokes(&self, other: &Self) -> bool {
        self.revoked.contains(&other.signer)
    }
}

/// The TCB levels, the enclave's identity, and the revocations of machines and of signers.
pub(super) fn bundle([tcb, enclave, machines, signers]: [&Document; 4]) -> QuoteCollateralV3 {
    QuoteCollateralV3 {
        pck_crl_issuer_chain: machines.chain.clone(),
        root_ca_crl: signers.body.clone(),
        pck_crl: machines.body.clone(),
        tcb_info_issuer_chain: tcb.chain.clone(),
        tcb_info: String::from_utf8_lossy(&tcb.body).into_owned(),
        tcb_info_signature: tcb.signature.clone(),
        qe_identity_issuer_chain: enclave.chain.clone(),
        qe_identity: String::from_utf8_lossy(&enclave.body).into_owned(),
        qe_identity_signature: enclave.signature.clone(),
        pck_certificate_chain: None,
    }
}

fn certificate(der: &[u8]) -> Result<X509Certificate<'_>, CollateralError> {
    let parsed = x509_parser::parse_x509_certificate(der);
    parsed.map(|(_, it)| it).map_err(|_| malformed("a certificate does not read"))
}

fn time(time: ASN1Time) -> Time {
    time.timestamp().max(0) as Time * 1000
}

fn malformed(why: impl ToString) -> CollateralError {
    CollateralError::Malformed(why.to_string())
}
