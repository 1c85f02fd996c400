//! CVMs as the ledger has them, their nodes, and the hosts that start them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use umbra_rules::{Name, Rule};

use crate::act::{CvmRole, Power, Retained, Size};
use crate::{
    CvmId, Evidence, Hash, Member, MemberId, Placement, ProfileId, PublicKey, SealedDiskKey,
    SealingKey, Time,
};

/// How long a disk is kept past its CVM's time to live, or a termination that can be undone: seven days.
const RETAINED_FOR: Time = 7 * 86_400_000;

/// A server that starts CVMs. It is not trusted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The record that added it.
    pub id: Hash,
    /// Unique among those that are not removed.
    pub name: Name,
    /// The multiaddr at which it listens.
    pub address: String,
    /// The key that it proves there.
    pub key: PublicKey,
    /// The key to which its CVMs' boot keys are sealed.
    pub sealing: SealingKey,
    /// Whether it has been removed.
    pub removed: bool,
}

/// A CVM's desired state, and what its node has said of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cvm {
    /// Its id.
    pub id: CvmId,
    /// Unique among the team's gateways, or among its owner's dev CVMs.
    pub name: Name,
    /// Its role.
    pub role: CvmRole,
    /// Who launched it.
    pub owner: MemberId,
    /// The image that it must run.
    pub image: Name,
    /// What starts it.
    pub provider: Name,
    /// Its host, if it has one.
    pub placement: Option<Placement>,
    /// Its size.
    pub size: Size,
    /// The boot ticket's public key.
    pub ticket: PublicKey,
    /// Its disk key, for each who may release it.
    pub kept: Vec<SealedDiskKey>,
    /// When it ends, if it is a throwaway one.
    pub expires: Option<Time>,
    /// Why its disk is kept past `expires`, if it is.
    pub retained: Option<Retained>,
    /// The record that gave it its image and size: its launch, or its latest update.
    pub revision: Hash,
    /// The state that it should be in.
    pub power: Power,
    /// What has terminated it, if its owner can still undo that.
    pub termination: Option<Termination>,
    /// Whether its owner is gone or over quota, so that it may not run whatever `power` says.
    pub suspended: bool,
    /// The attached profiles. `false` where a concurrent record detaches one.
    pub profiles: BTreeMap<ProfileId, bool>,
    /// Who may enter besides the owner.
    pub shared_with: BTreeSet<MemberId>,
    /// Allow rules of its own, each with the time at which it lapses.
    pub allowances: Vec<(Rule, Time)>,
    /// The keys that have used the boot ticket.
    pub nodes: Vec<Enrolled>,
}

/// A termination that neither the CVM's owner nor a threshold above 1 has signed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Termination {
    /// Its record.
    pub record: Hash,
    /// Who signed it.
    pub by: MemberId,
    /// When they say that they did.
    pub time: Time,
}

impl Termination {
    /// Until when a disk is kept by whoever first heard of a termination at `time`.
    pub fn kept_until(time: Time) -> Time {
        time.saturating_add(RETAINED_FOR)
    }
}

/// A node's claim to a CVM. Its quote is checked by whoever relies on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolled {
    /// The node's key.
    pub key: PublicKey,
    /// The key to which secrets are sealed.
    pub sealing: Option<SealingKey>,
    /// A quote over both.
    pub evidence: Arc<Evidence>,
    /// Where it last listened.
    pub addresses: Vec<String>,
}

impl Cvm {
    /// Its node. If the boot ticket was used twice, it has none.
    pub fn node(&self) -> Option<&Enrolled> {
        if let [only] = &self.nodes[..] { Some(only) } else { None }
    }

    /// Whether its node has no place in the mesh, as a stopped one still has.
    pub fn is_gone(&self) -> bool {
        self.power == Power::Terminated || self.suspended
    }

    /// Whether it is assigned to `host`.
    pub fn is_on(&self, host: &Host) -> bool {
        self.placement.as_ref().is_some_and(|it| it.host == host.id)
    }

    /// Whether the ledger wants it on.
    pub fn should_run(&self) -> bool {
        self.power == Power::Running && !self.suspended
    }

    /// Whether it should be answering: it is wanted, has enrolled, and is within its time to live.
    pub fn is_due(&self, now: Time) -> bool {
        self.should_run() && self.node().is_some() && !self.has_expired(now)
    }

    /// Whether its time to live is over.
    pub fn has_expired(&self, now: Time) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }

    /// When a throwaway CVM is deleted with its disk.
    pub fn deletion_time(&self) -> Option<Time> {
        let grace = self.retained.map_or(0, |_| RETAINED_FOR);
        self.expires.map(|expires| expires.saturating_add(grace))
    }

    /// Whether it is terminated for good, or its time to be deleted has come.
    pub fn is_over(&self, now: Time) -> bool {
        (self.power == Power::Terminated && self.termination.is_none())
            || self.deletion_time().is_some_and(|time| time <= now)
    }

    /// Whether it counts towards its owner's quota, as one that is only kept for its disk does not.
    pub fn takes_quota(&self) -> bool {
        let is_only_kept = self.retained.is_some() && self.power == Power::Stopped;
        self.role == CvmRole::Dev && self.power != Power::Terminated && !is_only_kept
    }

    /// Whether `member` may open a session in it. Being an admin does not count.
    pub fn admits(&self, member: &Member) -> bool {
        self.role == CvmRole::Dev
            && self.should_run()
            && member.role.is_some()
            && (self.owner == member.id || self.shared_with.contains(&member.id))
    }
}
