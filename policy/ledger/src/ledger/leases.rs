//! Ending leases, and dropping them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::act::Power;
use crate::cvm::RETAINED_FOR;
use crate::dag::{Ix, Lease};
use crate::{Act, CvmId, Hash, PublicKey, RawRecord, Record, Time};

/// Dropping leases folds the ledger again, so it waits until they are this many records, and an
/// eighth of the ledger.
const SWEEP_RECORDS: usize = 32;

/// What remains of a terminated lease until it would have lapsed, so that it cannot be revived by
/// sending its launch again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstone {
    termination: RawRecord,
    until: Time,
}

/// The tombstones of a replica.
pub type Tombstones = Arc<BTreeMap<CvmId, Tombstone>>;

/// How a replica drops leases.
#[derive(Debug, Clone, Copy)]
pub struct Sweep {
    /// The current time.
    pub now: Time,
    /// How long a lease stays after its end, for those who still have business with its CVM.
    pub linger: Time,
    /// A device's own key. Its lapsed leases stay until it has deleted their machines.
    pub device: Option<PublicKey>,
}

impl Ledger {
    /// The tombstones, to be stored with the records.
    pub fn tombstones(&self) -> &Tombstones {
        &self.tombstones
    }

    /// Adds the tombstones of another copy of this replica.
    pub fn add_tombstones(&mut self, others: &Tombstones) {
        let new = others.iter().filter(|(cvm, _)| !self.tombstones.contains_key(cvm));
        for (cvm, tombstone) in Vec::from_iter(new) {
            Arc::make_mut(&mut self.tombstones).insert(*cvm, tombstone.clone());
        }
    }

    fn has_ended(&self, cvm: &CvmId, lease: &Lease) -> bool {
        self.tombstones.contains_key(cvm) || self.lapse(lease) < self.now
    }

    /// The time after which no record of the lease could keep its CVM or its disk.
    fn lapse(&self, lease: &Lease) -> Time {
        let each = lease.records.iter().filter_map(|ix| match self.dag[*ix].act() {
            Act::Launch(launch) => launch.expires,
            Act::Retain(retain) => Some(retain.expires.saturating_add(RETAINED_FOR)),
            _ => None,
        });
        each.max().unwrap_or(0)
    }

    fn termination(&self, cvm: &CvmId, lease: &Lease) -> Option<Ix> {
        let terminates = |ix: &Ix| matches!(self.dag[*ix].act(), Act::SetPower(it) if it.power == Power::Terminated);
        lease.records.iter().copied().find(terminates).filter(|_| self.fold.has_ended(cvm))
    }

    /// The terminations of the leases that are still here, in the order of arrival.
    pub fn lease_terminations(&self) -> Vec<Hash> {
        let terminations = self.dag.leases().filter_map(|(cvm, it)| self.termination(cvm, it));
        BTreeSet::from_iter(terminations).into_iter().map(|ix| self.dag[ix].hash()).collect()
    }

    /// The terminations of those of `launches` that have a tombstone.
    pub(super) fn terminations_of(&self, launches: impl Iterator<Item = Hash>) -> Vec<Arc<Record>> {
        let found = launches.filter_map(|launch| self.tombstones.get(&CvmId::of(launch)));
        found.filter_map(|it| Record::verify(it.termination.clone()).ok().map(Arc::new)).collect()
    }

    /// Marks the leases that have ended. Returns their records that were not marked before, where
    /// those from `first` on are new.
    pub(super) fn mark_ended(&mut self, first: Ix) -> Vec<Ix> {
        let mut ended = Vec::new();
        let mut marks = Vec::new();
        for (cvm, lease) in self.dag.leases() {
            if !self.tombstones.contains_key(cvm)
                && let Some(ix) = self.termination(cvm, lease)
            {
                let until = self.lapse(lease);
                let tombstone = Tombstone { termination: self.dag[ix].raw().clone(), until };
                Arc::make_mut(&mut self.tombstones).insert(*cvm, tombstone);
            }
            let has_ended = self.has_ended(cvm, lease);
            let is_new = |ix: &&Ix| has_ended && (!lease.has_ended || **ix >= first);
            ended.extend(lease.records.iter().filter(is_new));
            marks.push((*cvm, has_ended));
        }
        marks.iter().for_each(|(cvm, has_ended)| self.dag.set_ended(cvm, *has_ended));
        ended
    }

    /// Ends the leases that have lapsed, and drops those that are over if that is worth the work.
    pub fn sweep(&mut self, Sweep { now, linger, device }: Sweep) {
        self.now = now;
        if self.dag.leases().any(|(cvm, lease)| lease.has_ended != self.has_ended(cvm, lease)) {
            self.publish(self.dag.len());
        }
        let dag = &self.dag;
        let mut is_dropped = vec![false; dag.len()];
        let mut has_lapsed = false;
        for (cvm, lease) in dag.leases().filter(|(_, lease)| lease.is_over()) {
            let launch = &dag[lease.records[0]];
            let termination = self.termination(cvm, lease).map(|ix| dag[ix].time());
            let end = termination.unwrap_or(Time::MAX).min(self.lapse(lease));
            let is_needed = lease.records.iter().any(|ix| self.unsent.contains(&dag[*ix].hash()))
                || (termination.is_none() && Some(launch.author()) == device);
            if end.saturating_add(linger) < now && !is_needed {
                lease.records.iter().for_each(|ix| is_dropped[*ix] = true);
                // It would go on counting toward its owner's quota.
                has_lapsed |= termination.is_none();
            }
        }
        let count = is_dropped.iter().filter(|it| **it).count();
        if has_lapsed || count >= SWEEP_RECORDS.max(dag.len() / 8) {
            let swept = self.with_dag(dag.filtered(|ix| !is_dropped[ix]));
            self.replace_with(swept);
            if self.tombstones.values().any(|tombstone| tombstone.until < now) {
                let dag = &self.dag;
                let is_needed =
                    |cvm: &CvmId, it: &Tombstone| now <= it.until || dag.launch(cvm).is_some();
                Arc::make_mut(&mut self.tombstones).retain(|cvm, it| is_needed(cvm, it));
            }
        }
    }
}
