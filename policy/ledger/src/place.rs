//! Which gateways may hold a secret: those with an image, and without hardware also in a place, that
//! its setter has accepted.

use crate::act::Attestation;
use crate::{Cvm, Domain, Hash, MemberId, PublicKey, SealedDiskKey, Secret, Team, cbor};

/// Where a gateway runs. Whoever controls that machine can read what an emulated gateway holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// On this host, if the host confirms it: whoever launches a CVM can also run its node elsewhere.
    Host(Hash),
    /// On a device of this member's, or a machine that only they could have started it on.
    Device(MemberId),
    /// Wherever the node with this key was started, which any admin could have done.
    Node(PublicKey),
}

impl Place {
    /// What stands for it among the things that a setter accepts.
    pub fn fingerprint(&self) -> Hash {
        let named = match self {
            Self::Host(host) => ("host", *host),
            Self::Device(member) => ("device", member.record()),
            Self::Node(key) => ("node", Hash(key.0)),
        };
        Hash::of(Domain::Place, &cbor::encode(&named))
    }
}

/// An image's fingerprint as version 1 does not know it. Such a gateway cannot judge places, and this
/// keeps it from passing a secret on.
fn in_accepted_places(image: Hash) -> Hash {
    Hash::of(Domain::Place, &cbor::encode(&("image", image)))
}

impl Team {
    /// Where `gateway` runs, unless hardware makes that of no concern or it has no node.
    pub fn place_of(&self, gateway: &Cvm) -> Option<Place> {
        let node = gateway.node().filter(|_| self.attestation == Attestation::Emulated)?;
        // Whoever keeps its disk key has its boot key, and could have started its node.
        let is_owners = |kept: &SealedDiskKey| {
            self.devices.iter().any(|it| it.key == kept.holder && it.member == gateway.owner)
        };
        Some(match &gateway.placement {
            Some(placement) => Place::Host(placement.host),
            None if gateway.kept.iter().all(is_owners) => Place::Device(gateway.owner),
            None => Place::Node(node.key),
        })
    }

    /// What a setter accepts by sealing a secret to `gateway`.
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

    /// Whether the setter of `secret` has accepted the place of `gateway`, if that matters.
    pub fn accepts_place(&self, gateway: &Cvm, secret: &Secret) -> bool {
        secret.has_been_at(gateway)
            || self.place_of(gateway).is_none_or(|it| secret.images.contains(&it.fingerprint()))
    }

    /// Whether the setter of `secret` has accepted both.
    pub fn may_hold(&self, gateway: &Cvm, secret: &Secret) -> bool {
        self.accepts_image(gateway, secret) && self.accepts_place(gateway, secret)
    }
}
