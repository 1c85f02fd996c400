//! Packing small segments of traffic into large ones.
//!
//! A lone request is signed at once, in a segment whose signature and hashes outweigh it. Each segment
//! holds the hash of the one before, so the last signature of a run vouches for all of it.

use std::time::Duration;

use redb::{ReadTransaction, ReadableTable};
use umbra_ledger::audit::Entry;
use umbra_ledger::{Retention, Time, cbor};

use super::AuditLog;
use super::tables::{
    CHAINS, CREATED, ChainState, Number, POSITIONS, Row, SEGMENTS, Stored, age_of, get,
};
use crate::{Fallible, StoreError};

/// A query must decode a whole segment to read one entry.
const MAX_PACKED_ENTRIES: u64 = 256;
/// A segment with this many entries is not worth packing again.
const LARGE: u64 = MAX_PACKED_ENTRIES / 2;
/// The most segments that one transaction packs. No entry can be committed while it runs.
const MAX_PER_COMMIT: usize = 1024;

/// The work on one chain.
struct Plan {
    number: Number,
    runs: Vec<Vec<Row>>,
    /// The entry from which to look next time, and the entry up to which this time has.
    progress: (u64, u64),
}

impl AuditLog {
    /// Packs the segments that are older than `settled`. One who follows the log has read those.
    pub fn pack(&self, retention: &Retention, settled: Duration) -> Result<(), StoreError> {
        let mut first = 0;
        loop {
            let epoch = self.epoch();
            let plan =
                self.read(|transaction| self.next_plan(transaction, retention, settled, first))?;
            let Some(Plan { number, runs, progress }) = plan else { return Ok(()) };
            first = if runs.concat().len() < MAX_PER_COMMIT / 2 { number + 1 } else { number };
            self.write(|tables| {
                // If the database has been replaced after damage, the rows refer to other segments.
                if self.epoch() == epoch {
                    runs.iter().try_for_each(|rows| tables.pack(rows))?;
                    tables.set_packed(number, progress)?;
                }
                Ok(())
            })?;
        }
    }

    /// The plan for the first chain, from number `first` on, that has grown since it was last packed.
    fn next_plan(
        &self,
        transaction: &ReadTransaction,
        retention: &Retention,
        settled: Duration,
        first: Number,
    ) -> Fallible<Option<Plan>> {
        let mut found = None;
        for chain in transaction.open_table(CHAINS)?.range(first..)? {
            let (number, state) = chain?;
            let state: ChainState = cbor::decode(state.value())?;
            if state.chain.subject.is_some() && state.packed.1 < state.tip.next {
                found = Some((number.value(), state));
                break;
            }
        }
        let Some((number, state)) = found else { return Ok(None) };
        let segments = transaction.open_table(SEGMENTS)?;
        let created = transaction.open_table(CREATED)?;
        let uptime = self.uptime.lock().read();
        // A packed segment expires with its newest entry, so its entries must be close in time.
        let max_span = (retention.period_of(&state.chain) / 100).as_millis() as Time;
        let mut plan = Plan { number, runs: Vec::new(), progress: state.packed };
        // The first entry and the date of the run that is being collected.
        let mut open = None::<(u64, Time)>;
        let positions = transaction.open_table(POSITIONS)?;
        for position in
            positions.range((number, state.packed.0)..=(number, u64::MAX))?.take(MAX_PER_COMMIT)
        {
            let row = position?.1.value();
            if age_of(&created, row, uptime)? < settled.as_millis() as u64 {
                break;
            }
            let Some(stored) = get::<Stored>(&segments, row).unwrap_or_default() else { break };
            let segment = stored.segment(state.chain);
            let start = segment.start().next;
            let end = segment.end();
            // A receipt shows a push's own segment.
            let is_packable = end - start < LARGE
                && segment
                    .entries()
                    .is_ok_and(|all| !all.is_empty() && !all.iter().any(Entry::is_push));
            let fits = |(first, since): (u64, Time)| {
                end - first <= MAX_PACKED_ENTRIES
                    && segment.heading.time.saturating_sub(since) <= max_span
            };
            match plan.runs.last_mut() {
                _ if !is_packable => open = None,
                Some(run) if open.is_some_and(fits) => run.push(row),
                _ => {
                    plan.runs.push(vec![row]);
                    open = Some((start, segment.start_time()));
                }
            }
            plan.progress = (open.map_or(end, |(first, _)| first), end);
        }
        plan.runs.retain(|run| run.len() > 1);
        Ok(Some(plan))
    }
}
