//! Dropping the segments that have passed their retention period.
//!
//! A segment is dropped only when two measures both reach the period: the uptime for which nodes
//! have held it, and the wall-clock time since its date. So a wrong clock can only delay expiry.

use std::time::Duration;

use redb::{ReadTransaction, ReadableTable};
use umbra_ledger::{Retention, Time, cbor};

use super::AuditLog;
use super::tables::{
    CHAINS, CREATED, ChainState, Number, POSITIONS, Row, SEGMENTS, Stored, age_of, get,
};
use crate::{Fallible, StoreError};

/// The most segments that one transaction drops. No entry can be committed while it runs.
const MAX_EXPIRED_PER_COMMIT: usize = 100;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

impl AuditLog {
    /// Sets the retention setting for the entries that are written from now on.
    pub fn set_retention(&self, retention: &Retention) {
        self.journal.lock().retention = retention.tag;
    }

    /// How often to call [`Self::expire`].
    pub fn expiry_interval(retention: &Retention) -> Duration {
        (retention.period / 10).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    /// Drops expired segments. The last one of each chain leaves its heading as a checkpoint.
    pub fn expire(&self, retention: &Retention) -> Result<(), StoreError> {
        let mut next = Some(0);
        while let Some(first) = next {
            let epoch = self.epoch();
            let mut rows = Vec::new();
            next = self
                .read(|transaction| self.find_expired(transaction, retention, first, &mut rows))?;
            // Write even if nothing has expired, to store the uptime.
            self.write(|tables| {
                // If the database has been replaced after damage, the rows refer to other segments.
                let mut rows = rows.iter().filter(|_| self.epoch() == epoch);
                rows.try_for_each(|row| tables.make_checkpoint(*row))
            })?;
        }
        Ok(())
    }

    /// Adds the expired segments of the chains from `first` on to `rows`. If `rows` fills up,
    /// returns the chain at which to continue.
    fn find_expired(
        &self,
        transaction: &ReadTransaction,
        retention: &Retention,
        first: Number,
        rows: &mut Vec<Row>,
    ) -> Fallible<Option<Number>> {
        let positions = transaction.open_table(POSITIONS)?;
        let segments = transaction.open_table(SEGMENTS)?;
        let created = transaction.open_table(CREATED)?;
        let uptime = self.uptime.lock().read();
        let now = self.machine.now();
        for chain in transaction.open_table(CHAINS)?.range(first..)? {
            let (number, state) = chain?;
            let number = number.value();
            let state: ChainState = cbor::decode(state.value())?;
            let period = retention.period_of(&state.chain).as_millis() as Time;
            for position in positions.range((number, 0)..=(number, u64::MAX))? {
                let row = position?.1.value();
                let stored = get::<Stored>(&segments, row).unwrap_or_default();
                let Some(stored) = stored.filter(Stored::has_entries) else { continue };
                let by_uptime = age_of(&created, row, uptime)?;
                let by_date = now.saturating_sub(stored.heading().time);
                if by_uptime.min(by_date) < period {
                    break;
                }
                if rows.len() == MAX_EXPIRED_PER_COMMIT {
                    return Ok(Some(number));
                }
                rows.push(row);
            }
        }
        Ok(None)
    }
}
