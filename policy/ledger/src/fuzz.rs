//! Internals of this crate, exposed to the fuzzers.

use umbra_rules::Name;

use crate::sign_on::Claims;
use crate::{Act, Hash, Record, RecordError, SignOn, SigningKey, TeamId};

/// The kind and the encoded body of `act`.
pub fn encode(act: &Act) -> (&'static str, Vec<u8>) {
    act.encode()
}

/// Signs and parses arbitrary bytes as a body of any kind, as a dishonest author can.
pub fn sign(
    key: &SigningKey,
    team: Option<TeamId>,
    parents: Vec<Hash>,
    kind: &str,
    critical: bool,
    body: Vec<u8>,
) -> Result<Record, RecordError> {
    Record::sign_bytes(key, team, parents, 0, kind, critical, body)
}

/// Checks an ID token's claims as if its signature were valid. Returns the admitted member's name.
pub fn claims(sign_on: &SignOn, key: &str, json: &[u8]) -> Option<Name> {
    let claims: Claims = serde_json::from_slice(json).ok()?;
    let name = claims.name();
    let _ = claims.issued();
    sign_on.admits(&claims, key).ok().map(|()| name.expect("every account has a name"))
}
