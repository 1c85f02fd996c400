//! The members, their devices and the threshold, as seen from any place in the DAG.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use umbra_rules::Name;

use super::recovery_keys::Registration;
use super::{Curb, Effect, Tally};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, Hash, MemberId, PublicKey};

/// Every grant that has passed, given a set of curbs that is assumed to hold.
#[derive(Debug, Clone, Default)]
pub(crate) struct Roll {
    pub(super) assumed: Vec<Curb>,
    pub(super) recoveries: Vec<Ix>,
    pub(crate) tally: Tally,
    pub(crate) seats: BTreeMap<MemberId, Seat>,
    /// By the record that added each.
    pub(crate) devices: BTreeMap<Ix, Grant>,
    pub(super) by_key: HashMap<PublicKey, Vec<Ix>>,
    /// The records of removals and thresholds that have passed, in the order of their passing.
    pub(super) passed: Vec<(Ix, Effect)>,
    /// For each invite, the records that redeem it.
    pub(crate) uses: BTreeMap<Ix, Vec<Ix>>,
    /// The uses that a ticket's issuer chose.
    pub(super) chosen: Vec<Ix>,
    /// By the invite, the revocations that have passed.
    pub(super) revocations: BTreeMap<Ix, Vec<Ix>>,
    /// By the join, the records that claim to witness it.
    pub(super) witnesses: HashMap<Ix, Vec<Ix>>,
    /// The joins that lack only a witness, each with its invite.
    pub(crate) unwitnessed: BTreeMap<Ix, Hash>,
    /// The records that name a recovery key, passed or not.
    pub(super) key_records: Vec<Ix>,
    pub(super) registrations: Vec<Registration>,
    /// The logins that count.
    pub(crate) logins: HashMap<(MemberId, PublicKey), Vec<Ix>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Seat {
    pub(crate) name: Name,
    pub(crate) bot: bool,
    /// The member's first record, and the role that it gave.
    pub(super) first: (Ix, Role),
    /// The records that have changed the role since.
    pub(super) roles: Vec<(Ix, Role)>,
    /// The first login of each device, for a member who logs in. Any of them may have come first.
    pub(crate) logins: Vec<Ix>,
}

impl Seat {
    pub(super) fn new(at: Ix, name: &Name, role: Role, bot: bool) -> Self {
        Self { name: name.clone(), bot, first: (at, role), roles: Vec::new(), logins: Vec::new() }
    }

    /// Whether the member had come in by `at`.
    pub(super) fn is_taken(&self, dag: &Dag, at: Ix) -> bool {
        [&self.first.0].into_iter().chain(&self.logins).any(|entry| dag.precedes(*entry, at))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Grant {
    pub(crate) key: PublicKey,
    pub(crate) name: Name,
    pub(crate) member: MemberId,
    /// Whether it took others' approval, so that its record alone is not enough.
    pub(super) voted: bool,
}

/// A member, signing with one device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signer {
    pub(crate) member: MemberId,
    pub(crate) role: Role,
    pub(crate) device: Ix,
}

/// Which curbs a question takes into account.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum View {
    /// Those in the causal past: what the author could know.
    Past,
    /// Concurrent ones too.
    All,
}

impl Roll {
    /// The member for whom `key` signs at `at`.
    pub(crate) fn signer(&self, dag: &Dag, key: &PublicKey, at: Ix, view: View) -> Option<Signer> {
        let grants = self.by_key.get(key)?.iter();
        let live = grants.filter_map(|device| self.through(dag, *device, at, view));
        live.min_by_key(|signer| dag[signer.device].hash())
    }

    /// The member for whom the device that `device` added signs at `at`.
    pub(crate) fn through(&self, dag: &Dag, device: Ix, at: Ix, view: View) -> Option<Signer> {
        let Grant { member, voted, .. } = *self.devices.get(&device)?;
        let granted = if voted { self.in_force(dag, device, at) } else { dag.precedes(device, at) };
        // One token can be recorded again and again, so a removal reaches every login of that key.
        let is_removal = |effect| match effect {
            Effect::RemoveDevice(other) if dag.claims(device).is_some() => {
                dag.claims(other).is_some() && dag[other].author() == dag[device].author()
            }
            effect => effect == Effect::RemoveDevice(device),
        };
        if !granted || self.curbed(dag, is_removal, at, view) {
            return None;
        }
        Some(Signer { member, role: self.role(dag, member, at, view)?, device })
    }

    /// The role of `member` at `at`, or `None` if they are not a member there.
    pub(crate) fn role(&self, dag: &Dag, member: MemberId, at: Ix, view: View) -> Option<Role> {
        let seat = self.seats.get(&member).filter(|seat| seat.is_taken(dag, at))?;
        if self.curbed(dag, |effect| effect == Effect::RemoveMember(member), at, view) {
            return None;
        }
        let changes = seat.roles.iter().filter(|(record, _)| self.in_force(dag, *record, at));
        let latest = self.latest(dag, changes.copied().collect());
        let (record, mut role) =
            latest.iter().copied().min_by_key(|(_, role)| *role).unwrap_or(seat.first);
        for curb in self.assumed.iter().filter(|_| view == View::All) {
            if let Effect::SetRole(target, lower) = curb.effect
                && target == member
                && !curb.ballot.passed_before(dag, at)
                && curb.reaches(dag, at)
            {
                role = role.min(lower);
            }
        }
        let granted: Vec<Ix> =
            if latest.is_empty() { vec![record] } else { latest.iter().map(|l| l.0).collect() };
        let deposed = |recovery: &Ix| match (dag[*recovery].act(), dag.precedes(*recovery, at)) {
            (Act::Recover(recover), true) => {
                !recover.keep.contains(&member)
                    && !granted.iter().any(|g| g == recovery || dag.precedes(*recovery, *g))
            }
            _ => view == View::All && *recovery != at && !dag.precedes(at, *recovery),
        };
        Some(if self.recoveries.iter().any(deposed) { role.min(Role::Developer) } else { role })
    }

    pub(crate) fn admins(&self, dag: &Dag, at: Ix) -> Vec<MemberId> {
        let signers =
            self.devices.keys().filter_map(|device| self.through(dag, *device, at, View::Past));
        let mut admins: Vec<_> =
            signers.filter(|s| s.role == Role::Admin).map(|s| s.member).collect();
        admins.sort();
        admins.dedup();
        admins
    }

    /// The threshold in the past of `at`. Of concurrent ones, the highest holds.
    pub(crate) fn threshold(&self, dag: &Dag, at: Ix) -> usize {
        let set = self.passed.iter().filter_map(|(record, effect)| match effect {
            Effect::Threshold(count) if self.in_force(dag, *record, at) => Some((*record, *count)),
            _ => None,
        });
        self.latest(dag, set.collect()).iter().map(|(_, count)| *count).max().unwrap_or(1)
    }

    /// The highest threshold that `record` did not know of, and that did not know of `at`.
    pub(crate) fn raised_since(&self, dag: &Dag, record: Ix, at: Ix) -> usize {
        let raised = self.assumed.iter().filter_map(|Curb { ballot, effect, .. }| match effect {
            Effect::Threshold(count) if ballot.record != record => {
                (!ballot.passed_before(dag, record) && ballot.passed_unaware_of(dag, at))
                    .then_some(*count)
            }
            _ => None,
        });
        raised.max().unwrap_or(1)
    }

    /// Whether `member` was made an admin without knowledge of `at`, in a team where one admin is
    /// not enough to remove another.
    pub(super) fn promoted_unaware_of(&self, dag: &Dag, member: MemberId, at: Ix) -> bool {
        self.assumed.iter().any(|Curb { ballot, effect, .. }| {
            *effect == Effect::SetRole(member, Role::Admin)
                && !ballot.passed_before(dag, at)
                && ballot.passed_unaware_of(dag, at)
                && (ballot.votes.iter().all(|vote| vote.bar > 1)
                    || self.raised_since(dag, at, at) > 1)
        })
    }

    /// Those who have been removed or demoted by `at`, and whose earlier votes it cannot join.
    pub(super) fn lapsed(&self, dag: &Dag, at: Ix, view: View) -> BTreeSet<MemberId> {
        let curbed = self.assumed.iter().filter_map(|curb| match curb.effect {
            Effect::RemoveMember(member)
            | Effect::SetRole(member, Role::Auditor | Role::Developer) => {
                curb.reaches(dag, at).then_some(member)
            }
            _ => None,
        });
        curbed.filter(|member| self.role(dag, *member, at, view) != Some(Role::Admin)).collect()
    }

    /// Whether a recovery came after `from` or beside it, and did not know of `to`.
    pub(crate) fn recovered_between(&self, dag: &Dag, from: Ix, to: Ix) -> bool {
        let between = |it: &Ix| *it != from && !dag.precedes(*it, from) && !dag.precedes(to, *it);
        self.recoveries.iter().any(between)
    }

    /// Whether `invite` has been revoked by `at`.
    pub(crate) fn is_revoked(&self, dag: &Dag, invite: Ix, at: Ix) -> bool {
        let mut revocations = self.revocations.get(&invite).into_iter().flatten();
        revocations.any(|record| self.in_force(dag, *record, at))
    }

    /// Whether it gives the same answers as an `earlier` roll about every record that both have read.
    pub(crate) fn agrees_with(&self, earlier: &Self) -> bool {
        self.assumed == earlier.assumed
            && self.recoveries == earlier.recoveries
            && earlier.unwitnessed.keys().all(|join| !self.devices.contains_key(join))
    }

    fn curbed(&self, dag: &Dag, is_it: impl Fn(Effect) -> bool, at: Ix, view: View) -> bool {
        let known =
            |(record, passed): &(Ix, Effect)| is_it(*passed) && self.in_force(dag, *record, at);
        let assumed = |curb: &Curb| {
            is_it(curb.effect)
                && match view {
                    View::Past => curb.ballot.passed_before(dag, at),
                    View::All => curb.reaches(dag, at),
                }
        };
        self.passed.iter().any(known) || self.assumed.iter().any(assumed)
    }

    pub(super) fn in_force(&self, dag: &Dag, record: Ix, at: Ix) -> bool {
        self.tally.passed_before(dag, record, at)
    }

    /// Those of `values` that no other replaces.
    fn latest<T: Copy>(&self, dag: &Dag, values: Vec<(Ix, T)>) -> Vec<(Ix, T)> {
        let replaced = |old: Ix| values.iter().rev().any(|(new, _)| self.in_force(dag, old, *new));
        values.iter().copied().filter(|(record, _)| !replaced(*record)).collect()
    }
}
