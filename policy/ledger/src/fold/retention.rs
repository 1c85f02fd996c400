//! How long nodes keep audit entries.
//!
//! A node starts new chains when the period changes, and names the new setting in them. So which
//! period covers an entry follows from signatures and the DAG, and from nobody's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::register::Register;
use crate::act::{Role, SetRetention, ShortenRetention};
use crate::audit::{Chain, RetentionTag};
use crate::authority::{Roll, Tally, View};
use crate::dag::{Dag, Ix, NOW};
use crate::{Act, MemberId, Time};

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
    /// When the team made its first new recovery key. Until then, nodes of version 1 may have dropped
    /// entries by their own rule.
    upgraded: Option<Time>,
    /// How many settings the threshold has signed. It only grows, so a replica with fewer is behind.
    pub count: usize,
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
                .map(|terms| {
                    terms
                        .expired(now)
                        .min(self.upgraded.unwrap_or(now).saturating_sub(terms.initial))
                })
                .fold(self.untagged.expired(now), Time::max),
        };
        expired.saturating_add(CLOCK_SKEW)
    }

    /// The longest period that the team has ever had.
    pub fn longest(&self) -> Duration {
        Duration::from_millis(self.untagged.longest)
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
            upgraded: None,
            count: 0,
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

/// The records that have set the retention period.
#[derive(Debug, Default)]
pub(super) struct RetentionHistory {
    current: Register<(Time, RetentionTag)>,
    proposed: BTreeMap<Ix, Proposed>,
}

/// A setting, as its signers knew the team. Nodes may have written entries under it before something
/// concurrent voided it, so it goes on lengthening periods even then.
#[derive(Debug)]
struct Proposed {
    period: Time,
    threshold: usize,
    signatures: Vec<(Ix, MemberId)>,
}

impl Proposed {
    fn was_signed_before(&self, dag: &Dag, at: Ix) -> bool {
        let known = self.signatures.iter().filter(|(signature, _)| dag.precedes(*signature, at));
        known.map(|(_, admin)| admin).collect::<BTreeSet<_>>().len() >= self.threshold
    }
}

impl RetentionHistory {
    /// Notes the record at `at`, if it sets the period or approves of that.
    pub(super) fn note_signature(&mut self, dag: &Dag, roll: &Roll, at: Ix) {
        let record = match dag[at].act() {
            Act::SetRetention(SetRetention { seconds })
            | Act::ShortenRetention(ShortenRetention { seconds }) => {
                let period = seconds.saturating_mul(1000);
                let threshold = roll.threshold(dag, at);
                self.proposed.insert(at, Proposed { period, threshold, signatures: Vec::new() });
                Some(at)
            }
            Act::Approve(approve) => dag.place_before(&approve.proposal, at),
            _ => None,
        };
        if let Some(proposed) = record.and_then(|record| self.proposed.get_mut(&record)) {
            let signer = roll.signer(dag, &dag[at].author(), at, View::Past);
            let admin = signer.filter(|it| it.role == Role::Admin);
            proposed.signatures.extend(admin.map(|it| (at, it.member)));
        }
    }

    pub(super) fn set(&mut self, dag: &Dag, tally: &Tally, record: Ix, seconds: u64) {
        self.current.set(dag, tally, record, (seconds.saturating_mul(1000), tag_of(dag, record)));
    }

    pub(super) fn snapshot(&self, dag: &Dag, roll: &Roll, tally: &Tally) -> Retention {
        let signed = self.proposed.iter().filter(|(_, it)| it.was_signed_before(dag, NOW));
        let mut all = Vec::from_iter(signed.map(|(record, proposed)| {
            let signed = proposed.signatures.iter().map(|(at, _)| dag[*at].time()).max();
            let is_known_to_version_1 = matches!(dag[*record].act(), Act::SetRetention(_));
            let period = proposed.period;
            (*record, Setting { period, signed: signed.unwrap_or(0), is_known_to_version_1 })
        }));
        all.sort_by_key(|(record, setting)| (setting.signed, dag[*record].hash()));

        let mut settings = BTreeMap::new();
        for (record, setting) in all.iter().filter(|(it, _)| tally.passed_before(dag, *it, NOW)) {
            let is_later = |other: &Ix| !self.proposed[other].was_signed_before(dag, *record);
            let later = all.iter().filter(|(other, _)| is_later(other));
            let terms = setting.terms(later.map(|(_, other)| *other));
            // A tag is short enough to be matched on purpose, which must not shorten anything.
            let known = settings.entry(tag_of(dag, *record)).or_insert(terms);
            if terms.longest > known.longest {
                *known = terms;
            }
        }
        // The stricter of two periods is the one that loses less.
        let current = self.current.values().max();
        Retention {
            period: Duration::from_millis(current.map_or(DEFAULT_PERIOD, |(period, _)| *period)),
            tag: current.map(|(_, tag)| *tag),
            settings,
            untagged: Setting::DEFAULT.terms(all.iter().map(|(_, setting)| *setting)),
            upgraded: roll.first_recovery_key_time(dag),
            count: all.len(),
        }
    }
}

fn tag_of(dag: &Dag, record: Ix) -> RetentionTag {
    let [a, b, c, d, ..] = dag[record].hash().0;
    RetentionTag::from_be_bytes([a, b, c, d])
}
