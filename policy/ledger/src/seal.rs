//! Sealing, which is encrypting to a public key: secrets to gateways, and keys to their holders. It
//! uses HPKE with X25519, HKDF-SHA256 and ChaCha20-Poly1305.

use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as Kem;
use hpke::{Deserializable, Kem as _, OpModeR, OpModeS, Serializable};
use serde::{Deserialize, Serialize};
use umbra_rules::SecretValue;
use zeroize::Zeroizing;

use crate::act::Binding;
use crate::bytes::fixed_bytes;
use crate::{EnrolledNode, Hash, Host, MemberId, PublicKey, Secret, SigningKey, TeamId, cbor};

const SECRET: &[u8] = b"umbra/1/secret";
const BOOT_KEY: &[u8] = b"umbra/1/boot-key";
/// Values are padded to a multiple of this, so that a seal says little about a secret's length.
const PADDING: usize = 64;

fixed_bytes!(
    /// The public key to which secrets for one gateway are sealed.
    SealingKey,
    32
);

/// A secret's value, sealed to one gateway.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seal {
    /// The gateway's sealing key.
    pub to: SealingKey,
    /// The signing key of the gateway's node, which may pass the secret on.
    pub node: PublicKey,
    sealed: Sealed,
}

/// A CVM's host, and the CVM's boot key sealed to that host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    /// The record that added the host.
    pub host: Hash,
    boot_key: Sealed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sealed {
    #[serde(with = "serde_bytes")]
    encapsulated: Vec<u8>,
    #[serde(with = "serde_bytes")]
    ciphertext: Vec<u8>,
}

/// Why a secret could not be sealed or opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SealError {
    #[error("the sealing key is not a valid key")]
    BadKey,
    #[error("the secret was not sealed to this gateway")]
    NotForThisKey,
    #[error("the secret's seal does not match its owner, name, hosts, paths, headers and CA")]
    Broken,
}

/// A seal's associated data. A seal that is copied into a record with another team, setter or
/// binding does not open.
fn context(team: &TeamId, setter: &MemberId, binding: &Binding) -> Vec<u8> {
    cbor::encode(&(team, setter, binding))
}

impl EnrolledNode {
    /// Seals `value` to this gateway, for the use that `binding` describes.
    pub fn seal(
        &self,
        team: &TeamId,
        setter: &MemberId,
        binding: &Binding,
        value: &SecretValue,
    ) -> Result<Seal, SealError> {
        let value = value.expose().as_bytes();
        let mut padded = Zeroizing::new(vec![0; value.len().next_multiple_of(PADDING)]);
        padded[..value.len()].copy_from_slice(value);
        let to = self.sealing.ok_or(SealError::BadKey)?;
        let sealed = to.seal(SECRET, &padded, &context(team, setter, binding))?;
        Ok(Seal { to, node: self.key, sealed })
    }
}

impl Host {
    /// Assigns a CVM to this host, by sealing the CVM's boot `key` to it.
    pub fn place(&self, team: &TeamId, key: &SigningKey) -> Result<Placement, SealError> {
        let boot_key = self.sealing.seal(BOOT_KEY, &*key.seed(), &team.0)?;
        Ok(Placement { host: self.id, boot_key })
    }
}

impl PublicKey {
    /// Converts the key to X25519, so that a device needs no second key to receive seals.
    pub(crate) fn for_sealing(&self) -> Result<SealingKey, SealError> {
        let key =
            ed25519_dalek::VerifyingKey::from_bytes(&self.0).map_err(|_| SealError::BadKey)?;
        Ok(SealingKey(key.to_montgomery().to_bytes()))
    }
}

impl SealingKey {
    pub(crate) fn seal(
        &self,
        purpose: &[u8],
        plain: &[u8],
        context: &[u8],
    ) -> Result<Sealed, SealError> {
        let key = Deserializable::from_bytes(&self.0).map_err(|_| SealError::BadKey)?;
        let sealed = hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, Kem>(
            &OpModeS::Base,
            &key,
            purpose,
            plain,
            context,
        );
        let (encapsulated, ciphertext) = sealed.map_err(|_| SealError::BadKey)?;
        Ok(Sealed { encapsulated: encapsulated.to_bytes().to_vec(), ciphertext })
    }
}

/// A private key that opens seals: a gateway's for secrets, a host's for boot keys, or a locked
/// node's for its disk key.
#[derive(Clone)]
pub struct OpeningKey {
    private: <Kem as hpke::Kem>::PrivateKey,
    public: SealingKey,
}

impl OpeningKey {
    /// Derives the key from `seed`.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        let (private, public) = Kem::derive_keypair(seed);
        Self { private, public: SealingKey(public.to_bytes().into()) }
    }

    /// The key that opens what was sealed to the public half of `key`.
    pub(crate) fn of_signer(key: &SigningKey) -> Self {
        let private =
            Deserializable::from_bytes(&*key.scalar()).expect("any 32 bytes are an X25519 key");
        Self { public: SealingKey(Kem::sk_to_pk(&private).to_bytes().into()), private }
    }

    /// The public key to seal to.
    pub fn public(&self) -> SealingKey {
        self.public
    }

    /// Opens this gateway's seal of `secret`.
    pub fn open(&self, team: &TeamId, secret: &Secret) -> Result<SecretValue, SealError> {
        let seal = secret.seals.iter().find(|seal| seal.to == self.public);
        let sealed = &seal.ok_or(SealError::NotForThisKey)?.sealed;
        let context = context(team, &secret.setter, &secret.binding);
        let padded = self.unseal(SECRET, sealed, &context).ok_or(SealError::Broken)?;
        let text = str::from_utf8(&padded).map_err(|_| SealError::Broken)?.trim_end_matches('\0');
        SecretValue::new(text.to_owned()).map_err(|_| SealError::Broken)
    }

    /// Opens the boot key of a CVM that is assigned to this host.
    pub fn open_boot_key(&self, team: &TeamId, placement: &Placement) -> Option<SigningKey> {
        let seed = self.unseal(BOOT_KEY, &placement.boot_key, &team.0)?;
        Some(SigningKey::from_seed(seed.as_slice().try_into().ok()?))
    }

    pub(crate) fn unseal(
        &self,
        purpose: &[u8],
        sealed: &Sealed,
        context: &[u8],
    ) -> Option<Zeroizing<Vec<u8>>> {
        let encapsulated = Deserializable::from_bytes(&sealed.encapsulated).ok()?;
        let plain = hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, Kem>(
            &OpModeR::Base,
            &self.private,
            &encapsulated,
            purpose,
            &sealed.ciphertext,
            context,
        );
        plain.ok().map(Zeroizing::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_opens_only_for_its_gateway_and_with_all_that_it_was_bound_to() {
        let team = TeamId([1; 32]);
        let setter = MemberId([2; 32]);
        let gateway = OpeningKey::from_seed(&[3; 32]);
        let binding = Binding {
            github: None,
            tokens: None,
            name: "token".parse().unwrap(),
            profile: None,
            hosts: ["a.test".parse().unwrap()].into(),
            headers: ["authorization".parse().unwrap()].into(),
            ca: None,
            environment: Default::default(),
            paths: [("a.test".parse().unwrap(), ["/a".parse().unwrap()].into())].into(),
        };
        let value = SecretValue::new("hunter2".into()).unwrap();
        let (evidence, addresses) = Default::default();
        let key = PublicKey([5; 32]);
        let node = EnrolledNode { key, sealing: Some(gateway.public()), evidence, addresses };
        let seals = vec![node.seal(&team, &setter, &binding, &value).unwrap()];
        let record = Hash([6; 32]);
        let secret = Secret { record, time: 0, setter, binding, seals, images: [].into() };
        assert_eq!(gateway.open(&team, &secret), Ok(value));

        let other_gateway = OpeningKey::from_seed(&[4; 32]);
        assert_eq!(other_gateway.open(&team, &secret), Err(SealError::NotForThisKey));
        assert_eq!(gateway.open(&TeamId([9; 32]), &secret), Err(SealError::Broken));
        let changes: [fn(&mut Secret); 6] = [
            |secret| secret.setter = MemberId([9; 32]),
            |secret| secret.binding.name = "other".parse().unwrap(),
            |secret| secret.binding.profile = Some(crate::ProfileId([9; 32])),
            |secret| secret.binding.hosts = ["b.test".parse().unwrap()].into(),
            |secret| secret.binding.paths.clear(),
            |secret| secret.binding.headers = ["x-echo".parse().unwrap()].into(),
        ];
        for change in changes {
            let mut altered = secret.clone();
            change(&mut altered);
            assert_eq!(gateway.open(&team, &altered), Err(SealError::Broken));
        }
    }
}
