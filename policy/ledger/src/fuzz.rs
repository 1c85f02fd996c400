//! What the fuzzers need of this crate's insides.

use crate::{Act, Hash, Record, RecordError, SigningKey, TeamId};

/// The kind and the body of a record that says `act`.
pub fn encode(act: &Act) -> (&'static str, Vec<u8>) {
    act.encode()
}

/// Signs any bytes as a body of any kind, as a dishonest author can, and reads them.
pub fn sign(
    key: &SigningKey,
    team: Option<TeamId>,
    parents: Vec<Hash>,
    (kind, critical): (&str, bool),
    body: Vec<u8>,
) -> Result<Record, RecordError> {
    Record::sign_bytes(key, team, parents, 0, (kind, critical), body)
}
