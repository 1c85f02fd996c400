//! Starting the graph from checkpoints, which are then its *bases*.
//!
//! There is normally one. Concurrent ones are merged: a record counts unless one of them drops it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::insert::{Obsolete, Place};
use super::{Dag, Ix, Standing};
use crate::act::Checkpoint;
use crate::{Act, Effect, Hash, Kept, LedgerError, Record};

/// A checkpoint, and the effect of each record that it keeps.
struct Base<'a> {
    record: &'a Arc<Record>,
    checkpoint: &'a Checkpoint,
    effects: HashMap<Hash, &'a Effect>,
}

impl<'a> Base<'a> {
    fn of(record: &'a Arc<Record>) -> Option<Self> {
        let Act::Checkpoint(checkpoint) = record.act() else { return None };
        let effects = checkpoint.kept.iter().map(|it| (it.record, &it.effect)).collect();
        Some(Self { record, checkpoint, effects })
    }
}

impl Dag {
    pub(crate) fn bases(&self) -> impl Iterator<Item = Ix> + Clone {
        self.bases.iter().copied()
    }

    /// Whether the record was in the past of a base. A lease's record is never taken to be, because a
    /// bot signs those on many machines at once.
    pub(crate) fn is_covered(&self, record: &Record) -> bool {
        self.lease_of(record).is_none() && self.bases().any(|base| self[base].covers(record))
    }

    /// Adds the records that `bases` keep, in the order that they give, and then the bases. The
    /// records that are here already keep their places.
    pub(crate) fn graft(
        &mut self,
        bases: &[Arc<Record>],
        pool: &HashMap<Hash, Arc<Record>>,
    ) -> Result<(), LedgerError> {
        let bases = Vec::from_iter(bases.iter().filter_map(Base::of));
        let mut kept = Vec::new();
        for base in &bases {
            kept.push(self.graft_kept(base, &bases, pool)?);
        }
        self.bases.clear();
        self.cut.clear();
        for (base, kept) in bases.iter().zip(kept) {
            let parents = self.latest_of(kept);
            self.cut.extend(&parents);
            if self.index_of(&base.record.hash()).is_none() {
                let introduction = self.introduction(base.record, &parents);
                let place = Place { parents, least_depth: 0, standing: Standing::Base };
                self.push(base.record.clone(), place, introduction.ok_or(LedgerError::Stranger)?)?;
            }
            self.bases.extend(self.index_of(&base.record.hash()));
        }
        Ok(())
    }

    /// Adds the records that `base` keeps, and returns their indexes. One that another of `all` drops
    /// has no effect.
    fn graft_kept<'a>(
        &mut self,
        base: &Base<'_>,
        all: &[Base<'a>],
        pool: &HashMap<Hash, Arc<Record>>,
    ) -> Result<BTreeSet<Ix>, LedgerError> {
        let mut places = Vec::<Ix>::new();
        for kept in &base.checkpoint.kept {
            let earlier = kept.parents.iter().map(|it| places.get(*it as usize).copied());
            let parents = earlier.collect::<Option<Vec<_>>>().ok_or(LedgerError::Checkpoint)?;
            if !self.indexes.contains_key(&kept.record) {
                let record =
                    pool.get(&kept.record).ok_or(LedgerError::MissingParent(kept.record))?;
                if record.team() != self.team {
                    return Err(LedgerError::OtherTeam);
                }
                let can_be_dropped =
                    !self.belongs_to_charter(record, &parents) && self.lease_of(record).is_none();
                let effect_in = |other: &Base<'a>| match other.effects.get(&kept.record) {
                    None if can_be_dropped && other.record.covers(record) => {
                        Some(const { &Effect::OBSOLETE })
                    }
                    effect => effect.copied(),
                };
                let effect =
                    all.iter().filter_map(effect_in).fold(kept.effect.clone(), Effect::and);
                let introduction = self.introduction(record, &parents).unwrap_or_default();
                let place = Place {
                    parents,
                    least_depth: kept.depth as usize,
                    standing: Standing::Kept(effect),
                };
                self.push(record.clone(), place, introduction)?;
            }
            places.extend(self.index_of(&kept.record));
        }
        let starts_the_team = self.index_of(&self.team.record()) == Some(0);
        starts_the_team.then(|| places.into_iter().collect()).ok_or(LedgerError::Checkpoint)
    }

    /// Those of `records` that are no other's parent, and the latest of the charter among them.
    fn latest_of(&self, records: BTreeSet<Ix>) -> Vec<Ix> {
        let charter = records.iter().filter_map(|ix| self.nodes[*ix].in_charter);
        let charter = self.charter_graph.leaves_among(charter.collect());
        let charter = charter.into_iter().map(|it| self.charter[it]);
        self.graph.leaves_among(records).into_iter().chain(charter).collect()
    }

    /// Inserts `records` parents first, whatever their order, and returns those that it refused.
    pub(crate) fn insert_all(&mut self, records: &[Arc<Record>]) -> Vec<(Hash, LedgerError)> {
        let mut waiting = HashMap::<_, _>::from_iter(records.iter().map(|it| (it.hash(), it)));
        let mut obsolete = Obsolete::new();
        let mut refused = Vec::new();
        for record in records {
            let mut stack = Vec::from_iter(waiting.remove(&record.hash()));
            while let Some(record) = stack.last().copied() {
                match record.parents().iter().find_map(|parent| waiting.remove(parent)) {
                    Some(parent) => stack.push(parent),
                    None => {
                        let error = self.insert(record.clone(), &mut obsolete).err();
                        refused.extend(error.map(|error| (record.hash(), error)));
                        stack.pop();
                    }
                }
            }
        }
        refused
    }

    /// The entries of a checkpoint that keeps the records for which `effect_of` has an effect.
    pub(crate) fn list_kept(&self, effect_of: impl Fn(Ix) -> Option<Effect>) -> Vec<Kept> {
        let effects = Vec::from_iter((0..self.len()).map(effect_of));
        // For each record, the latest kept records in its past.
        let mut latest = Vec::<Vec<Ix>>::new();
        for ix in 0..self.len() {
            let nearest = |parent: &Ix| match effects[*parent] {
                Some(_) => vec![*parent],
                None => latest[*parent].clone(),
            };
            latest.push(self.graph.latest(self.parents(ix).iter().flat_map(nearest)));
        }
        let mut order = Vec::from_iter((0..self.len()).filter(|ix| effects[*ix].is_some()));
        order.sort_by_key(|ix| self.rank(*ix));
        let positions = HashMap::<Ix, u32>::from_iter(order.iter().copied().zip(0..));
        let entry = |ix: Ix| {
            let charter = self.placed_parents(ix).filter(|it| self.is_in_charter(*it));
            let charter = charter.filter(|it| !self.is_at_or_before(*it, &latest[ix]));
            let parents = latest[ix].iter().copied().chain(charter);
            Some(Kept {
                record: self[ix].hash(),
                parents: parents.filter_map(|it| positions.get(&it).copied()).collect(),
                depth: self.depth(ix).try_into().unwrap_or(u32::MAX),
                effect: effects[ix].clone()?,
            })
        };
        order.iter().copied().filter_map(entry).collect()
    }
}
