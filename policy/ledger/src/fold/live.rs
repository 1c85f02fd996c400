//! Which records the team's state still depends on. A checkpoint keeps those, and drops the rest.

use std::collections::{BTreeMap, BTreeSet};

use umbra_rules::Id;

use super::{CvmEntry, Fold, secret_scope};
use crate::act::{CvmRole, Edit, Power};
use crate::authority::{Membership, Quorum};
use crate::dag::{Dag, Ix};
use crate::{Act, Cvm, CvmId, Effect, Hash, Team, Time};

/// How long a checkpoint keeps a removal, which must beat a value that a concurrent checkpoint keeps.
const REMOVALS_KEPT_FOR: Time = 7 * 86_400_000;

/// The records that are in effect.
#[derive(Default)]
pub(crate) struct Live {
    records: BTreeSet<Ix>,
    /// For the records of which only some edits are in effect, the positions of those.
    edits: BTreeMap<Ix, BTreeSet<usize>>,
}

impl Fold {
    /// The records that make up `team` at `now`, and that a record yet to come could depend on.
    pub(crate) fn live(&self, dag: &Dag, membership: &Membership, team: &Team, now: Time) -> Live {
        let open = team.proposals.iter().filter_map(|proposal| dag.index_of(&proposal.id));
        let open = Vec::from_iter(open);
        let mut live = Live::default();
        live.records.extend(open.iter().copied().chain(self.first_gateways(dag)));
        live.records.extend(membership.supporting_records(dag));
        let is_recent = |ix: &Ix| now < dag[*ix].time().saturating_add(REMOVALS_KEPT_FOR);
        let recent = (0..dag.len()).filter(is_recent);
        let contested = Vec::from_iter(open.iter().copied().chain(recent));
        live.records.extend(self.settings().chain(self.live_secrets(dag, &contested)));
        for (record, number) in self.profiles.live_edits(dag, &self.tally, &contested) {
            live.edits.entry(record).or_default().extend(number);
        }
        live.edits.retain(|record, _| !open.contains(record));
        live.records.extend(live.edits.keys());
        live.records.extend(self.profiles.live_settings());

        let named = live.records.iter().filter_map(|ix| match dag[*ix].act() {
            Act::Launch(_) => Some(CvmId::of(dag[*ix].hash())),
            act => act.cvm(),
        });
        let mut cvms = BTreeSet::from_iter(named);
        cvms.extend(self.live_cvms(dag, team, now));
        for (id, entry) in self.cvms.iter().filter(|(id, _)| cvms.contains(id)) {
            live.records.extend(dag.index_of(&id.record()).into_iter().chain(entry.records()));
        }
        for ix in (0..dag.len()).filter(|ix| dag.effect(*ix).counts()) {
            let is_of_live_lease = || {
                let launch = dag.lease_at(ix).map(|lease| dag[lease.records[0]].hash());
                launch.is_some_and(|launch| cvms.contains(&CvmId::of(launch)))
            };
            let is_live = match dag[ix].act() {
                _ if dag.is_in_charter(ix) || is_of_live_lease() => true,
                Act::AddHost(_) | Act::RemoveHost(_) | Act::Accept(_) => self.has_passed(ix),
                // A newer version may know what it means.
                Act::Opaque => true,
                Act::SetPower(it) if it.power == Power::Terminated => cvms.contains(&it.cvm),
                Act::Approve(_) | Act::Reject(_) => {
                    let proposal = dag[ix].act().proposal().and_then(|it| dag.index_of(it));
                    proposal.is_some_and(|it| live.records.contains(&it))
                }
                Act::Idle(idle) if live.records.contains(&ix) => {
                    live.records.extend(dag.index_of(&idle.enrolment));
                    true
                }
                _ => false,
            };
            live.records.extend(is_live.then_some(ix));
        }
        live
    }

    pub(crate) fn has_passed(&self, record: Ix) -> bool {
        self.tally.0.get(&record).is_some_and(|candidate| candidate.ballot.passed())
    }

    fn settings(&self) -> impl Iterator<Item = Ix> {
        (self.staleness_limit.records())
            .chain(self.idle_stop.records())
            .chain(self.tcb.records())
            .chain(self.pccs.records())
            .chain(self.sandbox.records())
            .chain(self.default_host.records())
            .chain(self.log_budget.records())
            .chain(self.retention.records())
            .chain(self.images.values().flat_map(|it| it.records()))
            .chain(self.quotas.values().flat_map(|it| it.records()))
    }

    /// The secrets that are set, the reseals, and the removals that are personal or of a secret that
    /// a `contested` record names.
    fn live_secrets(&self, dag: &Dag, contested: &[Ix]) -> Vec<Ix> {
        let slot_of = |ix: &Ix| -> Option<(Hash, Id)> {
            let (profile, name) = match dag[*ix].act() {
                Act::SetSecret(set) => (set.binding.profile, &set.binding.name),
                Act::RemoveSecret(remove) => (remove.profile, &remove.name),
                _ => return None,
            };
            Some((secret_scope(profile, self.tally.0.get(ix)?.author.member), name.clone()))
        };
        let contested = BTreeSet::from_iter(contested.iter().filter_map(slot_of));
        let is_orphan = |ix: Ix| match dag[ix].act() {
            Act::SetSecret(set) => {
                set.binding.profile.is_some_and(|profile| self.profiles.is_deleted(&profile))
            }
            _ => false,
        };
        let is_personal =
            |ix: Ix| matches!(dag[ix].act(), Act::RemoveSecret(it) if it.profile.is_none());
        let slots = self.secrets.iter().filter(|(slot, it)| {
            it.holds() || contested.contains(slot) || it.records().any(is_personal)
        });
        let values =
            Vec::from_iter(slots.flat_map(|(_, it)| it.records()).filter(|it| !is_orphan(*it)));
        let reseals = values.iter().filter_map(|ix| self.reseals.get(&dag[*ix].hash())).flatten();
        values.iter().copied().chain(reseals.map(|(record, _)| *record)).collect()
    }

    /// The CVMs that somebody could still start, and those that have taken a restored one's name.
    fn live_cvms(&self, dag: &Dag, team: &Team, now: Time) -> BTreeSet<CvmId> {
        let name_of = |cvm: &Cvm| (cvm.owner, dag.launch(&cvm.id).map(|launch| &launch.name));
        let is_gone = |cvm: &Cvm| {
            let has_owner = team.members.get(&cvm.owner).is_some_and(|it| it.role.is_some());
            let lease = dag.index_of(&cvm.id.record()).and_then(|launch| dag.lease_at(launch));
            match lease {
                // Without a tombstone, a lease could be sent again for as long as it has not expired.
                Some(lease) => lease.has_ended || cvm.deletion_time().is_some_and(|it| it <= now),
                None => cvm.is_deletable(now) || (cvm.power == Power::Terminated && !has_owner),
            }
        };
        let was_terminated = |cvm: &&Cvm| !self.cvms[&cvm.id].terminations.is_empty();
        let restorable = team.cvms.values().filter(|cvm| !is_gone(cvm)).filter(was_terminated);
        let names = BTreeSet::from_iter(restorable.map(name_of));
        let live = team.cvms.values().filter(|cvm| !is_gone(cvm) || names.contains(&name_of(cvm)));
        live.map(|cvm| cvm.id).collect()
    }

    /// The launches of the gateways that no other gateway's launch precedes, in order of arrival.
    pub(crate) fn first_gateways(&self, dag: &Dag) -> Vec<Ix> {
        let is_gateway = |id| dag.launch(id).is_some_and(|it| it.role == CvmRole::Gateway);
        let gateways = self.cvms.iter().filter(|(id, entry)| entry.launched && is_gateway(id));
        let launches =
            BTreeSet::from_iter(gateways.filter_map(|(id, _)| dag.index_of(&id.record())));
        let is_first = |ix: &Ix| !launches.iter().any(|other| dag.precedes(*other, *ix));
        launches.iter().copied().filter(is_first).collect()
    }

    /// Whether the CVM's owner has terminated it.
    pub(crate) fn has_ended(&self, cvm: &CvmId) -> bool {
        self.cvms.get(cvm).is_some_and(|entry| entry.terminations.is_final)
    }

    /// How much of the record at `ix` a checkpoint keeps, if it keeps the record.
    pub(crate) fn effect_in(&self, dag: &Dag, live: &Live, ix: Ix) -> Option<Effect> {
        let before = dag.effect(ix);
        let edits: &[Edit] = dag[ix].act().edits();
        let is_replaced =
            |number: &usize| live.edits.get(&ix).is_some_and(|it| !it.contains(number));
        let replaced = (0..edits.len()).filter(is_replaced).map(|number| number as u32);
        let is_edit = matches!(dag[ix].act(), Act::EditProfile(_));
        let quorum = self.tally.0.get(&ix).map(|candidate| candidate.quorum);
        live.records.contains(&ix).then(|| Effect {
            is_inert: before.is_inert,
            is_late: before.is_late,
            only_narrows: is_edit && quorum == Some(Quorum::OneAdmin),
            narrowing: self.narrowing.get(&ix).cloned().unwrap_or_default(),
            replaced: replaced.chain(before.replaced.iter().copied()).collect(),
        })
    }

    /// The records in effect by which a member has shared a CVM or set a secret of their own.
    pub(crate) fn personal_grants(&self, dag: &Dag) -> BTreeSet<Ix> {
        let shares = self.cvms.values().flat_map(|cvm| cvm.shared.values());
        let held = shares.chain(self.secrets.values()).filter(|register| register.holds());
        let is_personal = |ix: &Ix| match dag[*ix].act() {
            Act::SetSecret(set) => set.binding.profile.is_none(),
            _ => true,
        };
        held.flat_map(|register| register.records()).filter(is_personal).collect()
    }
}

impl CvmEntry {
    fn records(&self) -> impl Iterator<Item = Ix> {
        let nodes = self.nodes.values();
        (self.terminations.records())
            .chain(self.power.records())
            .chain(self.updates.records())
            .chain(self.attendance.records())
            .chain(self.retention.records())
            .chain(self.disk_keys.iter().copied())
            .chain(self.attached.values().chain(self.shared.values()).flat_map(|it| it.records()))
            .chain(self.allowances.values().flat_map(|it| it.records()))
            .chain(nodes.flat_map(|it| it.enrolments.records().chain(it.announcements.records())))
    }
}
