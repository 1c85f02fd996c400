//! A CVM's disk key: who holds it, and how it is released to a node whose disk is locked.
//!
//! The CVM's boot key derives from the disk key. The launch record names the public boot key, and
//! the record's hash is measured at boot. So a locked node can check a released key without a
//! ledger, and refuse one that the host has chosen.

use hkdf::Hkdf;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::act::CvmRole;
use crate::seal::Sealed;
use crate::{
    Act, Cvm, CvmId, MemberId, OpeningKey, PublicKey, RawRecord, Record, SealError, SealingKey,
    SigningKey, Team, TeamId, random,
};

const SEALED_TO_HOLDER: &[u8] = b"umbra/1/kept-disk-key";
const RELEASED: &[u8] = b"umbra/1/released-disk-key";

/// The secret from which all the keys of one CVM's disk derive.
#[derive(Clone)]
pub struct DiskKey(Zeroizing<[u8; 32]>);

/// A disk key, sealed to a device or a gateway that may release it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SealedDiskKey {
    /// The public key of that device, or of that gateway's node.
    #[serde(rename = "keeper")]
    pub holder: PublicKey,
    sealed: Sealed,
}

/// A disk key, sealed to one boot of a locked node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    launch: RawRecord,
    /// Whether the CVM has never enrolled, so that a blank disk is expected.
    is_first: bool,
    sealed: Sealed,
}

impl DiskKey {
    /// Generates a random key.
    pub fn generate() -> Self {
        Self(Zeroizing::new(random()))
    }

    /// Restores a key from the bytes of [`Self::expose`].
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(Self(Zeroizing::new(bytes.try_into().ok()?)))
    }

    /// The secret itself.
    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    /// Derives the key of the CVM's boot ticket, which reveals nothing about the disk key.
    pub fn boot_key(&self) -> SigningKey {
        SigningKey::from_seed(&self.expand(&[b"umbra/1/boot-key"]))
    }

    /// Derives a key that is specific to `purpose`, the team and the CVM.
    pub fn derive(&self, purpose: &str, team: &TeamId, cvm: &CvmId) -> Zeroizing<[u8; 32]> {
        self.expand(&[b"umbra/1/disk\0", &team.0, &cvm.0, purpose.as_bytes()])
    }

    fn expand(&self, info: &[&[u8]]) -> Zeroizing<[u8; 32]> {
        let mut key = Zeroizing::new([0; 32]);
        (Hkdf::<Sha256>::new(None, &*self.0).expand_multi_info(info, &mut *key))
            .expect("HKDF gives 32 bytes");
        key
    }

    /// Seals the key to a key holder.
    pub fn seal_for(&self, team: &TeamId, holder: PublicKey) -> Result<SealedDiskKey, SealError> {
        let sealed = holder.for_sealing()?.seal(SEALED_TO_HOLDER, &*self.0, &team.0)?;
        Ok(SealedDiskKey { holder, sealed })
    }

    /// Seals the key to a locked node. The caller must have verified that `cvm` attests to `to`.
    pub fn release(
        &self,
        cvm: &Cvm,
        launch: RawRecord,
        to: &SealingKey,
    ) -> Result<Release, SealError> {
        let is_first = cvm.nodes.is_empty();
        Ok(Release { launch, is_first, sealed: to.seal(RELEASED, &*self.0, &[is_first.into()])? })
    }
}

impl Release {
    /// Returns the key, and whether a blank disk may be formatted. Fails unless `cvm` was launched
    /// with this key.
    pub fn open(self, key: &OpeningKey, cvm: &CvmId) -> Option<(DiskKey, bool)> {
        let disk =
            DiskKey::from_bytes(&key.unseal(RELEASED, &self.sealed, &[self.is_first.into()])?)?;
        let record = Record::verify(self.launch).ok().filter(|it| it.hash() == cvm.record())?;
        matches!(record.act(), Act::Launch(launch) if launch.ticket == disk.boot_key().public())
            .then_some((disk, self.is_first))
    }
}

impl Cvm {
    /// Whether its disk key has been sealed to `key`.
    pub fn has_key_holder(&self, key: &PublicKey) -> bool {
        self.disk_keys.iter().any(|it| it.holder == *key)
    }

    /// Opens the CVM's disk key, if `holder` is one of its key holders.
    pub fn disk_key(&self, team: &TeamId, holder: &SigningKey) -> Option<DiskKey> {
        let public = holder.public();
        let opening = OpeningKey::of_signer(holder);
        (self.disk_keys.iter().filter(|it| it.holder == public))
            .filter_map(|it| opening.unseal(SEALED_TO_HOLDER, &it.sealed, &team.0))
            .filter_map(|bytes| DiskKey::from_bytes(&bytes))
            .find(|key| key.boot_key().public() == self.ticket)
    }
}

impl Team {
    /// The CVMs for which `device` is the only active device that holds the disk key.
    pub fn cvms_unlocked_only_by<'a>(
        &'a self,
        device: &'a PublicKey,
    ) -> impl Iterator<Item = &'a Cvm> {
        self.live_cvms().filter(move |cvm| {
            let holders = self.devices.iter().filter(|it| it.active && cvm.has_key_holder(&it.key));
            holders.map(|it| &it.key).eq([device])
        })
    }

    /// The devices that may hold a disk key: a dev CVM's owner's, or the admins' for a gateway.
    pub fn key_holders(&self, role: CvmRole, owner: MemberId) -> impl Iterator<Item = PublicKey> {
        let may_hold = move |member: &MemberId| match role {
            CvmRole::Dev => *member == owner,
            CvmRole::Gateway => self.members.get(member).is_some_and(|it| it.is_admin()),
        };
        self.devices.iter().filter(move |it| it.active && may_hold(&it.member)).map(|it| it.key)
    }
}
