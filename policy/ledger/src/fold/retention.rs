//! How long nodes keep audit entries.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::register::Register;
use crate::Time;
use crate::authority::Tally;
use crate::dag::{Dag, Ix};

const DEFAULT_RETENTION: u64 = 90 * 86_400;
const CLOCK_SKEW: Time = 300_000;

/// How long nodes keep audit entries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The period that holds now.
    pub period: Duration,
    /// Up to when entries were dropped under periods that have since been replaced.
    dropped_until: Time,
}

impl Retention {
    /// Up to when a node may rightly have dropped audit entries, if its clock is a little ahead.
    pub fn expired(&self, now: Time) -> Time {
        let due = now.saturating_sub(self.period.as_millis().try_into().unwrap_or(Time::MAX));
        due.max(self.dropped_until).saturating_add(CLOCK_SKEW)
    }
}

/// The records that have set the retention period, each with its number of seconds.
#[derive(Debug, Default)]
pub(super) struct RetentionHistory {
    current: Register<u64>,
    records: Vec<(Ix, u64)>,
}

impl RetentionHistory {
    pub(super) fn set(&mut self, dag: &Dag, tally: &Tally, record: Ix, seconds: u64) {
        self.current.set(dag, tally, record, seconds);
        self.records.push((record, seconds));
    }

    pub(super) fn snapshot(&self, dag: &Dag, tally: &Tally) -> Retention {
        // The stricter of two periods is the one that loses less.
        let seconds = self.current.values().copied().max().unwrap_or(DEFAULT_RETENTION);
        let period = Duration::from_secs(seconds);
        Retention { period, dropped_until: self.dropped_until(dag, tally) }
    }

    /// A retention time held until the last signature on the first record that came after it. One that
    /// a concurrent record overrides is taken to have held until the newest of them.
    fn dropped_until(&self, dag: &Dag, tally: &Tally) -> Time {
        let signed =
            |record: &Ix| tally.0[record].ballot.votes.iter().map(|vote| dag[vote.at].time()).max();
        let longest = self.current.values().max();
        let all = self
            .records
            .iter()
            .map(|(record, seconds)| (Some(*record), *seconds))
            .chain([(None, DEFAULT_RETENTION)]);
        let dropped = all.filter_map(|(record, seconds)| {
            let later = self.records.iter().filter(|(later, _)| {
                record.is_none_or(|it| it != *later && dag.precedes(it, *later))
            });
            let overridden = || {
                self.records
                    .iter()
                    .filter(|_| longest > Some(&seconds))
                    .filter_map(|(it, _)| signed(it))
                    .max()
            };
            let until = later.filter_map(|(later, _)| signed(later)).min().or_else(overridden)?;
            Some(until.saturating_sub(seconds.saturating_mul(1000)))
        });
        dropped.max().unwrap_or(0)
    }
}
