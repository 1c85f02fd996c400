//! The ledger's view of CVMs, their nodes, and the hosts that start them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use umbra_rules::{Item, Key, Name, Rule};

use crate::act::{CvmRole, Power, Retained, Size};
use crate::{
    CvmId, Evidence, Hash, Member, MemberId, Placement, ProfileId, PublicKey, SealedDiskKey,
    SealingKey, Time,
};

/// How long a disk is kept after its CVM expires or is reversibly terminated: seven days.
pub(crate) const RETAINED_FOR: Time = 7 * 86_400_000;

/// A server that starts CVMs. It is not trusted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The record that added it.
    pub id: Hash,
    /// The host's name, unique among hosts that are not removed.
    pub name: Name,
    /// The multiaddr at which it listens.
    pub address: String,
    /// The key that the host authenticates with.
    pub key: PublicKey,
    /// The key to which its CVMs' boot keys are sealed.
    pub sealing: SealingKey,
    /// Whether it has been removed.
    pub removed: bool,
}

/// A CVM's desired state, and what its node has reported.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cvm {
    /// The CVM's id.
    pub id: CvmId,
    /// The CVM's name, unique among the team's gateways or among its owner's dev CVMs.
    pub name: Name,
    /// Whether it is a dev CVM or a gateway.
    pub role: CvmRole,
    /// Who launched it.
    pub owner: MemberId,
    /// The date of its launch.
    pub launched: Time,
    /// The image that it must run.
    pub image: Name,
    /// The provider that starts it.
    pub provider: Name,
    /// Its host, if it has one.
    pub placement: Option<Placement>,
    /// Its size.
    pub size: Size,
    /// The boot ticket's public key.
    pub ticket: PublicKey,
    /// Its disk key, sealed to each key holder.
    #[serde(rename = "kept")]
    pub disk_keys: Vec<SealedDiskKey>,
    /// When it expires, if it is a throwaway CVM.
    pub expires: Option<Time>,
    /// Why its disk is kept past `expires`, if it is.
    pub retained: Option<Retained>,
    /// Whether it is to stop once no device is connected. That ends when it is first stopped.
    pub is_attended: bool,
    /// The record that gave it its image and size: its launch, or its latest update.
    pub revision: Hash,
    /// The desired state.
    pub power: Power,
    /// Set if the CVM is terminated and its owner can still undo that.
    pub termination: Option<Termination>,
    /// Whether its owner is removed, an auditor or over quota. It then may not run, whatever
    /// `power` says.
    pub suspended: bool,
    /// The attached profiles. `false` where a concurrent record detaches one.
    pub profiles: BTreeMap<ProfileId, bool>,
    /// The members who may open sessions, besides the owner.
    pub shared_with: BTreeSet<MemberId>,
    /// Its temporary allow rules, each with its expiry time.
    pub allowances: Vec<(Rule, Time)>,
    /// The nodes that have enrolled with the boot ticket. There should be at most one.
    pub nodes: Vec<EnrolledNode>,
}

/// A reversible termination: one signed neither by the CVM's owner nor by a threshold above 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Termination {
    /// The terminating record.
    pub record: Hash,
    /// Who signed it.
    pub by: MemberId,
    /// The time of signing, as they claim it.
    pub time: Time,
}

impl Termination {
    /// When the disk may be deleted, by a host or device that first saw the termination at `time`.
    pub fn kept_until(time: Time) -> Time {
        time.saturating_add(RETAINED_FOR)
    }
}

/// A node that has enrolled for a CVM. The ledger does not verify its quote: each user of it must.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnrolledNode {
    /// The node's key.
    pub key: PublicKey,
    /// The key to which secrets are sealed.
    pub sealing: Option<SealingKey>,
    /// A quote that covers both keys.
    pub evidence: Arc<Evidence>,
    /// The addresses that the node last announced.
    pub addresses: Vec<String>,
}

impl Cvm {
    /// The CVM's node. `None` before it enrols, and if the boot ticket was used twice.
    pub fn node(&self) -> Option<&EnrolledNode> {
        if let [only] = &self.nodes[..] { Some(only) } else { None }
    }

    /// Whether the CVM is terminated or suspended, so that the mesh refuses its node. The node of a
    /// CVM that is only stopped is still admitted.
    pub fn is_decommissioned(&self) -> bool {
        self.power == Power::Terminated || self.suspended
    }

    /// The rules from `cvm allow` that have not expired.
    pub fn temporary_rules(&self, now: Time) -> BTreeMap<Key, Item> {
        let current = self.allowances.iter().filter(|(_, until)| now < *until);
        current.map(|(rule, _)| (Key::Rule(rule.id.clone()), Item::Allow(rule.clone()))).collect()
    }

    /// Whether it is assigned to `host`.
    pub fn is_on(&self, host: &Host) -> bool {
        self.placement.as_ref().is_some_and(|it| it.host == host.id)
    }

    /// Whether the CVM's desired state is running, and it is not suspended.
    pub fn should_run(&self) -> bool {
        self.power == Power::Running && !self.suspended
    }

    /// Whether the CVM should run, has enrolled, and has not expired.
    pub fn should_be_reachable(&self, now: Time) -> bool {
        self.should_run() && self.node().is_some() && !self.has_expired(now)
    }

    /// Whether it is a throwaway CVM that has expired.
    pub fn has_expired(&self, now: Time) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }

    /// When a throwaway CVM is deleted with its disk.
    pub fn deletion_time(&self) -> Option<Time> {
        let grace = self.retained.map_or(0, |_| RETAINED_FOR);
        self.expires.map(|expires| expires.saturating_add(grace))
    }

    /// Whether the CVM is irreversibly terminated, or has reached its [deletion
    /// time](Self::deletion_time).
    pub fn is_deletable(&self, now: Time) -> bool {
        (self.power == Power::Terminated && self.termination.is_none())
            || self.deletion_time().is_some_and(|time| time <= now)
    }

    /// Whether the CVM counts toward its owner's quota. A stopped throwaway CVM does not.
    pub fn counts_toward_quota(&self) -> bool {
        let is_only_retained = self.expires.is_some() && self.power == Power::Stopped;
        self.role == CvmRole::Dev && self.power != Power::Terminated && !is_only_retained
    }

    /// Whether `member` may open a session in the CVM. Being an admin gives no such right.
    pub fn admits(&self, member: &Member) -> bool {
        self.role == CvmRole::Dev
            && self.should_run()
            && member.role.is_some()
            && (self.owner == member.id || self.shared_with.contains(&member.id))
    }
}
