//! Framing for plain files: a value's length and CRC-32 (four big-endian bytes each), then CBOR.

use serde::Serialize;
use serde::de::DeserializeOwned;
use umbra_ledger::cbor;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let body = cbor::encode(value);
    let length = body.len() as u32;
    let checksum = crc32fast::hash(&body);
    [&length.to_be_bytes()[..], &checksum.to_be_bytes(), &body].concat()
}

/// Removes and decodes the first frame of `bytes`, unless it is truncated or corrupt.
pub(crate) fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    let is_intact = crc32fast::hash(body).to_be_bytes() == *checksum;
    is_intact.then(|| cbor::decode(body))?.ok().inspect(|_| *bytes = rest)
}
