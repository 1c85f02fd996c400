//! The gateway role: serves the egress of dev nodes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, mpsc};
use tokio::task::{JoinSet, block_in_place};
use tokio_util::io::InspectWriter;
use umbra_gateway::{Gateway, VerdictError};
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::Event;
use umbra_ledger::{CvmId, OpeningKey, PublicKey, Team};
use umbra_mesh::wire::{Declined, Health, Inbox};
use umbra_mesh::{Admitted, Call, Incoming, MeshError, Responder};

use crate::escrow::Escrows;
use crate::metrics::{metric, resident};
use crate::{Node, NodeError};

/// A gateway's memory limit, unless its record sets one. Its machine has one gibibyte more.
const DEFAULT_MEMORY: u64 = 1 << 30;
const MEMORY_CHECK: Duration = Duration::from_millis(100);

struct Server {
    node: Node,
    gateway: Arc<Gateway>,
    opening: OpeningKey,
    open_connections: AtomicUsize,
    /// Held during a drain, so that one admin's drain cannot end another's.
    draining: Mutex<()>,
    /// Held while a receipt is made, which reads all of one CVM's traffic log.
    issuing: Mutex<()>,
}

/// Counts a sandbox's connection as open. The stream owns it, since a WebSocket outlives `handle`.
struct OpenConnection(Arc<Server>);

impl Drop for OpenConnection {
    fn drop(&mut self) {
        if self.0.open_connections.fetch_sub(1, Relaxed) == 1 {
            self.0.node.health_changes.send_replace(());
        }
    }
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
        open_connections: AtomicUsize::new(0),
        draining: Mutex::default(),
        issuing: Mutex::default(),
    });
    let mut requests = JoinSet::new();
    let ended = tokio::select! {
        () = server.follow_address_changes() => Ok(()),
        () = server.keep_within_memory() => Ok(()),
        () = node.stopped() => Ok(()),
        () = crate::serve(incoming, &mut requests, |request| server.clone().handle(request)) => Ok(()),
        () = crate::reseal::keep_resealing(node, opening) => Ok(()),
        () = async { Escrows::of(node, opening).keep_current().await } => Ok(()),
        () = crate::disk_keys::keep_unlocking_gateways(node) => Ok(()),
        ended = end => ended,
    };
    requests.shutdown().await;
    ended
}

impl Server {
    /// Pooled connections to origins may be dead once the machine's address has changed.
    async fn follow_address_changes(&self) {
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
                resident().and_then(|it| it.checked_sub(allowed.unwrap_or(DEFAULT_MEMORY)))
            {
                self.gateway.evict_heaviest(excess as usize);
            }
        }
    }

    /// Drains for as long as the admin's stream stays open, so that an interrupted command does not
    /// leave the gateway draining.
    async fn drain(
        &self,
        admin: &PublicKey,
        mut responder: Responder<()>,
    ) -> Result<(), MeshError> {
        let _lock = self.draining.lock().await;
        responder.send(Ok(())).await?;
        let mut stream = responder.into_stream();
        self.set_draining(true);
        let mut team = self.node.replica.watch();
        if let Some(team) = self.node.replica.team() {
            let name = team.signer_name(&self.node.key.public());
            self.node.log.record(Event::by(&team, admin, "gateway.leave", name, String::new()));
        }
        tokio::select! {
            _ = stream.read_u8() => {}
            () = async { drop(team.wait_for(|it| !it.as_ref().is_some_and(|it| is_admin(it, admin))).await) } => {}
        }
        self.set_draining(false);
        Ok(())
    }

    /// Sends the receipt for `commit`, if a sandbox whose traffic `device` may see has pushed it.
    async fn send_receipt(
        &self,
        device: &PublicKey,
        commit: &str,
        mut responder: Responder<String>,
    ) -> Result<(), MeshError> {
        let Node { key, replica, log, .. } = &self.node;
        let may_watch = |cvm: &CvmId| {
            replica.team().is_some_and(|team| {
                let ended =
                    || log.ended_cvms_with(&[cvm.record()].into()).ok()?.pop().map(Into::into);
                let both = team.member_with(device).zip(team.cvms.get(cvm).cloned().or_else(ended));
                both.is_some_and(|(member, cvm)| member.may_watch(&cvm))
            })
        };
        let lock = self.issuing.lock().await;
        let receipt = block_in_place(|| umbra_receipt::issue(key, replica, log, commit, may_watch));
        drop(lock);
        match receipt {
            Ok(receipt) => responder.send_pages(&receipt.unwrap_or_default()).await,
            Err(why) => responder.send(Err(Declined::failed(why))).await,
        }
    }

    fn set_draining(&self, is_draining: bool) {
        self.gateway.set_draining(is_draining);
        self.node.health_changes.send_replace(());
    }

    fn health(&self) -> Health {
        let log = &self.node.log;
        let fault = log.is_failing().then(|| block_in_place(|| log.check()).err()).flatten();
        Health {
            ready: fault.is_none() && !self.gateway.is_draining(),
            fault: fault.map(|it| it.to_string()),
            stale: self.gateway.is_stale(),
            open: self.open_connections.load(Relaxed),
            ..self.node.health()
        }
    }

    async fn handle(
        self: Arc<Self>,
        Incoming { peer, call, .. }: Incoming,
    ) -> Result<(), MeshError> {
        // An idle connection holds this future, so it has neither the team nor the other requests in it.
        let should_run = || {
            let team = self.node.replica.team();
            team.is_some_and(|it| it.cvms.get(&self.node.cvm).is_some_and(|it| it.should_run()))
        };
        match (call, peer.node()) {
            (Call::Egress(..), Some((_, CvmRole::Dev))) if !should_run() => Ok(()),
            (Call::Egress(endpoint, responder), Some((cvm, CvmRole::Dev))) => {
                self.open_connections.fetch_add(1, Relaxed);
                let open = OpenConnection(self.clone());
                let stream = InspectWriter::new(responder.into_stream(), move |_: &[u8]| _ = &open);
                self.gateway.clone().serve(cvm, endpoint, stream).await;
                Ok(())
            }
            (call, _) => Box::pin(self.answer(&peer, call)).await,
        }
    }

    async fn answer(&self, peer: &Admitted, call: Call) -> Result<(), MeshError> {
        match (call, peer.node()) {
            (Call::Drain(responder), None)
                if self.node.replica.team().is_some_and(|it| is_admin(&it, peer.key())) =>
            {
                self.drain(peer.key(), responder).await
            }
            (Call::Escrow(responder), None) => {
                Escrows::of(&self.node, &self.opening).restore(peer, responder).await
            }
            (Call::Inbox(responder), None) => {
                let read_inbox = || Inbox {
                    held: self.gateway.held_for(peer.key()),
                    last_filed: self.gateway.last_filed_for(peer.key()),
                };
                responder.send_updates(read_inbox, self.gateway.inbox_changes()).await
            }
            (Call::AnswerHeld(cvm, verdict, mut responder), None)
                if verdict.device == *peer.key() =>
            {
                responder.send(self.gateway.answer_held(cvm, verdict).map_err(decline)).await
            }
            (Call::DenyFiled(cvm, verdict, mut responder), None)
                if verdict.device == *peer.key() =>
            {
                responder.send(self.gateway.deny_filed(cvm, verdict).map_err(decline)).await
            }
            (Call::Receipt(commit, responder), None) => {
                self.send_receipt(peer.key(), &commit, responder).await
            }
            (Call::Health(responder), _) => {
                responder.send_updates(|| self.health(), self.node.health_changes.subscribe()).await
            }
            (Call::Metrics(responder), None) => {
                let health = self.health();
                let counts = self.gateway.counts();
                let [allowed, blocked, sent, received] =
                    [&counts.allowed, &counts.blocked, &counts.bytes_out, &counts.bytes_in]
                        .map(|it| it.load(Relaxed));
                let open = health.open as u64;
                let own = vec![
                    metric("stale", "Whether it is past the staleness limit.", health.stale),
                    metric("open_connections", "Sandboxes' connections that it carries.", open),
                    metric("requests_allowed_total", "Requests and tunnels allowed.", allowed),
                    metric("requests_blocked_total", "Requests and tunnels refused.", blocked),
                    metric("sent_bytes_total", "Bodies sent to origins.", sent),
                    metric("received_bytes_total", "Bodies sent to sandboxes.", received),
                ];
                self.node.send_metrics(peer, responder, &health, own).await
            }
            (call, _) => call.forbid("a gateway does not serve that to this peer").await,
        }
    }
}

fn is_admin(team: &Team, key: &PublicKey) -> bool {
    team.member_with(key).is_some_and(|member| member.is_admin())
}

fn decline(error: VerdictError) -> Declined {
    match error {
        VerdictError::NotTheOwner => Declined::Forbidden(error.to_string()),
        _ => Declined::failed(error),
    }
}
