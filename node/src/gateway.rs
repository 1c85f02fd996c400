//! A gateway's node: egress for dev nodes.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::block_in_place;
use umbra_gateway::Gateway;
use umbra_ledger::OpeningKey;
use umbra_ledger::act::CvmRole;
use umbra_mesh::wire::{self, Health, Request};
use umbra_mesh::{Incoming, MeshError};

use crate::{Node, NodeError, forbid};

struct Server {
    node: Node,
    gateway: Arc<Gateway>,
}

pub(crate) async fn run(
    node: &Node,
    opening: &OpeningKey,
    incoming: mpsc::Receiver<Incoming>,
    end: impl Future<Output = Result<(), NodeError>>,
) -> Result<(), NodeError> {
    let gateway = Gateway::new(&node.replica, opening.clone(), node.log.clone());
    let server = Arc::new(Server { node: node.clone(), gateway });
    let mut addresses = node.mesh.addresses();
    let follow_moves = async {
        while addresses.changed().await.is_ok() {
            server.gateway.forget_connections();
        }
    };
    tokio::select! {
    () = follow_moves => Ok(()),
            () = crate::serve(incoming, |request| server.clone().handle(request)) => Ok(()),
            () = crate::reseal::keep_resealing(node, opening) => Ok(()),
            ended = end => ended,
        }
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
                let log = &self.node.log;
                let fault =
                    log.is_failing().then(|| block_in_place(|| log.check()).err()).flatten();
                let (ready, fault, stale) =
                    (fault.is_none(), fault.map(|it| it.to_string()), self.gateway.is_stale());
                wire::answer(
                    &mut stream,
                    Ok(Health { ready, fault, stale, gateways: 0, time: umbra_store::now() }),
                )
                .await
            }
            _ => forbid(stream, "a gateway does not serve that to this peer").await,
        }
    }
}
