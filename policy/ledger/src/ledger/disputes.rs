//! Starting a dispute with a recovery, and taking a side in one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Ledger;
use crate::dag::Standing;
use crate::{Act, Hash, PublicKey, Record, authority};

impl Ledger {
    /// The parents for a record as of the last moment at which `keys` could have recovered the team.
    pub fn last_recoverable_heads(&self, keys: &BTreeSet<PublicKey>) -> Option<Vec<Hash>> {
        let dag = &self.dag;
        let charter = Vec::from_iter(dag.charter());
        let count = (1..=charter.len())
            .rev()
            .find(|count| authority::settle(dag, &charter[..*count]).may_recover(dag, keys))?;
        Some(dag.parents_before(charter.get(count).copied().unwrap_or(dag.len())))
    }

    /// Every record, ordered so that a replica which receives them in this order keeps the `chosen`
    /// side of a dispute.
    pub fn records_favouring(&self, chosen: &BTreeSet<Hash>) -> Vec<Arc<Record>> {
        let upheld = chosen.iter().filter_map(|it| match self.dag.act(it)? {
            Act::Recover(recover) => Some(&recover.uphold),
            _ => None,
        });
        let upheld: BTreeSet<Hash> = upheld.flatten().copied().collect();
        // A side's records, their approvals, and their causal past.
        let past = |side: &BTreeSet<Hash>| {
            let signatures = self.records().filter(|record| match record.act() {
                Act::Approve(approve) if side.contains(&approve.proposal) => true,
                _ => side.contains(&record.hash()),
            });
            self.dag.past_of(signatures.filter_map(|it| self.dag.index_of(&it.hash())))
        };
        let before_upheld = past(&upheld);
        let before_chosen = past(chosen);
        let mut records = self.stored_form();
        records.sort_by_key(|record| {
            let ix = self.dag.index_of(&record.hash())?;
            let is_fixed = matches!(self.dag.standing(ix), Standing::Base | Standing::Kept(_));
            (!is_fixed).then_some((!before_upheld[ix], !before_chosen[ix]))
        });
        records
    }
}
