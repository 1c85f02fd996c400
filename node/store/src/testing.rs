//! Keys and records that the tests share.

use umbra_ledger::act::{Attestation, CreateTeam};
use umbra_ledger::{Record, SigningKey, Time};

pub(crate) fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32])
}

/// Founds a team whose admin has key 1, and whose recovery key is key 9.
pub(crate) fn first_record(time: Time) -> Record {
    let name = || "a".parse().unwrap();
    let found = CreateTeam {
        name: name(),
        attestation: Attestation::Emulated,
        founder: name(),
        device: name(),
        recovery: key(9).public(),
        images: Default::default(),
    };
    Record::sign(&key(1), None, Vec::new(), time, &found.into()).unwrap()
}
