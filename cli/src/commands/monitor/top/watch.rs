//! Keeping the board current, with samples of each node and the traffic log as it grows.

use std::cell::RefCell;
use std::convert::Infallible;

use anyhow::Result;
use itertools::Itertools;
use umbra_client::Client;
use umbra_client::logs::{Reader, newest};
use umbra_client::node::{self, Health, Sample};
use umbra_client::policy::{AccessRequests, inbox};
use umbra_ledger::Cvm;
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_mesh::MeshError;
use umbra_store::{LogFilter, Query};

use super::board::{Board, Node};
use crate::input::DAY;
use crate::output::list;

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

pub(super) async fn held(client: &Client, board: &RefCell<Board>) -> Infallible {
    inbox::watch(client, |waiting| board.borrow_mut().inbox.set_held(&waiting.held)).await
}

/// The CVMs in the order in which they are shown: gateways, the member's own, and the rest.
pub(super) fn in_order(client: &Client) -> Vec<Cvm> {
    let team = client.team();
    let me = client.member().ok().map(|me| me.id);
    let rank = |cvm: &&Cvm| (cvm.role == CvmRole::Dev, Some(cvm.owner) != me, team.full_name(cvm));
    team.live_cvms().sorted_by_cached_key(rank).cloned().collect()
}

pub(super) async fn nodes(client: &Client, board: &RefCell<Board>) -> Infallible {
    let show = |cvm: &Cvm, sample: Result<&Sample, MeshError>| {
        let node = match sample {
            Ok(sample) => describe(client, cvm, sample),
            Err(error) if error.is_refusal() => {
                Node { state: "refused", attestation: error.to_string(), ..Node::default() }
            }
            Err(_) => Node { state: "unreachable", ..Node::default() },
        };
        board.borrow_mut().nodes.insert(cvm.id, node);
    };
    node::watch_all(client, || in_order(client), show).await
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
