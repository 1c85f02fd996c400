//! Serves the audit log to the peers that may read it, and copies the logs of neighbours.
//!
//! A node asks each neighbour which chains have grown since its last request, and fetches the
//! segments that it lacks. So the traffic is proportional to the difference between the two logs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use umbra_ledger::act::{CvmRole, Role};
use umbra_ledger::audit::{Chain, Event, Segment};
use umbra_ledger::{CvmId, Hash, MemberId, PublicKey, Team};
use umbra_store::{AuditLog, ChainCursor, Listing, LogFilter, Page, Query, Replica};

use crate::wire::{Declined, LONG_POLL};
use crate::{Admitted, Call, Link, MeshError, blocking};

/// The pause between two fetches, during which segments accumulate.
const FETCH_PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// How often to list a chain again whose writer is unknown.
const MAX_ATTEMPTS: usize = 30;
const ROWS_PER_FRAME: usize = 500;
pub(crate) const CHAINS_PER_REQUEST: usize = 2000;

/// What a peer may read.
enum Rights {
    /// Gateways, admins and auditors.
    All,
    /// A dev node that [keeps all events](Team::keeps_all_events), and reads its own CVM's traffic.
    AllEvents(CvmId),
    /// Any other dev node reads its own CVM's traffic, and its own events.
    DevNode(CvmId, PublicKey),
    /// A developer reads the traffic of their own CVMs, and the events that concern them.
    Developer(MemberId, BTreeSet<CvmId>),
}

impl Rights {
    /// If the request is about the CVMs `named` alone, a developer's other ended CVMs are left out.
    fn of(
        peer: &Admitted,
        team: &Team,
        log: &AuditLog,
        named: Option<&BTreeSet<Hash>>,
    ) -> Option<Self> {
        let keeps_all_events =
            |cvm| team.cvms.get(&cvm).is_some_and(|it| team.keeps_all_events(it));
        Some(match peer.node() {
            Some((_, CvmRole::Gateway)) => Self::All,
            Some((cvm, CvmRole::Dev)) if keeps_all_events(cvm) => Self::AllEvents(cvm),
            Some((cvm, CvmRole::Dev)) => Self::DevNode(cvm, *peer.key()),
            None => match team.member_with(peer.key())? {
                member if member.role? == Role::Developer => {
                    let listed = team.cvms.values().filter(|it| it.owner == member.id);
                    let ended = blocking(|| match named {
                        Some(named) => log.ended_cvms_with(named).map(|all| {
                            all.iter().filter(|it| it.owner == member.id).map(|it| it.id).collect()
                        }),
                        None => log.ended_cvms_of(&member.id),
                    });
                    let ended = ended.unwrap_or_default();
                    Self::Developer(member.id, listed.map(|it| it.id).chain(ended).collect())
                }
                _ => Self::All,
            },
        })
    }

    fn cover(&self, chain: &Chain) -> bool {
        match (self, chain.subject) {
            (Self::All, _) | (Self::AllEvents(_), None) => true,
            (Self::DevNode(_, own), None) => chain.node == *own,
            (Self::AllEvents(own) | Self::DevNode(own, _), Some(cvm)) => cvm == *own,
            (Self::Developer(_, own), subject) => subject.is_some_and(|cvm| own.contains(&cvm)),
        }
    }

    /// Restricts a query to what the peer may read. Refuses it if it names a CVM that is off
    /// limits.
    fn restrict(self, query: &mut Query) -> Result<(), Declined> {
        match (self, &mut query.wanted) {
            (Self::All, _) => {}
            (Self::Developer(id, _), LogFilter::Events { member, .. }) => *member = Some(id),
            (Self::Developer(_, own), LogFilter::Traffic { cvms, .. })
                if cvms.as_ref().is_none_or(|it| it.is_subset(&own)) =>
            {
                cvms.get_or_insert(own);
            }
            _ => {
                let why = "a developer sees only the traffic of their own CVMs";
                return Err(Declined::Forbidden(why.into()));
            }
        }
        Ok(())
    }
}

/// A test of whether `peer` may read a chain.
pub(crate) fn may_read(
    peer: &Admitted,
    team: &Team,
    log: &AuditLog,
) -> impl Fn(&Chain) -> bool + use<> {
    let rights = Rights::of(peer, team, log, None);
    move |chain| rights.as_ref().is_some_and(|rights| rights.cover(chain))
}

/// Serves a `Chains`, `Segments` or `Query` request.
pub(crate) async fn serve(
    log: &AuditLog,
    team: Arc<Team>,
    peer: &Admitted,
    call: Call,
) -> Result<(), MeshError> {
    let named = match &call {
        Call::Query(Query { wanted: LogFilter::Traffic { cvms, .. }, .. }, _) => {
            cvms.as_ref().map(|cvms| cvms.iter().map(|cvm| cvm.record()).collect())
        }
        Call::Query(..) => Some(BTreeSet::new()),
        _ => None,
    };
    let rights = Rights::of(peer, &team, log, named.as_ref());
    // Otherwise each waiting request would keep an old version of the team in memory.
    drop(team);
    match (call, rights) {
        (Call::Chains(mut cursor, wait, mut responder), Some(rights)) => {
            let mut grown = log.watch();
            let mut list = || {
                // This only reads a few cached pages and never waits for a writer, so it can run on
                // the async thread.
                let listing = match &rights {
                    Rights::DevNode(cvm, key) => log.chains_of(cvm, key, cursor),
                    _ => log.chains(cursor),
                };
                let mut listing = listing.map_err(Declined::failed)?;
                listing.chains.retain(|(chain, _)| rights.cover(chain));
                cursor = listing.cursor;
                Ok(listing)
            };
            if !wait {
                let _ = blocking(|| log.flush());
            }
            let mut listing = list();
            let end = Instant::now() + LONG_POLL;
            // Most chains at a gateway are not readable by this peer. Keep waiting until a readable
            // one grows.
            while wait
                && listing.as_ref().is_ok_and(|it| it.chains.is_empty() && !it.more)
                && timeout_at(end, grown.changed()).await.is_ok()
                && Instant::now() < end
            {
                listing = list();
            }
            responder.send(listing).await
        }
        (Call::Segments(mut wanted, mut responder), Some(rights))
            if wanted.iter().all(|(chain, _)| rights.cover(chain)) =>
        {
            wanted.reverse();
            loop {
                let page = blocking(|| log.segments(&mut wanted)).map_err(Declined::failed);
                let is_last = !page.as_ref().is_ok_and(|page| !page.is_empty());
                responder.send(page).await?;
                if is_last {
                    return Ok(());
                }
            }
        }
        (Call::Query(mut query, mut responder), Some(rights)) => {
            let page = rights
                .restrict(&mut query)
                .and_then(|()| blocking(|| log.query(&query)).map_err(Declined::failed));
            let Ok(Page { rows, cursor }) = page else { return responder.send(page).await };
            for rows in rows.chunks(ROWS_PER_FRAME).chain([&[][..]]) {
                responder.send(Ok(Page { rows: rows.to_vec(), cursor })).await?;
            }
            Ok(())
        }
        (call, _) => call.forbid("that part of the log is not this peer's to read").await,
    }
}

impl Link {
    /// Runs a query on the peer's log.
    pub async fn query(&self, query: &Query) -> Result<Page, MeshError> {
        let mut pages = self.request_query(query.clone()).await?;
        let mut rows = Vec::new();
        loop {
            let mut page = pages.receive().await?;
            if page.rows.is_empty() {
                return Ok(Page { rows, ..page });
            }
            rows.append(&mut page.rows);
        }
    }

    /// Every chain that the peer holds and this side may read, with its length.
    pub async fn chains(&self) -> Result<Vec<(Chain, u64)>, MeshError> {
        let mut chains = Vec::new();
        let mut listing = Listing { more: true, ..Listing::default() };
        while listing.more {
            listing = self.request_chains(listing.cursor, false).await?.receive().await?;
            chains.append(&mut listing.chains);
        }
        Ok(chains)
    }

    /// Fetches each chain from the given entry on, and passes each page of segments to `take`.
    pub async fn segments<E: From<MeshError>>(
        &self,
        wanted: &[(Chain, u64)],
        mut take: impl FnMut(Vec<Segment>) -> Result<(), E>,
    ) -> Result<(), E> {
        for wanted in wanted.chunks(CHAINS_PER_REQUEST) {
            let mut pages = self.request_segments(wanted.to_vec()).await?;
            let mut page = pages.receive().await?;
            while !page.is_empty() {
                take(page)?;
                page = pages.receive().await?;
            }
        }
        Ok(())
    }
}

/// Copies the entries that a neighbour has and this node lacks, for as long as the link lasts.
pub(crate) async fn keep_copying(link: &Link, replica: &Replica, log: &AuditLog, own: &PublicKey) {
    let mut cursor = ChainCursor::default();
    let mut scope = None;
    // Where the first chain with an unknown writer was listed, and how often that has been tried.
    let mut skipped_from = None;
    let mut attempts = 0;
    loop {
        let team = replica.team();
        let cvm = team.as_ref().and_then(|team| team.cvm_with(own));
        let keeps_all =
            team.as_ref().zip(cvm).is_some_and(|(team, cvm)| team.keeps_all_events(cvm));
        let is_interested = keeps_all
            || link.peer().is_gateway()
            || cvm.is_none_or(|cvm| cvm.role == CvmRole::Gateway);
        drop(team);
        if !is_interested {
            sleep(LONG_POLL).await;
            continue;
        }
        // After damage the log is empty, and with more rights there is more to list.
        if scope.replace((log.epoch(), keeps_all)) != scope {
            cursor = ChainCursor::default();
        }
        let mut changes = replica.watch();
        match copy(link, replica, log, own, cursor).await {
            Ok((listing, has_skipped)) => {
                skipped_from = skipped_from.or(has_skipped.then_some(cursor));
                cursor = listing.cursor;
                // A new node logs before its enrolment is in the ledger, and an ended one is known
                // only from a gateway's chain, which may be listed later. So go back for those.
                if !listing.more {
                    attempts = if skipped_from.is_some() { attempts + 1 } else { 0 };
                    if let Some(earlier) = skipped_from.take().filter(|_| attempts <= MAX_ATTEMPTS)
                    {
                        let _ = timeout(RETRY, changes.changed()).await;
                        cursor = earlier;
                    }
                }
            }
            Err(error) => {
                tracing::debug!("cannot copy the audit log of {:?}: {error}", link.peer().key());
                sleep(RETRY).await;
            }
        }
        sleep(FETCH_PAUSE).await;
    }
}

/// Copies one page of the neighbour's list. Also returns whether a chain's writer was unknown.
async fn copy(
    link: &Link,
    replica: &Replica,
    log: &AuditLog,
    own: &PublicKey,
    cursor: ChainCursor,
) -> Result<(Listing, bool), MeshError> {
    let listing = link.request_chains(cursor, true).await?.receive().await?;
    let mut wanted = log.missing(&listing.chains)?;
    let writers = wanted.iter().filter(|(_, held)| *held == 0).map(|(chain, _)| Hash(chain.node.0));
    let mut unknown = BTreeSet::from_iter(writers);
    for cvm in log.ended_cvms_with(&unknown)? {
        unknown.remove(&Hash(cvm.node.map_or([0; 32], |key| key.0)));
    }
    let is_listed =
        |key: &Hash| replica.team().is_some_and(|it| it.cvm_with(&PublicKey(key.0)).is_some());
    if !unknown.iter().all(is_listed) {
        link.sync(replica).await?;
    }
    unknown.retain(|key| !is_listed(key));
    let Some(team) = replica.team() else { return Ok((listing, true)) };
    wanted.retain(|(chain, held)| *held > 0 || !unknown.contains(&Hash(chain.node.0)));
    let take = |segments: Vec<Segment>| {
        let ingested = blocking(|| log.ingest(&team, &segments))?;
        let event = |action, chain: &Chain, detail| {
            Event::by(&team, own, action, chain.id().short(), detail)
        };
        for (chain, why) in &ingested.refused {
            let detail = format!("the copy of {} {why}", team.signer_name(link.peer().key()));
            log.record_throttled(event("audit.refuse", chain, detail));
        }
        let mut restored: Vec<_> =
            ingested.new.iter().filter(|(chain, _)| chain.node == *own).collect();
        restored.dedup_by_key(|(chain, _)| *chain);
        for (chain, first) in restored {
            let detail = format!("its own copy was truncated at entry {first}");
            log.record(event(Event::RESTORED, chain, detail));
        }
        Ok::<_, MeshError>(())
    };
    link.segments(&wanted, take).await?;
    Ok((listing, !unknown.is_empty()))
}
