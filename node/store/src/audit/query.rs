//! Reading events and requests back from the log, each decision joined with its outcome.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable};
use serde::{Deserialize, Serialize};
use umbra_ledger::audit::{Chain, Entry, Event, Outcome, Traffic};
use umbra_ledger::{CvmId, MemberId, Time};
use umbra_rules::HostPattern;

use super::AuditLog;
use super::tables::{
    CHAINS, GROWN, Held, INDEX, NUMBERS, Number, OUTCOMES, PLACES, Row, SEGMENTS, SEQUELS, Stored,
    Tag, family, get, row_of,
};
use crate::{Fallible, StoreError};

/// The most rows that one query returns.
const MAX_LIMIT: usize = 100_000;

/// Which rows are wanted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Query {
    /// Of which kind.
    pub wanted: LogFilter,
    /// Only those from this time on.
    pub since: Time,
    /// Only the newest so many.
    pub limit: usize,
    /// Only requests that have ended, for a follower, who is shown the others when they do.
    pub ended: bool,
    /// In place of `limit`: those that have arrived since the page that gave this cursor.
    pub after: Option<u64>,
}

/// Requests or events, and what they must match.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFilter {
    /// Requests.
    Traffic {
        /// Only those of these CVMs.
        cvms: Option<BTreeSet<CvmId>>,
        /// Only those to these hosts.
        host: Option<HostPattern>,
        /// Only those that were refused or cut.
        blocked: bool,
    },
    /// Events.
    Events {
        /// Only those of this actor.
        actor: Option<String>,
        /// Only this action, or this group of them.
        action: Option<String>,
        /// Only those that concern this member.
        member: Option<MemberId>,
    },
}

/// A request or an event, and its place.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logged {
    /// Its chain.
    pub chain: Chain,
    /// Its number there.
    pub number: u64,
    /// The thing itself.
    pub what: LogItem,
}

/// A request or an event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogItem {
    /// A request.
    Request(Box<Traffic>),
    /// An event.
    Event(Box<Event>),
}

impl Logged {
    /// Adds it to `rows`, where another copy of it may have an outcome that it lacks.
    pub fn merge_into(self, rows: &mut BTreeMap<(Time, Chain, u64), Self>) {
        if self.has_ended() || !rows.contains_key(&self.key()) {
            rows.insert(self.key(), self);
        }
    }

    fn has_ended(&self) -> bool {
        !matches!(&self.what, LogItem::Request(it) if it.outcome.is_none() && it.decision.refused.is_none())
    }
    /// Its time and its place, which is the same on every replica and orders the rows.
    pub fn key(&self) -> (Time, Chain, u64) {
        let time = match &self.what {
            LogItem::Request(request) => request.decision.time,
            LogItem::Event(event) => event.time,
        };
        (time, self.chain, self.number)
    }
}

/// Some rows, oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Page {
    /// The rows.
    pub rows: Vec<Logged>,
    /// For [`Query::after`].
    pub cursor: u64,
}

impl AuditLog {
    /// The rows that `query` asks for, up to this moment.
    pub fn query(&self, query: &Query) -> Result<Page, StoreError> {
        // On a full disk, what has been committed can still be read.
        let _ = self.flush();
        self.read(|transaction| {
            let mut reader = Reader::new(transaction, query)?;
            let end = transaction.open_table(GROWN)?.last()?.map_or(0, |(row, _)| row.value() + 1);
            let cursor = match query.after {
                Some(first) => reader.arrived(first..end)?,
                None => reader.newest(&transaction.open_table(INDEX)?).map(|()| end)?,
            };
            Ok(Page { rows: reader.rows.into_values().collect(), cursor })
        })
    }
}

struct Reader<'a> {
    query: &'a Query,
    segments: ReadOnlyTable<Row, &'static [u8]>,
    chains: ReadOnlyTable<Number, &'static [u8]>,
    numbers: ReadOnlyTable<&'static [u8; 32], Number>,
    places: ReadOnlyTable<(Number, u64), Row>,
    outcomes: ReadOnlyTable<(Number, u64), Row>,
    sequels: ReadOnlyTable<(Number, u64), (Number, u64)>,
    rows: BTreeMap<(Time, Chain, u64), Logged>,
}

/// A segment, decoded.
struct Opened {
    chain: Chain,
    /// As numbered in the chain of origin.
    first: u64,
    entries: Vec<Entry>,
}

impl<'a> Reader<'a> {
    fn new(transaction: &ReadTransaction, query: &'a Query) -> Fallible<Self> {
        Ok(Self {
            query,
            segments: transaction.open_table(SEGMENTS)?,
            chains: transaction.open_table(CHAINS)?,
            numbers: transaction.open_table(NUMBERS)?,
            places: transaction.open_table(PLACES)?,
            outcomes: transaction.open_table(OUTCOMES)?,
            sequels: transaction.open_table(SEQUELS)?,
            rows: BTreeMap::new(),
        })
    }

    /// The tags of which every wanted segment has one: the rarest that the query allows.
    fn tags(&self) -> BTreeSet<u32> {
        let LogFilter::Traffic { cvms, host, blocked } = &self.query.wanted else {
            return [Tag::Events.key()].into();
        };
        let host = host.as_ref().map(ToString::to_string).filter(|host| host != "*");
        match (host.as_deref().map(|host| (host, host.strip_prefix("*."))), cvms) {
            _ if *blocked => [Tag::Blocked.key()].into(),
            (Some((host, None)), _) => [Tag::Host(host).key()].into(),
            (Some((_, Some(domain))), _) if domain.contains('.') => {
                [Tag::Domain(domain).key()].into()
            }
            (_, Some(cvms)) => cvms.iter().map(|cvm| Tag::Cvm(cvm).key()).collect(),
            _ => [Tag::Kept.key()].into(),
        }
    }

    fn newest(&mut self, index: &ReadOnlyTable<(u32, Time, Row), ()>) -> Fallible<()> {
        let limit = self.query.limit.min(MAX_LIMIT);
        let mut lists = Vec::new();
        for tag in self.tags() {
            let list = index.range((tag, self.query.since, 0)..=(tag, Time::MAX, Row::MAX))?;
            lists.push(list.rev().map_ok(|(key, _)| (key.value().1, key.value().2)));
        }
        for found in lists.into_iter().kmerge_by(|a, b| a.as_ref().ok() > b.as_ref().ok()) {
            let (time, row) = found?;
            // No entry is newer than its segment.
            if self.rows.len() >= limit
                && self.rows.first_key_value().is_none_or(|(oldest, _)| time < oldest.0)
            {
                break;
            }
            let Some(Opened { chain, first, entries }) = self.open(row)? else { continue };
            let family = family(&chain);
            let mut outcomes: HashMap<u64, Outcome> =
                entries.iter().filter_map(Entry::outcome).map(|it| (it.of, it.clone())).collect();
            for (at, entry) in
                (first..).zip(entries).filter(|(_, entry)| self.may_want(entry)).collect_vec()
            {
                let mut outcome = outcomes.remove(&at);
                if outcome.is_none()
                    && let Some(later) = self.outcomes.get((family, at))?
                {
                    let later = self.open(later.value())?.map(|it| it.entries).unwrap_or_default();
                    outcomes.extend(
                        later.iter().filter_map(Entry::outcome).map(|it| (it.of, it.clone())),
                    );
                    outcome = outcomes.remove(&at);
                }
                self.take((chain, at), entry, outcome);
            }
            while self.rows.len() > limit {
                self.rows.pop_first();
            }
        }
        Ok(())
    }

    /// Reads the rows that the segments in `range` complete, and says how far it came.
    fn arrived(&mut self, range: std::ops::Range<Row>) -> Fallible<Row> {
        for row in range.clone() {
            if self.rows.len() >= MAX_LIMIT {
                return Ok(row);
            }
            let Some(opened) = self.open(row)? else { continue };
            let mut earlier: Option<Opened> = None;
            for (at, entry) in (opened.first..).zip(&opened.entries) {
                let Entry::Outcome(outcome) = entry else {
                    self.take((opened.chain, at), entry.clone(), None);
                    continue;
                };
                let find = |it: &Opened| {
                    it.entries.get(outcome.of.checked_sub(it.first)? as usize).cloned()
                };
                if find(&opened).or_else(|| find(earlier.as_ref()?)).is_none() {
                    earlier = row_of(
                        &self.numbers,
                        &self.places,
                        &self.sequels,
                        &opened.chain,
                        outcome.of,
                    )?
                    .map(|row| self.open(row))
                    .transpose()?
                    .flatten();
                }
                if let Some(decision) = find(&opened).or_else(|| find(earlier.as_ref()?)) {
                    self.take((opened.chain, outcome.of), decision, Some(outcome.clone()));
                }
            }
        }
        Ok(range.end)
    }

    /// A stored segment, unless its chain is not wanted or it does not read.
    fn open(&self, row: Row) -> Fallible<Option<Opened>> {
        let Some(stored) = get::<Stored>(&self.segments, row).unwrap_or_default() else {
            return Ok(None);
        };
        let is_wanted = |held: &Held| match (&self.query.wanted, held.chain.subject) {
            (LogFilter::Traffic { cvms, .. }, Some(cvm)) => {
                cvms.as_ref().is_none_or(|cvms| cvms.contains(&cvm))
            }
            (wanted, subject) => subject.is_none() && matches!(wanted, LogFilter::Events { .. }),
        };
        Ok(get(&self.chains, stored.0)?.filter(is_wanted).map(|Held { chain, .. }| {
            let entries = stored.segment(chain).entries().unwrap_or_default();
            Opened {
                chain,
                first: chain.origin(stored.heading().at.next).1.min(u64::MAX / 2),
                entries,
            }
        }))
    }

    /// Whether an entry is wanted, as far as can be told without its outcome.
    fn may_want(&self, entry: &Entry) -> bool {
        entry.time() >= Some(self.query.since)
            && match (&self.query.wanted, entry) {
                (LogFilter::Traffic { host, .. }, Entry::Decision(decision)) => {
                    host.as_ref().is_none_or(|pattern| match pattern {
                        HostPattern::Exact(host) => host.to_string() == decision.host,
                        _ => decision.host.parse().is_ok_and(|host| pattern.matches(&host)),
                    })
                }
                (LogFilter::Events { actor, action, member }, Entry::Event(event)) => {
                    member.is_none_or(|member| event.concerns.contains(&member))
                        && event.matches(actor.as_deref(), action.as_deref())
                }
                _ => false,
            }
    }

    fn take(&mut self, (chain, number): (Chain, u64), entry: Entry, outcome: Option<Outcome>) {
        let what = match entry {
            _ if !self.may_want(&entry) => return,
            Entry::Event(event) => LogItem::Event(event),
            Entry::Decision(decision) => {
                let has_ended = outcome.is_some() || decision.refused.is_some();
                let request = Traffic { decision: *decision, outcome };
                let only_blocked =
                    matches!(self.query.wanted, LogFilter::Traffic { blocked: true, .. });
                if (self.query.ended && !has_ended) || (only_blocked && request.blocked().is_none())
                {
                    return;
                }
                LogItem::Request(Box::new(request))
            }
            Entry::Outcome(_) => return,
        };
        Logged { chain: chain.origin(0).0, number, what }.merge_into(&mut self.rows);
    }
}
