//! How long nodes keep audit entries.
//!
//! A node starts new chains when the period changes, and names the new setting in them. So which
//! period covers an entry follows from signatures and the DAG, and from nobody's clock.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::register::Register;
use crate::act::{SetRetention, ShortenRetention};
use crate::audit::{Chain, RetentionTag};
use crate::authority::Tally;
use crate::dag::{Dag, Ix};
use crate::{Act, Time};

const DEFAULT_PERIOD: Time = 90 * 86_400_000;
const CLOCK_SKEW: Time = 300_000;

/// How long nodes keep audit entries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The period for entries that are written now.
    pub period: Duration,
    /// The setting that has that period, unless it is the default.
    pub tag: Option<RetentionTag>,
    settings: BTreeMap<RetentionTag, Terms>,
    /// For chains that name no setting, or one that is unknown here.
    untagged: Terms,
}

/// What holds for the entries that were written under one setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Terms {
    /// The setting's own period.
    initial: Time,
    /// The longest period since.
    longest: Time,
    /// Up to when entries had expired before a longer period came.
    expired_until: Time,
    /// Whether version 1 knows the setting, and so has applied it to its own, untagged chains.
    is_known_to_version_1: bool,
}

impl Terms {
    fn expired(&self, now: Time) -> Time {
        let before_raises = self.expired_until.min(now.saturating_sub(self.initial));
        now.saturating_sub(self.longest).max(before_raises)
    }
}

impl Retention {
    /// How long the entries of `chain` are kept: the longest period since they were written.
    pub fn period_of(&self, chain: &Chain) -> Duration {
        Duration::from_millis(self.terms_of(chain).unwrap_or(&self.untagged).longest)
    }

    /// Up to when a node may rightly have dropped entries of `chain`, if its clock is a little ahead.
    pub fn expired(&self, chain: &Chain, now: Time) -> Time {
        let expired = match self.terms_of(chain) {
            Some(terms) => terms.expired(now),
            None => (self.settings.values())
                .filter(|terms| terms.is_known_to_version_1)
                .map(|terms| terms.expired(now))
                .fold(self.untagged.expired(now), Time::max),
        };
        expired.saturating_add(CLOCK_SKEW)
    }

    /// The act that sets the period to `seconds`.
    pub fn change_to(&self, seconds: u64) -> Act {
        match seconds.saturating_mul(1000) < self.untagged.longest {
            true => ShortenRetention { seconds }.into(),
            false => SetRetention { seconds }.into(),
        }
    }

    fn terms_of(&self, chain: &Chain) -> Option<&Terms> {
        self.settings.get(&chain.salvage?.boot)
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            period: Duration::from_millis(DEFAULT_PERIOD),
            tag: None,
            settings: BTreeMap::new(),
            untagged: Setting::DEFAULT.terms([]),
        }
    }
}

/// One setting of the period, with the time of its last signature.
#[derive(Debug, Clone, Copy)]
struct Setting {
    period: Time,
    signed: Time,
    is_known_to_version_1: bool,
}

impl Setting {
    const DEFAULT: Self = Self { period: DEFAULT_PERIOD, signed: 0, is_known_to_version_1: true };

    /// `later` are the settings that came after it or beside it, in the order of their signing.
    fn terms(self, later: impl IntoIterator<Item = Self>) -> Terms {
        let mut terms = Terms {
            initial: self.period,
            longest: self.period,
            expired_until: 0,
            is_known_to_version_1: self.is_known_to_version_1,
        };
        for setting in later {
            if setting.period > terms.longest {
                let expired = setting.signed.max(self.signed).saturating_sub(terms.longest);
                terms.expired_until = terms.expired_until.max(expired);
                terms.longest = setting.period;
            }
        }
        terms
    }
}

/// The records that have set the retention period, each with its period in milliseconds.
#[derive(Debug, Default)]
pub(super) struct RetentionHistory {
    current: Register<(Time, RetentionTag)>,
    records: Vec<(Ix, Time)>,
}

impl RetentionHistory {
    pub(super) fn set(&mut self, dag: &Dag, tally: &Tally, record: Ix, seconds: u64) {
        let period = seconds.saturating_mul(1000);
        self.current.set(dag, tally, record, (period, tag_of(dag, record)));
        self.records.push((record, period));
    }

    pub(super) fn snapshot(&self, dag: &Dag, tally: &Tally) -> Retention {
        // The stricter of two periods is the one that loses less.
        let Some(&(period, tag)) = self.current.values().max() else { return Retention::default() };
        let ballot = |record: Ix| &tally.0[&record].ballot;
        let mut all = Vec::from_iter(self.records.iter().map(|&(record, period)| {
            let signed = ballot(record).votes.iter().map(|vote| dag[vote.at].time()).max();
            let is_known_to_version_1 = matches!(dag[record].act(), Act::SetRetention(_));
            (record, Setting { period, signed: signed.unwrap_or(0), is_known_to_version_1 })
        }));
        all.sort_by_key(|(record, setting)| (setting.signed, dag[*record].hash()));

        let mut settings = BTreeMap::new();
        for (record, setting) in &all {
            let later = all.iter().filter(|(other, _)| !ballot(*other).passed_before(dag, *record));
            let terms = setting.terms(later.map(|(_, other)| *other));
            // A tag is short enough to be matched on purpose, which must not shorten anything.
            let known = settings.entry(tag_of(dag, *record)).or_insert(terms);
            if terms.longest > known.longest {
                *known = terms;
            }
        }
        Retention {
            period: Duration::from_millis(period),
            tag: Some(tag),
            settings,
            untagged: Setting::DEFAULT.terms(all.iter().map(|(_, setting)| *setting)),
        }
    }
}

fn tag_of(dag: &Dag, record: Ix) -> RetentionTag {
    let [a, b, c, d, ..] = dag[record].hash().0;
    RetentionTag::from_be_bytes([a, b, c, d])
}
