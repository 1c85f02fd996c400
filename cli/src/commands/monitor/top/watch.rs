//! Keeping the board current, with samples of each node and the traffic log as it grows.

use std::cell::RefCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{FuturesUnordered, StreamExt};
use itertools::Itertools;
use tokio::time::sleep;
use umbra_client::Client;
use umbra_client::logs::{Reader, newest};
use umbra_client::node::{self, Health, Sample};
use umbra_client::policy::AccessRequests;
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{Cvm, CvmId};
use umbra_store::{LogFilter, Query};

use super::board::{Board, Node};
use crate::input::DAY;
use crate::output::list;

/// How often the team's list of CVMs is checked for new ones.
const RESCAN: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(3);
const MAX_WATCHED: usize = 64;

pub(super) async fn traffic(client: &Client, board: &RefCell<Board>) -> Result<()> {
    if client.config().offline {
        return std::future::pending().await;
    }
    let since = client.now().saturating_sub(DAY);
    let all = |blocked| LogFilter::Traffic { cvms: None, host: None, blocked };
    let mut reader = Reader::connect(client, |_| false).await;
    for filter in [all(true), AccessRequests::filter(None)] {
        let rows = reader.clone().query(&newest(filter, since)).await?;
        board.borrow_mut().inbox.add(&rows);
    }
    let query = Query { ended: true, ..newest(all(false), since) };
    let first = reader.query(&query).await?;
    board.borrow_mut().add(first.clone());
    let show = |rows| {
        board.borrow_mut().add(rows);
        Ok(())
    };
    Err(reader.follow(&query, &first, show).await.into())
}

/// The CVMs in the order in which they are shown: gateways, the member's own, and the rest.
pub(super) fn in_order(client: &Client) -> Vec<Cvm> {
    let team = client.team();
    let me = client.member().ok().map(|me| me.id);
    let rank = |cvm: &&Cvm| (cvm.role == CvmRole::Dev, Some(cvm.owner) != me, team.full_name(cvm));
    team.live_cvms().sorted_by_cached_key(rank).cloned().collect()
}

pub(super) async fn nodes(client: &Client, board: &RefCell<Board>) -> Infallible {
    let mut watched = HashSet::new();
    let mut watching = FuturesUnordered::new();
    loop {
        let is_due = |cvm: &Cvm| cvm.should_be_reachable(client.now()) && !client.config().offline;
        for cvm in in_order(client).into_iter().filter(is_due).take(MAX_WATCHED) {
            if watched.insert(cvm.id) {
                watching.push(watch(client, board, cvm));
            }
        }
        tokio::select! {
            Some(ended) = watching.next() => drop(watched.remove(&ended)),
            () = sleep(RESCAN) => {}
        }
    }
}

/// Shows one node until its connection ends.
async fn watch(client: &Client, board: &RefCell<Board>, cvm: Cvm) -> CvmId {
    let show = |node| drop(board.borrow_mut().nodes.insert(cvm.id, node));
    if let Err(error) =
        node::watch(client, &cvm, |sample| show(describe(client, &cvm, sample))).await
    {
        show(match error.is_refusal() {
            true => Node { state: "refused", attestation: error.to_string(), ..Node::default() },
            false => Node { state: "unreachable", ..Node::default() },
        });
        sleep(RETRY).await;
    }
    cvm.id
}

fn describe(client: &Client, cvm: &Cvm, sample: &Sample) -> Node {
    let proof = match client.team().attestation {
        Attestation::Emulated => "emulated".into(),
        Attestation::Tdx => format!("tdx {}", list(sample.tcb_status)),
    };
    let state = match sample.health {
        Health { fault: Some(_), .. } => "failed",
        Health { stale: true, .. } => "stale",
        Health { ready: false, .. } => "starting",
        _ => "running",
    };
    let attestation = format!("{proof}, image {:.12}", cvm.image);
    Node { state, attestation, behind: Some(sample.behind), sessions: sample.sessions.clone() }
}
