//! Which gateways may hold a secret. The member who set the secret must have accepted the gateway's
//! image. Emulated attestation proves nothing, so in an emulated team they must also have accepted
//! the gateway's *place*: the machine where it runs.

use crate::act::Attestation;
use crate::{Cvm, Domain, Hash, MemberId, PublicKey, SealedDiskKey, Secret, Team, cbor};

/// Who controls a gateway's machine, and so can read what an emulated gateway holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// On this host. The host must confirm that, because a CVM's launcher could also run its node
    /// elsewhere.
    Host(Hash),
    /// On a device of this member, or on a machine where only they could have started the gateway.
    Device(MemberId),
    /// Wherever the node with this key was started. Any admin could have started it.
    Node(PublicKey),
}

impl Place {
    /// The hash that identifies the place in [`Secret::images`].
    pub fn fingerprint(&self) -> Hash {
        let named = match self {
            Self::Host(host) => ("host", *host),
            Self::Device(member) => ("device", member.record()),
            Self::Node(key) => ("node", Hash(key.0)),
        };
        Hash::of(Domain::Place, &cbor::encode(&named))
    }
}

/// An image's fingerprint, hashed again so that version 1 does not recognise it. A gateway of
/// version 1 cannot check places, and this keeps it from passing the secret on.
fn in_accepted_places(image: Hash) -> Hash {
    Hash::of(Domain::Place, &cbor::encode(&("image", image)))
}

impl Team {
    /// Where `gateway` runs. `None` if it has no node, or if the team attests with real hardware.
    pub fn place_of(&self, gateway: &Cvm) -> Option<Place> {
        let node = gateway.node().filter(|_| self.attestation == Attestation::Emulated)?;
        // Whoever holds its disk key can derive its boot key, and so could have started its node.
        let is_owners = |key: &SealedDiskKey| {
            self.devices.iter().any(|it| it.key == key.holder && it.member == gateway.owner)
        };
        Some(match &gateway.placement {
            Some(placement) => Place::Host(placement.host),
            None if gateway.disk_keys.iter().all(is_owners) => Place::Device(gateway.owner),
            None => Place::Node(node.key),
        })
    }

    /// The fingerprints that a member accepts by sealing a secret to `gateway`.
    pub fn accepted_with(&self, gateway: &Cvm) -> Vec<Hash> {
        match (self.fingerprint(&gateway.image), self.place_of(gateway)) {
            (Some(image), Some(place)) => vec![in_accepted_places(image), place.fingerprint()],
            (image, _) => Vec::from_iter(image),
        }
    }

    /// Whether the setter of `secret` has accepted the image of `gateway`.
    fn accepts_image(&self, gateway: &Cvm, secret: &Secret) -> bool {
        self.fingerprint(&gateway.image).is_some_and(|image| {
            secret.images.contains(&image) || secret.images.contains(&in_accepted_places(image))
        })
    }

    /// Whether the setter of `secret` has accepted the place of `gateway`. This is also true if no
    /// place is needed, or if the gateway has held the secret before.
    pub fn accepts_place(&self, gateway: &Cvm, secret: &Secret) -> bool {
        secret.was_sealed_to(gateway)
            || self.place_of(gateway).is_none_or(|it| secret.images.contains(&it.fingerprint()))
    }

    /// Whether the setter of `secret` has accepted both the image and the place of `gateway`.
    pub fn may_hold(&self, gateway: &Cvm, secret: &Secret) -> bool {
        self.accepts_image(gateway, secret) && self.accepts_place(gateway, secret)
    }
}
