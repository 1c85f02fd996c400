//! A value that concurrent records may set differently.

use crate::authority::{Quorum, Tally};
use crate::dag::{Dag, Ix};

/// A multi-value register: every value that no later record replaced. Readers take the strictest.
#[derive(Debug, Clone)]
pub(super) struct Register<T> {
    passed: Vec<(Ix, T)>,
    /// Values from voided records. They replace nothing, and count only where they are stricter.
    voided: Vec<(Ix, T)>,
}

impl<T> Default for Register<T> {
    fn default() -> Self {
        Self { passed: Vec::new(), voided: Vec::new() }
    }
}

impl<T> Register<T> {
    /// Sets `value`, and drops the values that the author of `record` could see had passed. A
    /// proposal that was still open stays as a concurrent value, so nobody can overrule a proposal
    /// by setting a value just before its approval.
    pub(super) fn set(&mut self, dag: &Dag, tally: &Tally, record: Ix, value: T) {
        let is_unseen = |old: &Ix| may_not_have_seen(dag, tally, record, *old);
        self.passed.retain(|(old, _)| match tally.0.get(old) {
            _ if is_unseen(old) => true,
            Some(candidate) => !candidate.ballot.passed_before(dag, record),
            None => !dag.precedes(*old, record),
        });
        self.voided.retain(|(old, _)| is_unseen(old) || !dag.precedes(*old, record));
        self.passed.push((record, value));
    }

    pub(super) fn add_voided(&mut self, voided: Ix, value: T) {
        self.voided.push((voided, value));
    }

    /// The records whose values it holds.
    pub(super) fn records(&self) -> impl Iterator<Item = Ix> {
        self.passed.iter().chain(&self.voided).map(|(record, _)| *record)
    }

    pub(super) fn voided(&self) -> impl Iterator<Item = &T> {
        self.voided.iter().map(|(_, value)| value)
    }

    /// The passed values and the voided ones, for settings where a voided value may restrict.
    pub(super) fn with_voided(&self) -> impl Iterator<Item = &T> {
        self.values().chain(self.voided())
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.passed.iter().map(|(_, value)| value)
    }

    /// The value whose record has the lowest hash: the tie-break where no value is stricter.
    pub(super) fn lowest(&self, dag: &Dag) -> Option<(Ix, &T)> {
        let (record, value) = self.passed.iter().min_by_key(|(record, _)| dag[*record].hash())?;
        Some((*record, value))
    }
}

impl Register<bool> {
    /// Sets it to `true`. Of two such values neither is stricter, so where a late record leaves their
    /// order unknown, the later date wins.
    pub(super) fn renew(&mut self, dag: &Dag, tally: &Tally, record: Ix) {
        let is_rival = |(old, value): &(Ix, bool)| {
            *value && dag.precedes(*old, record) && may_not_have_seen(dag, tally, record, *old)
        };
        let is_newer = |(old, _): &(Ix, bool)| dag[*old].time() > dag[record].time();
        if !self.passed.iter().any(|it| is_rival(it) && is_newer(it)) {
            self.passed.retain(|it| !is_rival(it));
            self.set(dag, tally, record, true);
        }
    }

    /// Whether the register is set, and all its values are `true`.
    pub(super) fn holds(&self) -> bool {
        !self.passed.is_empty() && self.with_voided().all(|value| *value)
    }
}

/// Whether `record` is late and needs no admin's approval, and another key has signed `old`. A late
/// record is placed after the kept ones whether or not its author had seen them, so it must not undo
/// them.
pub(super) fn may_not_have_seen(dag: &Dag, tally: &Tally, record: Ix, old: Ix) -> bool {
    dag.effect(record).is_late
        && dag[old].author() != dag[record].author()
        && tally.0.get(&record).is_some_and(|it| matches!(it.quorum, Quorum::Author(_)))
}
