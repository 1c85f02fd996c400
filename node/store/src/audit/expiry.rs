//! Dropping the segments that have passed their retention period.
//!
//! A segment goes only when two things agree: nodes have held it for that long while they ran, and
//! its date is that long ago. So a wrong clock can have it kept longer, and never dropped sooner.

use std::time::Duration;

use redb::{ReadTransaction, ReadableTable};
use umbra_ledger::{Retention, Time, cbor};

use super::AuditLog;
use super::tables::{BORN, CHAINS, Held, Number, PLACES, Row, SEGMENTS, Stored, age_of, get};
use crate::{Fallible, StoreError};

/// How many segments are dropped in one transaction, during which no entry can be committed.
const EXPIRED_AT_ONCE: usize = 100;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

impl AuditLog {
    /// Says under which setting entries are written from now on.
    pub fn write_under(&self, retention: &Retention) {
        self.journal.lock().retention = retention.tag;
    }

    /// How often [`Self::expire`] is to be called.
    pub fn expiry_interval(retention: &Retention) -> Duration {
        (retention.period / 10).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    /// Drops the segments that have passed their period, but for each chain's checkpoint.
    pub fn expire(&self, retention: &Retention) -> Result<(), StoreError> {
        let mut next = Some(0);
        while let Some(first) = next {
            let epoch = self.epoch();
            let mut rows = Vec::new();
            next =
                self.read(|transaction| self.find_due(transaction, retention, first, &mut rows))?;
            // Even with nothing to drop, this stores the uptime.
            self.write(|tables| {
                // Rows mean other segments in a database that has replaced a damaged one.
                let mut rows = rows.iter().filter(|_| self.epoch() == epoch);
                rows.try_for_each(|row| tables.make_checkpoint(*row))
            })?;
        }
        Ok(())
    }

    /// Adds due segments of the chains from `first` on to `rows`. Says where to go on, if it is full.
    fn find_due(
        &self,
        transaction: &ReadTransaction,
        retention: &Retention,
        first: Number,
        rows: &mut Vec<Row>,
    ) -> Fallible<Option<Number>> {
        let places = transaction.open_table(PLACES)?;
        let segments = transaction.open_table(SEGMENTS)?;
        let born = transaction.open_table(BORN)?;
        let uptime = self.uptime.lock().read();
        let now = self.machine.now();
        for chain in transaction.open_table(CHAINS)?.range(first..)? {
            let (number, held) = chain?;
            let number = number.value();
            let held: Held = cbor::decode(held.value())?;
            let period = retention.period_of(&held.chain).as_millis() as Time;
            for place in places.range((number, 0)..=(number, u64::MAX))? {
                let row = place?.1.value();
                let stored = get::<Stored>(&segments, row).unwrap_or_default();
                let Some(stored) = stored.filter(Stored::has_entries) else { continue };
                let counted = age_of(&born, row, uptime)?;
                let by_date = now.saturating_sub(stored.heading().time);
                if counted.min(by_date) < period {
                    break;
                }
                if rows.len() == EXPIRED_AT_ONCE {
                    return Ok(Some(number));
                }
                rows.push(row);
            }
        }
        Ok(None)
    }
}
