//! Following the log on several nodes as it grows, through outages and new gateways.

use std::cell::RefCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{sleep, timeout};
use umbra_ledger::{CvmId, Time};
use umbra_mesh::Link;
use umbra_store::{Logged, Query};

use super::Source;
use crate::client::CONNECT_TIMEOUT;
use crate::{Client, Error, Event, Result};

/// New rows are fetched in batches, this far apart.
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How far back, in milliseconds, to read from a node that answers for the first time.
const LOOKBACK: Time = 60_000;
const RETRY: Duration = Duration::from_secs(1);
/// At least this many rows are remembered, so that one is not shown again when a second node has it.
const REMEMBERED: usize = 200_000;

pub(super) async fn follow(
    client: &Client,
    sources: Vec<Source>,
    query: &Query,
    first: &[Logged],
    on_rows: impl FnMut(Vec<Logged>) -> Result<()>,
) -> Error {
    let last_shown = first.last().map_or(client.now(), |row| row.key().0).max(query.since);
    let seen = RefCell::new(Seen {
        recent: first.iter().map(Logged::key).collect(),
        older: HashSet::new(),
    });
    let on_rows = RefCell::new(on_rows);
    let on_new_rows = |mut rows: Vec<Logged>| {
        rows.retain(|row| seen.borrow_mut().is_new(row.key()));
        on_rows.borrow_mut()(rows)
    };
    let on_new_rows = &on_new_rows;
    let follow_one = |mut source: Source| async move {
        let since = source.cursor.map_or(last_shown.max(client.now() - LOOKBACK), |_| query.since);
        let query = Query { since, limit: usize::MAX, ..query.clone() };
        let reason = follow_source(client, &mut source, &query, on_new_rows).await;
        client.report(Event::FollowEnded { name: &source.name, reason: &reason });
    };
    let mut followed: HashSet<CvmId> = sources.iter().map(|source| source.cvm.id).collect();
    let mut following: FuturesUnordered<_> = sources.into_iter().map(follow_one).collect();
    loop {
        for cvm in
            client.team().gateways().filter(|it| it.node().is_some() && followed.insert(it.id))
        {
            let name = client.cvm_name(cvm);
            following.push(follow_one(Source { name, cvm: cvm.clone(), link: None, cursor: None }));
        }
        if timeout(RETRY, following.next()).await == Ok(None) {
            // No node is left, so only a sync with some other node can show a new gateway.
            match client.device.connect_any(CONNECT_TIMEOUT).await {
                Err(error) if error.is_refusal() => return error.into(),
                _ => sleep(RETRY).await,
            }
        }
    }
}

/// Follows one node, reconnecting after each outage, and returns the reason for giving up.
async fn follow_source(
    client: &Client,
    source: &mut Source,
    query: &Query,
    on_rows: &impl Fn(Vec<Logged>) -> Result<()>,
) -> String {
    loop {
        if let Some(link) = source.link.clone() {
            let Err(error) = follow_link(client, source, &link, query, on_rows).await;
            client.report(Event::FollowInterrupted { name: &source.name, error: &error });
        }
        sleep(RETRY).await;
        let team = client.team();
        let Some(cvm) = team.cvms.get(&source.cvm.id).filter(|cvm| !cvm.is_decommissioned()) else {
            return "it has been terminated".into();
        };
        source.link = match client.dial(cvm).await {
            Err(error) if error.is_refusal() => return error.to_string(),
            link => link.ok(),
        };
    }
}

async fn follow_link(
    client: &Client,
    source: &mut Source,
    link: &Link,
    query: &Query,
    on_rows: &impl Fn(Vec<Logged>) -> Result<()>,
) -> Result<Infallible> {
    let rows = async {
        loop {
            sleep(BATCH_INTERVAL).await;
            on_rows(source.fetch(client, query).await?)?;
        }
    };
    let records = async {
        loop {
            client.device.sync_next_change(link).await?;
        }
    };
    tokio::select! {
        ended = rows => ended,
        ended = records => ended,
        error = client.device.guard(link) => Err(error.into()),
    }
}

/// The most recent keys, in two generations so that old ones can be dropped all at once.
#[derive(Default)]
struct Seen<K> {
    recent: HashSet<K>,
    older: HashSet<K>,
}

impl<K: Eq + std::hash::Hash> Seen<K> {
    fn is_new(&mut self, key: K) -> bool {
        if self.recent.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
        !self.older.contains(&key) && self.recent.insert(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_remembers_rows_up_to_the_limit_and_no_more_than_twice_that() {
        let mut seen = Seen::default();
        assert!((0..200_000).all(|row| seen.is_new(row)) && !seen.is_new(0));
        assert!((200_000..999_999).all(|row| seen.is_new(row)) && !seen.is_new(800_000));
        assert!(seen.recent.len() + seen.older.len() <= 400_000 && seen.is_new(0));
    }
}
