//! Escrow: how a gateway gets its secrets back after a reboot, which destroys its sealing key.
//!
//! The gateway seals each secret to a new key, seals that key to the setter's devices, stores both
//! on disk, and forgets the key. After a reboot, one of those devices opens the key and releases it
//! to the gateway. The disk alone reveals nothing, and the device never sees the secret.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use umbra_rules::SecretValue;
use zeroize::Zeroizing;

use crate::seal::Sealed;
use crate::{
    EnrolledNode, Hash, OpeningKey, PublicKey, Seal, SealError, SealingKey, Secret, SigningKey,
    Team, random,
};

const SEALED_TO_DEVICE: &[u8] = b"umbra/1/escrow-key";
const RELEASED: &[u8] = b"umbra/1/released-escrow-key";

/// One secret, as a gateway stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Escrow {
    seal: Seal,
    keys: Vec<(PublicKey, EscrowKey)>,
}

/// The key of an [`Escrow`]. It is sealed either to one of the setter's devices or, once that
/// device has released it, to the gateway.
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
    /// Puts `value` in escrow, which the gateway `node` holds as `secret`.
    pub fn new(
        team: &Team,
        node: &EnrolledNode,
        secret: &Secret,
        value: &SecretValue,
    ) -> Result<Self, SealError> {
        let seed = Zeroizing::new(random());
        let sealing = Some(OpeningKey::from_seed(&seed).public());
        let recipient = EnrolledNode { sealing, ..node.clone() };
        let seal = recipient.seal(&team.id, &secret.setter, &secret.binding, value)?;
        let seal_to = |device: PublicKey| {
            let sealed = device.for_sealing()?.seal(SEALED_TO_DEVICE, &*seed, &secret.record.0)?;
            Ok((device, EscrowKey { secret: secret.record, sealed }))
        };
        let keys =
            team.escrow_holders(secret).into_iter().map(seal_to).collect::<Result<_, _>>()?;
        Ok(Self { seal, keys })
    }

    /// The escrow's key, sealed to `device`.
    pub fn key_for(&self, device: &PublicKey) -> Option<&EscrowKey> {
        self.keys.iter().find(|(holder, _)| holder == device).map(|(_, key)| key)
    }

    /// Opens the escrow with a key that a device has released to `gateway`.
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
    /// Reseals the key to `gateway`. The caller must have verified a quote that binds that sealing
    /// key to an accepted image.
    pub fn release(&self, device: &SigningKey, gateway: &SealingKey) -> Option<Self> {
        let seed =
            OpeningKey::of_signer(device).unseal(SEALED_TO_DEVICE, &self.sealed, &self.secret.0)?;
        let sealed = gateway.seal(RELEASED, &seed, &self.secret.0).ok()?;
        Some(Self { secret: self.secret, sealed })
    }
}
