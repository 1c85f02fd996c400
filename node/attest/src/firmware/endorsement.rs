//! Google's launch endorsements: its signed lists of the MRTDs of one build of its firmware.
//!
//! The messages are those of `endorsement.proto` in google/gce-tcb-verifier, less the unused fields.

use std::time::Duration;

use aws_lc_rs::signature::{RSA_PSS_2048_8192_SHA256, UnparsedPublicKey};
use prost::Message;
use umbra_ledger::{Register48, Time};
use x509_parser::certificate::X509Certificate;
use x509_parser::parse_x509_certificate;
use x509_parser::time::ASN1Time;

/// From <https://pki.goog/cloud_integrity/GCE-cc-tcb-root_1.crt>.
pub(crate) const GOOGLE_ROOT: &[u8] = include_bytes!("GCE-cc-tcb-root_1.crt");
/// A real one has about 10 KiB.
pub(super) const MAX_ENDORSEMENT: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPTS: usize = 3;

#[derive(Message)]
pub(super) struct Endorsement {
    /// An encoded [`Golden`].
    #[prost(bytes, tag = "1")]
    pub(super) golden: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub(super) signature: Vec<u8>,
}

#[derive(Message)]
pub(super) struct Golden {
    /// The signer's certificate, which the root has issued.
    #[prost(bytes, tag = "4")]
    pub(super) certificate: Vec<u8>,
    #[prost(message, tag = "8")]
    pub(super) tdx: Option<Tdx>,
}

#[derive(Message)]
pub(super) struct Tdx {
    #[prost(uint32, tag = "1")]
    pub(super) svn: u32,
    #[prost(message, repeated, tag = "2")]
    pub(super) measurements: Vec<Measurement>,
}

#[derive(Message)]
pub(super) struct Measurement {
    #[prost(bytes, tag = "3")]
    pub(super) mrtd: Vec<u8>,
}

/// The firmware's security version, if `endorsement` is signed under `root` and lists `mrtd`.
pub(super) fn verify(root: &[u8], endorsement: &[u8], mrtd: &Register48, now: Time) -> Option<u32> {
    let endorsement = Some(endorsement).filter(|it| it.len() <= MAX_ENDORSEMENT)?;
    let Endorsement { golden, signature } = Endorsement::decode(endorsement).ok()?;
    let Golden { certificate, tdx } = Golden::decode(golden.as_slice()).ok()?;
    let (_, signer) = parse_x509_certificate(&certificate).ok()?;
    let (_, root) = parse_x509_certificate(root).ok()?;
    let now = ASN1Time::from_timestamp((now / 1000).try_into().ok()?).ok()?;
    let is_genuine = has_issued(&root, &signer)
        && signer.validity().is_valid_at(now)
        && has_signed(&signer, &golden, &signature);
    let tdx = tdx.filter(|_| is_genuine)?;
    tdx.measurements.iter().any(|it| it.mrtd == mrtd.0).then_some(tdx.svn)
}

pub(super) fn has_issued(issuer: &X509Certificate<'_>, subject: &X509Certificate<'_>) -> bool {
    has_signed(issuer, subject.tbs_certificate.as_ref(), &subject.signature_value.data)
}

fn has_signed(signer: &X509Certificate<'_>, message: &[u8], signature: &[u8]) -> bool {
    let key = &signer.public_key().subject_public_key.data;
    UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA256, key).verify(message, signature).is_ok()
}

/// Fetches the endorsement of `mrtd` from the bucket at `url`. It is not verified.
pub(crate) async fn fetch_endorsement(url: &str, mrtd: &Register48) -> anyhow::Result<Vec<u8>> {
    let client = reqwest::Client::builder().no_hickory_dns().timeout(TIMEOUT).build()?;
    let fetch = async || {
        let request = client.get(format!("{url}/ovmf_x64_csm/tdx/{mrtd}.binarypb"));
        let (response, body) = crate::http::send_bounded(request, MAX_ENDORSEMENT).await?;
        anyhow::Ok(response.error_for_status().map(|_| body)?)
    };
    for _ in 1..ATTEMPTS {
        if let Ok(endorsement) = fetch().await {
            return Ok(endorsement);
        }
    }
    fetch().await
}
