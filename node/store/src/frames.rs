//! Values in a plain file: each is its length and its CRC-32 in four big-endian bytes, and its CBOR.

use serde::Serialize;
use serde::de::DeserializeOwned;
use umbra_ledger::cbor;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let body = cbor::encode(value);
    let length = body.len() as u32;
    let checksum = crc32fast::hash(&body);
    [&length.to_be_bytes()[..], &checksum.to_be_bytes(), &body].concat()
}

/// Takes the first value off `bytes`, if it is whole.
pub(crate) fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    let value =
        cbor::decode(Some(body).filter(|it| crc32fast::hash(it).to_be_bytes() == *checksum)?);
    value.ok().inspect(|_| *bytes = rest)
}
