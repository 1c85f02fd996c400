//! A value that concurrent records may set differently.

use crate::authority::Tally;
use crate::dag::{Dag, Ix};

/// The values that no later record has replaced. Readers take the strictest.
#[derive(Debug, Clone)]
pub(super) struct Register<T> {
    passed: Vec<(Ix, T)>,
    /// The values of voided records, which replace nothing and count only where they are stricter.
    voided: Vec<(Ix, T)>,
}

impl<T> Default for Register<T> {
    fn default() -> Self {
        Self { passed: Vec::new(), voided: Vec::new() }
    }
}

impl<T> Register<T> {
    /// Replaces the values that the author of `record` could see had passed. A proposal that was
    /// still open to them is concurrent, so nobody can overrule it by slipping in before approval.
    pub(super) fn set(&mut self, dag: &Dag, tally: &Tally, record: Ix, value: T) {
        self.passed.retain(|(old, _)| match tally.0.get(old) {
            Some(motion) => !motion.ballot.passed_before(dag, record),
            None => !dag.precedes(*old, record),
        });
        self.voided.retain(|(old, _)| !dag.precedes(*old, record));
        self.passed.push((record, value));
    }

    pub(super) fn keep(&mut self, voided: Ix, value: T) {
        self.voided.push((voided, value));
    }

    pub(super) fn voided(&self) -> impl Iterator<Item = &T> {
        self.voided.iter().map(|(_, value)| value)
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.passed.iter().map(|(_, value)| value)
    }

    /// The value of the record with the lowest hash, where no value is stricter than another.
    pub(super) fn lowest(&self, dag: &Dag) -> Option<(Ix, &T)> {
        self.passed
            .iter()
            .min_by_key(|(record, _)| dag[*record].hash())
            .map(|(record, value)| (*record, value))
    }
}

impl Register<bool> {
    /// Whether it is set, and every value is `true`.
    pub(super) fn holds(&self) -> bool {
        !self.passed.is_empty() && self.values().chain(self.voided()).all(|value| *value)
    }
}
