//! The automerge document in which concurrent edits to profiles merge.
//!
//! Each replica builds its own document from the records, so automerge's bytes are never sent or
//! trusted. Each key names one rule or setting of one profile. The value is not the rule itself but
//! an [`EditRef`] to the edit that set it. So no two values are equal, and a removal is a value
//! like any other.

use std::collections::{BTreeSet, HashMap};

use automerge::transaction::Transactable;
use automerge::{ActorId, Automerge, ChangeHash, PatchLog, ROOT, ReadDoc};
use umbra_rules::Key;

use crate::ProfileId;
use crate::act::Edit;
use crate::authority::Tally;
use crate::dag::{Dag, Ix, NOW};

/// A reference to an edit: its record, and its position in that record's list.
pub(super) type EditRef = (Ix, usize);

/// The record whose edits are being applied.
#[derive(Clone, Copy)]
pub(super) struct EditSource {
    pub(super) profile: ProfileId,
    pub(super) record: Ix,
    /// The record being folded: `record` itself, or the approval that made it pass.
    pub(super) passed_at: Ix,
}

#[derive(Debug)]
pub(super) struct Document {
    doc: Automerge,
    /// For each record, the latest changes in effect once it and its past have been applied.
    seen: Vec<BTreeSet<Change>>,
    /// The change made by each record that passed on a later approval.
    changes: HashMap<Ix, Change>,
    /// For each change, by its number, the changes that it was made on top of.
    bases: Vec<BTreeSet<Change>>,
    /// Records with approvals that are concurrent with each other.
    concurrently_approved: Vec<Ix>,
}

/// An automerge change, numbered in the order in which this replica made the changes.
type Change = (usize, ChangeHash);

impl Default for Document {
    fn default() -> Self {
        let doc = Automerge::new().with_actor(ActorId::from([0]));
        let (seen, changes, bases, concurrently_approved) = Default::default();
        Self { doc, seen, changes, bases, concurrently_approved }
    }
}

impl Document {
    /// Starts folding the record at `at`, which has seen every change that its parents have.
    pub(super) fn advance(&mut self, dag: &Dag, tally: &Tally, at: Ix) {
        let seen = self.seen_by(dag, tally, at);
        self.seen.push(seen);
    }

    /// Applies `edits`, each with its position in the record, on top of what the author had seen.
    pub(super) fn apply<'a>(
        &mut self,
        dag: &Dag,
        tally: &Tally,
        source: EditSource,
        edits: impl Iterator<Item = (usize, &'a Edit)>,
    ) {
        let EditSource { profile, record, passed_at: at } = source;
        let base =
            if record == at { self.seen[at].clone() } else { self.seen_by(dag, tally, record) };
        let heads: Vec<ChangeHash> = base.iter().map(|(_, hash)| *hash).collect();
        let mut transaction = match self.doc.get_heads() == heads {
            true => self.doc.transaction(),
            false => self.doc.transaction_at(PatchLog::inactive(), &heads).expect("the log is new"),
        };
        for (number, edit) in edits {
            let value = (record as u64) << 32 | number as u64;
            transaction.put(ROOT, slot(profile, &edit.key()), value).expect("the root is a map");
        }
        if let (Some(hash), _) = transaction.commit() {
            let change = (self.bases.len(), hash);
            self.bases.push(base);
            match record == at {
                true => self.seen[at] = BTreeSet::from([change]),
                false => drop(self.changes.insert(record, change)),
            }
        }
    }

    /// Notes that the record being folded, `at`, is a valid approval of `record`.
    pub(super) fn approved(&mut self, dag: &Dag, tally: &Tally, record: Ix, at: Ix) {
        let Some(candidate) = tally.0.get(&record) else { return };
        let mut votes = candidate.ballot.votes.iter();
        if votes.any(|vote| vote.at != at && !dag.precedes(vote.at, at))
            && !self.concurrently_approved.contains(&record)
        {
            self.concurrently_approved.push(record);
        }
        if let Some(change) = self.changes.get(&record)
            && candidate.ballot.passes_on(|vote| vote.at == at || dag.precedes(vote.at, at))
        {
            let mut seen = std::mem::take(&mut self.seen[at]);
            seen.insert(*change);
            self.seen[at] = self.pruned(seen);
        }
    }

    /// The current edits of one key, as the author of `at` saw them. Several are concurrent edits.
    pub(super) fn read(
        &self,
        dag: &Dag,
        tally: &Tally,
        at: Ix,
        profile: ProfileId,
        key: &Key,
    ) -> Vec<EditRef> {
        let values = if at == NOW {
            self.doc.get_all(ROOT, slot(profile, key))
        } else {
            let heads = Vec::from_iter(self.seen_by(dag, tally, at).iter().map(|(_, hash)| *hash));
            self.doc.get_all_at(ROOT, slot(profile, key), &heads)
        };
        let numbers =
            values.expect("the root is a map").into_iter().filter_map(|(v, _)| v.as_u64());
        let mut edits: Vec<EditRef> =
            numbers.map(|n| ((n >> 32) as Ix, n as u32 as usize)).collect();
        // automerge's order of concurrent values differs from replica to replica.
        edits.sort_by_key(|(record, number)| (dag[*record].hash(), *number));
        edits.dedup();
        edits
    }

    fn seen_by(&self, dag: &Dag, tally: &Tally, at: Ix) -> BTreeSet<Change> {
        let parents = dag.parents(at);
        let mut seen: BTreeSet<Change> =
            parents.iter().flat_map(|p| &self.seen[*p]).copied().collect();
        // Such a record can pass at a merge, although no single parent has seen enough approvals.
        let passed = self
            .concurrently_approved
            .iter()
            .filter(|record| tally.passed_before(dag, **record, at));
        let newly = passed.filter(|record| {
            let on_one_side = |p: &Ix| {
                tally.0[record].ballot.passes_on(|vote| vote.at == *p || dag.precedes(vote.at, *p))
            };
            !parents.iter().any(on_one_side)
        });
        seen.extend(newly.filter_map(|record| self.changes.get(record)));
        self.pruned(seen)
    }

    /// Drops each change that another one was made on top of. This only keeps the sets small.
    fn pruned(&self, mut seen: BTreeSet<Change>) -> BTreeSet<Change> {
        for (number, _) in seen.clone() {
            seen.retain(|change| !self.bases[number].contains(change));
        }
        seen
    }
}

fn slot(profile: ProfileId, key: &Key) -> String {
    format!("{profile}/{key}")
}
