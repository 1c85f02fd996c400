//! Replicating chains between nodes: listing them, reading segments, and storing a peer's.

use redb::ReadableTable;
use serde::{Deserialize, Serialize};
use umbra_ledger::Team;
use umbra_ledger::audit::{Chain, ChainError, Segment};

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
                for position in positions.range((number, first)..=(number, u64::MAX))? {
                    let (position, row) = position?;
                    if size > PAGE_SIZE {
                        wanted.push((chain, position.value().1));
                        return Ok(page);
                    }
                    // An unreadable segment is skipped, and a verifier then reports the gap.
                    let stored = get::<Stored>(&segments, row.value()).unwrap_or_default();
                    let age = Some(age_of(&created, row.value(), uptime)?);
                    let segment = stored.map(|stored| Segment { age, ..stored.segment(chain) });
                    let entries = segment.as_ref().and_then(|segment| segment.entries.as_ref());
                    size += HEADING_SIZE + entries.map_or(0, Vec::len);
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
            for segment @ Segment { chain, heading, .. } in segments {
                let tip = tables.chain_state(chain)?.tip;
                let was_refused = ingested.refused.last().is_some_and(|(last, _)| last == chain);
                if heading.at.next < tip.next || was_refused {
                    continue;
                }
                let fits = segment.entries.as_ref().is_none_or(|it| it.len() <= MAX_ENTRIES_SIZE);
                let may_write = fits && (tip.next > 0 || chain.writer(team).is_some());
                match segment.extends(&self.team, tip, team.retention.expired(chain, now)) {
                    Ok(_) if may_write => {
                        // Adopt the peer's age, or a team that keeps replacing its nodes would
                        // never expire anything. The segment's date limits what a liar can claim.
                        let age = segment.age.unwrap_or(0).min(now.saturating_sub(heading.time));
                        // Entries that only a newer version can decode are still stored and served.
                        tables.add(segment, &segment.entries().unwrap_or_default(), age)?;
                        ingested.new.push((*chain, heading.at.next));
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
