//! How long nodes keep audit entries.
//!
//! When the retention period changes, a node starts new chains and tags them with the new setting.
//! So the period that covers an entry follows from signatures and the DAG, and needs no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::register::Register;
use crate::act::{SetRetention, ShortenRetention};
use crate::audit::{Chain, RetentionTag};
use crate::authority::{Membership, Tally, View};
use crate::dag::{Dag, Ix, NOW};
use crate::{Act, CLOCK_SKEW, MemberId, Time};

const DEFAULT_PERIOD: Time = 90 * 86_400_000;

/// How long nodes keep audit entries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The period for entries that are written now.
    pub period: Duration,
    /// The tag of the setting with that period, or `None` for the default period.
    pub tag: Option<RetentionTag>,
    settings: BTreeMap<RetentionTag, Terms>,
    /// The terms for chains with no tag, or with a tag that this replica does not know.
    untagged: Terms,
    /// When the team registered its first recovery key. Until then, nodes of version 1 may have
    /// dropped entries under their own rule.
    upgraded: Option<Time>,
    /// How many settings the threshold has signed. It only grows, so a replica with fewer is behind.
    pub count: usize,
}

/// How long the entries that were written under one setting are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Terms {
    /// The setting's own period.
    initial: Time,
    /// The longest period that has been set since. Raising the period also keeps existing entries.
    longest: Time,
    /// Entries up to this time had already expired when a longer period was set.
    expired_until: Time,
    /// Whether version 1 knows the setting, and so has applied it to its own, untagged chains.
    is_known_to_version_1: bool,
}

impl Terms {
    /// The time up to which entries may be gone. A longer period does not invalidate earlier drops:
    /// if 90 days becomes 400 on day 200, the entries up to day 110 stay expired.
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

    /// The time up to which a node may have dropped entries of `chain`, allowing for clock skew.
    pub fn expired(&self, chain: &Chain, now: Time) -> Time {
        // Version 1 applied each setting that it knew to untagged chains, until the team upgraded.
        let upgraded = self.upgraded.unwrap_or(now);
        let expired = match self.terms_of(chain) {
            Some(terms) => terms.expired(now),
            None => (self.settings.values())
                .filter(|terms| terms.is_known_to_version_1)
                .map(|terms| terms.expired(now).min(upgraded.saturating_sub(terms.initial)))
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
        self.settings.get(&chain.retention_tag()?)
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

    /// This setting's terms. `later` are the later and concurrent settings, in order of signing.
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

/// A setting and its signatures, ignoring concurrent revocations. Nodes may have written entries
/// under a setting before it was voided, so even a voided setting can lengthen retention.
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
    /// Records the signature at `at`, if that record sets the period or approves such a setting.
    pub(super) fn note_signature(&mut self, dag: &Dag, membership: &Membership, at: Ix) {
        let record = match dag[at].act() {
            Act::SetRetention(SetRetention { seconds })
            | Act::ShortenRetention(ShortenRetention { seconds }) => {
                let period = seconds.saturating_mul(1000);
                let threshold = membership.threshold(dag, at);
                self.proposed.insert(at, Proposed { period, threshold, signatures: Vec::new() });
                Some(at)
            }
            Act::Approve(approve) => dag.index_before(&approve.proposal, at),
            _ => None,
        };
        if let Some(proposed) = record.and_then(|record| self.proposed.get_mut(&record)) {
            let admin = membership.admin_author(dag, at, View::Past);
            proposed.signatures.extend(admin.map(|member| (at, member)));
        }
    }

    pub(super) fn set(&mut self, dag: &Dag, tally: &Tally, record: Ix, seconds: u64) {
        self.current.set(dag, tally, record, (seconds.saturating_mul(1000), tag_of(dag, record)));
    }

    /// Every setting, because old entries keep their periods.
    pub(super) fn records(&self) -> impl Iterator<Item = Ix> {
        self.proposed.keys().copied()
    }

    pub(super) fn snapshot(&self, dag: &Dag, membership: &Membership, tally: &Tally) -> Retention {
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
            // A tag has only 32 bits, so someone can make two collide. The longer period then wins.
            let known = settings.entry(tag_of(dag, *record)).or_insert(terms);
            if terms.longest > known.longest {
                *known = terms;
            }
        }
        // Of concurrent periods the longest wins, because it loses the fewest entries.
        let current = self.current.values().max();
        Retention {
            period: Duration::from_millis(current.map_or(DEFAULT_PERIOD, |(period, _)| *period)),
            tag: current.map(|(_, tag)| *tag),
            settings,
            untagged: Setting::DEFAULT.terms(all.iter().map(|(_, setting)| *setting)),
            upgraded: membership.first_recovery_key_time(dag),
            count: all.len(),
        }
    }
}

fn tag_of(dag: &Dag, record: Ix) -> RetentionTag {
    let [a, b, c, d, ..] = dag[record].hash().0;
    RetentionTag::from_be_bytes([a, b, c, d])
}
