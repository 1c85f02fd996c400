//! Runs the handshake over a byte stream, and logs the outcome.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::timeout;
use umbra_attest::QuoteError;
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::Event;
use umbra_ledger::{PublicKey, Team};
use umbra_store::{AuditLog, Replica};

use crate::attested::handshake::{Channel, Handshake, Step};
use crate::attested::identity::Identity;
use crate::attested::messages::{Message, Proof};
use crate::{Admitted, Credential, MeshError, Refusal, blocking, wire};

/// How long a node waits for the record that makes a newcomer known. Another node may have it first.
const GOSSIP_WAIT: Duration = Duration::from_secs(2);

/// Runs all handshakes of one device or node.
pub struct Handshaker {
    pub(crate) identity: Identity,
    pub(crate) key: PublicKey,
    /// Only a node has an audit log.
    log: Option<Arc<AuditLog>>,
}

impl Handshaker {
    /// Creates the handshaker of the device or node that has `key`.
    pub fn new(
        key: PublicKey,
        credential: Credential,
        replica: Arc<Replica>,
        log: Option<Arc<AuditLog>>,
    ) -> Arc<Self> {
        Arc::new(Self { identity: Identity::new(credential, replica), key, log })
    }

    /// Runs the handshake, and returns the peer and the team that it was verified against. Calls
    /// `on_known` as soon as the peer is recognised, which is before it is admitted.
    #[tracing::instrument(
        name = "connection", level = "debug", parent = None, skip_all,
        fields(peer = ?channel.remote, side = ?channel.side, name)
    )]
    pub async fn attest(
        &self,
        io: &mut (impl AsyncRead + AsyncWrite + Unpin),
        channel: Channel,
        on_known: impl Fn(),
    ) -> Result<(Admitted, Arc<Team>), MeshError> {
        let outcome = self.drive(io, channel, on_known).await;
        let last_message = match &outcome {
            Err(MeshError::NotAdmitted(refusal)) => {
                self.log_refusal(&channel.remote, refusal);
                Message::Refused(refusal.to_string())
            }
            Err(MeshError::Quote(QuoteError::Busy)) => Message::Busy,
            Err(
                error
                @ (MeshError::Quote(_) | MeshError::Collateral(_) | MeshError::LedgerTooLarge),
            ) => {
                tracing::warn!("cannot attest with {:?}: {error}", channel.remote);
                Message::Failed(error.to_string())
            }
            _ => return outcome,
        };
        let _ = wire::send(io, &last_message).await;
        outcome
    }

    async fn drive(
        &self,
        io: &mut (impl AsyncRead + AsyncWrite + Unpin),
        channel: Channel,
        on_known: impl Fn(),
    ) -> Result<(Admitted, Arc<Team>), MeshError> {
        let replica = &self.identity.replica;
        let (mut handshake, mut steps) =
            Handshake::start(&self.identity, channel, umbra_ledger::random());
        loop {
            for step in steps {
                match step {
                    Step::Send(message) => wire::send(io, &message).await?,
                    Step::Quote(report_data, proof) => {
                        // The peer must not send anything now. If it disconnects, drop its place in
                        // the queue for quotes.
                        let evidence = tokio::select! {
                            evidence = self.identity.quote(&channel.remote, &report_data) => evidence?,
                            _ = io.read_u8() => return Err(MeshError::Unreachable("it disconnected".into())),
                        };
                        wire::send(io, &Message::Proof(Proof { evidence, ..proof })).await?;
                    }
                    Step::Keep(collateral) => {
                        // The collateral takes effect even if it cannot be written to disk.
                        let kept = blocking(|| replica.collateral().keep(&collateral));
                        let _ = kept.inspect_err(|error| tracing::warn!("{error}"));
                    }
                    Step::Admit(admitted, team) => {
                        admitted.span.record("name", team.signer_name(admitted.key()));
                        tracing::debug!("admitted as {:?}", admitted.peer());
                        return Ok((admitted, team));
                    }
                }
            }
            let message = wire::receive(io, wire::MAX_REDACTED_PAGE).await?;
            let mut changes = replica.watch();
            let catch_up = async {
                while handshake.is_from_unknown_newcomer(&message)
                    && changes.changed().await.is_ok()
                {}
            };
            let _ = timeout(GOSSIP_WAIT, catch_up).await;
            steps = blocking(|| handshake.receive(message, replica.now()))?;
            if handshake.knows_peer() {
                on_known();
            }
        }
    }

    /// Logs an event about an admitted peer. A node is named by its CVM, because a new node's key
    /// is not in the ledger yet.
    pub(crate) fn log_peer(&self, peer: &Admitted, action: &str, detail: String) {
        self.log(peer.key(), action, detail, |team, event| {
            match peer.node().and_then(|(id, _)| team.cvms.get(&id)) {
                Some(cvm) => {
                    Event { actor: cvm.name.to_string(), concerns: vec![cvm.owner], ..event }
                }
                None => event,
            }
        });
    }

    /// Unknown peers can create any number of keys. They are logged as one actor, so that their
    /// refusals count as repeats and cannot fill the audit log or the diagnostic log.
    fn log_refusal(&self, peer: &PublicKey, why: &Refusal) {
        // Every node that is terminated makes a last few attempts while it hands over its log.
        if *why == Refusal::CvmGone && self.identity.has_just_ended(peer) {
            return;
        }
        // Dev nodes that start together meet before either has heard of the other's launch.
        if *why == Refusal::CvmUnknown && !self.is_gateway() {
            return;
        }
        let is_new = self.log(peer, "peer.refuse", why.to_string(), |_, event| {
            match event.concerns.is_empty() {
                true => Event {
                    actor: "stranger".into(),
                    detail: event.detail.replace(|c: char| c.is_ascii_digit(), ""),
                    ..event
                },
                false => event,
            }
        });
        if is_new {
            tracing::warn!("refused peer {peer:?}: {why}");
        }
    }

    fn is_gateway(&self) -> bool {
        let Some(team) = self.identity.replica.team() else { return false };
        team.cvm_with(&self.key).is_some_and(|cvm| cvm.role == CvmRole::Gateway)
    }

    /// Returns false if the event repeats a recent one.
    fn log(
        &self,
        peer: &PublicKey,
        action: &str,
        detail: String,
        finish: impl FnOnce(&Team, Event) -> Event,
    ) -> bool {
        let (Some(log), Some(team)) = (&self.log, self.identity.replica.team()) else {
            return true;
        };
        log.record_throttled(finish(
            &team,
            Event::by(&team, peer, action, team.signer_name(&self.key), detail),
        ))
    }
}
