//! Making a checkpoint, and checking another admin's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Ledger;
use crate::act::{Checkpoint, Power};
use crate::authority::View;
use crate::dag::{Ix, Standing};
use crate::{
    Act, CLOCK_SKEW, Checkpoints, Cvm, Effect, Hash, LedgerError, PublicKey, Record, Team, Time,
};

/// A checkpoint is due after this many records or bytes, and no sooner than after a quarter of what
/// the last one kept. So checkpoints cost a constant amount for each record.
const DUE_RECORDS: usize = 64;
const DUE_BYTES: usize = 1 << 20;
/// How many open checkpoints a new record names as parents.
const MAX_OPEN: usize = 8;
/// A bot signs on many machines, so a record of its own may still arrive after a later one.
const BOT_DELAY: Time = 3_600_000;

impl Ledger {
    /// The checkpoint to sign on top of `parents` at `now`.
    fn checkpoint_at(&self, parents: &[Hash], now: Time) -> Option<(Self, Checkpoint)> {
        let past = self.at(parents)?;
        let Self { dag, membership, fold, .. } = &past;
        let team = past.team.as_ref()?;
        let live = fold.live(dag, membership, team, now);
        let is_bot = |key: &PublicKey| {
            let device = team.devices.iter().find(|device| device.key == *key);
            device.and_then(|it| team.members.get(&it.member)).is_some_and(|member| member.bot)
        };
        // A record that is not covered must be kept, or it could be replayed as a late one.
        let can_be_covered = |ix: Ix| {
            let delay = if is_bot(&dag[ix].author()) { BOT_DELAY } else { 0 };
            dag[ix].time().saturating_add(delay) <= now || dag.is_covered(&dag[ix])
        };
        let effects = Vec::from_iter((0..dag.len()).map(|ix| fold.effect_in(dag, &live, ix)));
        let enrolled = (0..dag.len())
            .filter(|ix| effects[*ix].is_some() && matches!(dag[*ix].act(), Act::Enrol(_)));
        let devices = team.devices.iter().map(|device| device.key);
        let keys = BTreeSet::from_iter(enrolled.map(|ix| dag[ix].author()).chain(devices));
        let can_be_replayed =
            |ix: Ix| dag.lease_at(ix).is_none() && keys.contains(&dag[ix].author());

        let earlier = dag.bases().filter_map(|base| match dag[base].act() {
            Act::Checkpoint(earlier) => Some(earlier.covered.clone()),
            _ => None,
        });
        let newly = (0..dag.len()).filter(|ix| can_be_replayed(*ix) && can_be_covered(*ix));
        let mut covered = BTreeMap::<PublicKey, Time>::new();
        for (key, time) in
            earlier.flatten().chain(newly.map(|ix| (dag[ix].author(), dag[ix].time())))
        {
            if keys.contains(&key) {
                let latest = covered.entry(key).or_default();
                *latest = time.max(*latest);
            }
        }
        let kept = dag.list_kept(|ix| {
            let stays = dag.is_in_charter(ix) || (can_be_replayed(ix) && !can_be_covered(ix));
            effects[ix].clone().or(stays.then_some(Effect::OBSOLETE))
        });
        Some((past, Checkpoint { kept, covered }))
    }

    /// The body of a checkpoint on top of `parents`, once it is shown to leave the team as it is.
    pub(super) fn make_checkpoint(
        &self,
        parents: &[Hash],
        now: Time,
        sign: impl FnOnce(&Act) -> Result<Record, LedgerError>,
    ) -> Result<Arc<Record>, LedgerError> {
        let (past, checkpoint) = self.checkpoint_at(parents, now).ok_or(LedgerError::Checkpoint)?;
        let record = Arc::new(sign(&checkpoint.into())?);
        let records = Vec::from_iter(past.records().cloned());
        let pruned = past.assemble(past.dag.emptied(), std::slice::from_ref(&record), &records)?.0;
        let is_same = past.team.zip(pruned.team).is_some_and(|(old, new)| is_same(&old, &new, now));
        is_same.then_some(record).ok_or(LedgerError::Checkpoint)
    }

    /// Whether `checkpoint` is exactly the one that this replica would have made in its place.
    pub fn would_make(&self, checkpoint: &Hash, now: Time) -> bool {
        self.get(checkpoint).is_some_and(|record| {
            let own = self.checkpoint_at(record.parents(), record.time());
            record.time() <= now.saturating_add(CLOCK_SKEW)
                && own.is_some_and(|(_, own)| *record.act() == own.into())
        })
    }

    /// The checkpoints that admins have proposed on top of the bases, newest first.
    pub(super) fn open_checkpoints(&self) -> Vec<Ix> {
        let open = self.team.iter().flat_map(|team| &team.checkpoints.open);
        open.filter_map(|proposal| self.dag.index_of(&proposal.id)).collect()
    }

    /// Moves the open checkpoints out of the team's proposals, and says whether another is due.
    pub(super) fn describe_checkpoints(&self, team: &mut Team) {
        let dag = &self.dag;
        let is_checkpoint = |id: &Hash| matches!(dag.act(id), Some(Act::Checkpoint(_)));
        let mut open = Vec::from_iter(team.proposals.extract_if(.., |it| is_checkpoint(&it.id)));
        let is_current =
            |id: &Hash| dag.index_of(id).is_some_and(|it| *dag.standing(it) == Standing::Current);
        open.retain(|it| is_current(&it.id) && it.approvals.contains(&it.author));
        open.reverse();
        open.truncate(MAX_OPEN);
        let mut kept = (0, 0);
        let mut since = (0, 0);
        for ix in (0..dag.len()).filter(|ix| dag.lease_at(*ix).is_none_or(|it| it.is_pinned)) {
            let (records, bytes) = match dag.standing(ix) {
                Standing::Kept(_) | Standing::Base => &mut kept,
                _ => &mut since,
            };
            *records += 1;
            *bytes += dag[ix].raw().size();
        }
        let void = dag.bases().find(|base| !self.has_passed(*base));
        // Other replicas may have made a base of a checkpoint that is void here.
        let has_rival = self.checkpoints.iter().any(|ix| {
            let is_by_admin = self.membership.admin_author(dag, *ix, View::Past).is_some();
            let is_open = open.iter().any(|it| it.id == dag[*ix].hash());
            *dag.standing(*ix) == Standing::Current && is_by_admin && !is_open
        });
        team.checkpoints = Checkpoints {
            time: dag.bases().map(|base| dag[base].time()).max(),
            void: void.map(|base| dag[base].hash()),
            records_since: since.0,
            is_due: since.0 >= DUE_RECORDS.max(kept.0 / 4)
                || since.1 >= DUE_BYTES.max(kept.1 / 4)
                || void.is_some()
                || (has_rival && open.is_empty()),
            open,
        };
    }
}

/// Whether two teams differ in nothing but their heads, and the CVMs that are gone at `now`.
fn is_same(old: &Team, new: &Team, now: Time) -> bool {
    let may_be_dropped = |cvm: &Cvm| cvm.is_deletable(now) || cvm.power == Power::Terminated;
    let mut expected = Team {
        heads: new.heads.clone(),
        last_ended: new.last_ended,
        parents: new.parents.clone(),
        checkpoints: new.checkpoints.clone(),
        unratified: new.unratified.clone(),
        ..old.clone()
    };
    expected.cvms.retain(|id, cvm| new.cvms.contains_key(id) || !may_be_dropped(cvm));
    for (cvm, kept) in expected.cvms.values_mut().zip(new.cvms.values()) {
        // An expired CVM may have had the name, or a place in the quota.
        cvm.name.clone_from(&kept.name);
        cvm.suspended &= kept.suspended;
    }
    expected == *new
}
