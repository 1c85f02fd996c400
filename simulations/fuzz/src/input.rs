//! Splitting one fuzzer input into several values, in ways that survive mutation.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;
use umbra_ledger::cbor;

/// No UTF-8 character or CBOR item starts with this byte. Unlike a length prefix, a separator stays
/// valid when a field grows.
const SEPARATOR: u8 = 0xfc;
const MAX_CUTS: usize = 64;

/// Splits `input` into `N` fields. The last field takes the remainder, and missing fields are empty.
pub(crate) fn fields<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut fields = input.splitn(N, |byte| *byte == SEPARATOR);
    std::array::from_fn(|_| fields.next().unwrap_or_default())
}

/// The input that has these fields.
pub(crate) fn join(fields: &[&[u8]]) -> Vec<u8> {
    fields.join(&SEPARATOR)
}

/// `bytes` in chunks, one for each byte of `plan` and one for the rest.
pub(crate) fn cut<'a>(plan: &[u8], mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let mut chunks = Vec::new();
    for code in plan.iter().take(MAX_CUTS).copied().map(usize::from) {
        // The high codes reach past the scanner's window.
        let length = if code < 192 { code } else { (code - 191) * 160 };
        chunks.extend(bytes.split_off(..length.min(bytes.len())));
    }
    chunks.push(bytes);
    chunks
}

/// Parses `text`, and checks that the value's `Display` form parses to the same value.
pub(crate) fn canonical<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value), "read from {text:?}");
    Some(value)
}

/// Checks that `value` is the same after it has been stored or sent.
pub(crate) fn survives_cbor<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    assert_eq!(cbor::decode::<T>(&cbor::encode(value)).as_ref(), Ok(value));
}
