//! Finding the push of a commit, and what its sandbox had done until then. Receipts are made of these.

use std::collections::BTreeSet;

use redb::{ReadTransaction, ReadableTable};
use umbra_ledger::audit::{Decision, Entry, Outcome, Segment};
use umbra_ledger::{CvmId, Time};
use umbra_rules::{Id, RefUpdate};

use super::AuditLog;
use super::tables::{self, ChainState, Row, Stored, Tag, family, get};
use crate::{Fallible, StoreError};

/// The most hosts that a history lists.
const MAX_HOSTS: usize = 10_000;

/// A push that a gateway forwarded whole, and that the server answered with status 200.
#[derive(Debug, Clone)]
pub struct LoggedPush {
    /// The CVM that pushed.
    pub cvm: CvmId,
    /// The gateway's decision.
    pub decision: Decision,
    /// The signed segment, whose only entry is that decision.
    pub segment: Segment,
}

/// What one CVM was allowed to reach.
#[derive(Debug, Clone, Default)]
pub struct History {
    /// The time of its earliest request that the log still has.
    pub since: Option<Time>,
    /// The hosts, up to 10,000 of them.
    pub hosts: BTreeSet<String>,
    /// Whether there were more hosts than that.
    pub has_more_hosts: bool,
    /// The names of the secrets that were injected.
    pub secrets: BTreeSet<Id>,
}

impl AuditLog {
    /// The first update by a CVM that satisfies `is_wanted`, to each commit whose id starts with
    /// `prefix`. A prefix has at least 7 digits. It stops at two commits.
    pub fn pushes_of(
        &self,
        prefix: &str,
        is_wanted: impl Fn(&CvmId, &RefUpdate) -> bool,
    ) -> Result<Vec<(RefUpdate, LoggedPush)>, StoreError> {
        self.flush()?;
        self.read(|transaction| {
            let mut found: Vec<(RefUpdate, LoggedPush)> = Vec::new();
            for row in rows_with(transaction, Tag::Commit(prefix))? {
                let Some(push) = push_at(transaction, row)? else {
                    continue;
                };
                let updates = push
                    .decision
                    .actions
                    .refs
                    .iter()
                    .filter(|it| !it.is_deletion() && is_wanted(&push.cvm, it));
                for update in updates.filter(|update| update.new.starts_with(prefix)) {
                    if found.iter().all(|(other, _)| other.new != update.new) {
                        found.push((update.clone(), push.clone()));
                    }
                }
                if found.len() > 1 {
                    break;
                }
            }
            Ok(found)
        })
    }

    /// What `cvm` was allowed to reach up to the time `until`, through any gateway.
    pub fn history(&self, cvm: &CvmId, until: Time) -> Result<History, StoreError> {
        self.read(|transaction| {
            let mut history = History::default();
            for row in rows_with(transaction, Tag::Cvm(cvm))? {
                let segment = segment_at(transaction, row)?;
                let segment = segment.filter(|it| it.chain.subject == Some(*cvm));
                for entry in segment.and_then(|it| it.entries().ok()).unwrap_or_default() {
                    match entry {
                        Entry::Decision(it) if it.refused.is_none() && it.time <= until => {
                            history.add(*it)
                        }
                        _ => {}
                    }
                }
            }
            Ok(history)
        })
    }
}

impl History {
    fn add(&mut self, Decision { time, host, secrets, .. }: Decision) {
        self.since = Some(self.since.map_or(time, |since| since.min(time)));
        self.secrets.extend(secrets);
        if self.hosts.len() < MAX_HOSTS {
            self.hosts.insert(host);
        } else {
            self.has_more_hosts |= !self.hosts.contains(&host);
        }
    }
}

/// The rows of the segments that may have `tag`, oldest first.
pub(super) fn rows_with(transaction: &ReadTransaction, tag: Tag<'_>) -> Fallible<Vec<Row>> {
    let index = transaction.open_table(tables::INDEX)?;
    let rows = index.range((tag.key(), 0, 0)..=(tag.key(), Time::MAX, Row::MAX))?;
    rows.map(|found| Ok(found?.0.value().2)).collect()
}

pub(super) fn segment_at(transaction: &ReadTransaction, row: Row) -> Fallible<Option<Segment>> {
    let Some(stored) = get::<Stored>(&transaction.open_table(tables::SEGMENTS)?, row)? else {
        return Ok(None);
    };
    let state = get::<ChainState>(&transaction.open_table(tables::CHAINS)?, stored.0)?;
    Ok(state.map(|state| stored.segment(state.chain)))
}

fn push_at(transaction: &ReadTransaction, row: Row) -> Fallible<Option<LoggedPush>> {
    let Some(segment) = segment_at(transaction, row)? else { return Ok(None) };
    let entries = segment.entries().unwrap_or_default();
    let ([Entry::Decision(decision)], Some(cvm)) = (&entries[..], segment.chain.subject) else {
        return Ok(None);
    };
    let (_, number) = segment.chain.origin(segment.heading.at.next);
    let outcomes = transaction.open_table(tables::OUTCOMES)?;
    let Some(later) = outcomes.get((family(&segment.chain), number))? else { return Ok(None) };
    let later = segment_at(transaction, later.value())?.and_then(|it| it.entries().ok());
    let is_success = |it: &Outcome| it.of == number && it.status == Some(200) && it.cut.is_none();
    let has_succeeded = later.iter().flatten().filter_map(Entry::outcome).any(is_success);
    // A request that was never forwarded has no heads.
    let was_forwarded = has_succeeded && !decision.heads.is_empty();
    Ok(was_forwarded.then(|| LoggedPush { cvm, decision: (**decision).clone(), segment }))
}
