//! Querying the log for events and requests. Each decision is joined with its outcome.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable};
use serde::{Deserialize, Serialize};
use umbra_ledger::audit::{Chain, Entry, Event, Outcome, Traffic};
use umbra_ledger::{CvmId, MemberId, Time};
use umbra_rules::HostPattern;

use super::AuditLog;
use super::tables::{self, ChainState, Number, Row, Stored, Tag, family, get, row_of};
use crate::{Fallible, StoreError};

/// The most rows that one query returns.
const MAX_LIMIT: usize = 100_000;

/// A query of the audit log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Query {
    /// What the rows must match.
    pub wanted: LogFilter,
    /// Only rows from this time on.
    pub since: Time,
    /// The most rows to return. The newest are kept.
    pub limit: usize,
    /// Only requests that have ended. A follower sets this, to see each request once.
    pub ended: bool,
    /// Ignores `limit`, and returns the rows that arrived after the page with this cursor.
    pub after: Option<u64>,
}

/// Selects either requests or events.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFilter {
    /// Requests.
    Traffic {
        /// Only requests from these CVMs.
        cvms: Option<BTreeSet<CvmId>>,
        /// Only requests to these hosts.
        host: Option<HostPattern>,
        /// Only requests that were refused or cut off.
        blocked: bool,
    },
    /// Events.
    Events {
        /// Only events by this actor.
        actor: Option<String>,
        /// Only this action, or this group of actions, such as `session`.
        action: Option<String>,
        /// Only events that concern this member.
        member: Option<MemberId>,
    },
}

/// A request or an event, and its position in the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logged {
    /// The chain that it was first written for.
    pub chain: Chain,
    /// Its entry number in that chain.
    pub number: u64,
    /// The request or event.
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
    /// Adds this row to `rows`. A copy without an outcome never replaces an existing one.
    pub fn merge_into(self, rows: &mut BTreeMap<(Time, Chain, u64), Self>) {
        if self.has_ended() || !rows.contains_key(&self.key()) {
            rows.insert(self.key(), self);
        }
    }

    fn has_ended(&self) -> bool {
        let LogItem::Request(request) = &self.what else { return true };
        request.outcome.is_some() || request.decision.refused.is_some()
    }

    /// The row's time and position. Rows sort by this key, which is the same on every replica.
    pub fn key(&self) -> (Time, Chain, u64) {
        let time = match &self.what {
            LogItem::Request(request) => request.decision.time,
            LogItem::Event(event) => event.time,
        };
        (time, self.chain, self.number)
    }
}

/// The result of a query.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Page {
    /// The rows, oldest first.
    pub rows: Vec<Logged>,
    /// Pass this as [`Query::after`] to get later rows.
    pub cursor: u64,
}

impl AuditLog {
    /// Runs `query` over every entry written so far.
    pub fn query(&self, query: &Query) -> Result<Page, StoreError> {
        // Ignore a failed flush: on a full disk, committed entries must still be readable.
        let _ = self.flush();
        self.read(|transaction| {
            let mut reader = Reader::new(transaction, query)?;
            let grown = transaction.open_table(tables::GROWN)?;
            let index = transaction.open_table(tables::INDEX)?;
            let end = grown.last()?.map_or(0, |(row, _)| row.value() + 1);
            let cursor = match query.after {
                Some(first) => reader.read_since(first..end)?,
                None => reader.read_newest(&index).map(|()| end)?,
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
    positions: ReadOnlyTable<(Number, u64), Row>,
    outcomes: ReadOnlyTable<(Number, u64), Row>,
    continuations: ReadOnlyTable<(Number, u64), (Number, u64)>,
    rows: BTreeMap<(Time, Chain, u64), Logged>,
}

struct Decoded {
    chain: Chain,
    /// The first entry's number in the original chain.
    first: u64,
    entries: Vec<Entry>,
}

impl<'a> Reader<'a> {
    fn new(transaction: &ReadTransaction, query: &'a Query) -> Fallible<Self> {
        Ok(Self {
            query,
            segments: transaction.open_table(tables::SEGMENTS)?,
            chains: transaction.open_table(tables::CHAINS)?,
            numbers: transaction.open_table(tables::NUMBERS)?,
            positions: transaction.open_table(tables::POSITIONS)?,
            outcomes: transaction.open_table(tables::OUTCOMES)?,
            continuations: transaction.open_table(tables::CONTINUATIONS)?,
            rows: BTreeMap::new(),
        })
    }

    /// The most selective tags such that every matching segment has at least one of them.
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

    fn read_newest(&mut self, index: &ReadOnlyTable<(u32, Time, Row), ()>) -> Fallible<()> {
        let limit = self.query.limit.min(MAX_LIMIT);
        let mut lists = Vec::new();
        for tag in self.tags() {
            let list = index.range((tag, self.query.since, 0)..=(tag, Time::MAX, Row::MAX))?;
            lists.push(list.rev().map_ok(|(key, _)| (key.value().1, key.value().2)));
        }
        for found in lists.into_iter().kmerge_by(|a, b| a.as_ref().ok() > b.as_ref().ok()) {
            let (time, row) = found?;
            // No entry is newer than its segment, so older segments cannot enter a full result.
            if self.rows.len() >= limit
                && self.rows.first_key_value().is_none_or(|(oldest, _)| time < oldest.0)
            {
                break;
            }
            let Some(Decoded { chain, first, entries }) = self.decode(row)? else { continue };
            let family = family(&chain);
            let mut outcomes = outcomes_in(&entries);
            for (at, entry) in (first..).zip(entries) {
                if !self.may_match(&entry) {
                    continue;
                }
                if !outcomes.contains_key(&at)
                    && let Some(row) = self.outcomes.get((family, at))?
                    && let Some(later) = self.decode(row.value())?
                {
                    outcomes.extend(outcomes_in(&later.entries));
                }
                self.add(chain, at, entry, outcomes.remove(&at));
            }
            while self.rows.len() > limit {
                self.rows.pop_first();
            }
        }
        Ok(())
    }

    /// Reads the rows that the segments in `range` add or complete. Returns the next cursor.
    fn read_since(&mut self, range: std::ops::Range<Row>) -> Fallible<Row> {
        for row in range.clone() {
            if self.rows.len() >= MAX_LIMIT {
                return Ok(row);
            }
            let Some(decoded) = self.decode(row)? else { continue };
            let mut earlier: Option<Decoded> = None;
            for (at, entry) in (decoded.first..).zip(&decoded.entries) {
                let Entry::Outcome(outcome) = entry else {
                    self.add(decoded.chain, at, entry.clone(), None);
                    continue;
                };
                let find = |it: &Decoded| {
                    it.entries.get(outcome.of.checked_sub(it.first)? as usize).cloned()
                };
                if find(&decoded).or_else(|| find(earlier.as_ref()?)).is_none() {
                    let Self { numbers, positions, continuations, .. } = &self;
                    let row =
                        row_of(numbers, positions, continuations, &decoded.chain, outcome.of)?;
                    earlier = row.map_or(Ok(None), |row| self.decode(row))?;
                }
                if let Some(decision) = find(&decoded).or_else(|| find(earlier.as_ref()?)) {
                    self.add(decoded.chain, outcome.of, decision, Some(outcome.clone()));
                }
            }
        }
        Ok(range.end)
    }

    /// Decodes the segment at `row`, unless the query excludes its chain or it is unreadable.
    fn decode(&self, row: Row) -> Fallible<Option<Decoded>> {
        let Some(stored) = get::<Stored>(&self.segments, row).unwrap_or_default() else {
            return Ok(None);
        };
        let is_wanted = |state: &ChainState| match (&self.query.wanted, state.chain.subject) {
            (LogFilter::Traffic { cvms, .. }, Some(cvm)) => {
                cvms.as_ref().is_none_or(|cvms| cvms.contains(&cvm))
            }
            (wanted, subject) => subject.is_none() && matches!(wanted, LogFilter::Events { .. }),
        };
        Ok(get(&self.chains, stored.0)?.filter(is_wanted).map(|ChainState { chain, .. }| {
            let segment = stored.segment(chain);
            let entries = segment.entries().unwrap_or_default();
            let first = chain.origin(segment.start().next).1.min(u64::MAX / 2);
            Decoded { chain, first, entries }
        }))
    }

    /// Whether an entry passes the filters that do not need its outcome.
    fn may_match(&self, entry: &Entry) -> bool {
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

    fn add(&mut self, chain: Chain, number: u64, entry: Entry, outcome: Option<Outcome>) {
        let what = match entry {
            _ if !self.may_match(&entry) => return,
            Entry::Event(event) => LogItem::Event(event),
            Entry::Decision(decision) => {
                let request = Traffic { decision: *decision, outcome };
                if let LogFilter::Traffic { blocked: true, .. } = self.query.wanted
                    && request.blocked().is_none()
                {
                    return;
                }
                LogItem::Request(Box::new(request))
            }
            Entry::Outcome(_) | Entry::Record(_) | Entry::Cvm(_) => return,
        };
        let row = Logged { chain: chain.origin(0).0, number, what };
        if !self.query.ended || row.has_ended() {
            row.merge_into(&mut self.rows);
        }
    }
}

/// The outcomes among `entries`, by the number of their decision.
fn outcomes_in(entries: &[Entry]) -> HashMap<u64, Outcome> {
    entries.iter().filter_map(Entry::outcome).map(|outcome| (outcome.of, outcome.clone())).collect()
}
