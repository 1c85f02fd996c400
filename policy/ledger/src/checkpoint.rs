//! What a checkpoint says of the records in its past.
//!
//! A checkpoint holds no state. It lists the records that still matter, with their order, and each of
//! those keeps its own signature. So the fold gives the same team from them alone.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Act, Hash, Record, Time};

/// A record that a checkpoint keeps.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kept {
    pub(crate) record: Hash,
    /// The latest kept records in its past, by their positions in the checkpoint's list.
    pub(crate) parents: BTreeSet<u32>,
    pub(crate) depth: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) effect: Effect,
}

/// How much of a record counts, where that cannot be told without the records that were dropped.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Effect {
    /// The record is kept only for its place in the graph.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_inert: bool,
    /// Its author had not seen the base of its time.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_late: bool,
    /// It is an edit for which one admin was enough.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) only_narrows: bool,
    /// If it has not passed on its author's signature, the positions of the edits that apply anyway.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) narrowing: BTreeSet<u32>,
    /// The positions of its edits that have been replaced.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) replaced: BTreeSet<u32>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Effect {
    pub(crate) const WHOLE: Self = Self::new(false, false);
    pub(crate) const LATE: Self = Self::new(false, true);
    pub(crate) const OBSOLETE: Self = Self::new(true, true);

    const fn new(is_inert: bool, is_late: bool) -> Self {
        Self {
            is_inert,
            is_late,
            only_narrows: false,
            narrowing: BTreeSet::new(),
            replaced: BTreeSet::new(),
        }
    }

    pub(crate) fn counts(&self) -> bool {
        !self.is_inert
    }

    /// What counts under both of two concurrent checkpoints.
    pub(crate) fn and(self, other: &Self) -> Self {
        Self {
            is_inert: self.is_inert || other.is_inert,
            is_late: self.is_late || other.is_late,
            only_narrows: self.only_narrows && other.only_narrows,
            narrowing: &self.narrowing | &other.narrowing,
            replaced: &self.replaced | &other.replaced,
        }
    }
}

impl Record {
    /// Whether this is a checkpoint that had `other` in its past, going by its author and its time.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        matches!(self.act(), Act::Checkpoint(it) if it.covered.get(&other.author()) >= Some(&other.time()))
    }

    /// The records that this record keeps, if it is a checkpoint.
    pub(crate) fn kept(&self) -> impl Iterator<Item = &Hash> {
        let kept = if let Act::Checkpoint(it) = self.act() { &it.kept[..] } else { &[] };
        kept.iter().map(|it| &it.record)
    }

    /// Whether this is a checkpoint that makes the `other` one unnecessary.
    pub(crate) fn supersedes(&self, other: &Self) -> bool {
        self.hash() != other.hash()
            && (self.covers(other) || self.kept().any(|it| *it == other.hash()))
    }
}

/// Where a replica stands with checkpoints.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoints {
    /// The date of the checkpoint that the replica starts from, if there is one.
    pub time: Option<Time>,
    /// That checkpoint, if a concurrent revocation has voided it. Gateways then forward nothing.
    pub void: Option<Hash>,
    /// The checkpoints that need more signatures, each with the admins who have signed.
    pub open: Vec<crate::Proposal>,
    /// How many records have been added since, apart from leases.
    pub records_since: usize,
    /// Whether the admins' devices should sign another.
    pub is_due: bool,
}
