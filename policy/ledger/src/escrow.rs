//! Secrets on a gateway's disk, for when a reboot has taken the key that they were sealed to.
//!
//! The gateway seals each to a key of its own making, which it seals to the setter's devices and
//! forgets. So the disk has the secret and no key, and a device can open the key and never sees the secret.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use umbra_rules::SecretValue;
use zeroize::Zeroizing;

use crate::seal::Sealed;
use crate::{
    Enrolled, Hash, OpeningKey, PublicKey, Seal, SealError, SealingKey, Secret, SigningKey, Team,
    random,
};

const KEPT: &[u8] = b"umbra/1/escrow-key";
const RELEASED: &[u8] = b"umbra/1/released-escrow-key";

/// One secret, as a gateway stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Escrow {
    seal: Seal,
    keys: Vec<(PublicKey, EscrowKey)>,
}

/// The key of an [`Escrow`], sealed to a device of the setter's, or by that device to the gateway.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EscrowKey {
    /// The record that set the secret.
    pub secret: Hash,
    sealed: Sealed,
}

impl Team {
    /// The devices that may release the escrow of `secret`.
    pub fn escrow_holders(&self, secret: &Secret) -> BTreeSet<PublicKey> {
        let devices = self.devices.iter().filter(|it| it.active && it.member == secret.setter);
        devices.map(|it| it.key).collect()
    }
}

impl Escrow {
    /// Seals `value`, which the gateway `node` holds as `secret`.
    pub fn new(
        team: &Team,
        node: &Enrolled,
        secret: &Secret,
        value: &SecretValue,
    ) -> Result<Self, SealError> {
        let seed = Zeroizing::new(random());
        let sealing = Some(OpeningKey::from_seed(&seed).public());
        let recipient = Enrolled { sealing, ..node.clone() };
        let seal = recipient.seal(&team.id, &secret.setter, &secret.binding, value)?;
        let keep = |device: PublicKey| {
            let sealed = device.for_sealing()?.seal(KEPT, &*seed, &secret.record.0)?;
            Ok((device, EscrowKey { secret: secret.record, sealed }))
        };
        let keys = team.escrow_holders(secret).into_iter().map(keep).collect::<Result<_, _>>()?;
        Ok(Self { seal, keys })
    }

    /// Its key as it is sealed to `device`.
    pub fn key_for(&self, device: &PublicKey) -> Option<&EscrowKey> {
        self.keys.iter().find(|(holder, _)| holder == device).map(|(_, key)| key)
    }

    /// The value, by a key that a device has released to `gateway`.
    pub fn open(
        &self,
        team: &Team,
        secret: &Secret,
        released: &EscrowKey,
        gateway: &OpeningKey,
    ) -> Option<SecretValue> {
        let seed = gateway.unseal(RELEASED, &released.sealed, &secret.record.0)?;
        let key = OpeningKey::from_seed(seed.as_slice().try_into().ok()?);
        key.open(&team.id, &Secret { seals: vec![self.seal.clone()], ..secret.clone() }).ok()
    }
}

impl EscrowKey {
    /// Seals it to `gateway`, which the caller has seen a quote of an accepted image vouch for.
    pub fn release(&self, device: &SigningKey, gateway: &SealingKey) -> Option<Self> {
        let seed = OpeningKey::of_signer(device).unseal(KEPT, &self.sealed, &self.secret.0)?;
        let sealed = gateway.seal(RELEASED, &seed, &self.secret.0).ok()?;
        Some(Self { secret: self.secret, sealed })
    }
}
