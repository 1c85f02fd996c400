//! Reading requests back from the log, each decision joined with its outcome.

use std::collections::{BTreeSet, HashMap};

use redb::{ReadOnlyTable, ReadTransaction, ReadableDatabase, ReadableTable};
use serde::{Deserialize, Serialize};
use umbra_ledger::audit::{Chain, Decision, Entry, Segment, Traffic};
use umbra_ledger::{CvmId, Time, cbor};
use umbra_rules::HostPattern;

use super::{PLACES, SEGMENTS, TrafficLog};
use crate::{AtPath, Fallible, StoreError};

/// The most requests that one query returns.
const MAX_LIMIT: usize = 100_000;
/// Entries are committed within this long of each other in time, even on a struggling disk.
const DISORDER: Time = 60_000;

/// Which requests are wanted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Query {
    /// Only those of these CVMs.
    pub cvms: Option<BTreeSet<CvmId>>,
    /// Only those to these hosts.
    pub host: Option<HostPattern>,
    /// Only those that were refused or cut.
    pub blocked: bool,
    /// Only those from this time on.
    pub since: Time,
    /// Only the newest so many.
    pub limit: usize,
    /// Only those that have ended.
    pub ended: bool,
    /// In place of `limit`: those that have ended since the page that gave this cursor.
    pub after: Option<u64>,
}

/// Some requests, oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Page {
    /// The requests.
    pub rows: Vec<Traffic>,
    /// For [`Query::after`].
    pub cursor: u64,
}

impl TrafficLog {
    /// The requests that `query` asks for, up to this moment.
    pub fn query(&self, query: &Query) -> Result<Page, StoreError> {
        self.flush()?;
        let read = || -> Fallible<Page> {
            let database = self.database()?;
            let reader = Reader::new(&database.begin_read()?, query)?;
            let mut page = match query.after {
                Some(cursor) => reader.ended_since(cursor)?,
                None => reader.newest()?,
            };
            page.rows.sort_by_key(|row| row.decision.time);
            Ok(page)
        };
        read().at(&self.path)
    }
}

struct Reader<'a> {
    query: &'a Query,
    segments: ReadOnlyTable<u64, &'static [u8]>,
    places: ReadOnlyTable<(&'static [u8; 32], u64), u64>,
}

/// A segment's entries, each with its number in the chain.
type Numbered = Vec<(u64, Entry)>;

impl<'a> Reader<'a> {
    fn new(transaction: &ReadTransaction, query: &'a Query) -> Fallible<Self> {
        Ok(Self {
            query,
            segments: transaction.open_table(SEGMENTS)?,
            places: transaction.open_table(PLACES)?,
        })
    }

    fn newest(&self) -> Fallible<Page> {
        let cursor = self.segments.last()?.map_or(0, |(row, _)| row.value() + 1);
        let limit = self.query.limit.min(MAX_LIMIT);
        let (mut rows, mut outcomes) = (Vec::new(), HashMap::new());
        'segments: for stored in self.segments.iter()?.rev() {
            let Some((chain, entries)) = self.open(stored?.1.value())? else { continue };
            for (number, entry) in entries.into_iter().rev() {
                match entry {
                    Entry::Outcome(outcome) => drop(outcomes.insert((chain, outcome.of), outcome)),
                    Entry::Decision(decision) => {
                        if rows.len() >= limit || decision.time + DISORDER < self.query.since {
                            break 'segments;
                        }
                        let outcome = outcomes.remove(&(chain, number));
                        let row = Traffic { cvm: chain.subject, decision: *decision, outcome };
                        rows.extend(Some(row).filter(|row| self.wants(row)));
                    }
                }
            }
        }
        rows.reverse();
        Ok(Page { rows, cursor })
    }

    fn ended_since(&self, cursor: u64) -> Fallible<Page> {
        let mut page = Page { rows: Vec::new(), cursor };
        for stored in self.segments.range(cursor..)? {
            let (row, bytes) = stored?;
            page.cursor = row.value() + 1;
            let Some((chain, entries)) = self.open(bytes.value())? else { continue };
            for (_, entry) in &entries {
                let (decision, outcome) = match entry {
                    Entry::Decision(decision) if decision.refused.is_some() => {
                        (Some((**decision).clone()), None)
                    }
                    Entry::Decision(_) => continue,
                    Entry::Outcome(outcome) => {
                        (self.decision(&chain, outcome.of, &entries)?, Some(outcome.clone()))
                    }
                };
                let row =
                    decision.map(|decision| Traffic { cvm: chain.subject, decision, outcome });
                page.rows.extend(row.filter(|row| self.wants(row)));
            }
            if page.rows.len() >= MAX_LIMIT {
                break;
            }
        }
        Ok(page)
    }

    /// The decision with this number, which is usually among those `nearby`.
    fn decision(
        &self,
        chain: &Chain,
        number: u64,
        nearby: &Numbered,
    ) -> Fallible<Option<Decision>> {
        let find = |entries: &Numbered| match entries
            .get(number.checked_sub(entries.first()?.0)? as usize)?
        {
            (_, Entry::Decision(decision)) => Some((**decision).clone()),
            (_, Entry::Outcome(_)) => None,
        };
        if let Some(decision) = find(nearby) {
            return Ok(Some(decision));
        }
        let id = chain.id();
        let Some(place) = self.places.range((&id.0, 0)..=(&id.0, number))?.next_back() else {
            return Ok(None);
        };
        let Some(bytes) = self.segments.get(place?.1.value())? else { return Ok(None) };
        Ok(self.open(bytes.value())?.and_then(|(_, entries)| find(&entries)))
    }

    /// A stored segment, unless it is about a CVM that is not wanted.
    fn open(&self, bytes: &[u8]) -> Fallible<Option<(Chain, Numbered)>> {
        let segment: Segment = cbor::decode(bytes)?;
        let header = segment.header()?;
        if self.query.cvms.as_ref().is_some_and(|cvms| !cvms.contains(&header.chain.subject)) {
            return Ok(None);
        }
        Ok(Some((header.chain, (header.at.next..).zip(segment.entries()?).collect())))
    }

    fn wants(&self, row: &Traffic) -> bool {
        let Query { host, blocked, since, ended, .. } = self.query;
        let is_host =
            |pattern: &HostPattern| row.decision.host.parse().is_ok_and(|it| pattern.matches(&it));
        row.decision.time >= *since
            && (!blocked || row.blocked().is_some())
            && (!ended || row.outcome.is_some() || row.decision.refused.is_some())
            && host.as_ref().is_none_or(is_host)
    }
}
