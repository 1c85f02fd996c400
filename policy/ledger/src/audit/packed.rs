//! Packed segments: a run of segments that keeps only its last signature.
//!
//! A signed heading holds the hash of the heading before it, and each heading holds the hash of its
//! entries. So the last signature covers the whole run, and the other headings can be computed.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{ChainTip, Heading, Segment};
use crate::{Domain, Hash, Signature, TeamId, Time};

const UNSIGNED: Signature = Signature([0; 64]);

/// The segments in front of a signed one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packed {
    /// The tip that the first of them extends.
    pub start: ChainTip,
    /// The segments, in order.
    pub parts: Vec<Part>,
}

/// A packed segment's number of entries, its time, and its entries in CBOR.
pub type Part = (u32, Time, ByteBuf);

impl Segment {
    /// The tip that the segment extends.
    pub fn start(&self) -> ChainTip {
        self.packed.as_ref().map_or(self.heading.at, |packed| packed.start)
    }

    /// The time of its first part.
    pub fn start_time(&self) -> Time {
        let first = self.packed.as_ref().and_then(|packed| packed.parts.first());
        first.map_or(self.heading.time, |part| part.1)
    }

    /// The number after its last entry.
    pub fn end(&self) -> u64 {
        self.heading.at.next.saturating_add(self.heading.count.into())
    }

    /// Whether it has no signature of its own, like all but the last result of [`Self::unpack`].
    pub fn is_unsigned(&self) -> bool {
        self.heading.signature == UNSIGNED
    }

    /// The heading of each part, and then its own.
    pub(super) fn headings(&self, team: &TeamId) -> Vec<Heading> {
        let mut at = self.start();
        let parts =
            self.packed.iter().flat_map(|packed| &packed.parts).map(|(count, time, bytes)| {
                let entries = Hash::of(Domain::Entries, bytes);
                let heading =
                    Heading { at, count: *count, time: *time, entries, signature: UNSIGNED };
                at = heading.tip(team, &self.chain);
                heading
            });
        parts.chain([self.heading]).collect()
    }

    /// Whether the parts lead to the signed heading.
    pub(super) fn is_linked(&self, team: &TeamId) -> bool {
        let last_part = self.headings(team).into_iter().nth_back(1);
        last_part.map_or(self.start(), |it| it.tip(team, &self.chain)) == self.heading.at
            && (self.packed.is_none() || self.entries.is_some())
    }

    /// The parts as segments, and then the signed one.
    pub fn unpack(self, team: &TeamId) -> Vec<Self> {
        let headings = self.headings(team);
        let Self { chain, entries, age, packed, .. } = self;
        let parts = packed.into_iter().flat_map(|it| it.parts).map(|it| Some(it.2.into_vec()));
        let each = headings.into_iter().zip(parts.chain([entries]));
        each.map(|(heading, entries)| Self { chain, heading, entries, age, packed: None }).collect()
    }

    /// Packs consecutive segments, which are not packed themselves, into the last of them.
    pub fn pack(mut segments: Vec<Self>) -> Option<Self> {
        let last = segments.pop()?;
        let start = segments.first().map(|first| first.heading.at);
        let part =
            |it: Self| (it.heading.count, it.heading.time, it.entries.unwrap_or_default().into());
        let parts = segments.into_iter().map(part).collect();
        Some(Self { packed: start.map(|start| Packed { start, parts }), ..last })
    }

    /// The segment without the parts before entry `first`, or `None` if it all starts before that.
    pub fn starting_at(self, team: &TeamId, first: u64) -> Option<Self> {
        if self.start().next >= first {
            return Some(self);
        }
        let mut parts = self.unpack(team);
        parts.retain(|part| part.heading.at.next >= first);
        Self::pack(parts)
    }
}
