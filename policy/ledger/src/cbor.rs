//! CBOR, the encoding of all records, messages and stored values.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest string that a type can borrow while it is decoded, such as a CA in PEM form.
const MAX_SCRATCH: usize = 128 << 10;

/// Bytes that are not the CBOR that was expected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

/// Encodes `value`.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("our types encode, and a Vec takes any write");
    bytes
}

/// Decodes exactly one value: trailing bytes are refused.
pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, Malformed> {
    let mut scratch = vec![0; bytes.len().clamp(64, MAX_SCRATCH)];
    match ciborium::de::from_reader_with_buffer(&mut bytes, &mut scratch) {
        Ok(value) if bytes.is_empty() => Ok(value),
        Ok(_) => Err(Malformed("trailing bytes".into())),
        Err(ciborium::de::Error::Semantic(_, why)) => {
            Err(Malformed(why.chars().take(200).collect()))
        }
        Err(ciborium::de::Error::RecursionLimitExceeded) => {
            Err(Malformed("values are nested more than 256 deep".into()))
        }
        Err(_) => Err(Malformed("not CBOR, or cut short".into())),
    }
}
