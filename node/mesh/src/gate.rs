//! Driving the handshake over any channel, and logging what comes of it.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use umbra_attest::QuoteError;
use umbra_ledger::audit::Event;
use umbra_ledger::{PublicKey, Team};
use umbra_store::{AuditLog, Replica};

use crate::handshake::{Channel, Handshake, Identity, Message, Proof, Step};
use crate::{Admitted, Credential, MeshError, Refusal, blocking, wire};

/// One side's means of attesting connections.
pub struct Gate {
    pub(crate) identity: Identity,
    pub(crate) key: PublicKey,
    /// A node's.
    log: Option<Arc<AuditLog>>,
}

impl Gate {
    /// The gate of whoever has `key`.
    pub fn new(
        key: PublicKey,
        credential: Credential,
        replica: Arc<Replica>,
        log: Option<Arc<AuditLog>>,
    ) -> Arc<Self> {
        Arc::new(Self { identity: Identity::new(credential, replica), key, log })
    }

    /// Runs the handshake, and gives the peer with the team by which it was judged. `on_known` is
    /// called once the peer is no stranger.
    pub async fn attest(
        &self,
        io: &mut (impl AsyncRead + AsyncWrite + Unpin),
        channel: Channel,
        on_known: impl Fn(),
    ) -> Result<(Admitted, Arc<Team>), MeshError> {
        let outcome = self.converse(io, channel, on_known).await;
        let last_word = match &outcome {
            Err(MeshError::NotAdmitted(refusal)) => {
                self.note_refusal(&channel.remote, refusal);
                Message::Refused(refusal.to_string())
            }
            Err(MeshError::Quote(QuoteError::Busy)) => Message::Busy,
            Err(error @ (MeshError::Quote(_) | MeshError::Collateral(_))) => {
                tracing::warn!("cannot attest with {:?}: {error}", channel.remote);
                Message::Failed(error.to_string())
            }
            _ => return outcome,
        };
        let _ = wire::send(io, &last_word).await;
        outcome
    }

    async fn converse(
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
                    Step::Quote(report_data, collateral) => {
                        // The peer has nothing to say now. If it hangs up, it gives up its place in the queue.
                        let evidence = tokio::select! {
                            evidence = self.identity.quote(&channel.remote, &report_data) => evidence?,
                            _ = io.read_u8() => return Err(MeshError::Unreachable("it hung up".into())),
                        };
                        wire::send(io, &Message::Proof(Proof { evidence, collateral })).await?;
                    }
                    Step::Keep(collateral) => {
                        // It is in use from here on, even if the disk is full.
                        let kept = blocking(|| replica.collateral().keep(&collateral));
                        let _ = kept.inspect_err(|error| tracing::warn!("{error}"));
                    }
                    Step::Admit(admitted, team) => return Ok((admitted, team)),
                }
            }
            let message = wire::receive(io, wire::MAX_OUTLINE_PAGE).await?;
            steps = blocking(|| handshake.receive(message, replica.now()))?;
            if handshake.knows_peer() {
                on_known();
            }
        }
    }

    /// Logs what became of an admitted peer. A new node's key is not in the ledger yet, but its CVM is.
    pub(crate) fn note(&self, peer: &Admitted, action: &str, detail: String) {
        self.log(peer.key(), action, detail, |team, event| {
            match peer.node().and_then(|(id, _)| team.cvms.get(&id)) {
                Some(cvm) => {
                    Event { actor: cvm.name.to_string(), concerns: vec![cvm.owner], ..event }
                }
                None => event,
            }
        });
    }

    /// Strangers can make any number of keys, so they are all one actor, and cannot fill either log.
    fn note_refusal(&self, peer: &PublicKey, why: &Refusal) {
        let is_news = self.log(peer, "peer.refuse", why.to_string(), |_, event| {
            match event.concerns.is_empty() {
                true => Event {
                    actor: "stranger".into(),
                    detail: event.detail.replace(|c: char| c.is_ascii_digit(), ""),
                    ..event
                },
                false => event,
            }
        });
        if is_news {
            tracing::warn!("refused peer {peer:?}: {why}");
        }
    }

    /// Says whether it is not a repeat.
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
