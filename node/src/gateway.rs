//! A gateway's node: egress for dev nodes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, mpsc};
use tokio::task::{JoinSet, block_in_place};
use tokio_util::io::InspectWriter;
use umbra_gateway::Gateway;
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::Event;
use umbra_ledger::{OpeningKey, PublicKey, Team};
use umbra_mesh::wire::{self, Health, Request};
use umbra_mesh::{Incoming, MeshError, Stream};

use crate::escrow::Escrows;
use crate::metrics::resident;
use crate::{Node, NodeError, forbid};

/// What a gateway may hold, unless its record says. Its machine has a gibibyte more.
const MEMORY: u64 = 1 << 30;
const MEMORY_CHECK: Duration = Duration::from_millis(100);

struct Server {
    node: Node,
    gateway: Arc<Gateway>,
    opening: OpeningKey,
    /// Each stream holds a clone, also once it has become a WebSocket.
    streams: Arc<()>,
    leaving: Mutex<()>,
}

pub(crate) async fn run(
    node: &Node,
    opening: &OpeningKey,
    incoming: mpsc::Receiver<Incoming>,
    end: impl Future<Output = Result<(), NodeError>>,
) -> Result<(), NodeError> {
    let gateway = Gateway::new(&node.replica, opening.clone(), node.log.clone());
    let server = Arc::new(Server {
        node: node.clone(),
        gateway,
        opening: opening.clone(),
        streams: Arc::default(),
        leaving: Mutex::default(),
    });
    let mut requests = JoinSet::new();
    let ended = tokio::select! {
        () = server.follow_moves() => Ok(()),
        () = server.keep_within_memory() => Ok(()),
        () = node.stopped() => Ok(()),
        () = crate::serve(incoming, &mut requests, |request| server.clone().handle(request)) => Ok(()),
        () = crate::reseal::keep_resealing(node, opening) => Ok(()),
        () = async { Escrows::of(node, opening).keep_current().await } => Ok(()),
        () = crate::keeping::release(node) => Ok(()),
        ended = end => ended,
    };
    requests.shutdown().await;
    ended
}

impl Server {
    async fn follow_moves(&self) {
        let mut addresses = self.node.mesh.addresses();
        while addresses.changed().await.is_ok() {
            self.gateway.forget_connections();
        }
    }

    async fn keep_within_memory(&self) {
        loop {
            tokio::time::sleep(MEMORY_CHECK).await;
            let team = self.node.replica.team();
            let allowed = team.and_then(|team| team.cvms.get(&self.node.cvm)?.size.memory);
            if let Some(excess) =
                resident().and_then(|it| it.checked_sub(allowed.unwrap_or(MEMORY)))
            {
                self.gateway.shed(excess as usize);
            }
        }
    }

    /// Leaves for as long as the admin's stream lasts, so that an admin who is interrupted costs nothing.
    async fn leave(&self, admin: &PublicKey, mut stream: Stream) -> Result<(), MeshError> {
        let _alone = self.leaving.lock().await;
        wire::answer(&mut stream, Ok(())).await?;
        self.gateway.set_draining(true);
        let mut team = self.node.replica.watch();
        let by = |team: &Team| {
            Event::by(
                team,
                admin,
                "gateway.leave",
                team.signer_name(&self.node.key.public()),
                String::new(),
            )
        };
        self.node.replica.team().iter().for_each(|team| self.node.log.record(by(team)));
        tokio::select! {
            _ = stream.read_u8() => {}
            () = async { drop(team.wait_for(|it| !it.as_ref().is_some_and(|it| is_admin(it, admin))).await) } => {}
        }
        self.gateway.set_draining(false);
        Ok(())
    }

    fn health(&self) -> Health {
        let log = &self.node.log;
        let fault = log.is_failing().then(|| block_in_place(|| log.check()).err()).flatten();
        Health {
            ready: fault.is_none() && !self.gateway.is_draining(),
            fault: fault.map(|it| it.to_string()),
            stale: self.gateway.is_stale(),
            open: Arc::strong_count(&self.streams) - 1,
            ..self.node.health()
        }
    }

    async fn handle(
        self: Arc<Self>,
        Incoming { peer, request, mut stream }: Incoming,
    ) -> Result<(), MeshError> {
        // The team is not held here, or each idle connection would keep its own version of it.
        let team = || self.node.replica.team();
        let is_on = || {
            team().is_some_and(|it| it.cvms.get(&self.node.cvm).is_some_and(|it| it.should_run()))
        };

        match (request, peer.node()) {
            (Request::Drain, None) if team().is_some_and(|it| is_admin(&it, peer.key())) => {
                self.leave(peer.key(), stream).await
            }
            (Request::Egress(_), Some((_, CvmRole::Dev))) if !is_on() => Ok(()),
            (Request::Egress(endpoint), Some((cvm, CvmRole::Dev))) => {
                let counted = self.streams.clone();
                let stream = InspectWriter::new(stream, move |_: &[u8]| _ = &counted);
                self.gateway.clone().serve(cvm, endpoint, stream).await;
                Ok(())
            }
            (Request::Escrow, None) => {
                Escrows::of(&self.node, &self.opening).restore(&peer, stream).await
            }
            (Request::Health, _) => wire::answer(&mut stream, Ok(self.health())).await,
            (Request::Metrics, None) => {
                let health = self.health();
                let counts = self.gateway.counts();
                let own = [
                    ("stale", "Whether it is past the staleness limit.", health.stale.into()),
                    (
                        "open_connections",
                        "Sandboxes' connections that it carries.",
                        health.open as u64,
                    ),
                    (
                        "requests_allowed_total",
                        "Requests and tunnels allowed.",
                        counts.allowed.load(Relaxed),
                    ),
                    (
                        "requests_blocked_total",
                        "Requests and tunnels refused.",
                        counts.blocked.load(Relaxed),
                    ),
                    ("sent_bytes_total", "Bodies sent to origins.", counts.bytes_out.load(Relaxed)),
                    (
                        "received_bytes_total",
                        "Bodies sent to sandboxes.",
                        counts.bytes_in.load(Relaxed),
                    ),
                ];
                self.node.tell_metrics((&peer, stream), &health, &own).await
            }
            _ => forbid(stream, "a gateway does not serve that to this peer").await,
        }
    }
}

fn is_admin(team: &Team, key: &PublicKey) -> bool {
    team.member_with(key).is_some_and(|member| member.is_admin())
}
