//! Reading the audit log from several nodes, as one list.

mod follow;
pub mod receipt;
pub mod verify;

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use futures::stream::{self, StreamExt};
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::Traffic;
use umbra_ledger::{Cvm, CvmId, Time};
use umbra_mesh::{Link, MeshError};
use umbra_store::{LogFilter, LogItem, Logged, Query};

use crate::node::MAX_CONCURRENT_DIALS;
use crate::{Client, Error, Event, Result};

/// How many requests a suggestion or a replay considers.
const MAX_RECENT: usize = 10_000;

/// A query for the newest 10,000 rows that match `filter`.
pub fn newest(filter: LogFilter, since: Time) -> Query {
    Query { wanted: filter, since, limit: MAX_RECENT, ended: false, after: None }
}

/// The request in a row, and the CVM that made it.
pub fn request(row: &Logged) -> Option<(CvmId, &Traffic)> {
    let LogItem::Request(traffic) = &row.what else { return None };
    Some((row.chain.subject?, traffic))
}

/// The newest 10,000 requests that match `filter`, oldest first.
pub async fn recent(client: &Client, filter: LogFilter, since: Time) -> Result<Vec<Logged>> {
    let cvms = if let LogFilter::Traffic { cvms, .. } = &filter { cvms.as_ref() } else { None };
    let mut reader = Reader::for_traffic(client, cvms).await?;
    let mut rows = reader.query(&newest(filter, since)).await?;
    reader.require_a_source()?;
    if let Some(oldest) = rows.len().checked_sub(MAX_RECENT).and_then(|index| rows.get(index)) {
        client.report(Event::LogTruncated { count: MAX_RECENT, since: oldest.key().0 });
    }
    Ok(rows.split_off(rows.len().saturating_sub(MAX_RECENT)))
}

/// Connections to the nodes that hold a part of the log.
#[derive(Clone)]
pub struct Reader {
    client: Client,
    sources: Vec<Source>,
}

#[derive(Clone)]
struct Source {
    name: String,
    cvm: Cvm,
    /// `None` if the node did not answer.
    link: Option<Link>,
    /// Where the last query ended.
    cursor: Option<u64>,
}

impl Reader {
    /// Connects to the gateways, and to the dev nodes that satisfy `is_wanted`. Each node that does not
    /// answer is reported.
    pub async fn connect(client: &Client, is_wanted: impl Fn(&Cvm) -> bool) -> Self {
        let mut reader = Self { client: client.clone(), sources: Vec::new() };
        reader.add_sources(|cvm| cvm.role == CvmRole::Gateway || is_wanted(cvm)).await;
        reader
    }

    /// Connects to the gateways. If one is missing, also connects to the dev nodes of `cvms`, because
    /// each has a copy of its own traffic. `None` means every CVM that the member may see.
    pub async fn for_traffic(client: &Client, cvms: Option<&BTreeSet<CvmId>>) -> Result<Self> {
        let mut reader = Self::connect(client, |_| false).await;
        let me = client.member()?;
        if reader.is_empty() || !reader.unreachable().is_empty() {
            let is_wanted =
                |cvm: &Cvm| cvms.is_none_or(|ids| ids.contains(&cvm.id)) && me.may_watch(cvm);
            reader.add_sources(|cvm| cvm.role == CvmRole::Dev && is_wanted(cvm)).await;
        }
        Ok(reader)
    }

    async fn add_sources(&mut self, is_wanted: impl Fn(&Cvm) -> bool) {
        let client = &self.client;
        let team = client.team();
        let cvms = team.live_cvms().filter(|cvm| {
            !client.config().offline && cvm.should_be_reachable(client.now()) && is_wanted(cvm)
        });
        let connect = async |cvm: &Cvm| {
            let name = client.cvm_name(cvm);
            let link = client.link_to(cvm).await;
            let link = link
                .inspect_err(|error| client.report(Event::LogUnavailable { name: &name, error }))
                .ok();
            Source { name, cvm: cvm.clone(), link, cursor: None }
        };
        let sources: Vec<_> =
            stream::iter(cvms).map(connect).buffered(MAX_CONCURRENT_DIALS).collect().await;
        self.sources.extend(sources);
    }

    /// Whether there was no node to ask.
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// The names of the nodes that have answered.
    pub fn reachable(&self) -> Vec<String> {
        self.links().map(|(name, _)| name.to_owned()).collect()
    }

    /// The names of the nodes that have not answered.
    pub fn unreachable(&self) -> Vec<String> {
        self.sources.iter().filter(|it| it.link.is_none()).map(|it| it.name.clone()).collect()
    }

    fn links(&self) -> impl Iterator<Item = (&str, &Link)> {
        self.sources.iter().filter_map(|source| Some((source.name.as_str(), source.link.as_ref()?)))
    }

    /// Fails unless at least one node has answered.
    pub fn require_a_source(&self) -> Result<()> {
        self.client.require_online("reading the nodes' log")?;
        self.links().next().map(drop).ok_or(Error::NoLogSource)
    }

    /// The rows that `query` finds on any node, without duplicates, oldest first. The query's limit
    /// applies to each node separately.
    pub async fn query(&mut self, query: &Query) -> Result<Vec<Logged>> {
        let client = &self.client;
        let fetch = async |source: &mut Source| match source.fetch(client, query).await {
            Err(error) if !error.is_refusal() => {
                client.report(Event::LogUnavailable { name: &source.name, error: &error });
                source.link = None;
                Ok(Vec::new())
            }
            rows => rows.map_err(|error| Error::ReadLog(source.name.clone(), error)),
        };
        let mut merged = BTreeMap::new();
        for rows in join_all(self.sources.iter_mut().map(fetch)).await {
            rows?.into_iter().for_each(|row| row.merge_into(&mut merged));
        }
        Ok(merged.into_values().collect())
    }

    /// Continues after [`Reader::query`] has returned `first`, and passes each new row to `on_rows`.
    /// That is also called, with no rows, when the ledger may have grown. New gateways are followed
    /// too. It returns only if this device is refused.
    pub async fn follow(
        self,
        query: &Query,
        first: &[Logged],
        on_rows: impl FnMut(Vec<Logged>) -> Result<()>,
    ) -> Error {
        follow::follow(&self.client, self.sources, query, first, on_rows).await
    }
}

impl Source {
    /// Runs `query`, or continues from where it last ended.
    async fn fetch(&mut self, client: &Client, query: &Query) -> Result<Vec<Logged>, MeshError> {
        let Some(link) = &self.link else { return Ok(Vec::new()) };
        let page = link.query(&Query { after: self.cursor, ..query.clone() }).await?;
        let team = client.team();
        let mut cvms = page.rows.iter().filter_map(|row| row.chain.subject);
        if cvms.any(|cvm| !team.cvms.contains_key(&cvm)) {
            client.device.sync(link).await?;
        }
        let chains = page.rows.iter().map(|row| row.chain);
        let named =
            chains.flat_map(|it| it.subject.map(|cvm| cvm.0).into_iter().chain([it.node.0]));
        client.recall_cvms(Vec::from_iter(named)).await;
        self.cursor = Some(page.cursor);
        Ok(page.rows)
    }
}
