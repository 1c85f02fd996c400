//! Whole chains: saying which are held, handing them over, and taking in others'.

use redb::ReadableTable;
use serde::{Deserialize, Serialize};
use umbra_ledger::Team;
use umbra_ledger::audit::{Break, Chain, Segment};

use super::AuditLog;
use super::tables::{
    BORN, CHAINS, GROWN, Held, MAX_ENTRIES_SIZE, NUMBERS, PLACES, SEGMENTS, Stored, age_of, get,
};
use crate::StoreError;

const CHAINS_PER_PAGE: usize = 2000;
const PAGE: usize = 1 << 20;

/// Some chains, each with its number of entries.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Listing {
    /// The chains.
    pub chains: Vec<(Chain, u64)>,
    /// Where the next listing starts. It has the chains that have grown since this one.
    pub cursor: (u64, u64),
    /// Whether there are more already.
    pub more: bool,
}

/// What came of taking in segments.
#[derive(Debug, Default)]
pub struct Absorbed {
    /// The chain and the first entry of each that was new.
    pub new: Vec<(Chain, u64)>,
    /// Why others were refused.
    pub refused: Vec<(Chain, Break)>,
}

impl AuditLog {
    /// The chains that have grown since `cursor`, or without a current one all of them.
    pub fn chains(&self, (epoch, first): (u64, u64)) -> Result<Listing, StoreError> {
        self.read(|transaction| {
            let first = if epoch == self.epoch() { first } else { 0 };
            let grown = transaction.open_table(GROWN)?;
            let chains = transaction.open_table(CHAINS)?;
            let mut listing = Listing { cursor: (self.epoch(), first), ..Listing::default() };
            for entry in grown.range(first..)?.take(CHAINS_PER_PAGE) {
                let (row, number) = entry?;
                listing
                    .chains
                    .extend(get(&chains, number.value())?.map(|it: Held| (it.chain, it.tip.next)));
                listing.cursor.1 = row.value() + 1;
            }
            listing.more = listing.chains.len() == CHAINS_PER_PAGE;
            Ok(listing)
        })
    }

    /// Of these chains and lengths, those of which less is held here, each with what is.
    pub fn lacking(&self, offered: &[(Chain, u64)]) -> Result<Vec<(Chain, u64)>, StoreError> {
        self.read(|transaction| {
            let numbers = transaction.open_table(NUMBERS)?;
            let chains = transaction.open_table(CHAINS)?;
            let mut lacking = Vec::new();
            for (chain, length) in offered {
                let held = numbers.get(&chain.id().0)?.map(|number| get(&chains, number.value()));
                let held = held.transpose()?.flatten().map_or(0, |held: Held| held.tip.next);
                lacking.extend((held < *length).then_some((*chain, held)));
            }
            Ok(lacking)
        })
    }

    /// About a mebibyte of the segments of `wanted`, each chain's from an entry on. `wanted` is left
    /// with what remains.
    pub fn segments(&self, wanted: &mut Vec<(Chain, u64)>) -> Result<Vec<Segment>, StoreError> {
        self.read(|transaction| {
            let numbers = transaction.open_table(NUMBERS)?;
            let places = transaction.open_table(PLACES)?;
            let segments = transaction.open_table(SEGMENTS)?;
            let mut page = Vec::new();
            let mut size = 0;
            let born = transaction.open_table(BORN)?;
            let uptime = self.uptime.lock().read();
            while let Some((chain, first)) = wanted.pop() {
                let Some(number) = numbers.get(&chain.id().0)?.map(|it| it.value()) else {
                    continue;
                };
                for place in places.range((number, first)..=(number, u64::MAX))? {
                    let (place, row) = place?;
                    if size > PAGE {
                        wanted.push((chain, place.value().1));
                        return Ok(page);
                    }
                    // One that does not read is left out, which a verifier finds as a gap.
                    let stored = get::<Stored>(&segments, row.value()).unwrap_or_default();
                    let age = Some(age_of(&born, row.value(), uptime)?);
                    let segment = stored.map(|stored| Segment { age, ..stored.segment(chain) });
                    size += 400
                        + segment.as_ref().and_then(|it| it.entries.as_ref()).map_or(0, Vec::len);
                    page.extend(segment);
                }
            }
            Ok(page)
        })
    }

    /// Keeps each segment that is genuine and extends what is held.
    pub fn absorb(&self, team: &Team, segments: &[Segment]) -> Result<Absorbed, StoreError> {
        self.write(|tables| {
            let mut absorbed = Absorbed::default();
            let now = self.machine.now();
            for segment @ Segment { chain, heading, .. } in segments {
                let tip = tables.held(chain)?.tip;
                if heading.at.next < tip.next
                    || absorbed.refused.last().is_some_and(|(it, _)| it == chain)
                {
                    continue;
                }
                let fits = segment.entries.as_ref().is_none_or(|it| it.len() <= MAX_ENTRIES_SIZE);
                let may_write = fits && (tip.next > 0 || chain.writer(team).is_some());
                match segment.extends(&self.team, tip, team.retention.expired(chain, now)) {
                    Ok(_) if may_write => {
                        // The peer's count is taken over, or a team that keeps replacing its nodes
                        // would never drop anything. The date bounds what a liar can claim.
                        let age = segment.age.unwrap_or(0).min(now.saturating_sub(heading.time));
                        // Entries of a kind that only a newer version knows are kept and passed on.
                        tables.add(segment, &segment.entries().unwrap_or_default(), age)?;
                        absorbed.new.push((*chain, heading.at.next));
                    }
                    checked => {
                        absorbed.refused.push((*chain, checked.err().unwrap_or(Break::Stranger)))
                    }
                }
            }
            Ok(absorbed)
        })
    }
}
