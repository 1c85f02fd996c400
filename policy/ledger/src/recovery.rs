//! Recovery keys, and which of them are enough to replace the admins.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::act::Recover;
use crate::{Domain, MemberId, PublicKey, SigningKey, TeamId, cbor};

/// The most keys that may sign one recovery.
const MAX_KEYS: usize = 256;

/// A team's recovery keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryKeys {
    /// The key in the team's first record, which may be retired.
    pub founding: PublicKey,
    /// The valid keys.
    pub current: Vec<RecoveryKey>,
    /// The keys that are no longer valid.
    pub retired: BTreeSet<PublicKey>,
}

/// A valid recovery key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryKey {
    /// The public key.
    pub key: PublicKey,
    /// Who holds the key.
    pub custody: Custody,
}

/// Who holds a recovery key, which decides how much the key counts for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Custody {
    /// This admin. The key counts as one signature toward the threshold.
    Admin(MemberId),
    /// The company, in a safe. The number is how many of the admins who signed for the key remain.
    /// The key recovers the team alone, unless the threshold is higher than that.
    Safe(usize),
    /// The founder of a team from version 1. The key recovers the team alone, until the admins have
    /// registered enough keys to replace it.
    Legacy,
}

impl RecoveryKeys {
    /// Whether `keys` together can recover the team.
    pub fn suffice(&self, keys: &BTreeSet<PublicKey>, threshold: usize) -> bool {
        let presented = self.current.iter().filter(|it| keys.contains(&it.key));
        suffice(presented, threshold)
    }

    /// Whether the founding key of a version 1 team is still valid.
    pub fn has_legacy_key(&self) -> bool {
        self.current.iter().any(|it| it.custody == Custody::Legacy)
    }
}

impl RecoveryKey {
    /// The admin who holds the key, if it is a personal one.
    pub fn admin(&self) -> Option<MemberId> {
        if let Custody::Admin(admin) = self.custody { Some(admin) } else { None }
    }
}

/// Whether `keys` meet `threshold`. A safe's key is never added to admins' keys, because the admin
/// who generated it may have a copy and would count twice.
pub(crate) fn suffice<'a>(keys: impl Iterator<Item = &'a RecoveryKey>, threshold: usize) -> bool {
    let mut admins = BTreeSet::new();
    keys.into_iter().any(|key| match key.custody {
        Custody::Admin(admin) => admins.insert(admin) && admins.len() >= threshold,
        Custody::Safe(signers) => signers >= threshold,
        Custody::Legacy => true,
    })
}

impl Recover {
    /// Adds the signature of a further recovery key.
    pub fn cosign(&mut self, team: &TeamId, key: &SigningKey) {
        let signature = key.sign(Domain::Recovery, &self.message(team));
        self.cosignatures.push((key.public(), signature));
    }

    pub(crate) fn is_cosigned(&self, team: &TeamId) -> bool {
        let message = self.message(team);
        let is_valid =
            |(key, signature): &(PublicKey, _)| key.signed(Domain::Recovery, &message, signature);
        self.cosignatures.len() < MAX_KEYS && self.cosignatures.iter().all(is_valid)
    }

    /// All the keys that signed the recovery: the record's `author` and the cosigners.
    pub fn keys(&self, author: PublicKey) -> BTreeSet<PublicKey> {
        self.cosignatures.iter().map(|(key, _)| *key).chain([author]).collect()
    }

    fn message(&self, team: &TeamId) -> Vec<u8> {
        cbor::encode(&(team, Self { cosignatures: Vec::new(), ..self.clone() }))
    }
}
