//! Reading the audit log from several nodes at once, as one list.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{sleep, timeout};
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::Traffic;
use umbra_ledger::{Cvm, CvmId, Time};
use umbra_mesh::{Link, MeshError};
use umbra_store::{LogFilter, LogItem, Logged, Query};

use crate::context::{PROMPTLY, Session};
use crate::{exit, input, output};

const POLL: Duration = Duration::from_millis(200);
const LATELY: Time = 60_000;
const RETRY: Duration = Duration::from_secs(1);
/// How many rows a follower remembers at the least, so as not to show them again from another node.
const REMEMBERED: usize = 200_000;
/// How many nodes are dialled at a time.
pub(crate) const AT_ONCE: usize = 32;
/// How many requests a suggestion or a replay goes by.
const RECENT: usize = 10_000;

/// The flags that say which stretch of the log.
#[derive(Debug, clap::Args)]
pub(crate) struct Window {
    /// Only those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    pub(crate) since: Option<Time>,
    /// The newest so many, up to 100000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=100_000))]
    limit: u32,
    /// Go on, and show each event as it comes or each request as it ends
    #[arg(long, short)]
    pub(crate) follow: bool,
}

impl Window {
    pub(crate) fn query(&self, wanted: LogFilter) -> Query {
        Query {
            wanted,
            since: self.since.unwrap_or(0),
            limit: self.limit as usize,
            ended: self.follow,
            after: None,
        }
    }
}

pub(crate) fn newest(wanted: LogFilter, since: Time) -> Query {
    Query { wanted, since, limit: RECENT, ended: false, after: None }
}

/// The request that a row holds, and its CVM.
pub(crate) fn request(row: &Logged) -> Option<(CvmId, &Traffic)> {
    if let LogItem::Request(traffic) = &row.what {
        Some((row.chain.subject?, traffic))
    } else {
        None
    }
}

/// A node that holds part of the log.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) cvm: Cvm,
    /// `None` if it did not answer.
    pub(crate) link: Option<Link>,
    cursor: Option<u64>,
}

impl Session<'_> {
    /// The gateways, and the dev nodes that `is_wanted`. A warning names each that does not answer.
    pub(crate) async fn sources(&self, is_wanted: impl Fn(&Cvm) -> bool) -> Vec<Source> {
        self.reach(|cvm| cvm.role == CvmRole::Gateway || is_wanted(cvm)).await
    }

    /// The gateways, and if one is missing the dev nodes of `cvms`, which have their own traffic.
    pub(crate) async fn traffic_sources(
        &self,
        cvms: Option<&BTreeSet<CvmId>>,
    ) -> Result<Vec<Source>> {
        let mut sources = self.sources(|_| false).await;
        let me = self.device.member()?;
        if sources.is_empty() || sources.iter().any(|source| source.link.is_none()) {
            let is_wanted = |cvm: &Cvm| {
                cvm.role == CvmRole::Dev
                    && cvms.is_none_or(|cvms| cvms.contains(&cvm.id))
                    && me.may_watch(cvm)
            };
            sources.extend(self.reach(is_wanted).await);
        }
        Ok(sources)
    }

    /// The newest requests that are `wanted`, oldest first.
    pub(crate) async fn recent(&self, wanted: LogFilter, since: Time) -> Result<Vec<Logged>> {
        let cvms = if let LogFilter::Traffic { cvms, .. } = &wanted { cvms.as_ref() } else { None };
        let mut sources = self.traffic_sources(cvms).await?;
        let mut rows = self.merged(&mut sources, &newest(wanted, since)).await?;
        self.need_one(&sources)?;
        if let Some(oldest) = rows.len().checked_sub(RECENT).and_then(|place| rows.get(place)) {
            let since = output::clock(oldest.key().0);
            output::warn(format_args!(
                "this goes by the newest {RECENT} requests alone, which began at {since}"
            ));
        }
        Ok(rows.split_off(rows.len().saturating_sub(RECENT)))
    }

    /// The nodes that should be running and that `is_wanted`.
    pub(crate) async fn reach(&self, is_wanted: impl Fn(&Cvm) -> bool) -> Vec<Source> {
        let team = self.team();
        let mut sources = Vec::new();
        let is_up = |cvm: &&Cvm| cvm.is_due(umbra_store::now());
        let cvms: Vec<&Cvm> = team.live_cvms().filter(is_up).filter(|cvm| is_wanted(cvm)).collect();
        let reach = async |cvm: &&Cvm| {
            let name = self.cvm_name(cvm);
            let link = self.link_to(cvm).await.inspect_err(|error| {
                output::warn(format_args!(
                    "{name} is unreachable, so what only it has logged is left out: {error}"
                ));
            });
            Source { link: link.ok(), name, cvm: (*cvm).clone(), cursor: None }
        };
        for cvms in cvms.chunks(AT_ONCE).filter(|_| !self.context.offline) {
            sources.extend(join_all(cvms.iter().map(reach)).await);
        }
        sources
    }

    async fn link_to(&self, cvm: &Cvm) -> Result<Link, MeshError> {
        match self.link.as_ref().filter(|link| link.leads_to(cvm)) {
            Some(link) => Ok(link.clone()),
            None => Ok(self.device.connect(cvm, PROMPTLY).await?.link),
        }
    }

    /// Fails unless one of `sources` has answered.
    pub(crate) fn need_one(&self, sources: &[Source]) -> Result<()> {
        match sources.iter().any(|source| source.link.is_some()) {
            true => Ok(()),
            false if self.context.offline => Err(exit::with(
                exit::USAGE,
                "the log is on the nodes, which --offline does not ask",
            )),
            false => Err(exit::with(
                exit::TIMED_OUT,
                "no node answered, and the log is kept there; try `umbra up`",
            )),
        }
    }

    /// The rows that `query` finds on any source, each once, oldest first. Each source gives up to
    /// the query's limit.
    pub(crate) async fn merged(
        &self,
        sources: &mut [Source],
        query: &Query,
    ) -> Result<Vec<Logged>> {
        let ask = async |source: &mut Source| match source.fetch(self, query).await {
            Err(error) if !error.is_refusal() => {
                output::warn(format_args!(
                    "what only {} has logged is left out: {error}",
                    source.name
                ));
                source.link = None;
                Ok(Vec::new())
            }
            rows => rows.with_context(|| format!("cannot read the log of {}", source.name)),
        };
        let mut merged = BTreeMap::new();
        for rows in join_all(sources.iter_mut().map(ask)).await {
            rows?.into_iter().for_each(|row| row.merge_into(&mut merged));
        }
        Ok(merged.into_values().collect())
    }

    /// Goes on from [`Session::merged`], which gave `first`, and shows the rows that are new.
    /// `show` is also called when the ledger may have grown. New gateways are followed too.
    pub(crate) async fn follow(
        &self,
        sources: Vec<Source>,
        (query, first): (Query, &[Logged]),
        show: impl FnMut(Vec<Logged>) -> Result<()>,
    ) -> Result<()> {
        let since: Time =
            first.last().map_or(umbra_store::now(), |row| row.key().0).max(query.since);
        let seen = Seen { recent: first.iter().map(Logged::key).collect(), older: HashSet::new() };
        let shown = RefCell::new((seen, show));
        let show_new = |mut rows: Vec<Logged>| {
            let (seen, show) = &mut *shown.borrow_mut();
            rows.retain(|row| seen.is_new(row.key()));
            show(rows)
        };
        let query = &query;
        let show_new = &show_new;
        let follow = |mut source: Source| async move {
            // One that has not answered yet is asked only for what has happened lately.
            let since =
                source.cursor.map_or(since.max(umbra_store::now() - LATELY), |_| query.since);
            let query = Query { since, limit: usize::MAX, ..query.clone() };
            (source.follow(self, &query, show_new).await, source)
        };
        let mut followed: HashSet<CvmId> = sources.iter().map(|source| source.cvm.id).collect();
        let mut following: FuturesUnordered<_> = sources.into_iter().map(follow).collect();
        loop {
            for cvm in
                self.team().gateways().filter(|cvm| cvm.node().is_some() && followed.insert(cvm.id))
            {
                following.push(follow(Source {
                    name: self.cvm_name(cvm),
                    cvm: cvm.clone(),
                    link: None,
                    cursor: None,
                }));
            }
            match timeout(RETRY, following.next()).await {
                Ok(Some((why, source))) => {
                    output::warn(format_args!("{} is no longer followed: {why}", source.name))
                }
                Ok(None) => match self.device.connect_any(PROMPTLY).await {
                    Err(error) if error.is_refusal() => return Err(error.into()),
                    _ => sleep(RETRY).await,
                },
                Err(_) => {}
            }
        }
    }
}

impl Source {
    /// Runs `query`, or goes on from where it last ended.
    async fn fetch(
        &mut self,
        session: &Session<'_>,
        query: &Query,
    ) -> Result<Vec<Logged>, MeshError> {
        let Some(link) = &self.link else { return Ok(Vec::new()) };
        let page = link.query(&Query { after: self.cursor, ..query.clone() }).await?;
        let team = session.team();
        if page
            .rows
            .iter()
            .filter_map(|row| row.chain.subject)
            .any(|cvm| !team.cvms.contains_key(&cvm))
        {
            session.device.sync(link).await?;
        }
        self.cursor = Some(page.cursor);
        Ok(page.rows)
    }

    /// Keeps its place across outages, and gives the reason for giving up.
    async fn follow(
        &mut self,
        session: &Session<'_>,
        query: &Query,
        show: &impl Fn(Vec<Logged>) -> Result<()>,
    ) -> anyhow::Error {
        loop {
            if let Some(link) = self.link.clone() {
                let rows = async {
                    loop {
                        sleep(POLL).await;
                        show(self.fetch(session, query).await?)?;
                    }
                };
                let records = async {
                    loop {
                        link.wait_for_change(session.team().heads.clone()).await?;
                        session.device.sync(&link).await?;
                        sleep(POLL).await;
                    }
                };
                let Err(why): Result<std::convert::Infallible> = tokio::select! {
                    ended = rows => ended,
                    ended = records => ended,
                    why = session.device.guard(&link) => Err(why.into()),
                };
                output::warn(format_args!("{} is unreachable: {why}", self.name));
            }
            sleep(RETRY).await;
            let cvm = session.team().cvms.get(&self.cvm.id).filter(|cvm| !cvm.is_gone()).cloned();
            let Some(cvm) = cvm else {
                return anyhow::anyhow!("it has been terminated");
            };
            self.link = match session.device.connect(&cvm, PROMPTLY).await {
                Err(error) if error.is_refusal() => return error.into(),
                connected => connected.ok().map(|connection| connection.link),
            };
        }
    }
}

/// The rows that a follower has shown lately.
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
