//! Keeping the board current: a link to each node, and the traffic log as it grows.

use std::cell::RefCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{FuturesUnordered, StreamExt};
use itertools::Itertools;
use tokio::time::{Instant, sleep, timeout};
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{Cvm, CvmId};
use umbra_mesh::wire::Health;
use umbra_mesh::{Link, MeshError};
use umbra_store::{LogFilter, Query};

use super::board::{Board, Node};
use crate::commands::session;
use crate::context::{PROMPTLY, Session};
use crate::logs::newest;
use crate::wishes::{self, DAY};

const BEAT: Duration = Duration::from_millis(500);
/// Listing a sandbox's sessions starts a program in it, so that is done on one beat in so many.
const BEATS_PER_LISTING: usize = 6;
const RETRY: Duration = Duration::from_secs(3);
const MAX_WATCHED: usize = 64;

pub(super) async fn traffic(session: &Session<'_>, board: &RefCell<Board>) -> Result<()> {
    if session.context.offline {
        return std::future::pending().await;
    }
    let since = umbra_store::now().saturating_sub(DAY);
    let all = |blocked| LogFilter::Traffic { cvms: None, host: None, blocked };
    let mut sources = session.sources(|_| false).await;
    let query = Query { ended: true, ..newest(all(false), since) };
    for wanted in [all(true), wishes::filed(None)] {
        let mut once = Vec::from_iter(sources.iter().cloned());
        let rows = session.merged(&mut once, &newest(wanted, since)).await?;
        board.borrow_mut().inbox.add(&rows);
    }
    let first = session.merged(&mut sources, &query).await?;
    board.borrow_mut().add(first.clone());
    let show = |rows| {
        board.borrow_mut().add(rows);
        Ok(())
    };
    session.follow(sources, (query, &first), show).await
}

/// The CVMs in the order in which they are shown: gateways, the member's own, and the rest.
pub(super) fn in_order(session: &Session<'_>) -> Vec<Cvm> {
    let team = session.team();
    let me = session.device.member().ok().map(|me| me.id);
    let rank = |cvm: &&Cvm| (cvm.role == CvmRole::Dev, Some(cvm.owner) != me, team.full_name(cvm));
    team.live_cvms().sorted_by_cached_key(rank).cloned().collect()
}

pub(super) async fn nodes(session: &Session<'_>, board: &RefCell<Board>) -> Infallible {
    let mut watched = HashSet::new();
    let mut watching = FuturesUnordered::new();
    loop {
        let is_due = |cvm: &Cvm| cvm.is_due(umbra_store::now()) && !session.context.offline;
        for cvm in in_order(session).into_iter().filter(is_due).take(MAX_WATCHED) {
            if watched.insert(cvm.id) {
                watching.push(watch(session, board, cvm));
            }
        }
        tokio::select! {
            Some(ended) = watching.next() => drop(watched.remove(&ended)),
            () = sleep(BEAT) => {}
        }
    }
}

/// Ends when the link does, or is due to be attested afresh.
async fn watch(session: &Session<'_>, board: &RefCell<Board>, cvm: Cvm) -> CvmId {
    let show = |node| drop(board.borrow_mut().nodes.insert(cvm.id, node));
    let follow = async {
        follow(session, &cvm, session.device.connect(&cvm, PROMPTLY).await?.link, show).await
    };
    if let Err(why) = follow.await {
        let (state, attestation) = match why.is_refusal() {
            true => ("refused", why.to_string()),
            false => ("unreachable", String::new()),
        };
        show(Node { state, attestation, ..Node::default() });
        sleep(RETRY).await;
    }
    cvm.id
}

async fn follow(
    session: &Session<'_>,
    cvm: &Cvm,
    link: Link,
    show: impl Fn(Node),
) -> Result<(), MeshError> {
    let device = &session.device;
    let started = Instant::now();
    let proof = match session.team().attestation {
        Attestation::Emulated => "emulated".into(),
        Attestation::Tdx => format!(
            "tdx {}",
            link.peer().attested().iter().map(|it| it.report().tcb.status).join("")
        ),
    };
    let mut node =
        Node { attestation: format!("{proof}, image {:.12}", cvm.image), ..Node::default() };
    for beat in (0..).take_while(|_| started.elapsed().as_secs() < session.team().tcb.interval) {
        let silent = |_| MeshError::Unreachable("it is silent".into());
        let health: Health = timeout(PROMPTLY, link.health()).await.map_err(silent)??;
        let is_ahead = {
            let ledger = device.replica().ledger()?;
            node.behind = Some(ledger.beyond(&health.heads).len());
            health.heads.iter().any(|head| ledger.get(head).is_none())
        };
        if is_ahead || !device.replica().queued().is_empty() {
            device.sync(&link).await?;
            node.behind = Some(0);
        }
        link.peer().withdrawn(device.replica()).map_or(Ok(()), Err)?;
        node.state = match health {
            Health { fault: Some(_), .. } => "failed",
            Health { stale: true, .. } => "stale",
            Health { ready: false, .. } => "starting",
            _ => "running",
        };
        show(node.clone());
        let may_enter = device
            .member()
            .is_ok_and(|me| session.team().cvms.get(&cvm.id).is_some_and(|it| it.admits(&me)));
        if beat % BEATS_PER_LISTING == 0 && health.ready && may_enter {
            node.sessions = session::list(&link).await.unwrap_or_default();
        }
        sleep(BEAT).await;
    }
    Ok(())
}
