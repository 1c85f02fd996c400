//! The key of a CVM's disk: who keeps it, and how a locked node gets it.
//!
//! The CVM's boot key derives from it, so the launch, whose hash is measured at boot, says which key
//! is the right one. A locked node thus needs no ledger to refuse a key of the host's choosing.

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

const KEPT: &[u8] = b"umbra/1/kept-disk-key";
const RELEASED: &[u8] = b"umbra/1/released-disk-key";

/// The secret from which all that protects one CVM's disk derives.
#[derive(Clone)]
pub struct DiskKey(Zeroizing<[u8; 32]>);

/// A disk key, sealed to a device or a gateway that may release it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SealedDiskKey {
    /// That device's key, or that gateway's node's.
    #[serde(rename = "keeper")]
    pub holder: PublicKey,
    sealed: Sealed,
}

/// A disk key, sealed to one boot of a locked node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    launch: RawRecord,
    /// Whether the CVM has never enrolled, so that a blank disk is as it should be.
    is_first: bool,
    sealed: Sealed,
}

impl DiskKey {
    /// A new key.
    pub fn generate() -> Self {
        Self(Zeroizing::new(random()))
    }

    /// The key that [`Self::expose`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(Self(Zeroizing::new(bytes.try_into().ok()?)))
    }

    /// The secret itself.
    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    /// The key of the CVM's boot ticket. Whoever sees that learns nothing of this one.
    pub fn boot_key(&self) -> SigningKey {
        SigningKey::from_seed(&self.expand(&[b"umbra/1/boot-key"]))
    }

    /// The key for one `purpose`, which is good for this team and CVM alone.
    pub fn derive(&self, purpose: &str, team: &TeamId, cvm: &CvmId) -> Zeroizing<[u8; 32]> {
        self.expand(&[b"umbra/1/disk\0", &team.0, &cvm.0, purpose.as_bytes()])
    }

    fn expand(&self, info: &[&[u8]]) -> Zeroizing<[u8; 32]> {
        let mut key = Zeroizing::new([0; 32]);
        (Hkdf::<Sha256>::new(None, &*self.0).expand_multi_info(info, &mut *key))
            .expect("HKDF gives 32 bytes");
        key
    }

    /// Seals it to `holder`.
    pub fn seal_for(&self, team: &TeamId, holder: PublicKey) -> Result<SealedDiskKey, SealError> {
        let sealed = holder.for_sealing()?.seal(KEPT, &*self.0, &team.0)?;
        Ok(SealedDiskKey { holder, sealed })
    }

    /// Seals it to `to`, which the caller has seen a quote of `cvm` vouch for.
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
    /// The key and whether a blank disk may be formatted, if the key is the one that `cvm` was launched with.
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
        self.kept.iter().any(|kept| kept.holder == *key)
    }

    /// Its disk key, if `holder` keeps it.
    pub fn disk_key(&self, team: &TeamId, holder: &SigningKey) -> Option<DiskKey> {
        let public = holder.public();
        let opening = OpeningKey::of_signer(holder);
        (self.kept.iter().filter(|kept| kept.holder == public))
            .filter_map(|kept| DiskKey::from_bytes(&opening.unseal(KEPT, &kept.sealed, &team.0)?))
            .find(|key| key.boot_key().public() == self.ticket)
    }
}

impl Team {
    /// The CVMs whose disks no other device of the team's could unlock.
    pub fn cvms_unlocked_only_by<'a>(
        &'a self,
        device: &'a PublicKey,
    ) -> impl Iterator<Item = &'a Cvm> {
        self.live_cvms().filter(move |cvm| {
            let keepers = self.devices.iter().filter(|it| it.active && cvm.has_key_holder(&it.key));
            keepers.map(|it| &it.key).eq([device])
        })
    }

    /// The devices that may keep a disk key: the owner's for a dev CVM, and the admins' for a gateway.
    pub fn key_holders(&self, role: CvmRole, owner: MemberId) -> impl Iterator<Item = PublicKey> {
        let may_keep = move |member: &MemberId| match role {
            CvmRole::Dev => *member == owner,
            CvmRole::Gateway => self.members.get(member).is_some_and(|it| it.is_admin()),
        };
        self.devices.iter().filter(move |it| it.active && may_keep(&it.member)).map(|it| it.key)
    }
}
