//! A request that a gateway holds for a sandbox's owner, and that person's signed verdict.
//!
//! Neither is a record. A verdict concerns one request at one gateway, so it goes to the audit log.

use serde::{Deserialize, Serialize};
use umbra_rules::Actions;

use crate::{CvmId, Domain, Hash, PublicKey, Signature, SigningKey, Team, TeamId, Time, cbor};

/// All that the owner is shown of a held request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldRequest {
    /// Random, so that two equal requests have different ids.
    pub nonce: Hash,
    /// The sandbox's CVM.
    pub cvm: CvmId,
    /// When the gateway began to hold it.
    pub time: Time,
    /// When the gateway refuses it, if nobody has answered.
    pub expires: Time,
    /// The method, and the URL with its query.
    pub request: String,
    /// Its refs, tools and mutations.
    pub actions: Actions,
}

impl HeldRequest {
    /// A hash of every field. A device computes it itself, so it signs exactly what it has shown.
    pub fn id(&self) -> Hash {
        Hash::of(Domain::Held, &cbor::encode(self))
    }
}

/// A device's answer to a held request, or its denial of an access request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// The request's id.
    pub request: Hash,
    /// Whether the request may go on.
    pub approved: bool,
    /// The device that signed.
    pub device: PublicKey,
    /// Its signature over the team, the CVM and the first two fields.
    pub signature: Signature,
}

impl Verdict {
    /// Signs a verdict on a request of `cvm`.
    pub fn sign(
        key: &SigningKey,
        team: &TeamId,
        cvm: &CvmId,
        request: Hash,
        approved: bool,
    ) -> Self {
        let signature = key.sign(Domain::Verdict, &signed_bytes(team, cvm, &request, approved));
        Self { request, approved, device: key.public(), signature }
    }

    /// Whether a device of the owner of `cvm` has signed this. Admins and guests have no say.
    pub fn is_by_owner(&self, team: &Team, cvm: &CvmId) -> bool {
        let signed = signed_bytes(&team.id, cvm, &self.request, self.approved);
        let both = team.member_with(&self.device).zip(team.cvms.get(cvm));
        both.is_some_and(|(member, cvm)| member.id == cvm.owner)
            && self.device.signed(Domain::Verdict, &signed, &self.signature)
    }
}

fn signed_bytes(team: &TeamId, cvm: &CvmId, request: &Hash, approved: bool) -> Vec<u8> {
    [&team.0[..], &cvm.0, &request.0, &[approved.into()]].concat()
}
