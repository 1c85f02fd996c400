//! What a device or a node brings to each of its handshakes.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use umbra_attest::{Model, ReportData};
use umbra_ledger::{Evidence, PublicKey, SigningKey};
use umbra_store::{QuoteCache, Replica};

use crate::{Credential, MeshError, Refusal};

/// How long after its last link a node whose CVM is gone may reconnect to hand over its log.
const HANDOVER_WINDOW: Duration = Duration::from_secs(60);

/// The state that all handshakes of one device or node share.
pub(crate) struct Identity {
    pub(crate) credential: Credential,
    pub(crate) replica: Arc<Replica>,
    /// The platform models of known peers that were refused because current collateral was missing.
    pub(crate) missed_models: watch::Sender<BTreeSet<Model>>,
    /// Set once a peer has shown this node that its own CVM is gone.
    pub(crate) cvm_gone: watch::Sender<bool>,
    pub(super) session_key: SigningKey,
    /// On a device, where it keeps the quotes that it has verified.
    pub(crate) quotes: OnceLock<QuoteCache>,
    /// When each recently linked node last had a link to this node.
    last_linked: parking_lot::Mutex<HashMap<PublicKey, Instant>>,
}

impl Identity {
    pub(crate) fn new(credential: Credential, replica: Arc<Replica>) -> Self {
        Self {
            credential,
            replica,
            missed_models: Default::default(),
            cvm_gone: Default::default(),
            session_key: SigningKey::generate(),
            quotes: OnceLock::new(),
            last_linked: Default::default(),
        }
    }

    /// Records that these nodes had a link until now.
    pub(crate) fn note_linked(&self, nodes: impl Iterator<Item = PublicKey>) {
        let mut last_linked = self.last_linked.lock();
        last_linked.retain(|_, time| time.elapsed() < HANDOVER_WINDOW);
        last_linked.extend(nodes.map(|key| (key, Instant::now())));
    }

    pub(super) fn was_just_linked(&self, node: &PublicKey) -> bool {
        self.last_linked.lock().get(node).is_some_and(|time| time.elapsed() < HANDOVER_WINDOW)
    }

    /// Whether `node` had a link until a moment ago, or is of a throwaway CVM that has just ended.
    pub(crate) fn has_just_ended(&self, node: &PublicKey) -> bool {
        let teams = [self.replica.team(), self.replica.watch_handshake_team().borrow().clone()];
        let mut cvms = teams.iter().flatten().filter_map(|team| team.cvm_with(node));
        cvms.any(|cvm| !cvm.suspended && (cvm.expires.is_some() || self.was_just_linked(node)))
    }

    /// Gets a quote of this node over `data`, in `peer`'s turn in the queue.
    pub(crate) async fn quote(
        &self,
        peer: &PublicKey,
        data: &ReportData,
    ) -> Result<Evidence, MeshError> {
        let Credential::Node { quotes, .. } = &self.credential else {
            return Err(Refusal::NotANode.into());
        };
        tracing::debug!("a quote is wanted for {peer:?}");
        Ok(quotes.get(peer, data).await?)
    }
}
