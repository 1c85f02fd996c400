//! Taking a checkpoint as the ledger's base, and dropping what it does not keep.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Ledger;
use crate::authority;
use crate::dag::{Dag, Ix, Standing};
use crate::fold::Fold;
use crate::{Act, Hash, LedgerError, PublicKey, Record};

/// The checkpoints that a batch offers as bases: those before the team's first record.
pub(super) fn offered_bases(records: &[Arc<Record>]) -> &[Arc<Record>] {
    let count = records.iter().take_while(|it| matches!(it.act(), Act::Checkpoint(_))).count();
    match records.get(count).map(|record| record.act()) {
        Some(Act::CreateTeam(_)) => &records[..count],
        _ => &[],
    }
}

impl Ledger {
    pub(super) fn bases(&self) -> Vec<Arc<Record>> {
        self.dag.bases().map(|base| self.dag[base].clone()).collect()
    }

    pub(super) fn has_passed(&self, record: Ix) -> bool {
        self.fold.has_passed(record)
    }

    /// Whether `checkpoint` is a base already, or is behind one that holds.
    pub(super) fn is_outdated(&self, checkpoint: &Record) -> bool {
        self.dag.bases().any(|base| {
            self.dag[base].hash() == checkpoint.hash()
                || (self.has_passed(base) && self.dag[base].supersedes(checkpoint))
        })
    }

    /// A ledger like this one, with `dag` extended by `bases` and `records`. Also returns the records
    /// that did not fit.
    pub(super) fn assemble(
        &self,
        mut dag: Dag,
        bases: &[Arc<Record>],
        records: &[Arc<Record>],
    ) -> Result<(Self, Vec<(Hash, LedgerError)>), LedgerError> {
        dag.graft(bases, &HashMap::from_iter(records.iter().map(|it| (it.hash(), it.clone()))))?;
        let refused = dag.insert_all(records);
        Ok((self.with_dag(dag), refused))
    }

    /// Rebuilds the ledger from `bases`, its own records and `new` ones, without applying the result.
    pub(super) fn rebuilt(
        &self,
        bases: &[Arc<Record>],
        new: &[Arc<Record>],
    ) -> Result<(Self, Result<(), LedgerError>), LedgerError> {
        let records = Vec::from_iter(self.records().chain(new).cloned());
        let (ledger, refused) = self.assemble(self.dag.emptied(), bases, &records)?;
        let fault = refused.into_iter().find(|(record, _)| self.get(record).is_none());
        Ok((ledger, fault.map_or(Ok(()), |(_, error)| Err(error))))
    }

    /// Makes bases of the checkpoints that have passed here.
    pub(super) fn adopt_passed(&mut self) {
        while let Some(position) = self
            .checkpoints
            .iter()
            .rposition(|ix| *self.dag.standing(*ix) == Standing::Current && self.has_passed(*ix))
        {
            let checkpoint = self.dag[self.checkpoints.remove(position)].clone();
            // One that lists records which are not here, or revives one, is never a base.
            let _ = self.adopt(&[checkpoint], &[]);
        }
    }

    /// Starts from the `offered` checkpoints, with the help of `new` records. If they do not hold,
    /// nothing changes.
    pub(super) fn adopt(
        &mut self,
        offered: &[Arc<Record>],
        new: &[Arc<Record>],
    ) -> Result<(), LedgerError> {
        let own = self.dag.bases().filter(|base| self.has_passed(*base));
        let all = Vec::from_iter(own.map(|base| self.dag[base].clone()).chain(offered.to_vec()));
        let mut bases = all.clone();
        bases.retain(|base| !all.iter().any(|other| other.supersedes(base)));
        bases.sort_by_key(|base| base.hash());
        let (next, outcome) = self.rebuilt(&bases, new)?;

        // The checkpoint gives the order of the records that it keeps, so its signers could reorder
        // them to their advantage. It must also hold with the order that this replica knows.
        let extended = match self.dag.len() == 0 || new.is_empty() {
            true => None,
            false => {
                let own = self.dag.without(&Vec::from_iter(offered.iter().map(|it| it.hash())));
                let records = Vec::from_iter(self.records().chain(new).cloned());
                Some(self.assemble(own, offered, &records)?.0)
            }
        };
        let known = extended.as_ref().unwrap_or(self);
        let revives = self.dag.len() > 0 && self.revives(&next, known);
        for checkpoint in offered.iter().map(|it| it.hash()) {
            let is_chosen = self.chosen == Some(checkpoint);
            let is_excused = |it: &Record| {
                self.unsent.contains(&it.hash()) || (is_chosen && self.get(&it.hash()).is_some())
            };
            let holds = next.holds(&checkpoint, is_excused)
                && extended.as_ref().is_none_or(|it| it.holds(&checkpoint, is_excused));
            if !holds || (revives && !is_chosen) {
                return Err(LedgerError::VoidCheckpoint(checkpoint));
            }
        }
        self.replace_with(next);
        outcome
    }

    /// Whether `checkpoint` passes, or would but for the concurrent records that are excused.
    fn holds(&self, checkpoint: &Hash, is_excused: impl Fn(&Record) -> bool) -> bool {
        let dag = &self.dag;
        let Some(at) = dag.index_of(checkpoint) else { return false };
        self.has_passed(at) || {
            let counts = |ix: &Ix| dag.precedes(*ix, at) || !is_excused(&dag[*ix]);
            let membership = authority::settle(dag, &Vec::from_iter(dag.charter().filter(counts)));
            let mut fold = Fold::redacted();
            fold.catch_up(dag, &membership);
            fold.has_passed(at)
        }
    }

    /// Whether `next` has a share or a personal secret that its owner has withdrawn, according to
    /// `known`. Not even the threshold may bring one back.
    fn revives(&self, next: &Self, known: &Self) -> bool {
        let grants = known.fold.personal_grants(&known.dag);
        let grants = HashSet::<Hash>::from_iter(grants.into_iter().map(|it| known.dag[it].hash()));
        let is_trusted = self.dag.bases().all(|base| self.has_passed(base));
        next.fold.personal_grants(&next.dag).into_iter().map(|ix| &next.dag[ix]).any(|grant| {
            match self.get(&grant.hash()) {
                Some(_) => !grants.contains(&grant.hash()),
                None => is_trusted && self.dag.is_covered(grant) && self.dag.is_late(grant),
            }
        })
    }

    /// Whether a device with `key` may sign a checkpoint on top of the bases. After a void one, that
    /// takes the author of the revocation, or a person's choice: the base may be a former admin's
    /// forgery.
    pub fn may_build_on_bases(&self, key: &PublicKey) -> bool {
        self.bases().iter().all(|base| {
            self.chosen == Some(base.hash()) || self.holds(&base.hash(), |it| it.author() == *key)
        })
    }

    /// Accepts `checkpoint` although records that this replica has would void it.
    pub fn choose_checkpoint(&mut self, checkpoint: Hash) {
        self.chosen = Some(checkpoint);
    }
}
