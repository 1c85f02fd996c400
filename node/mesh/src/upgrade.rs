//! The security upgrade: libp2p's TLS, and then the handshake.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::io::BufReader;
use futures::{AsyncRead, AsyncWrite, FutureExt};
use futures_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::Boxed;
use libp2p::core::upgrade::{
    InboundConnectionUpgrade, OutboundConnectionUpgrade, UpgradeInfo, Version,
};
use libp2p::swarm::NetworkBehaviour;
use libp2p::{PeerId, Swarm, Transport, swarm};
use parking_lot::Mutex;
use tokio::task::block_in_place;
use tokio_util::compat::FuturesAsyncReadCompatExt;

use umbra_ledger::audit::Event;
use umbra_ledger::{PublicKey, SigningKey, Team};
use umbra_store::{AuditLog, Replica};

use crate::handshake::{Channel, Handshake, Identity, Message, Proof, Side, Step};
use crate::link::MAX_STREAMS;
use crate::muxer::Yamux;
use crate::transport::Io;
use crate::{Admitted, Credential, MeshError, Refusal, tls, wire};

const PROTOCOL: &str = "/umbra/attested-tls/1";
const EXPORTER_LABEL: &[u8] = b"EXPORTER-umbra-attested-tls-1";
/// For TLS and the handshake together, which may have a whole outline to carry.
const TIMEOUT: Duration = Duration::from_secs(30);
const READ_AHEAD: usize = 64 << 10;

/// One side's means of attesting connections.
pub(crate) struct Gate {
    pub(crate) identity: Identity,
    secret: SigningKey,
    pub(crate) key: PublicKey,
    /// A node's.
    log: Option<Arc<AuditLog>>,
    /// libp2p passes only a peer id from the upgrade to the behaviours. The rest waits here.
    admitted: Mutex<HashMap<PeerId, (Arc<Admitted>, Instant)>>,
    /// How the last outbound handshake ended, which libp2p would flatten into text.
    pub(crate) last_dial: Mutex<Option<Result<Arc<Team>, MeshError>>>,
}

impl Gate {
    pub(crate) fn new(
        key: &SigningKey,
        credential: Credential,
        replica: Arc<Replica>,
        log: Option<Arc<AuditLog>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            identity: Identity::new(credential, replica),
            secret: key.clone(),
            key: key.public(),
            log,
            admitted: Mutex::default(),
            last_dial: Mutex::default(),
        })
    }

    pub(crate) fn admitted(&self, peer: &PeerId) -> Option<Arc<Admitted>> {
        self.admitted.lock().get(peer).map(|(admitted, _)| admitted.clone())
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

    /// Strangers can make any number of keys, so they are all one actor.
    fn note_refusal(&self, peer: &PublicKey, why: &Refusal) {
        self.log(peer, "peer.refuse", why.to_string(), |_, event| {
            match event.concerns.is_empty() {
                true => Event {
                    actor: "stranger".into(),
                    detail: event.detail.replace(|c: char| c.is_ascii_digit(), ""),
                    ..event
                },
                false => event,
            }
        });
    }

    fn log(
        &self,
        peer: &PublicKey,
        action: &str,
        detail: String,
        finish: impl FnOnce(&Team, Event) -> Event,
    ) {
        if let (Some(log), Some(team)) = (&self.log, self.identity.replica.team()) {
            log.note(finish(
                &team,
                Event::by(&team, peer, action, team.signer_name(&self.key), detail),
            ));
        }
    }

    /// A swarm whose every connection passes through this gate.
    pub(crate) fn swarm<B: NetworkBehaviour>(
        self: &Arc<Self>,
        carrier: Boxed<Box<dyn Io>>,
        behaviour: B,
    ) -> Result<Swarm<B>, MeshError> {
        let config = swarm::Config::with_tokio_executor()
            .with_substream_upgrade_protocol_override(Version::V1Lazy)
            .with_max_negotiating_inbound_streams(MAX_STREAMS);
        Ok(Swarm::new(
            self.secure(carrier)?,
            behaviour,
            tls::keypair(&self.secret).public().to_peer_id(),
            config,
        ))
    }

    fn secure(
        self: &Arc<Self>,
        carrier: Boxed<Box<dyn Io>>,
    ) -> Result<Boxed<(PeerId, StreamMuxerBox)>, MeshError> {
        let (client, server) = (tls::client(&self.secret)?, tls::server(&self.secret)?);
        let upgrade = Upgrade { gate: self.clone(), client, server };
        Ok(carrier
            // rustls by itself asks for 4 KiB at a time.
            .map(|io, _| BufReader::with_capacity(READ_AHEAD, io))
            .upgrade(Version::V1Lazy)
            .authenticate(upgrade)
            .multiplex(Yamux)
            .timeout(TIMEOUT)
            .boxed())
    }

    async fn attest<C: AsyncRead + AsyncWrite + Unpin>(
        &self,
        mut stream: TlsStream<C>,
    ) -> Result<(PeerId, TlsStream<C>, Arc<Team>), MeshError> {
        let (peer, channel) = self.channel(&stream).ok_or(Refusal::Unknown)?;
        let mut io = (&mut stream).compat();
        match self.converse(&mut io, channel).await {
            Ok((admitted, team)) => {
                let mut waiting = self.admitted.lock();
                waiting.retain(|_, (_, since)| since.elapsed() < TIMEOUT);
                waiting.insert(peer, (Arc::new(admitted), Instant::now()));
                Ok((peer, stream, team))
            }
            Err(MeshError::NotAdmitted(refusal)) => {
                tracing::warn!("refused peer {peer}: {refusal}");
                self.note_refusal(&channel.remote, &refusal);
                let _ = wire::send(&mut io, &Message::Refused(refusal.to_string())).await;
                Err(refusal.into())
            }
            Err(error @ (MeshError::Quote(_) | MeshError::Collateral(_))) => {
                tracing::warn!("cannot attest with peer {peer}: {error}");
                let _ = wire::send(&mut io, &Message::Failed(error.to_string())).await;
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn channel<C>(&self, stream: &TlsStream<C>) -> Option<(PeerId, Channel)> {
        let (side, exporter) = match stream {
            TlsStream::Client(tls) => (
                Side::Dialer,
                tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None),
            ),
            TlsStream::Server(tls) => (
                Side::Listener,
                tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None),
            ),
        };
        let remote = tls::peer(stream.get_ref().1)?;
        let peer = crate::peer_id(&remote)?;
        Some((peer, Channel { side, exporter: exporter.ok()?, local: self.key, remote }))
    }

    async fn converse(
        &self,
        io: &mut (impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin),
        channel: Channel,
    ) -> Result<(Admitted, Arc<Team>), MeshError> {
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
                            _ = tokio::io::AsyncReadExt::read_u8(io) => return Err(MeshError::Unreachable("it hung up".into())),
                        };
                        wire::send(io, &Message::Proof(Proof { evidence, collateral })).await?;
                    }
                    Step::Keep(collateral) => {
                        // It is in use from here on, even if the disk is full.
                        let kept =
                            block_in_place(|| self.identity.replica.collateral().keep(&collateral));
                        let _ = kept.inspect_err(|error| tracing::warn!("{error}"));
                    }
                    Step::Admit(admitted, team) => return Ok((admitted, team)),
                }
            }
            let message = wire::receive(io, wire::MAX_OUTLINE_PAGE).await?;
            steps = block_in_place(|| handshake.receive(message, umbra_store::now()))?;
        }
    }
}

#[derive(Clone)]
struct Upgrade {
    gate: Arc<Gate>,
    client: Arc<rustls::ClientConfig>,
    server: Arc<rustls::ServerConfig>,
}

impl UpgradeInfo for Upgrade {
    type Info = &'static str;
    type InfoIter = [&'static str; 1];

    fn protocol_info(&self) -> Self::InfoIter {
        [PROTOCOL]
    }
}

impl<C: AsyncRead + AsyncWrite + Send + Unpin + 'static> InboundConnectionUpgrade<C> for Upgrade {
    type Output = (PeerId, TlsStream<C>);
    type Error = MeshError;
    type Future = BoxFuture<'static, Result<Self::Output, MeshError>>;

    fn upgrade_inbound(self, socket: C, _: Self::Info) -> Self::Future {
        async move {
            let stream = TlsAcceptor::from(self.server).accept(socket).await?;
            self.gate.attest(stream.into()).await.map(|(peer, stream, _)| (peer, stream))
        }
        .boxed()
    }
}

impl<C: AsyncRead + AsyncWrite + Send + Unpin + 'static> OutboundConnectionUpgrade<C> for Upgrade {
    type Output = (PeerId, TlsStream<C>);
    type Error = MeshError;
    type Future = BoxFuture<'static, Result<Self::Output, MeshError>>;

    fn upgrade_outbound(self, socket: C, _: Self::Info) -> Self::Future {
        async move {
            let stream = TlsConnector::from(self.client).connect(tls::nameless(), socket).await?;
            let (outcome, upgraded) = match self.gate.attest(stream.into()).await {
                Ok((peer, stream, team)) => (Ok(team), Ok((peer, stream))),
                Err(error) => {
                    let told = MeshError::Unreachable(error.to_string());
                    (Err(error), Err(told))
                }
            };
            *self.gate.last_dial.lock() = Some(outcome);
            upgraded
        }
        .boxed()
    }
}
