//! The members, their devices and the threshold, as seen from any record in the DAG.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use umbra_rules::Name;

use super::ballot::Ballot;
use super::tally::{Signer, Tally};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, Denied, Dispute, Hash, MemberId, PublicKey};

/// Every grant that has passed, under an assumed set of revocations. It holds the whole history,
/// so most queries take `at`: the record from whose point of view to answer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Membership {
    pub(super) assumed: Vec<Revocation>,
    /// Empty unless revocations or recoveries void each other.
    pub(crate) dispute: Dispute,
    pub(super) recoveries: Vec<Ix>,
    pub(crate) tally: Tally,
    pub(crate) members: BTreeMap<MemberId, MemberEntry>,
    /// Keyed by the record that added the device.
    pub(crate) devices: BTreeMap<Ix, DeviceEntry>,
    pub(super) devices_by_key: HashMap<PublicKey, Vec<Ix>>,
    /// The removals, thresholds and sign-on settings that have passed, in the order that they did.
    pub(super) passed: Vec<(Ix, Effect)>,
    /// For each invite, the joins that redeem it. More than one is a ticket used twice.
    pub(crate) joins: BTreeMap<Ix, Vec<Ix>>,
    /// The joins that an invite's issuer has picked with `device.choose`.
    pub(super) chosen_joins: Vec<Ix>,
    /// For each invite, the `invite.revoke` records that have passed.
    pub(super) revoked_invites: BTreeMap<Ix, Vec<Ix>>,
    /// For each join, the records that claim to witness it.
    pub(super) witnesses: HashMap<Ix, Vec<Ix>>,
    /// The joins that lack only a witness, each with its invite.
    pub(crate) unwitnessed: BTreeMap<Ix, Hash>,
    /// Every `team.recovery-key` record, passed or not.
    pub(super) key_records: Vec<Ix>,
    pub(super) registrations: Vec<KeyRegistration>,
    /// The valid logins of each member and device key.
    pub(crate) logins: HashMap<(MemberId, PublicKey), Vec<Ix>>,
}

#[derive(Debug, Clone)]
pub(crate) struct MemberEntry {
    pub(crate) name: Name,
    pub(crate) bot: bool,
    /// The record that added the member, and the role that it gave.
    pub(super) first: (Ix, Role),
    /// The records that have changed the role since.
    pub(super) roles: Vec<(Ix, Role)>,
    /// For a member who logs in, each device's first login. Any one of them adds the member.
    pub(crate) logins: Vec<Ix>,
}

impl MemberEntry {
    pub(super) fn new(at: Ix, name: &Name, role: Role, bot: bool) -> Self {
        Self { name: name.clone(), bot, first: (at, role), roles: Vec::new(), logins: Vec::new() }
    }

    pub(super) fn has_joined_before(&self, dag: &Dag, at: Ix) -> bool {
        [&self.first.0].into_iter().chain(&self.logins).any(|entry| dag.precedes(*entry, at))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct DeviceEntry {
    pub(crate) key: PublicKey,
    pub(crate) name: Name,
    pub(crate) member: MemberId,
}

/// A recovery key, from the record that registered it or from a recovery that carried it over.
#[derive(Debug, Clone, Copy)]
pub(super) struct KeyRegistration {
    pub(super) record: Ix,
    pub(super) key: PublicKey,
    pub(super) by: Signer,
    pub(super) is_for_safe: bool,
}

/// A passed record that takes authority away from later signatures and from concurrent ones.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Revocation {
    pub(crate) ballot: Ballot,
    pub(super) effect: Effect,
    /// Set if fewer admins than the threshold removed an admin or an admin's device. Its votes are
    /// each admin's first records on top of the removal, which applies to concurrent signatures
    /// only once this ballot passes. Otherwise one admin could undo the team's old decisions by
    /// backdating the removal of their own device.
    pub(super) ratification: Option<Ballot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    RemoveMember(MemberId),
    /// Holds the record that added the device.
    RemoveDevice(Ix),
    /// Includes promotions, which revoke a single admin's power to remove that member.
    SetRole(MemberId, Role),
    Threshold(usize),
    /// A change to a sign-on setting, which can void concurrent logins.
    SignOn,
}

impl Revocation {
    fn applies_to(&self, dag: &Dag, at: Ix) -> bool {
        self.ballot.passed_before(dag, at) || self.full_ballot().passed_unaware_of(dag, at)
    }

    /// The ballot that must pass for the revocation to apply to concurrent signatures.
    pub(super) fn full_ballot(&self) -> &Ballot {
        self.ratification.as_ref().unwrap_or(&self.ballot)
    }

    /// Whether both are the same revocation, perhaps with different votes.
    pub(super) fn is(&self, other: &Self) -> bool {
        self.ballot.record == other.ballot.record && self.effect == other.effect
    }
}

/// Which revocations a query takes into account.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum View {
    /// Only those in the causal past, which the author could know of.
    Past,
    /// Concurrent ones too.
    All,
}

impl Membership {
    /// The member whose device holds `key` at `at`.
    pub(crate) fn signer(&self, dag: &Dag, key: &PublicKey, at: Ix, view: View) -> Option<Signer> {
        let devices = self.devices_by_key.get(key)?.iter();
        let valid = devices.filter_map(|device| self.device_signer(dag, *device, at, view));
        valid.min_by_key(|signer| dag[signer.device].hash())
    }

    /// The signer of `key` as seen from `at`. Fails for a non-member, who may propose nothing.
    pub(crate) fn proposer(&self, dag: &Dag, key: &PublicKey, at: Ix) -> Result<Signer, Denied> {
        self.signer(dag, key, at, View::Past).ok_or(Denied::NotAMember)
    }

    /// The member who signed the record at `at`, if they were an admin there.
    pub(crate) fn admin_author(&self, dag: &Dag, at: Ix, view: View) -> Option<MemberId> {
        let signer = self.signer(dag, &dag[at].author(), at, view)?;
        (signer.role == Role::Admin).then_some(signer.member)
    }

    /// The member for whom a device may sign at `at`. `device` is the record that added it.
    pub(crate) fn device_signer(
        &self,
        dag: &Dag,
        device: Ix,
        at: Ix,
        view: View,
    ) -> Option<Signer> {
        let member = self.devices.get(&device)?.member;
        let is_added = match dag[device].act() {
            // A bot's record needs the admins' approval. Other devices count from their record on.
            Act::AddBot(_) => self.passed_before(dag, device, at),
            _ => dag.precedes(device, at),
        };
        // One ID token can be recorded many times, so a removal covers every login with that key.
        let is_removal = |effect| match effect {
            Effect::RemoveDevice(other) if dag.claims(device).is_some() => {
                dag.claims(other).is_some() && dag[other].author() == dag[device].author()
            }
            effect => effect == Effect::RemoveDevice(device),
        };
        if !is_added || self.is_revoked(dag, is_removal, at, view) {
            return None;
        }
        Some(Signer { member, role: self.role(dag, member, at, view)?, device })
    }

    /// The role of `member` at `at`, or `None` if they are not a member there. Of concurrent roles
    /// the lowest holds.
    pub(crate) fn role(&self, dag: &Dag, member: MemberId, at: Ix, view: View) -> Option<Role> {
        let entry = self.members.get(&member).filter(|it| it.has_joined_before(dag, at))?;
        if self.is_revoked(dag, |effect| effect == Effect::RemoveMember(member), at, view) {
            return None;
        }
        let changes = entry.roles.iter().filter(|(record, _)| self.passed_before(dag, *record, at));
        let latest = self.latest(dag, changes.copied().collect());
        let grants = if latest.is_empty() { std::slice::from_ref(&entry.first) } else { &latest };
        let mut role = grants.iter().map(|(_, role)| *role).min()?;
        for revocation in self.assumed.iter().filter(|_| view == View::All) {
            if let Effect::SetRole(target, lower) = revocation.effect
                && target == member
                && !revocation.ballot.passed_before(dag, at)
                && revocation.applies_to(dag, at)
            {
                role = role.min(lower);
            }
        }
        // A recovery in the past demotes every admin that it does not keep, until they get a role
        // again. A concurrent recovery demotes them all.
        let demotes = |recovery: &Ix| match dag[*recovery].act() {
            Act::Recover(recover) if dag.precedes(*recovery, at) => {
                !recover.keep.contains(&member)
                    && !grants.iter().any(|(it, _)| it == recovery || dag.precedes(*recovery, *it))
            }
            _ => view == View::All && *recovery != at && !dag.precedes(at, *recovery),
        };
        Some(if self.recoveries.iter().any(demotes) { role.min(Role::Developer) } else { role })
    }

    pub(crate) fn is_admin(&self, dag: &Dag, member: MemberId, at: Ix, view: View) -> bool {
        self.role(dag, member, at, view) == Some(Role::Admin)
    }

    /// A signer for each device that is valid at `at`.
    pub(crate) fn signers(&self, dag: &Dag, at: Ix, view: View) -> impl Iterator<Item = Signer> {
        self.devices.keys().filter_map(move |device| self.device_signer(dag, *device, at, view))
    }

    /// The admins who have a valid device, as the author of `at` saw it.
    pub(crate) fn admins(&self, dag: &Dag, at: Ix) -> BTreeSet<MemberId> {
        let admins = self.signers(dag, at, View::Past).filter(|it| it.role == Role::Admin);
        admins.map(|it| it.member).collect()
    }

    /// The threshold in the past of `at`. Of concurrent thresholds the highest holds.
    pub(crate) fn threshold(&self, dag: &Dag, at: Ix) -> usize {
        let set = self.passed.iter().filter_map(|(record, effect)| match effect {
            Effect::Threshold(count) if self.passed_before(dag, *record, at) => {
                Some((*record, *count))
            }
            _ => None,
        });
        self.latest(dag, set.collect()).iter().map(|(_, count)| *count).max().unwrap_or(1)
    }

    /// The threshold at `at`, or a higher one that passed concurrently with `at`.
    pub(crate) fn strictest_threshold(&self, dag: &Dag, at: Ix) -> usize {
        self.threshold(dag, at).max(self.threshold_between(dag, at, at))
    }

    /// The highest threshold that passed neither before `from` nor after `to`, or 1 if none did.
    pub(crate) fn threshold_between(&self, dag: &Dag, from: Ix, to: Ix) -> usize {
        let set =
            self.assumed.iter().filter_map(|Revocation { ballot, effect, .. }| match effect {
                Effect::Threshold(count) if ballot.record != from => {
                    (!ballot.passed_before(dag, from) && ballot.passed_unaware_of(dag, to))
                        .then_some(*count)
                }
                _ => None,
            });
        set.max().unwrap_or(1)
    }

    /// Whether `member` was made an admin concurrently with `at`, under a threshold above 1. One
    /// admin then cannot remove them by backdating the removal to when they were a developer.
    pub(super) fn is_promoted_concurrently(&self, dag: &Dag, member: MemberId, at: Ix) -> bool {
        self.assumed.iter().any(|Revocation { ballot, effect, .. }| {
            *effect == Effect::SetRole(member, Role::Admin)
                && ballot.passed_concurrently_with(dag, at)
                && (ballot.votes.iter().all(|vote| vote.required > 1)
                    || self.threshold_between(dag, at, at) > 1)
        })
    }

    /// The members who have been removed or demoted by `at`, and are not admins again.
    pub(super) fn former_admins(&self, dag: &Dag, at: Ix, view: View) -> BTreeSet<MemberId> {
        let revoked = self.assumed.iter().filter_map(|revocation| match revocation.effect {
            Effect::RemoveMember(member)
            | Effect::SetRole(member, Role::Auditor | Role::Developer) => {
                revocation.applies_to(dag, at).then_some(member)
            }
            _ => None,
        });
        revoked.filter(|member| !self.is_admin(dag, *member, at, view)).collect()
    }

    /// Whether there is a recovery that is neither before `from` nor after `to`. With `from` equal
    /// to `to`, that is a recovery concurrent with the record.
    pub(crate) fn recovered_between(&self, dag: &Dag, from: Ix, to: Ix) -> bool {
        let between = |it: &Ix| *it != from && !dag.precedes(*it, from) && !dag.precedes(to, *it);
        self.recoveries.iter().any(between)
    }

    pub(super) fn has_recovery_after(&self, dag: &Dag, record: Ix) -> bool {
        self.recoveries.iter().any(|recovery| dag.precedes(record, *recovery))
    }

    pub(crate) fn is_invite_revoked(&self, dag: &Dag, invite: Ix, at: Ix) -> bool {
        let mut records = self.revoked_invites.get(&invite).into_iter().flatten();
        records.any(|record| self.passed_before(dag, *record, at))
    }

    /// Whether this membership judges every record that `earlier` covered as `earlier` did. If
    /// not, the fold must start again from the first record.
    pub(crate) fn agrees_with(&self, earlier: &Self) -> bool {
        self.assumed == earlier.assumed
            && self.recoveries == earlier.recoveries
            && earlier.unwitnessed.keys().all(|join| !self.devices.contains_key(join))
    }

    /// Whether a revocation whose effect satisfies `matches` applies at `at`.
    fn is_revoked(&self, dag: &Dag, matches: impl Fn(Effect) -> bool, at: Ix, view: View) -> bool {
        let applies = |revocation: &Revocation| match view {
            View::Past => revocation.ballot.passed_before(dag, at),
            View::All => revocation.applies_to(dag, at),
        };
        self.passed.iter().any(|(it, effect)| matches(*effect) && self.passed_before(dag, *it, at))
            || self.assumed.iter().any(|it| matches(it.effect) && applies(it))
    }

    pub(super) fn passed_before(&self, dag: &Dag, record: Ix, at: Ix) -> bool {
        self.tally.passed_before(dag, record, at)
    }

    /// Drops each value whose record had passed before the record of another value.
    fn latest<T: Copy>(&self, dag: &Dag, values: Vec<(Ix, T)>) -> Vec<(Ix, T)> {
        let replaced = |old| values.iter().rev().any(|(new, _)| self.passed_before(dag, old, *new));
        values.iter().copied().filter(|(record, _)| !replaced(*record)).collect()
    }
}
