//! One replica of a team's records, and the team state computed from them.

mod bases;
mod checkpoints;
mod disputes;
mod excerpt;
mod history;
mod leases;
mod redacted;
mod signing;
mod usage;

use std::collections::HashSet;
use std::sync::Arc;

pub use excerpt::Excerpt;
pub use leases::{Sweep, Tombstone, Tombstones};
pub use redacted::RedactedLedger;
use serde::{Deserialize, Serialize};
pub use usage::{MAX_REDACTED, Usage};

use crate::act::Flag;
use crate::audit::Entry;
use crate::authority::{self, Membership};
use crate::dag::{Dag, Ix, Obsolete, Standing};
use crate::fold::Fold;
use crate::{Act, CvmId, Hash, LedgerError, Record, RecordError, Summary, Team, TeamId, Time};

/// Whether a record has taken effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordStatus {
    /// The record has the signatures that it needs.
    Passed,
    /// The record is a proposal that needs more approvals.
    Proposed,
    /// The record has no effect, and is not open to approvals.
    Void,
}

/// A replica: one copy of a team's records, with the team state kept up to date.
#[derive(Debug)]
pub struct Ledger {
    dag: Dag,
    membership: Membership,
    fold: Fold,
    team: Option<Arc<Team>>,
    is_redacted: bool,
    /// The checkpoints that are not bases, and have not been tried as one.
    checkpoints: Vec<Ix>,
    /// A checkpoint that a person has accepted. See [`Self::choose_checkpoint`].
    chosen: Option<Hash>,
    /// The records that no node has yet.
    unsent: HashSet<Hash>,
    tombstones: Tombstones,
    /// The time of the last [`Self::sweep`].
    now: Time,
    is_archiving: bool,
    retired: Vec<Entry>,
    revision: u64,
}

impl Ledger {
    /// An empty replica of the team.
    pub fn new(team: TeamId) -> Self {
        Self {
            dag: Dag::new(team),
            membership: Membership::default(),
            fold: Fold::default(),
            team: None,
            is_redacted: false,
            checkpoints: Vec::new(),
            chosen: None,
            unsent: HashSet::new(),
            tombstones: Tombstones::default(),
            now: 0,
            is_archiving: false,
            retired: Vec::new(),
            revision: 0,
        }
    }

    /// Like [`Self::new`], with the tombstones that the replica has stored.
    pub fn with_tombstones(team: TeamId, tombstones: Tombstones) -> Self {
        Self { tombstones, ..Self::new(team) }
    }

    /// The team's state, or `None` while the replica is empty.
    pub fn team(&self) -> Option<&Arc<Team>> {
        self.team.as_ref()
    }

    /// Says which records no node has yet. They are not dropped, and do not void a peer's base.
    pub fn set_unsent(&mut self, records: HashSet<Hash>) {
        self.unsent = records;
    }

    /// From now on, collects the entries for [`Self::take_retired`].
    pub fn start_archiving(&mut self) {
        self.is_archiving = true;
    }

    /// A number that changes whenever records have been dropped or reordered, and not only added.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Every record, in an order from which [`Self::restore`] makes the same ledger.
    pub fn stored_form(&self) -> Vec<Arc<Record>> {
        let is_base = |ix: &Ix| *self.dag.standing(*ix) == Standing::Base;
        let others = (0..self.dag.len()).filter(|ix| !is_base(ix));
        self.dag.bases().chain(others).map(|ix| self.dag[ix].clone()).collect()
    }

    /// Fills an empty ledger with what it has stored. Its bases stay, even one that has become void.
    pub fn restore(&mut self, records: Vec<Arc<Record>>) -> Result<(), LedgerError> {
        let bases = bases::offered_bases(&records);
        if bases.is_empty() {
            return self.extend(records);
        }
        let (restored, outcome) = self.rebuilt(bases, &records)?;
        *self = restored;
        self.adopt_passed();
        outcome
    }

    /// Adds records, which must come parents first, and updates the team. On an error, the records
    /// before the bad one stay. A batch from [`Self::beyond`] that offers a base must come whole.
    pub fn extend(
        &mut self,
        records: impl IntoIterator<Item = Arc<Record>>,
    ) -> Result<(), LedgerError> {
        let mut records = Vec::from_iter(records);
        let whole = records.iter().take_while(|it| self.is_redacted || it.has_body()).count();
        let lacks_body = whole < records.len();
        records.truncate(whole);
        records.extend(self.terminations_of(records.iter().map(|record| record.hash())));
        let mut offered = bases::offered_bases(&records).to_vec();
        offered.retain(|checkpoint| !self.is_outdated(checkpoint));
        let outcome = if !offered.is_empty() {
            self.adopt(&offered, &records)
        } else if records.iter().any(|it| self.get(&it.hash()).is_none() && self.dag.is_awaited(it))
        {
            let (rebuilt, outcome) = self.rebuilt(&self.bases(), &records)?;
            self.replace_with(rebuilt);
            outcome
        } else {
            // The rest may be late for a checkpoint that the first part has made pass.
            let revision = self.revision;
            let outcome = self.append(&records);
            if outcome.is_err() && self.revision != revision {
                self.append(&records)
            } else {
                outcome
            }
        };
        self.adopt_passed();
        outcome.and(if lacks_body { Err(RecordError::Body.into()) } else { Ok(()) })
    }

    fn append(&mut self, records: &[Arc<Record>]) -> Result<(), LedgerError> {
        let first = self.dag.len();
        let mut obsolete = Obsolete::new();
        let outcome = records.iter().try_for_each(|it| self.dag.insert(it.clone(), &mut obsolete));
        if self.dag.len() > first {
            self.refold(first);
            self.adopt_passed();
        }
        outcome
    }

    /// A ledger with this one's settings, and the records of `dag`.
    fn with_dag(&self, dag: Dag) -> Self {
        let mut ledger = Self {
            dag,
            fold: self.empty_fold(),
            is_redacted: self.is_redacted,
            chosen: self.chosen,
            unsent: self.unsent.clone(),
            tombstones: self.tombstones.clone(),
            now: self.now,
            revision: self.revision,
            ..Self::new(self.dag.team())
        };
        ledger.refold(0);
        Self { is_archiving: self.is_archiving, ..ledger }
    }

    /// Becomes `next`, and retires the records that it lacks or whose lease has ended in it.
    fn replace_with(&mut self, mut next: Self) {
        let has_ended = |it: &Self, ix: Ix| it.dag.lease_at(ix).is_some_and(|it| it.has_ended);
        let is_dropped = |ix: &Ix| next.get(&self.dag[*ix].hash()).is_none();
        let dropped = (0..self.dag.len()).filter(|ix| is_dropped(ix) && !has_ended(self, *ix));
        let was_retired = |record: &Record| {
            self.dag.index_of(&record.hash()).is_some_and(|ix| has_ended(self, ix))
        };
        let ended = (0..next.dag.len()).filter(|ix| has_ended(&next, *ix));
        let ended = ended.filter(|ix| !was_retired(&next.dag[*ix]));
        let retired = [self.retire(&Vec::from_iter(dropped)), next.retire(&Vec::from_iter(ended))];
        next.retired = std::mem::take(&mut self.retired);
        next.retired.extend(retired.into_iter().flatten());
        next.revision += 1;
        *self = next;
    }

    fn empty_fold(&self) -> Fold {
        if self.is_redacted { Fold::redacted() } else { Fold::default() }
    }

    /// Updates the membership and the team for the new records, from index `first` on.
    fn refold(&mut self, first: Ix) {
        let dag = &self.dag;
        let matters = |ix| dag.is_in_charter(ix) || self.membership.ratifies(dag, ix);
        if (first..dag.len()).any(matters) {
            let membership = authority::settle(dag, &Vec::from_iter(dag.charter()));
            if !membership.agrees_with(&self.membership) {
                self.fold = self.empty_fold();
            }
            self.membership = membership;
        }
        self.fold.catch_up(dag, &self.membership);
        let is_checkpoint = |ix: &Ix| matches!(dag[*ix].act(), Act::Checkpoint(_));
        self.checkpoints.extend((first..dag.len()).filter(is_checkpoint));
        self.publish(first);
    }

    fn publish(&mut self, first: Ix) {
        let ended = self.mark_ended(first);
        self.team = self.fold.team(&self.dag, &self.membership).map(|mut team| {
            self.describe_checkpoints(&mut team);
            team.last_ended = self.lease_terminations().pop();
            let open = team.checkpoints.open.iter().filter_map(|it| self.dag.index_of(&it.id));
            team.parents = self.dag.charter_parents_for(&Vec::from_iter(open), |_| false);
            Arc::new(team)
        });
        self.retired.extend(self.retire(&ended));
    }

    /// Whether a record has taken effect. An approval has the status of its proposal.
    pub fn status(&self, record: &Hash) -> RecordStatus {
        // A member can sign a long chain of approvals of approvals, so this must not recurse.
        let mut record = record;
        while let Some(Act::Approve(approve)) = self.dag.act(record) {
            record = &approve.proposal;
        }
        let Some(at) = self.dag.index_of(record) else { return RecordStatus::Void };
        let mut open =
            self.team.iter().flat_map(|it| it.proposals.iter().chain(&it.checkpoints.open));
        let open = open.any(|open| open.id == *record);
        let candidate = self.membership.tally.0.get(&at).or_else(|| self.fold.tally.0.get(&at));
        let passed = match self.dag[at].act() {
            // It has had its effect before a base, and is here only for its place in the graph.
            _ if self.dag.effect(at).is_inert => true,
            Act::CreateTeam(_) | Act::Reject(_) => true,
            act if act.has(Flag::ByNode) => true,
            Act::Join(_) => self.membership.devices.contains_key(&at),
            Act::Login(_) => self.membership.logins.values().flatten().any(|login| *login == at),
            _ => candidate.is_some_and(|candidate| candidate.ballot.passed()),
        };
        match (open, passed) {
            (true, _) => RecordStatus::Proposed,
            (_, true) => RecordStatus::Passed,
            _ => RecordStatus::Void,
        }
    }

    /// Whether the record's author had not seen the base, so that their signature widens nothing.
    pub fn is_late(&self, record: &Hash) -> bool {
        self.dag.index_of(record).is_some_and(|ix| self.dag.effect(ix).is_late)
    }

    /// The record with this hash.
    pub fn get(&self, hash: &Hash) -> Option<&Arc<Record>> {
        self.dag.index_of(hash).map(|ix| &self.dag[ix])
    }

    /// Every record, in the order of arrival, which puts parents first.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Arc<Record>> + DoubleEndedIterator {
        self.dag.records()
    }

    /// A summary from which a peer works out which records this replica lacks.
    pub fn summary(&self) -> Summary {
        self.dag.summary()
    }

    /// The records that a peer lacks if it has `held` and their past, parents first. They start with
    /// this ledger's bases if the peer lacks one, and end with the terminations of its leases.
    pub fn beyond(&self, held: &[Hash]) -> Vec<Arc<Record>> {
        let mut records = self.dag.beyond(held, |ix| self.unsent.contains(&self.dag[ix].hash()));
        let ended = self.terminations_of(held.iter().copied());
        records.extend(ended.into_iter().filter(|it| !held.contains(&it.hash())));
        records
    }

    /// The records that are neither among `heads` nor in their past, apart from ended leases.
    pub fn after(&self, heads: &[Hash]) -> Vec<&Arc<Record>> {
        let dag = &self.dag;
        let is_in_past = dag.past_of(heads.iter().filter_map(|head| dag.index_of(head)));
        let is_over = |ix: Ix| dag.lease_at(ix).is_some_and(|lease| lease.is_over());
        (0..dag.len()).filter(|ix| !is_in_past[*ix] && !is_over(*ix)).map(|ix| &dag[ix]).collect()
    }

    /// Whether the peer that has `held` starts from a checkpoint while this ledger does not. It has
    /// then dropped most of what it seems to lack.
    pub fn lacks_base_of(&self, held: &[Hash]) -> bool {
        self.dag.lacks_base_of(held)
    }

    /// The launch of the team's first gateway. That goes by the order of arrival, because dates can be
    /// forged. A base hides that order, so there is then none if two could have been first.
    pub fn first_gateway(&self) -> Option<CvmId> {
        match self.fold.first_gateways(&self.dag)[..] {
            [first] => Some(CvmId::of(self.dag[first].hash())),
            [first, ..] if self.bases().is_empty() => Some(CvmId::of(self.dag[first].hash())),
            _ => None,
        }
    }

    /// Whether the record affects who may sign.
    pub fn is_in_charter(&self, record: &Record) -> bool {
        self.dag.index_of(&record.hash()).is_some_and(|ix| self.dag.is_in_charter(ix))
    }
}
