//! Looking back: the ledger as it was, and what it has dropped.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::Ledger;
use crate::audit::{Entry, RetiredRecord};
use crate::dag::{Ix, Standing};
use crate::{Act, CvmId, Hash, LedgerError, Record, Team};

impl Ledger {
    /// The ledger of `heads` and their past. Behind a base it has only what the base keeps, which is
    /// all of the charter.
    pub(super) fn at(&self, heads: &[Hash]) -> Option<Self> {
        let heads: Option<Vec<Ix>> = heads.iter().map(|head| self.dag.index_of(head)).collect();
        let is_in_past = self.dag.past_of(heads?);
        let blank = Self { is_redacted: self.is_redacted, ..Self::new(self.dag.team()) };
        Some(blank.with_dag(self.dag.filtered(|ix| is_in_past[ix])))
    }

    /// The team's charter as seen by the author of a record with these parents.
    pub fn charter_at(&self, parents: &[Hash]) -> Option<Arc<Team>> {
        self.at(parents)?.team
    }

    /// The ledger as it was at `heads`. `retired` finds the records that it has dropped since.
    pub fn as_of(
        &self,
        heads: &[Hash],
        mut retired: impl FnMut(&Hash) -> Option<Arc<Record>>,
    ) -> Option<Self> {
        let bases = self.bases();
        if bases.iter().all(|base| heads.contains(&base.hash()))
            && let Some(past) = self.at(heads)
        {
            return Some(past);
        }
        let mut find = |hash: &Hash| self.get(hash).cloned().or_else(|| retired(hash));
        let heads: Vec<Arc<Record>> = heads.iter().map(&mut find).collect::<Option<_>>()?;
        // Heads name the bases of their time, and also the checkpoints that were still open.
        let mut bases = heads.clone();
        bases.retain(|head| matches!(head.act(), Act::Checkpoint(_)));
        loop {
            let mut past = Self::new(self.dag.team());
            match past.extend(gather(&heads, &bases, &mut find)?) {
                Err(LedgerError::VoidCheckpoint(open)) => bases.retain(|it| it.hash() != open),
                outcome => return outcome.ok().map(|()| past),
            }
        }
    }

    /// The entries for the audit log that have accumulated: the records that have been dropped or
    /// whose lease has ended, and the CVMs among them.
    pub fn take_retired(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.retired)
    }

    /// The entries for the audit log about `records`.
    pub(super) fn retire(&self, records: &[Ix]) -> Vec<Entry> {
        let Some(team) = self.team.as_ref().filter(|_| self.is_archiving) else {
            return Vec::new();
        };
        let dag = &self.dag;
        let records = records.iter().filter(|ix| *dag.standing(**ix) != Standing::Obsolete);
        let mut cvms = BTreeSet::new();
        let mut entries = Vec::new();
        for record in records.map(|ix| &dag[*ix]) {
            cvms.extend(match record.act() {
                Act::Launch(_) => Some(CvmId::of(record.hash())),
                Act::Enrol(enrol) => Some(enrol.cvm),
                _ => None,
            });
            let subject = record.act().proposal().and_then(|it| self.get(it)).unwrap_or(record);
            entries.push(Entry::Record(Box::new(RetiredRecord {
                raw: record.raw().clone(),
                status: self.status(&record.hash()),
                profile: subject.edited_profile(),
            })));
        }
        let ended = cvms.iter().filter_map(|id| team.cvms.get(id));
        entries.extend(ended.map(|cvm| Entry::Cvm(Box::new(cvm.into()))));
        entries
    }
}

/// `heads` and their past back to `bases`, as a batch that offers those bases.
fn gather(
    heads: &[Arc<Record>],
    bases: &[Arc<Record>],
    find: &mut impl FnMut(&Hash) -> Option<Arc<Record>>,
) -> Option<Vec<Arc<Record>>> {
    let mut batch = bases.to_vec();
    let mut seen = HashSet::<Hash>::from_iter(bases.iter().map(|base| base.hash()));
    let kept = bases.iter().flat_map(|base| base.kept()).filter(|kept| seen.insert(**kept));
    batch.extend(kept.filter_map(&mut *find));
    let is_current = |record: &Record| {
        bases.is_empty() || bases.iter().any(|base| record.parents().contains(&base.hash()))
    };
    let mut stack = Vec::new();
    for head in heads {
        stack.extend(seen.insert(head.hash()).then(|| head.clone()));
        while let Some(record) = stack.last() {
            let mut parents = record.parents().iter().filter(|_| is_current(record));
            match parents.find(|parent| seen.insert(**parent)) {
                Some(parent) => stack.push(find(parent)?),
                None => batch.extend(stack.pop()),
            }
        }
    }
    Some(batch)
}
