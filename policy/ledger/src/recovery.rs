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
    /// The one in the team's first record, whether or not it still counts.
    pub founding: PublicKey,
    /// Those that count.
    pub current: Vec<RecoveryKey>,
    /// Those that no longer do.
    pub retired: BTreeSet<PublicKey>,
}

/// A recovery key that counts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryKey {
    /// Its public half.
    pub key: PublicKey,
    /// Whose it is.
    pub custody: Custody,
}

/// Whose a recovery key is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Custody {
    /// One admin's. It counts as their signature does.
    Admin(MemberId),
    /// The company's. It recovers alone, while the threshold is no higher than this number of
    /// admins who have signed for it.
    Safe(usize),
    /// The only key of a team that version 1 founded. It recovers alone, until the others suffice.
    Legacy,
}

impl RecoveryKeys {
    /// Whether `keys` together can recover the team.
    pub fn suffice(&self, keys: &BTreeSet<PublicKey>, threshold: usize) -> bool {
        let presented = self.current.iter().filter(|it| keys.contains(&it.key));
        suffice(presented, threshold)
    }

    /// Whether the key of version 1 still counts.
    pub fn has_legacy_key(&self) -> bool {
        self.current.iter().any(|it| it.custody == Custody::Legacy)
    }
}

impl RecoveryKey {
    /// The admin whose own key it is.
    pub fn admin(&self) -> Option<MemberId> {
        if let Custody::Admin(admin) = self.custody { Some(admin) } else { None }
    }
}

/// A key for the safe never adds to others, since the admin who made it may have kept a copy.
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

    /// The keys that have signed it, of which `author` has signed the record.
    pub fn keys(&self, author: PublicKey) -> BTreeSet<PublicKey> {
        self.cosignatures.iter().map(|(key, _)| *key).chain([author]).collect()
    }

    fn message(&self, team: &TeamId) -> Vec<u8> {
        cbor::encode(&(team, Self { cosignatures: Vec::new(), ..self.clone() }))
    }
}
