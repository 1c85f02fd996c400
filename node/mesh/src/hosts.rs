//! Telling a host what the team has signed.
//!
//! A host has no quote and is no part of the mesh. It is given what any known key gets before it
//! has attested, the ledger's outline, and works out from the signatures what it should run.
//!
//! ```text
//! device or node              host
//!                       <-    summary
//! records..., no more   ->
//!                       <-    reports, if the team knows the teller's key
//! ```

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_rustls::{TlsAcceptor, TlsConnector};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::{sleep, timeout};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use umbra_ledger::{
    Cvm, CvmId, Hash, Host, Place, PublicKey, RawRecord, SigningKey, Summary, Team,
};
use umbra_store::Replica;

use crate::Address;
use crate::handshake::Side;
use crate::link::patiently;
use crate::upgrade::{SECURITY, agree};
use crate::wire::{self, Declined};
use crate::{MeshError, Refusal, tls};

const CONNECT: Duration = Duration::from_secs(5);
/// How many tellers are served at a time, each for up to 30 s.
const MAX_TELLERS: usize = 256;

/// What a host says of one of its CVMs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The CVM.
    pub cvm: CvmId,
    /// The record that gave the image and size with which it was last started.
    pub revision: Option<Hash>,
    /// Where its node can be dialled, while that runs.
    pub address: Option<String>,
    /// Why it could not be started, stopped or deleted.
    pub fault: Option<String>,
    /// In an emulated team, the key of the gateway's node that it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<PublicKey>,
}

/// A host's side.
pub trait Listener: Send + Sync + 'static {
    /// What it holds.
    fn summary(&self) -> Summary;
    /// Checks and stores records.
    fn take(&self, records: Vec<RawRecord>) -> Result<(), String>;
    /// Its CVMs, or `None` if the team does not know `asker`.
    fn reports(&self, asker: &PublicKey) -> Option<Vec<Report>>;
}

/// Gives `host` what it lacks of the outline.
pub async fn tell(
    host: &Host,
    key: &SigningKey,
    replica: &Replica,
) -> Result<Vec<Report>, MeshError> {
    let unreachable = |why: &dyn std::fmt::Display| {
        MeshError::Unreachable(format!("host {} at {}: {why}", host.name, host.address))
    };
    let address: Address = host.address.parse().map_err(|why| unreachable(&why))?;
    let socket = timeout(CONNECT, address.connect()).await;
    let socket =
        socket.map_err(|_| unreachable(&"nothing within 5 s"))?.map_err(|why| unreachable(&why))?;
    socket.set_nodelay(true)?;
    patiently(async {
        let stream =
            TlsConnector::from(tls::client(key)?).connect(tls::nameless(), socket.compat()).await?;
        if tls::peer(stream.get_ref().1) != Some(host.key) {
            return Err(Refusal::Unknown.into());
        }
        let mut stream = stream.compat();
        let Summary(held) = wire::answered(&mut stream).await?;
        let records = block_in_place(|| replica.redacted_beyond(&held))?;
        for page in wire::pages(records.into_iter()).chain([Vec::new()]) {
            wire::send(&mut stream, &page).await?;
        }
        wire::answered(&mut stream).await
    })
    .await
}

/// Whether `gateway` is where its record says, as far as that matters and can be checked. An admin
/// can assign one to a host and run its node on a laptop, but cannot answer at the host's address.
pub async fn is_in_its_place(
    team: &Team,
    gateway: &Cvm,
    key: &SigningKey,
    replica: &Replica,
) -> bool {
    let Some(Place::Host(host)) = team.place_of(gateway) else { return true };
    let Some(host) = team.hosts.get(&host).filter(|host| !host.removed) else { return false };
    let node = gateway.node().map(|node| node.key);
    let reports = tell(host, key, replica).await.unwrap_or_default();
    reports.iter().any(|report| report.cvm == gateway.id && report.node == node)
}

/// The key that the node at `address` proves by TLS. No handshake follows.
pub async fn key_at(address: SocketAddr, own: &SigningKey) -> Option<PublicKey> {
    let ask = async {
        let socket = TcpStream::connect(address).await?.compat();
        let socket = agree(socket, Side::Dialer, SECURITY).await?;
        let stream = TlsConnector::from(tls::client(own)?).connect(tls::nameless(), socket).await?;
        Ok::<_, MeshError>(tls::peer(stream.get_ref().1))
    };
    timeout(CONNECT, ask).await.ok()?.ok()?
}

/// Serves tellers for ever.
pub async fn listen(socket: TcpListener, key: &SigningKey, host: Arc<impl Listener>) -> MeshError {
    let acceptor = match tls::server(key) {
        Ok(config) => TlsAcceptor::from(config),
        Err(error) => return error.into(),
    };
    let mut tellers = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((socket, _)) = socket.accept().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        // The oldest makes room, so that strangers who stall cannot keep a teller out.
        tellers.retain(|it| !it.is_finished());
        tellers.drain(..tellers.len().saturating_sub(MAX_TELLERS - 1)).for_each(|it| it.abort());
        let acceptor = acceptor.clone();
        let host = host.clone();
        tellers.push_back(tokio::spawn(async move {
            if let Err(error) = patiently(serve(socket, acceptor, &*host)).await {
                tracing::debug!("a teller failed: {error}");
            }
        }));
    }
}

async fn serve(
    socket: TcpStream,
    acceptor: TlsAcceptor,
    host: &impl Listener,
) -> Result<(), MeshError> {
    socket.set_nodelay(true)?;
    let stream = acceptor.accept(socket.compat()).await?;
    let teller = tls::peer(stream.get_ref().1).ok_or(Refusal::Unknown)?;
    let mut stream = stream.compat();
    wire::answer(&mut stream, Ok(host.summary())).await?;
    let answer = loop {
        let page: Vec<RawRecord> = wire::receive(&mut stream, wire::MAX_OUTLINE_PAGE).await?;
        if page.is_empty() {
            break host.reports(&teller).ok_or(Declined::Forbidden(Refusal::Unknown.to_string()));
        } else if let Err(why) = block_in_place(|| host.take(page)) {
            break Err(Declined::Failed(why));
        }
    };
    wire::answer(&mut stream, answer).await
}
