//! Answering the requests that concern the mesh itself, and handing on the rest.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use umbra_ledger::{CvmId, PublicKey};
use umbra_store::{AuditLog, Replica};

use crate::gate::Gate;
use crate::link::patiently;
use crate::streams::Accept;
use crate::wire::{self, Declined, NO_NEWS, Request};
use crate::{Admitted, Link, MeshError, Peer, Refusal, Stream, audit, handover, sync, vigil};

/// How many syncs of one peer are served at once. Each may hold a frame and a batch of records.
const MAX_SYNCS: usize = 8;
/// How long a neighbour has to confirm a change. The asker then tries it by another way.
const CONFIRMATION: Duration = Duration::from_secs(2);

/// A request from an admitted device or node.
#[derive(Debug)]
pub struct Incoming {
    /// Who sent it.
    pub peer: Arc<Admitted>,
    /// What it asks for.
    pub request: Request,
    /// Its stream.
    pub stream: Stream,
}

pub(super) struct Server {
    pub(super) gate: Arc<Gate>,
    pub(super) replica: Arc<Replica>,
    pub(super) log: Arc<AuditLog>,
    pub(super) links: watch::Receiver<Vec<Link>>,
    /// Takes the streams that other nodes have relayed to this one.
    pub(super) arrived: mpsc::Sender<Stream>,
    pub(super) hand_on: Box<dyn Fn(Incoming) + Send + Sync>,
    /// Held while a ticket is checked and used, so that two guests cannot both find it unused.
    pub(super) redeeming: Mutex<()>,
    pub(super) syncing: parking_lot::Mutex<HashMap<PublicKey, Weak<Semaphore>>>,
}

pub(super) fn acceptor(server: Arc<Server>) -> Accept {
    Arc::new(move |peer, stream| {
        let server = server.clone();
        tokio::spawn(async move {
            if let Err(error) = server.serve(peer, Stream::accepted(stream)).await {
                tracing::debug!("a request failed: {error}");
            }
        });
    })
}

impl Server {
    async fn serve(&self, peer: Arc<Admitted>, mut stream: Stream) -> Result<(), MeshError> {
        let request = match patiently(wire::receive(&mut stream, wire::MAX_OPENING)).await {
            Err(MeshError::Protocol(_)) => {
                let unknown =
                    Declined::Failed("this node does not know that request; upgrade it".into());
                return wire::answer::<()>(&mut stream, Err(unknown)).await;
            }
            request => request?,
        };
        let outcome = match (request, peer.peer(), peer.withdrawn(&self.replica)) {
            (_, _, Some(why)) => Err(Declined::Forbidden(why.to_string())),
            (Request::HandOver(offered), Peer::Node { .. } | Peer::Departing, _) => {
                let team = self.replica.team().ok_or(Refusal::Unknown)?;
                return handover::serve(&self.log, &team, &peer, offered, &mut stream).await;
            }
            (_, Peer::Departing, _) => Err(Declined::Forbidden(Refusal::CvmGone.to_string())),
            (Request::Redeem(record), Peer::Guest, _) => {
                let _alone = self.redeeming.lock().await;
                super::guests::redeem(&self.replica, &peer, record).await
            }
            (Request::Redeem(_), ..) | (_, Peer::Guest, _) => {
                Err(Declined::Forbidden("a guest, and only a guest, may redeem a ticket".into()))
            }
            (Request::Sync(summary), ..) => {
                let turns = self.turns_of(peer.key());
                let _turn = patiently(async { Ok(turns.acquire().await) }).await?;
                return sync::serve(&self.replica, &peer, summary, stream).await;
            }
            (Request::Relay(search), ..) => {
                return search.serve(stream, &self.gate.key, (&self.links, &self.arrived)).await;
            }
            (Request::Propagate(cvms), ..) => {
                return wire::answer(&mut stream, Ok(self.spread(&cvms).await)).await;
            }
            (request @ (Request::Query(_) | Request::Chains { .. } | Request::Segments(_)), ..) => {
                let team = self.replica.team().ok_or(Refusal::Unknown)?;
                return audit::serve(&self.log, (team, &peer), request, &mut stream).await;
            }
            (Request::WaitForChange(heads), ..) => {
                let mut team = self.replica.watch();
                let mut collateral = self.replica.collateral().watch();
                tokio::select! {
                    _ = team.wait_for(|team| team.as_ref().is_some_and(|team| team.heads != heads)) => {}
                    _ = collateral.changed() => {}
                    () = tokio::time::sleep(NO_NEWS) => {}
                }
                Ok(())
            }
            (Request::Attest(nonce), ..) => {
                let data =
                    vigil::report_data(&self.replica.id(), &nonce, peer.key(), &self.gate.key);
                let evidence = self.gate.identity.quote(peer.key(), &data).await;
                let evidence = evidence.map_err(|error| Declined::Failed(error.to_string()));
                return wire::answer(&mut stream, evidence).await;
            }
            (request, ..) => {
                (self.hand_on)(Incoming { peer, request, stream });
                return Ok(());
            }
        };
        wire::answer(&mut stream, outcome).await
    }

    fn turns_of(&self, peer: &PublicKey) -> Arc<Semaphore> {
        let mut all = self.syncing.lock();
        all.retain(|_, turns| turns.strong_count() > 0);
        let turns = all
            .get(peer)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| Semaphore::new(MAX_SYNCS).into());
        all.insert(*peer, Arc::downgrade(&turns));
        turns
    }

    async fn spread(&self, cvms: &[CvmId]) -> Vec<CvmId> {
        let mut links: Vec<_> = self
            .links
            .borrow()
            .iter()
            .filter_map(|it| Some((it.peer().node()?.0, it.clone())))
            .collect();
        links.retain(|(cvm, _)| cvms.contains(cvm));
        links.sort_by_key(|(cvm, link)| (*cvm, link.is_relayed()));
        links.dedup_by_key(|(cvm, _)| *cvm);
        let confirm = async |(cvm, link): (CvmId, Link)| {
            tokio::time::timeout(CONFIRMATION, link.sync(&self.replica))
                .await
                .is_ok_and(|synced| synced.is_ok())
                .then_some(cvm)
        };
        futures::future::join_all(links.into_iter().map(confirm))
            .await
            .into_iter()
            .flatten()
            .collect()
    }
}
