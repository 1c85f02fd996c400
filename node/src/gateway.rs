//! A gateway's node: egress for dev nodes, and the traffic log for devices.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::block_in_place;
use umbra_gateway::Gateway;
use umbra_ledger::act::{CvmRole, Role};
use umbra_ledger::{CvmId, OpeningKey, SigningKey};
use umbra_mesh::wire::{self, Declined, Health, Request};
use umbra_mesh::{Admitted, Incoming, MeshError, Stream};
use umbra_store::{Page, Query, StoreError, TrafficLog};

use crate::{Node, NodeError, forbid};

/// How many requests go in one frame.
const ROWS_PER_PAGE: usize = 500;

struct Server {
    node: Node,
    gateway: Arc<Gateway>,
    log: Arc<TrafficLog>,
}

pub(crate) async fn run(
    node: &Node,
    (key, opening): (&SigningKey, &OpeningKey),
    incoming: mpsc::Receiver<Incoming>,
    end: impl Future<Output = Result<(), NodeError>>,
) -> Result<(), NodeError> {
    let log = TrafficLog::open(node.folder.path(), node.replica.id(), key.clone())?;
    let gateway = Gateway::new(&node.replica, opening.clone(), log.clone());
    let server = Arc::new(Server { node: node.clone(), gateway, log: log.clone() });
    tokio::select! {
        () = crate::serve(incoming, |request| server.clone().handle(request)) => {}
        ended = end => ended?,
    }
    Ok(log.flush()?)
}

impl Server {
    async fn handle(
        self: Arc<Self>,
        Incoming { peer, request, mut stream }: Incoming,
    ) -> Result<(), MeshError> {
        match (request, peer.node()) {
            (Request::Egress(endpoint), Some((cvm, CvmRole::Dev))) => {
                let should_run = |team: &umbra_ledger::Team| {
                    team.cvms.get(&self.node.cvm).is_some_and(|it| it.should_run())
                };
                if self.node.replica.team().is_some_and(|team| should_run(&team)) {
                    self.gateway.clone().serve(cvm, endpoint, stream).await;
                }
                Ok(())
            }
            (Request::Health, _) => {
                let fault =
                    block_in_place(|| self.log.flush()).err().map(|error| error.to_string());
                wire::answer(
                    &mut stream,
                    Ok(Health {
                        ready: fault.is_none(),
                        fault,
                        gateways: 0,
                        time: umbra_store::now(),
                    }),
                )
                .await
            }
            (Request::Traffic(query), None) => self.traffic(&peer, query, stream).await,
            (Request::Segments, None) => self.segments(&peer, stream).await,
            _ => forbid(stream, "a gateway does not serve that to this peer").await,
        }
    }

    /// The CVMs whose traffic a device may see, or `None` for all of them.
    fn visible_to(&self, device: &Admitted) -> Option<BTreeSet<CvmId>> {
        let team = self.node.replica.team();
        match team.as_ref().and_then(|team| Some((team, team.member_with(device.key())?))) {
            Some((_, member)) if member.role != Some(Role::Developer) => None,
            Some((team, member)) => Some(
                team.cvms.values().filter(|it| it.owner == member.id).map(|it| it.id).collect(),
            ),
            None => Some(BTreeSet::new()),
        }
    }

    async fn traffic(
        &self,
        device: &Admitted,
        mut query: Query,
        mut stream: Stream,
    ) -> Result<(), MeshError> {
        match (self.visible_to(device), &query.cvms) {
            (Some(visible), Some(asked)) if !asked.is_subset(&visible) => {
                return forbid(stream, "a developer sees only the traffic of their own CVMs").await;
            }
            (Some(visible), None) => query.cvms = Some(visible),
            _ => {}
        }
        let Page { rows, cursor } = match block_in_place(|| self.log.query(&query)) {
            Ok(page) => page,
            Err(error) => return wire::answer::<()>(&mut stream, Err(failed(error))).await,
        };
        for rows in rows.chunks(ROWS_PER_PAGE).chain([&[][..]]) {
            wire::answer(&mut stream, Ok(Page { rows: rows.to_vec(), cursor })).await?;
        }
        Ok(())
    }

    async fn segments(&self, device: &Admitted, mut stream: Stream) -> Result<(), MeshError> {
        let visible = self.visible_to(device);
        let mut next = block_in_place(|| self.log.flush()).map(|()| 0);
        loop {
            let mut page = match next.and_then(|first| block_in_place(|| self.log.segments(first)))
            {
                Ok((page, following)) => {
                    next = Ok(following);
                    page
                }
                Err(error) => return wire::answer::<()>(&mut stream, Err(failed(error))).await,
            };
            if page.is_empty() {
                return wire::answer(&mut stream, Ok(page)).await;
            }
            if let Some(visible) = &visible {
                page.retain(|segment| {
                    segment.header().is_ok_and(|header| visible.contains(&header.chain.subject))
                });
            }
            if !page.is_empty() {
                wire::answer(&mut stream, Ok(page)).await?;
            }
        }
    }
}

fn failed(error: StoreError) -> Declined {
    Declined::Failed(error.to_string())
}
