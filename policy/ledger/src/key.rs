//! Ed25519 keys, with domain separation for every signature.

use ed25519_dalek::Signer;
use zeroize::Zeroizing;

use crate::bytes::fixed_bytes;

/// The purpose of a hash or signature. Each domain prefixes the message with a tag of its own, so a
/// signature for one purpose cannot be replayed for another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Domain {
    /// A record's header.
    Record,
    /// A record's body.
    Body,
    /// A key's [consent](crate::act::consent) to being used with another key.
    Redemption,
    /// Proof that the peer on one connection holds a ticket.
    Guest,
    /// A ticket's checksum.
    Ticket,
    /// An audit segment's header.
    Segment,
    /// An audit segment's entries.
    Entries,
    /// An audit chain's identity.
    Chain,
    /// The last line of an export of the audit log.
    Export,
    /// The nonce of a login, and the id of a member who logs in.
    Login,
    /// A cosignature on a recovery.
    Recovery,
    /// The fingerprint of a gateway's [place](crate::Place).
    Place,
    /// The id of a [held request](crate::HeldRequest).
    Held,
    /// A [verdict](crate::Verdict) on a request.
    Verdict,
    /// Proof that a node is in the same boot as on an earlier connection.
    Resumption,
    /// A receipt. Its tag is the one that the DSSE standard prescribes.
    Dsse,
}

impl Domain {
    pub(crate) fn tag(self) -> &'static [u8] {
        match self {
            Self::Record => b"umbra/1/record\0",
            Self::Body => b"umbra/1/body\0",
            Self::Redemption => b"umbra/1/redemption\0",
            Self::Guest => b"umbra/1/guest\0",
            Self::Ticket => b"umbra/1/ticket\0",
            Self::Segment => b"umbra/1/segment\0",
            Self::Entries => b"umbra/1/entries\0",
            Self::Chain => b"umbra/1/chain\0",
            Self::Export => b"umbra/1/export\0",
            Self::Login => b"umbra/1/login\0",
            Self::Recovery => b"umbra/1/recovery\0",
            Self::Place => b"umbra/1/place\0",
            Self::Held => b"umbra/1/held\0",
            Self::Resumption => b"umbra/1/resumption\0",
            Self::Verdict => b"umbra/1/verdict\0",
            Self::Dsse => b"DSSEv1 ",
        }
    }
}

fixed_bytes!(
    /// The public key of a device, a node, a ticket or a recovery key.
    PublicKey,
    32
);

fixed_bytes!(
    /// An Ed25519 signature.
    Signature,
    64
);

impl PublicKey {
    /// Whether `signature` is this key's, over `message` in `domain`.
    pub fn signed(&self, domain: Domain, message: &[u8], signature: &Signature) -> bool {
        let signature = ed25519_dalek::Signature::from_bytes(&signature.0);
        ed25519_dalek::VerifyingKey::from_bytes(&self.0)
            .and_then(|key| key.verify_strict(&[domain.tag(), message].concat(), &signature))
            .is_ok()
    }

    /// A pseudo-random distance between two keys, by which each node picks its neighbours. The XOR
    /// is hashed, because linking to the nearest by plain XOR would form disconnected cliques.
    pub fn distance(&self, other: &Self) -> [u8; 32] {
        let xor: [u8; 32] = std::array::from_fn(|at| self.0[at] ^ other.0[at]);
        crate::Hash::of(Domain::Body, &xor).0
    }
}

/// A private key. `Debug` does not show it, and it is zeroed on drop.
#[derive(Debug, Clone)]
pub struct SigningKey(ed25519_dalek::SigningKey);

impl SigningKey {
    /// Generates a random key.
    pub fn generate() -> Self {
        Self::from_seed(&Zeroizing::new(random()))
    }

    /// Derives the key from `seed`.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(ed25519_dalek::SigningKey::from_bytes(seed))
    }

    /// The secret bytes to store, from which [`Self::from_seed`] restores the key.
    pub fn seed(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(self.0.to_bytes())
    }

    pub(crate) fn scalar(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(self.0.to_scalar_bytes())
    }

    /// The public key.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    /// Signs `message` in `domain`.
    pub fn sign(&self, domain: Domain, message: &[u8]) -> Signature {
        Signature(self.0.sign(&[domain.tag(), message].concat()).to_bytes())
    }
}

/// Bytes from the system's secure random generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("nothing is safe to do without the system's randomness");
    bytes
}
