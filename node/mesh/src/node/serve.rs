//! Serves the requests that concern the mesh itself, and passes the rest to the daemon.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tracing::{Instrument, Span};
use umbra_ledger::{CvmId, PublicKey};
use umbra_store::{AuditLog, Replica};

use crate::attested::handshaker::Handshaker;
use crate::link::with_timeout;
use crate::protocols::{audit, handover, history, reattestation, relay, sync};
use crate::transport::streams::Accept;
use crate::wire::{self, Declined, LONG_POLL};
use crate::{Admitted, Call, Link, MeshError, Peer, Refusal, Stream};

/// How many syncs of one peer are served at once. Each may hold a frame and a batch of records.
const MAX_SYNCS: usize = 8;
/// How long a neighbour has to confirm a propagated change. The device then tries that node itself.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(2);

/// A request from an admitted device or node.
pub struct Incoming {
    /// The sender.
    pub peer: Arc<Admitted>,
    /// The request, with its responder.
    pub call: Call,
    /// The span in which to serve the request.
    pub span: Span,
}

pub(super) struct Server {
    pub(super) handshaker: Arc<Handshaker>,
    pub(super) replica: Arc<Replica>,
    pub(super) log: Arc<AuditLog>,
    pub(super) links: watch::Receiver<Vec<Link>>,
    /// Receives the streams that other nodes have relayed to this one.
    pub(super) arrived: mpsc::Sender<Stream>,
    pub(super) serve_other: Box<dyn Fn(Incoming) + Send + Sync>,
    /// Held while a ticket is checked and used, so that two joiners cannot both find it unused.
    pub(super) redeeming: Mutex<()>,
    pub(super) syncing: parking_lot::Mutex<HashMap<PublicKey, Weak<Semaphore>>>,
    /// Each sync that is being served holds a receiver.
    pub(super) served_syncs: watch::Sender<()>,
}

pub(super) fn acceptor(server: Arc<Server>) -> Accept {
    Arc::new(move |peer, stream| {
        let server = server.clone();
        let span =
            tracing::debug_span!(parent: &peer.span, "request", kind = tracing::field::Empty);
        let serve = async move {
            if let Err(error) = server.serve(peer, Stream::accepted(stream)).await {
                tracing::debug!("a request failed: {error}");
            }
        };
        tokio::spawn(serve.instrument(span));
    })
}

impl Server {
    async fn serve(&self, peer: Arc<Admitted>, mut stream: Stream) -> Result<(), MeshError> {
        let call = match with_timeout(wire::receive(&mut stream, wire::MAX_REQUEST)).await {
            Err(MeshError::Protocol(_)) => {
                let unknown = Declined::failed("this node does not know that request; upgrade it");
                return wire::respond::<()>(&mut stream, Err(unknown)).await;
            }
            request => Call::new(request?, stream),
        };
        Span::current().record("kind", tracing::field::display(call.name()));
        if let Some(refusal) = peer.withdrawn(&self.replica) {
            return call.forbid(refusal).await;
        }
        let team = || self.replica.team().ok_or(Refusal::Unknown);
        match (call, *peer.peer()) {
            (Call::HandOver(offered, responder), Peer::Node { .. } | Peer::Departing) => {
                handover::serve(&self.log, &*team()?, &peer, offered, responder).await
            }
            (call, Peer::Departing) => call.forbid(Refusal::CvmGone).await,
            (Call::Redeem(record, mut responder), Peer::Joiner) => {
                let lock = self.redeeming.lock().await;
                let outcome = super::joins::redeem(&self.replica, &peer, record).await;
                drop(lock);
                responder.send(outcome).await
            }
            (call @ Call::Redeem(..), _) | (call, Peer::Joiner) => {
                call.forbid("a joiner, and only a joiner, may redeem a ticket").await
            }
            (Call::Sync(summary, responder), _) => {
                let _in_progress = self.served_syncs.subscribe();
                let permits = self.sync_permits(peer.key());
                let _permit = with_timeout(async { Ok(permits.acquire().await) }).await?;
                sync::serve(&self.replica, &peer, summary, responder).await
            }
            (Call::Relay(search, responder), _) => {
                relay::serve(search, responder, &self.handshaker.key, &self.links, &self.arrived)
                    .await
            }
            (Call::Propagate(cvms, mut responder), _) => {
                responder.send(Ok(self.propagate(&cvms).await)).await
            }
            (call @ (Call::Query(..) | Call::Chains(..) | Call::Segments(..)), _) => {
                audit::serve(&self.log, team()?, &peer, call).await
            }
            (Call::History(query, responder), Peer::Device) => {
                history::serve(&self.replica, &self.log, query, responder).await
            }
            (Call::WaitForChange(heads, mut responder), _) => {
                let mut team = self.replica.watch();
                let mut collateral = self.replica.collateral().watch();
                // A lease may also begin and end between two looks, which restores the heads.
                let version = team.borrow().as_ref().map(|it| it.version());
                let has_changed = team.wait_for(|it| {
                    it.as_ref().is_some_and(|it| it.heads != heads || Some(it.version()) != version)
                });
                tokio::select! {
                    _ = has_changed => {}
                    _ = collateral.changed() => {}
                    () = tokio::time::sleep(LONG_POLL) => {}
                }
                responder.send(Ok(())).await
            }
            (Call::Attest(nonce, mut responder), _) => {
                let own = &self.handshaker.key;
                let data = reattestation::report_data(&self.replica.id(), &nonce, peer.key(), own);
                let evidence = self.handshaker.identity.quote(peer.key(), &data).await;
                responder.send(evidence.map_err(Declined::failed)).await
            }
            (call, _) => {
                (self.serve_other)(Incoming { peer, call, span: Span::current() });
                Ok(())
            }
        }
    }

    fn sync_permits(&self, peer: &PublicKey) -> Arc<Semaphore> {
        let mut all = self.syncing.lock();
        all.retain(|_, permits| permits.strong_count() > 0);
        let existing = all.get(peer).and_then(Weak::upgrade);
        let permits = existing.unwrap_or_else(|| Semaphore::new(MAX_SYNCS).into());
        all.insert(*peer, Arc::downgrade(&permits));
        permits
    }

    /// Syncs with each of `cvms` that has a link, and returns those that synced.
    async fn propagate(&self, cvms: &[CvmId]) -> Vec<CvmId> {
        let with_cvm = |link: &Link| Some((link.peer().node()?.0, link.clone()));
        let mut links = Vec::from_iter(self.links.borrow().iter().filter_map(with_cvm));
        links.retain(|(cvm, _)| cvms.contains(cvm));
        links.sort_by_key(|(cvm, link)| (*cvm, link.is_relayed()));
        links.dedup_by_key(|(cvm, _)| *cvm);
        let confirm = async |(cvm, link): (CvmId, Link)| {
            let synced = tokio::time::timeout(CONFIRM_TIMEOUT, link.sync(&self.replica)).await;
            matches!(synced, Ok(Ok(_))).then_some(cvm)
        };
        let confirmed = futures::future::join_all(links.into_iter().map(confirm)).await;
        confirmed.into_iter().flatten().collect()
    }
}
