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
use umbra_ledger::{CvmId, MemberId, PublicKey, Team};
use umbra_store::{AuditLog, ChainCursor, Listing, LogFilter, Page, Query, Replica};

use crate::wire::{Declined, LONG_POLL};
use crate::{Admitted, Call, Link, MeshError, blocking};

/// The pause between two fetches, during which segments accumulate.
const FETCH_PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
const ROWS_PER_FRAME: usize = 500;
pub(crate) const CHAINS_PER_REQUEST: usize = 2000;

/// What a peer may read.
enum Rights {
    /// Gateways, admins and auditors.
    All,
    /// A dev node reads every event, and its own CVM's traffic.
    DevNode(CvmId),
    /// A developer reads the traffic of their own CVMs, and the events that concern them.
    Developer(MemberId, BTreeSet<CvmId>),
}

impl Rights {
    fn of(peer: &Admitted, team: &Team) -> Option<Self> {
        Some(match peer.node() {
            Some((_, CvmRole::Gateway)) => Self::All,
            Some((cvm, CvmRole::Dev)) => Self::DevNode(cvm),
            None => match team.member_with(peer.key())? {
                member if member.role? == Role::Developer => Self::Developer(
                    member.id,
                    team.cvms.values().filter(|it| it.owner == member.id).map(|it| it.id).collect(),
                ),
                _ => Self::All,
            },
        })
    }

    fn cover(&self, chain: &Chain) -> bool {
        match (self, chain.subject) {
            (Self::All, _) | (Self::DevNode(_), None) => true,
            (Self::DevNode(own), Some(cvm)) => cvm == *own,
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

pub(crate) fn may_read(peer: &Admitted, team: &Team, chain: &Chain) -> bool {
    Rights::of(peer, team).is_some_and(|rights| rights.cover(chain))
}

/// Serves a `Chains`, `Segments` or `Query` request.
pub(crate) async fn serve(
    log: &AuditLog,
    team: Arc<Team>,
    peer: &Admitted,
    call: Call,
) -> Result<(), MeshError> {
    let rights = Rights::of(peer, &team);
    // Otherwise each waiting request would keep an old version of the team in memory.
    drop(team);
    match (call, rights) {
        (Call::Chains(mut cursor, wait, mut responder), Some(rights)) => {
            let mut grown = log.watch();
            let mut list = || {
                // This only reads a few cached pages and never waits for a writer, so it can run on
                // the async thread.
                let mut listing = log.chains(cursor).map_err(Declined::failed)?;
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
    let mut epoch = log.epoch();
    loop {
        if std::mem::replace(&mut epoch, log.epoch()) != epoch {
            // The log was found damaged and replaced by an empty one, so copy everything again.
            cursor = ChainCursor::default();
        }
        match copy(link, replica, log, own, cursor).await {
            Ok(next) => cursor = next,
            Err(error) => {
                tracing::debug!("cannot copy the audit log of {:?}: {error}", link.peer().key());
                sleep(RETRY).await;
            }
        }
        sleep(FETCH_PAUSE).await;
    }
}

async fn copy(
    link: &Link,
    replica: &Replica,
    log: &AuditLog,
    own: &PublicKey,
    cursor: ChainCursor,
) -> Result<ChainCursor, MeshError> {
    let listing = link.request_chains(cursor, true).await?.receive().await?;
    let mut wanted = log.missing(&listing.chains)?;
    let knows = |team: &Team, (chain, held): &(Chain, u64)| {
        *held > 0 || team.cvm_with(&chain.node).is_some()
    };
    if !replica.team().is_some_and(|team| wanted.iter().all(|it| knows(&team, it))) {
        link.sync(replica).await?;
    }
    let Some(team) = replica.team() else { return Ok(cursor) };
    // A new node starts logging before its enrolment is in the ledger. Skip its chains for now, and
    // keep the old cursor so that they are listed again.
    let is_early = wanted.extract_if(.., |it| !knows(&team, it)).count() > 0;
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
    if is_early && !listing.more {
        let mut newest = replica.watch();
        let is_newer =
            |it: &Option<Arc<Team>>| it.as_ref().is_some_and(|it| it.heads != team.heads);
        let _ = timeout(RETRY, newest.wait_for(is_newer)).await;
        return Ok(cursor);
    }
    Ok(listing.cursor)
}
