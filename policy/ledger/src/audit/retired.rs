//! The trace that the ledger leaves in the audit log of what it drops.

use serde::{Deserialize, Serialize};
use umbra_rules::Name;

use crate::act::{CvmRole, Power, Size};
use crate::{
    Cvm, CvmId, EnrolledNode, MemberId, ProfileId, PublicKey, RawRecord, RecordStatus, Team, Time,
};

/// A record that has been dropped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetiredRecord {
    /// The record, with its author's signature.
    pub raw: RawRecord,
    /// Whether it had taken effect.
    pub status: RecordStatus,
    /// The profile that it creates or edits, or whose edit it approves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<ProfileId>,
}

/// Whose a CVM was and which node ran it, for reading and verifying its entries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are those of `Cvm`")]
pub struct EndedCvm {
    pub id: CvmId,
    pub name: Name,
    pub role: CvmRole,
    pub owner: MemberId,
    pub image: Name,
    pub provider: Name,
    pub ticket: PublicKey,
    pub node: Option<PublicKey>,
    /// The date of its launch.
    pub launched: Time,
}

impl EndedCvm {
    /// What a log's chains name it by: its node's key, and its id.
    pub fn keys(&self) -> impl Iterator<Item = [u8; 32]> + use<> {
        self.node.map(|key| key.0).into_iter().chain([self.id.0])
    }
}

impl From<&Cvm> for EndedCvm {
    fn from(cvm: &Cvm) -> Self {
        Self {
            id: cvm.id,
            name: cvm.name.clone(),
            role: cvm.role,
            owner: cvm.owner,
            image: cvm.image.clone(),
            provider: cvm.provider.clone(),
            ticket: cvm.ticket,
            node: cvm.node().map(|node| node.key),
            launched: cvm.launched,
        }
    }
}

impl From<EndedCvm> for Cvm {
    fn from(
        EndedCvm { id, name, role, owner, image, provider, ticket, node, launched }: EndedCvm,
    ) -> Self {
        let node = node.map(|key| EnrolledNode {
            key,
            sealing: None,
            evidence: Default::default(),
            addresses: Vec::new(),
        });
        Self {
            id,
            name,
            role,
            owner,
            launched,
            image,
            provider,
            placement: None,
            size: Size::default(),
            ticket,
            disk_keys: Vec::new(),
            expires: None,
            retained: None,
            is_attended: false,
            revision: id.record(),
            power: Power::Terminated,
            termination: None,
            suspended: false,
            profiles: Default::default(),
            shared_with: Default::default(),
            allowances: Vec::new(),
            nodes: Vec::from_iter(node),
        }
    }
}

impl Team {
    /// This team with those of the `ended` CVMs that it no longer lists.
    pub fn with_ended(&self, ended: impl IntoIterator<Item = EndedCvm>) -> Self {
        let mut team = self.clone();
        for cvm in ended {
            team.cvms.entry(cvm.id).or_insert_with(|| cvm.into());
        }
        team
    }

    /// Whether the node of `cvm` keeps a copy of every node's events, so that a lone gateway's are not
    /// in one place. The two oldest dev CVMs do, unless they would first have a long past to copy.
    pub fn keeps_all_events(&self, cvm: &Cvm) -> bool {
        const HOUR: Time = 3_600_000;
        let newest_gateway = self.gateways().map(|it| it.launched).max().unwrap_or(Time::MAX);
        let is_eligible = |it: &Cvm| {
            it.role == CvmRole::Dev
                && it.expires.is_none()
                && it.should_run()
                && it.launched <= newest_gateway.saturating_add(HOUR)
        };
        let is_older = |it: &&Cvm| is_eligible(it) && (it.launched, it.id) < (cvm.launched, cvm.id);
        is_eligible(cvm) && self.cvms.values().filter(is_older).nth(1).is_none()
    }
}
