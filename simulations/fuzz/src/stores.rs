//! The frames of the audit journal and of the outbox, as a disk may give them back.

#[path = "../../../node/store/src/frames.rs"]
mod frames;

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use umbra_ledger::audit::Entry;
use umbra_ledger::{CvmId, RawRecord, cbor};

use crate::samples::{HASH, founding, segment};

type Journalled = (u32, Option<CvmId>, u64, Entry);

/// The input is an offset, the bits to flip there, and a frame's body. An intact frame is read without
/// consuming what follows it. A torn or altered frame is rejected.
pub fn check(input: &[u8]) -> bool {
    let [high, low, bits, body @ ..] = input else { return false };
    // A fuzzer cannot guess a checksum, so the frame is built here.
    let head = [body.len() as u32, crc32fast::hash(body)].map(u32::to_be_bytes);
    let frame = [head.as_flattened(), body].concat();
    let place = usize::from(u16::from_be_bytes([*high, *low])) % frame.len();
    let files = [frame.as_slice(), input];
    files.map(|it| reads::<Journalled>(it, place, *bits) | reads::<RawRecord>(it, place, *bits))[0]
}

fn reads<T>(file: &[u8], place: usize, bits: u8) -> bool
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    let Some((value, length)) = first::<T>(file) else { return false };
    let frame = &file[..length];
    let place = place % length;
    assert_eq!(first::<T>(&frame[..place]), None);
    let mut changed = frame.repeat(2);
    changed[place] ^= bits;
    assert_eq!(first::<T>(&changed).map(|(_, length)| length), (bits == 0).then_some(length));
    let again = frames::encode(&value);
    assert_eq!(first(&again), Some((value, again.len())));
    true
}

/// The first value of `file`, and the length of its frame.
fn first<T: DeserializeOwned>(file: &[u8]) -> Option<(T, usize)> {
    let mut rest = file;
    let value = frames::take(&mut rest);
    assert_eq!(value.is_some(), rest.len() < file.len());
    Some((value?, file.len() - rest.len()))
}

/// A record, and an entry of each kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let entries = segment().entries().unwrap();
    let bodies = entries.iter().map(|entry| cbor::encode(&(1, Some(HASH), 0, entry)));
    let bodies = bodies.chain([cbor::encode(founding().raw())]);
    bodies.map(|body| [&[0, 9, 1], body.as_slice()].concat()).collect()
}
