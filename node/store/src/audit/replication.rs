//! Replicating chains between nodes: listing them, reading segments, and storing a peer's.

use std::collections::HashMap;

use redb::ReadableTable;
use serde::{Deserialize, Serialize};
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::{Chain, ChainError, Entry, Segment};
use umbra_ledger::{CvmId, PublicKey, Team};

use super::AuditLog;
use super::tables::{self, ChainState, MAX_ENTRIES_SIZE, Stored, age_of, chain_state, get};
use crate::StoreError;

const CHAINS_PER_PAGE: usize = 2000;
const PAGE_SIZE: usize = 1 << 20;
/// Roughly what a segment takes on the wire without its entries.
const HEADING_SIZE: usize = 400;

/// One page of the chains that a node has.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Listing {
    /// Each chain and its number of entries.
    pub chains: Vec<(Chain, u64)>,
    /// Pass this to the next call to get the chains that have grown since this page.
    pub cursor: ChainCursor,
    /// Whether another page is already available.
    pub more: bool,
}

/// A position in a node's list of chains: its database's epoch and a row. The default is the start.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ChainCursor(pub u64, pub u64);

/// The result of [`AuditLog::ingest`].
#[derive(Debug, Default)]
pub struct Ingested {
    /// The chain and the first entry number of each new segment.
    pub new: Vec<(Chain, u64)>,
    /// The chains whose segments were refused, and why.
    pub refused: Vec<(Chain, ChainError)>,
}

impl AuditLog {
    /// The chains that have grown since `cursor`, or all chains if it is from another epoch.
    pub fn chains(&self, cursor: ChainCursor) -> Result<Listing, StoreError> {
        self.read(|transaction| {
            let epoch = self.epoch();
            let first = if cursor.0 == epoch { cursor.1 } else { 0 };
            let grown = transaction.open_table(tables::GROWN)?;
            let chains = transaction.open_table(tables::CHAINS)?;
            let mut listing = Listing { cursor: ChainCursor(epoch, first), ..Listing::default() };
            for entry in grown.range(first..)?.take(CHAINS_PER_PAGE) {
                let (row, number) = entry?;
                let state = get::<ChainState>(&chains, number.value())?;
                listing.chains.extend(state.map(|state| (state.chain, state.tip.next)));
                listing.cursor = ChainCursor(epoch, row.value() + 1);
            }
            listing.more = listing.chains.len() == CHAINS_PER_PAGE;
            Ok(listing)
        })
    }

    /// Like [`Self::chains`], but only the traffic of `cvm` and the events of `node`. Its cost does not
    /// depend on the other chains.
    pub fn chains_of(
        &self,
        cvm: &CvmId,
        node: &PublicKey,
        cursor: ChainCursor,
    ) -> Result<Listing, StoreError> {
        self.read(|transaction| {
            let epoch = self.epoch();
            let first = if cursor.0 == epoch { cursor.1 } else { 0 };
            let subjects = transaction.open_table(tables::SUBJECTS)?;
            let chains = transaction.open_table(tables::CHAINS)?;
            let mut grown = Vec::new();
            for subject in [&cvm.0, &node.0] {
                for found in subjects.range((subject, 0)..=(subject, u64::MAX))? {
                    let state = get::<ChainState>(&chains, found?.0.value().1)?;
                    grown.extend(state.filter(|state| state.row >= Some(first)));
                }
            }
            grown.sort_by_key(|state| state.row);
            grown.truncate(CHAINS_PER_PAGE);
            let next = grown.last().and_then(|state| state.row).map_or(first, |row| row + 1);
            Ok(Listing {
                chains: grown.iter().map(|state| (state.chain, state.tip.next)).collect(),
                cursor: ChainCursor(epoch, next),
                more: grown.len() == CHAINS_PER_PAGE,
            })
        })
    }

    /// The `offered` chains that are longer than the local copy, each with the local length.
    pub fn missing(&self, offered: &[(Chain, u64)]) -> Result<Vec<(Chain, u64)>, StoreError> {
        self.read(|transaction| {
            let numbers = transaction.open_table(tables::NUMBERS)?;
            let chains = transaction.open_table(tables::CHAINS)?;
            let mut missing = Vec::new();
            for (chain, length) in offered {
                let local = chain_state(&numbers, &chains, chain)?.tip.next;
                missing.extend((local < *length).then_some((*chain, local)));
            }
            Ok(missing)
        })
    }

    /// Reads about 1 MiB of segments. `wanted` lists chains and the entry at which to start each.
    /// On return it lists what is still to be read.
    pub fn segments(&self, wanted: &mut Vec<(Chain, u64)>) -> Result<Vec<Segment>, StoreError> {
        self.read(|transaction| {
            let numbers = transaction.open_table(tables::NUMBERS)?;
            let positions = transaction.open_table(tables::POSITIONS)?;
            let segments = transaction.open_table(tables::SEGMENTS)?;
            let mut page = Vec::new();
            let mut size = 0;
            let created = transaction.open_table(tables::CREATED)?;
            let uptime = self.uptime.lock().read();
            while let Some((chain, first)) = wanted.pop() {
                let Some(number) = numbers.get(&chain.id().0)?.map(|it| it.value()) else {
                    continue;
                };
                // A packed segment may start before `first`.
                let earlier = positions.range((number, 0)..=(number, first))?.next_back();
                let start = earlier.transpose()?.map_or(first, |(position, _)| position.value().1);
                for position in positions.range((number, start)..=(number, u64::MAX))? {
                    let (position, row) = position?;
                    if size > PAGE_SIZE {
                        wanted.push((chain, position.value().1.max(first)));
                        return Ok(page);
                    }
                    // An unreadable segment is skipped, and a verifier then reports the gap.
                    let stored = get::<Stored>(&segments, row.value()).unwrap_or_default();
                    let age = Some(age_of(&created, row.value(), uptime)?);
                    let segment = stored.map(|stored| Segment { age, ..stored.segment(chain) });
                    let segment = segment.and_then(|it| it.starting_at(&self.team, first));
                    size += HEADING_SIZE + segment.as_ref().map_or(0, size_of);
                    page.extend(segment);
                }
            }
            Ok(page)
        })
    }

    /// Stores each segment that has a valid signature and extends the local copy of its chain.
    pub fn ingest(&self, team: &Team, segments: &[Segment]) -> Result<Ingested, StoreError> {
        self.write(|tables| {
            let mut ingested = Ingested::default();
            let now = self.machine.now();
            let nodes =
                team.cvms.values().flat_map(|cvm| cvm.nodes.iter().map(|it| (it.key, cvm.role)));
            let roles = HashMap::<PublicKey, CvmRole>::from_iter(nodes);
            for segment @ Segment { chain, heading, .. } in segments {
                let tip = tables.chain_state(chain)?.tip;
                let was_refused = ingested.refused.last().is_some_and(|(last, _)| last == chain);
                let segment = segment.clone().starting_at(&self.team, tip.next);
                let Some(segment) = &segment.filter(|_| !was_refused) else { continue };
                let role = match roles.get(&chain.node) {
                    Some(role) => Some(*role),
                    None => tables.ended_cvm(&chain.node.0)?.map(|cvm| cvm.role),
                };
                // Entries that only a newer version can decode are still stored and served.
                let entries = segment.entries().unwrap_or_default();
                // Only gateways may log traffic, or say what the ledger has dropped.
                let has_history = entries.iter().any(Entry::is_history);
                let may_write = size_of(segment) <= MAX_ENTRIES_SIZE
                    && match role {
                        Some(CvmRole::Gateway) => true,
                        Some(CvmRole::Dev) => chain.subject.is_none() && !has_history,
                        None => tip.next > 0 && !has_history,
                    };
                match segment.extends(&self.team, tip, team.retention.expired(chain, now)) {
                    Ok(_) if may_write => {
                        // Adopt the peer's age, or a team that keeps replacing its nodes would
                        // never expire anything. The segment's date limits what a liar can claim.
                        let age = segment.age.unwrap_or(0).min(now.saturating_sub(heading.time));
                        tables.add(segment, &entries, age)?;
                        ingested.new.push((*chain, segment.start().next));
                    }
                    checked => ingested
                        .refused
                        .push((*chain, checked.err().unwrap_or(ChainError::Stranger))),
                }
            }
            Ok(ingested)
        })
    }
}

fn size_of(segment: &Segment) -> usize {
    let parts = segment.packed.iter().flat_map(|packed| &packed.parts).map(|part| part.2.len());
    parts.chain(segment.entries.as_ref().map(Vec::len)).sum()
}
