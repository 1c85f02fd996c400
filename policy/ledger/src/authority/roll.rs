//! The members, their devices and the threshold, as seen from any place in the DAG.

use std::collections::{BTreeMap, HashMap};

use umbra_rules::Name;

use super::{Ballot, Curb, Effect, Tally};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, MemberId, PublicKey};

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
}

#[derive(Debug, Clone)]
pub(crate) struct Seat {
    pub(crate) name: Name,
    pub(crate) bot: bool,
    /// The member's first record, and the role that it gave.
    pub(super) first: (Ix, Role),
    /// The records that have changed the role since.
    pub(super) roles: Vec<(Ix, Role)>,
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
        if !granted || self.curbed(dag, Effect::RemoveDevice(device), (at, member), view) {
            return None;
        }
        Some(Signer { member, role: self.role(dag, member, at, view)?, device })
    }

    /// The role of `member` at `at`, or `None` if they are not a member there.
    pub(crate) fn role(&self, dag: &Dag, member: MemberId, at: Ix, view: View) -> Option<Role> {
        let seat = self.seats.get(&member).filter(|seat| dag.precedes(seat.first.0, at))?;
        if self.curbed(dag, Effect::RemoveMember(member), (at, member), view) {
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
                && curb.reaches(dag, at, member)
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

    /// Whether several admins made `member` an admin, without knowledge of `at`.
    pub(super) fn promoted_unaware_of(&self, dag: &Dag, member: MemberId, at: Ix) -> bool {
        self.assumed.iter().any(|Curb { ballot, effect, .. }| {
            *effect == Effect::SetRole(member, Role::Admin)
                && ballot.votes.iter().all(|vote| vote.bar > 1)
                && !ballot.passed_before(dag, at)
                && ballot.passed_unaware_of(dag, at)
        })
    }

    /// Whether a record that is new to this replica could spare a signature from some curb.
    pub(crate) fn could_vouch(&self, dag: &Dag, at: Ix) -> bool {
        self.assumed
            .iter()
            .any(|curb| self.is_weak(dag, curb) && !curb.ballot.passed_before(dag, at))
    }

    /// Whether the two give the same answers about every record that both have read.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.assumed == other.assumed && self.recoveries == other.recoveries
    }

    /// Whether the device is held up only because its ticket was redeemed twice.
    pub(crate) fn is_waiting(&self, dag: &Dag, device: Ix) -> bool {
        let Act::Join(join) = dag[device].act() else { return false };
        let uses = dag.place(&join.invite).and_then(|invite| self.uses.get(&invite));
        uses.is_some_and(|uses| {
            uses.len() > 1 && !uses.iter().any(|each| self.stands(dag, *each, uses))
        })
    }

    /// The curbs among the records that have passed.
    pub(super) fn curbs(&self, dag: &Dag) -> Vec<Curb> {
        let roles = self.seats.iter().flat_map(|(member, seat)| {
            seat.roles.iter().map(|(record, role)| (*record, Effect::SetRole(*member, *role)))
        });
        let signed = self.passed.iter().copied().chain(roles).filter_map(|(record, effect)| {
            Some((self.tally.0.get(&record)?.ballot.clone(), effect))
        });
        let rivals = self.uses.values().flat_map(|uses| {
            let waiting = uses.iter().filter(|each| !self.stands(dag, **each, uses));
            waiting.filter_map(|each| {
                let rival =
                    uses.iter().filter(|other| *other != each).min_by_key(|o| dag[**o].hash())?;
                Some((
                    Ballot::sole(*rival, self.devices.get(rival)?.member),
                    Effect::RemoveDevice(*each),
                ))
            })
        });
        let curbs = signed.chain(rivals).map(|(ballot, effect)| {
            let curb = Curb { ballot, effect, vouchers: Vec::new() };
            Curb { vouchers: self.vouchers(dag, &curb), ..curb }
        });
        curbs.collect()
    }

    /// Whether this use of a ticket counts in spite of its other `uses`.
    fn stands(&self, dag: &Dag, join: Ix, uses: &[Ix]) -> bool {
        let promoted = |join: &Ix| {
            let roles = self.seats.get(&dag[*join].hash()).map_or(&[][..], |seat| &seat.roles);
            roles.iter().any(|(_, role)| *role == Role::Admin)
        };
        match uses.iter().any(promoted) {
            true => promoted(&join),
            false => uses.iter().all(|each| self.chosen.contains(each) == (*each == join)),
        }
    }

    /// Whether a removal was signed by fewer members than a threshold that the team has had.
    fn is_weak(&self, dag: &Dag, curb: &Curb) -> bool {
        let signers = curb.ballot.members().len();
        let outnumbers =
            |(_, effect): &(Ix, Effect)| matches!(effect, Effect::Threshold(k) if *k > signers);
        let by_threshold = self.tally.0.get(&curb.ballot.record).is_some_and(|motion| {
            motion.need == super::Need::Threshold
                || matches!(dag[motion.ballot.record].act(), Act::Recover(_))
        });
        matches!(curb.effect, Effect::RemoveMember(_) | Effect::RemoveDevice(_))
            && (!by_threshold || matches!(dag[curb.ballot.record].act(), Act::Join(_)))
            && self.passed.iter().any(outnumbers)
    }

    fn vouchers(&self, dag: &Dag, curb: &Curb) -> Vec<(Ix, MemberId)> {
        let mut vouchers: Vec<(Ix, MemberId)> = Vec::new();
        let signers = curb.ballot.members();
        for at in (0..dag.len()).rev().filter(|_| self.is_weak(dag, curb)) {
            if !curb.ballot.passed_before(dag, at)
                && curb.ballot.passed_unaware_of(dag, at)
                && let Some(by) = self.signer(dag, &dag[at].author(), at, View::All)
                && by.role == Role::Admin
                && !signers.contains(&by.member)
                && !vouchers
                    .iter()
                    .any(|(later, member)| *member == by.member && dag.precedes(at, *later))
            {
                vouchers.push((at, by.member));
            }
        }
        vouchers
    }

    fn curbed(&self, dag: &Dag, effect: Effect, (at, member): (Ix, MemberId), view: View) -> bool {
        let known =
            |(record, passed): &(Ix, Effect)| *passed == effect && self.in_force(dag, *record, at);
        let assumed = |curb: &Curb| {
            curb.effect == effect
                && match view {
                    View::Past => curb.ballot.passed_before(dag, at),
                    View::All => curb.reaches(dag, at, member),
                }
        };
        self.passed.iter().any(known) || self.assumed.iter().any(assumed)
    }

    fn in_force(&self, dag: &Dag, record: Ix, at: Ix) -> bool {
        self.tally.passed_before(dag, record, at)
    }

    /// Those of `values` that no other replaces.
    fn latest<T: Copy>(&self, dag: &Dag, values: Vec<(Ix, T)>) -> Vec<(Ix, T)> {
        let replaced = |old: Ix| values.iter().rev().any(|(new, _)| self.in_force(dag, old, *new));
        values.iter().copied().filter(|(record, _)| !replaced(*record)).collect()
    }
}
