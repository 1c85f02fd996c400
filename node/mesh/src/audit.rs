//! The audit log between peers: who may read which chains, serving them, and keeping copies.
//!
//! A node asks each neighbour which chains have grown since it last asked, and fetches the segments
//! that it lacks. So what is sent is proportional to the difference, and each segment comes once.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use umbra_ledger::act::{CvmRole, Role};
use umbra_ledger::audit::{Chain, Event, Segment};
use umbra_ledger::{CvmId, MemberId, PublicKey, Team};
use umbra_store::{AuditLog, Listing, LogFilter, Page, Query, Replica, StoreError};

use crate::wire::{self, Declined, NO_NEWS, Request};
use crate::{Admitted, Link, MeshError, Stream, blocking};

/// How long segments gather between two fetches.
const PACE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
const ROWS_PER_FRAME: usize = 500;
pub(crate) const CHAINS_PER_REQUEST: usize = 2000;

/// What a peer may read.
enum Rights {
    /// Gateways, admins and auditors.
    All,
    /// Every event, and its own traffic.
    DevNode(CvmId),
    /// The traffic of their CVMs, and the events that concern them.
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

    /// Confines a query to what may be read, unless it asks for something else by name.
    fn confine(self, query: &mut Query) -> Result<(), Declined> {
        match (self, &mut query.wanted) {
            (Self::All, _) => {}
            (Self::Developer(id, _), LogFilter::Events { member, .. }) => *member = Some(id),
            (Self::Developer(_, own), LogFilter::Traffic { cvms, .. })
                if cvms.as_ref().is_none_or(|it| it.is_subset(&own)) =>
            {
                cvms.get_or_insert(own);
            }
            _ => {
                return Err(Declined::Forbidden(
                    "a developer sees only the traffic of their own CVMs".into(),
                ));
            }
        }
        Ok(())
    }
}

pub(crate) fn may_read(peer: &Admitted, team: &Team, chain: &Chain) -> bool {
    Rights::of(peer, team).is_some_and(|rights| rights.cover(chain))
}

/// Answers a request for the log.
pub(crate) async fn serve(
    log: &AuditLog,
    (team, peer): (Arc<Team>, &Admitted),
    request: Request,
    stream: &mut Stream,
) -> Result<(), MeshError> {
    let failed = |error: StoreError| Declined::Failed(error.to_string());
    let rights = Rights::of(peer, &team);
    // Each peer that waits for news would otherwise keep its own version of the team.
    drop(team);
    match (request, rights) {
        (Request::Chains { cursor, wait }, Some(rights)) => {
            let mut grown = log.watch();
            let mut cursor = cursor;
            let mut list = || {
                // This reads a few cached pages and waits for no writer, so it needs no thread of its own.
                let mut listing = log.chains(cursor).map_err(failed)?;
                listing.chains.retain(|(chain, _)| rights.cover(chain));
                cursor = listing.cursor;
                Ok(listing)
            };
            if !wait {
                let _ = blocking(|| log.flush());
            }
            let mut listing = list();
            let end = Instant::now() + NO_NEWS;
            // Most of what grows at a gateway is not for this peer, which need not hear of that.
            while wait
                && listing.as_ref().is_ok_and(|it| it.chains.is_empty() && !it.more)
                && timeout_at(end, grown.changed()).await.is_ok()
                && Instant::now() < end
            {
                listing = list();
            }
            wire::answer(stream, listing).await
        }
        (Request::Segments(mut wanted), Some(rights))
            if wanted.iter().all(|(chain, _)| rights.cover(chain)) =>
        {
            wanted.reverse();
            loop {
                let page = blocking(|| log.segments(&mut wanted)).map_err(failed);
                let is_last = !page.as_ref().is_ok_and(|page| !page.is_empty());
                wire::answer(stream, page).await?;
                if is_last {
                    return Ok(());
                }
            }
        }
        (Request::Query(mut query), Some(rights)) => {
            let page = rights
                .confine(&mut query)
                .and_then(|()| blocking(|| log.query(&query)).map_err(failed));
            let Ok(Page { rows, cursor }) = page else { return wire::answer(stream, page).await };
            for rows in rows.chunks(ROWS_PER_FRAME).chain([&[][..]]) {
                wire::answer(stream, Ok(Page { rows: rows.to_vec(), cursor })).await?;
            }
            Ok(())
        }
        _ => {
            wire::answer::<()>(
                stream,
                Err(Declined::Forbidden("that part of the log is not this peer's to read".into())),
            )
            .await
        }
    }
}

impl Link {
    /// Runs a query on the peer's log.
    pub async fn query(&self, query: &Query) -> Result<Page, MeshError> {
        let (mut page, mut stream): (Page, _) = self.ask(&Request::Query(query.clone())).await?;
        let mut rows = Vec::new();
        while !page.rows.is_empty() {
            rows.append(&mut page.rows);
            page = stream.answer().await?;
        }
        Ok(Page { rows, ..page })
    }

    /// Every chain that the peer holds and this side may read, with its length.
    pub async fn chains(&self) -> Result<Vec<(Chain, u64)>, MeshError> {
        let mut chains = Vec::new();
        let mut listing = Listing { more: true, ..Listing::default() };
        while listing.more {
            (listing, _) =
                self.ask(&Request::Chains { cursor: listing.cursor, wait: false }).await?;
            chains.append(&mut listing.chains);
        }
        Ok(chains)
    }

    /// Fetches chains, each from an entry on, and hands their segments to `take` page by page.
    pub async fn segments<E: From<MeshError>>(
        &self,
        wanted: &[(Chain, u64)],
        mut take: impl FnMut(Vec<Segment>) -> Result<(), E>,
    ) -> Result<(), E> {
        for wanted in wanted.chunks(CHAINS_PER_REQUEST) {
            let (mut page, mut stream): (Vec<Segment>, _) =
                self.ask(&Request::Segments(wanted.to_vec())).await?;
            while !page.is_empty() {
                take(page)?;
                page = stream.answer().await?;
            }
        }
        Ok(())
    }
}

/// Copies what a neighbour has and this node lacks, for as long as the link lasts.
pub(crate) async fn keep_copying(link: &Link, replica: &Replica, log: &AuditLog, own: &PublicKey) {
    let mut cursor = umbra_store::ChainCursor::default();
    let mut epoch = log.epoch();
    loop {
        if std::mem::replace(&mut epoch, log.epoch()) != epoch {
            // What was copied has been set aside.
            cursor = umbra_store::ChainCursor::default();
        }
        match copy(link, replica, log, own, cursor).await {
            Ok(next) => cursor = next,
            Err(error) => {
                tracing::debug!("cannot copy the audit log of {:?}: {error}", link.peer().key());
                sleep(RETRY).await;
            }
        }
        sleep(PACE).await;
    }
}

async fn copy(
    link: &Link,
    replica: &Replica,
    log: &AuditLog,
    own: &PublicKey,
    cursor: umbra_store::ChainCursor,
) -> Result<umbra_store::ChainCursor, MeshError> {
    let (listing, _): (Listing, _) = link.ask(&Request::Chains { cursor, wait: true }).await?;
    let mut wanted = log.missing(&listing.chains)?;
    let knows = |team: &Team, (chain, held): &(Chain, u64)| {
        *held > 0 || team.cvm_with(&chain.node).is_some()
    };
    if !replica.team().is_some_and(|team| wanted.iter().all(|it| knows(&team, it))) {
        link.sync(replica).await?;
    }
    let Some(team) = replica.team() else { return Ok(cursor) };
    // A new node logs before it has put its enrolment in the ledger. Its chains are asked for again.
    let is_early = wanted.extract_if(.., |it| !knows(&team, it)).count() > 0;
    let take = |segments: Vec<Segment>| {
        let ingested = blocking(|| log.ingest(&team, &segments))?;
        let event = |action, chain: &Chain, detail| {
            Event::by(&team, own, action, chain.id().short(), detail)
        };
        for (chain, why) in &ingested.refused {
            log.record_throttled(event(
                "audit.refuse",
                chain,
                format!("the copy of {} {why}", team.signer_name(link.peer().key())),
            ));
        }
        let mut restored: Vec<_> =
            ingested.new.iter().filter(|(chain, _)| chain.node == *own).collect();
        restored.dedup_by_key(|(chain, _)| *chain);
        for (chain, first) in restored {
            log.record(event(
                Event::RESTORED,
                chain,
                format!("its own copy was truncated at entry {first}"),
            ));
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
