//! Which records only take something away, and so outlast a concurrent removal of their signer.

use super::{Effect, Need, Roll, View};
use crate::act::{Power, Role};
use crate::dag::{Dag, Ix};
use crate::{Act, MemberId};

impl Roll {
    /// Whether `act`, at `at`, can only narrow. One that takes away an admin's authority does not
    /// count: two admins could remove each other.
    pub(super) fn narrows(&self, dag: &Dag, at: Ix, act: &Act, need: Need) -> bool {
        let is_ordinary = |member| !self.is_or_becomes_admin(dag, member, at);
        match act {
            Act::RemoveMember(remove) => is_ordinary(remove.member),
            Act::SetRole(set) => set.role == Role::Auditor && is_ordinary(set.member),
            Act::RemoveDevice(remove) => {
                let device = dag.place(&remove.device).and_then(|it| self.devices.get(&it));
                need == Need::OneAdmin && device.is_some_and(|it| is_ordinary(it.member))
            }
            Act::EditProfile(_) | Act::RevokeInvite(_) => need == Need::OneAdmin,
            Act::DistrustImage(_) | Act::RemoveHost(_) | Act::RemoveSecret(_) => true,
            Act::SetAccess(set) => !set.allowed,
            Act::Share(share) => !share.shared,
            Act::SetPower(set) => set.power != Power::Running,
            _ => false,
        }
    }

    /// The view by which a signature at `at` is judged. A recovery voids a thief's removals too.
    pub(super) fn view_for(&self, dag: &Dag, at: Ix, narrows: bool) -> View {
        if narrows && !self.recovered_between(dag, at, at) { View::Past } else { View::All }
    }

    fn is_or_becomes_admin(&self, dag: &Dag, member: MemberId, at: Ix) -> bool {
        let is_promoted = self.assumed.iter().any(|curb| {
            curb.effect == Effect::SetRole(member, Role::Admin)
                && !curb.ballot.passed_before(dag, at)
        });
        is_promoted || self.role(dag, member, at, View::Past) == Some(Role::Admin)
    }
}
