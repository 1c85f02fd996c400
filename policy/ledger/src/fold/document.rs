//! The automerge document in which concurrent edits to profiles merge.
//!
//! Each replica builds its own from the records; automerge's bytes are never sent or trusted. A
//! key is a place in a profile. Its value is not the rule but says which edit of which record put
//! it, so no two values are equal and a removal is a value like any other.

use std::collections::{BTreeSet, HashMap};

use automerge::transaction::Transactable;
use automerge::{ActorId, Automerge, ChangeHash, PatchLog, ROOT, ReadDoc};
use umbra_rules::Key;

use crate::ProfileId;
use crate::act::Edit;
use crate::authority::Tally;
use crate::dag::{Dag, Ix, NOW};

/// An edit, by its record and its number there.
pub(super) type EditRef = (Ix, usize);

#[derive(Debug)]
pub(super) struct Document {
    doc: Automerge,
    /// For each record, the changes that someone who has that record has seen take effect.
    seen: Vec<BTreeSet<Change>>,
    /// The change that each passed record made.
    changes: HashMap<Ix, Change>,
    /// For each change, by its number, the changes that it was made on.
    bases: Vec<BTreeSet<Change>>,
    /// Records that passed on approvals which did not know of each other.
    split: Vec<Ix>,
}

/// A change, with its number in the order in which this replica made them.
type Change = (usize, ChangeHash);

impl Default for Document {
    fn default() -> Self {
        let doc = Automerge::new().with_actor(ActorId::from([0]));
        let (seen, changes, bases, split) = Default::default();
        Self { doc, seen, changes, bases, split }
    }
}

impl Document {
    /// Starts on the next record, which has seen what its parents had.
    pub(super) fn advance(&mut self, dag: &Dag, tally: &Tally, at: Ix) {
        let seen = self.seen_by(dag, tally, at);
        self.seen.push(seen);
    }

    /// Applies some of the edits of `record` on top of what its author had seen. `at` is the
    /// record being folded: `record` itself, or the approval that made it pass.
    pub(super) fn apply<'a>(
        &mut self,
        dag: &Dag,
        tally: &Tally,
        (record, at): (Ix, Ix),
        profile: ProfileId,
        edits: impl Iterator<Item = (usize, &'a Edit)>,
    ) {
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
        let Some(motion) = tally.0.get(&record) else { return };
        let mut votes = motion.ballot.votes.iter();
        if votes.any(|vote| vote.at != at && !dag.precedes(vote.at, at))
            && !self.split.contains(&record)
        {
            self.split.push(record);
        }
        if let Some(change) = self.changes.get(&record)
            && motion.ballot.passes_on(|vote| vote.at == at || dag.precedes(vote.at, at))
        {
            let mut seen = std::mem::take(&mut self.seen[at]);
            seen.insert(*change);
            self.seen[at] = self.pruned(seen);
        }
    }

    /// The edits that stand at a place, as the author of `at` sees it.
    pub(super) fn read(
        &self,
        dag: &Dag,
        tally: &Tally,
        at: Ix,
        profile: ProfileId,
        key: &Key,
    ) -> Vec<EditRef> {
        let values = match at {
            NOW => self.doc.get_all(ROOT, slot(profile, key)),
            _ => {
                let heads: Vec<_> =
                    self.seen_by(dag, tally, at).iter().map(|(_, hash)| *hash).collect();
                self.doc.get_all_at(ROOT, slot(profile, key), &heads)
            }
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
        let passed = self.split.iter().filter(|record| tally.passed_before(dag, **record, at));
        let newly = passed.filter(|record| {
            let on_one_side = |p: &Ix| {
                tally.0[record].ballot.passes_on(|vote| vote.at == *p || dag.precedes(vote.at, *p))
            };
            !parents.iter().any(on_one_side)
        });
        seen.extend(newly.filter_map(|record| self.changes.get(record)));
        self.pruned(seen)
    }

    /// Drops changes that another was made on. That only keeps the sets small.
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
