//! Which records *narrow*: they only take access away. Such a record stays valid when its signer is
//! removed concurrently, so that removing an admin does not undo the restrictions that they made.
//! `fold/voided.rs` keeps the restrictions in records that also grant something.

use super::membership::{Effect, Membership, View};
use super::tally::Quorum;
use crate::act::{Power, Role};
use crate::dag::{Dag, Ix};
use crate::{Act, MemberId};

impl Membership {
    /// Whether `act`, signed at `at`, can only narrow. Taking away an admin's authority never
    /// counts as narrowing, or two admins could remove each other and both removals would hold.
    pub(super) fn narrows(&self, dag: &Dag, at: Ix, act: &Act, quorum: Quorum) -> bool {
        let is_ordinary = |member| !self.is_or_becomes_admin(dag, member, at);
        match act {
            Act::RemoveMember(remove) => is_ordinary(remove.member),
            Act::SetRole(set) => set.role == Role::Auditor && is_ordinary(set.member),
            Act::RemoveDevice(remove) => {
                let device = dag.index_of(&remove.device).and_then(|it| self.devices.get(&it));
                quorum == Quorum::OneAdmin && device.is_some_and(|it| is_ordinary(it.member))
            }
            // One admin may sign an edit only if every part of it restricts.
            Act::EditProfile(_) | Act::RevokeInvite(_) => quorum == Quorum::OneAdmin,
            Act::DistrustImage(_) | Act::RemoveHost(_) | Act::RemoveSecret(_) => true,
            Act::SetAccess(set) => !set.allowed,
            Act::Share(share) => !share.shared,
            Act::SetPower(set) => set.power != Power::Running,
            _ => false,
        }
    }

    /// The view under which a signature at `at` is checked. A narrowing record ignores concurrent
    /// revocations, unless there is a concurrent recovery: that must undo a thief's removals too.
    pub(super) fn view_for(&self, dag: &Dag, at: Ix, narrows: bool) -> View {
        if narrows && !self.recovered_between(dag, at, at) { View::Past } else { View::All }
    }

    fn is_or_becomes_admin(&self, dag: &Dag, member: MemberId, at: Ix) -> bool {
        let is_promoted = self.assumed.iter().any(|it| {
            it.effect == Effect::SetRole(member, Role::Admin) && !it.ballot.passed_before(dag, at)
        });
        is_promoted || self.is_admin(dag, member, at, View::Past)
    }
}
