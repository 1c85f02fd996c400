//! The Dead Simple Signing Envelope (DSSE), version 1, with one Ed25519 signature.

use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use umbra_ledger::{Domain, PublicKey, Signature, SigningKey};

use crate::ReceiptError;

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Envelope {
    payload_type: String,
    payload: String,
    signatures: [Signed; 1],
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Signed {
    /// The public key itself, in hex.
    keyid: String,
    sig: String,
}

/// DSSE's pre-authentication encoding, after the `DSSEv1 ` that [`Domain::Dsse`] adds.
fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    let prefix = format!("{} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len());
    [prefix.as_bytes(), payload].concat()
}

pub(crate) fn seal(key: &SigningKey, payload: &[u8]) -> Result<String, ReceiptError> {
    let sig = BASE64.encode(&key.sign(Domain::Dsse, &signed_bytes(payload)).0);
    let envelope = Envelope {
        payload_type: PAYLOAD_TYPE.into(),
        payload: BASE64.encode(payload),
        signatures: [Signed { keyid: key.public().to_string(), sig }],
    };
    serde_json::to_string(&envelope).map_err(ReceiptError::malformed)
}

/// Returns the payload, and the key that signed it. The caller decides whether to trust that key.
pub(crate) fn open(text: &str) -> Result<(Vec<u8>, PublicKey), ReceiptError> {
    let Envelope { payload_type, payload, signatures: [Signed { keyid, sig }] } =
        serde_json::from_str(text).map_err(ReceiptError::malformed)?;
    let check = || {
        let key = keyid.parse::<PublicKey>().ok().filter(|key| key.to_string() == keyid)?;
        let signature = Signature(BASE64.decode(sig.as_bytes()).ok()?.try_into().ok()?);
        let payload = BASE64.decode(payload.as_bytes()).ok()?;
        let is_signed = key.signed(Domain::Dsse, &signed_bytes(&payload), &signature);
        (is_signed && payload_type == PAYLOAD_TYPE).then_some((payload, key))
    };
    check().ok_or(ReceiptError::Signature)
}
