//! Sends a host the team's records, and receives its reports.
//!
//! A host has no quote and is not part of the mesh. It receives the redacted ledger, as any known
//! key does before it has attested, and works out from the signed records which CVMs it should run.
//!
//! ```text
//! device or node              host
//!                       <-    summary
//! records..., no more   ->
//!                       <-    reports, if the team knows the sender's key
//! ```
//!
//! The host then keeps the connection open until a report changes, so that a device can wait for that.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_rustls::{TlsAcceptor, TlsConnector};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::{sleep, timeout};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use umbra_ledger::{
    Cvm, CvmId, Hash, Host, Place, PublicKey, RawRecord, SigningKey, Summary, Team,
};
use umbra_store::Replica;

use crate::attested::handshake::Side;
use crate::link::with_timeout;
use crate::transport::tls;
use crate::transport::upgrade::{SECURITY, negotiate};
use crate::wire::{self, Declined};
use crate::{Address, MeshError, Refusal};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How many connections a host serves at a time, each for up to 30 s.
const MAX_CONNECTIONS: usize = 256;
/// A version 1 host closes the connection at once, and is asked again no sooner than this.
const MIN_INTERVAL: Duration = Duration::from_millis(20);

/// A host's report on one of its CVMs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The CVM.
    pub cvm: CvmId,
    /// The record that set the image and size with which the CVM was last started.
    pub revision: Option<Hash>,
    /// The address of the CVM's node, while the node runs.
    pub address: Option<String>,
    /// Why the CVM could not be started, stopped or deleted.
    pub fault: Option<String>,
    /// Whether the host still takes the CVM to be wanted, so that `fault` is about starting it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_wanted: bool,
    /// For a gateway in an emulated team, the key of its node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<PublicKey>,
}

/// The host's side of the protocol.
pub trait Listener: Send + Sync + 'static {
    /// A summary of the records that the host holds.
    fn summary(&self) -> Summary;
    /// Checks and stores records.
    fn take(&self, records: Vec<RawRecord>) -> Result<(), String>;
    /// Reports on the host's CVMs, or `None` if the team does not know `requester`.
    fn reports(&self, requester: &PublicKey) -> Option<watch::Receiver<BTreeMap<CvmId, Report>>>;
}

/// Sends `host` the part of the redacted ledger that it lacks, and returns its reports.
pub async fn update(
    host: &Host,
    key: &SigningKey,
    replica: &Replica,
) -> Result<Vec<Report>, MeshError> {
    Ok(watch_reports(host, key, replica).await?.0)
}

/// Like [`update`], and also returns a future that completes once the reports may have changed.
pub async fn watch_reports(
    host: &Host,
    key: &SigningKey,
    replica: &Replica,
) -> Result<(Vec<Report>, impl Future<Output = ()> + use<>), MeshError> {
    let unreachable = |why: &dyn std::fmt::Display| {
        MeshError::Unreachable(format!("host {} at {}: {why}", host.name, host.address))
    };
    let address: Address = host.address.parse().map_err(|why| unreachable(&why))?;
    let socket = timeout(CONNECT_TIMEOUT, address.connect()).await;
    let socket =
        socket.map_err(|_| unreachable(&"nothing within 5 s"))?.map_err(|why| unreachable(&why))?;
    socket.set_nodelay(true)?;
    with_timeout(async {
        let stream = TlsConnector::from(tls::client(key)?)
            .connect(tls::no_server_name(), socket.compat())
            .await?;
        if tls::peer(stream.get_ref().1) != Some(host.key) {
            return Err(Refusal::Unknown.into());
        }
        let mut stream = stream.compat();
        let Summary(held) = wire::read_response(&mut stream).await?;
        let records = block_in_place(|| replica.redacted_beyond(&held))?;
        for page in wire::pages(records.into_iter()).chain([Vec::new()]) {
            wire::send(&mut stream, &page).await?;
        }
        let reports = wire::read_response(&mut stream).await?;
        let earliest = sleep(MIN_INTERVAL);
        Ok((reports, async move { drop(tokio::join!(stream.read_u8(), earliest)) }))
    })
    .await
}

/// Whether the host that `gateway` is assigned to confirms that it runs the gateway's node. An
/// admin could assign a gateway to a host and run its node on a laptop, but could not respond with
/// the host's key. True if the gateway's place is not a host.
pub async fn is_confirmed_by_host(
    team: &Team,
    gateway: &Cvm,
    key: &SigningKey,
    replica: &Replica,
) -> bool {
    let Some(Place::Host(host)) = team.place_of(gateway) else { return true };
    let Some(host) = team.hosts.get(&host).filter(|host| !host.removed) else { return false };
    let node = gateway.node().map(|node| node.key);
    let reports = update(host, key, replica).await.unwrap_or_default();
    reports.iter().any(|report| report.cvm == gateway.id && report.node == node)
}

/// The key that the node at `address` proves in TLS. The attestation handshake is not run.
pub async fn key_at(address: SocketAddr, own: &SigningKey) -> Option<PublicKey> {
    let connect = async {
        let socket = TcpStream::connect(address).await?.compat();
        let socket = negotiate(socket, Side::Dialer, SECURITY).await?;
        let stream =
            TlsConnector::from(tls::client(own)?).connect(tls::no_server_name(), socket).await?;
        Ok::<_, MeshError>(tls::peer(stream.get_ref().1))
    };
    timeout(CONNECT_TIMEOUT, connect).await.ok()?.ok()?
}

/// Serves the host's side. Returns only if TLS cannot be set up.
pub async fn listen(socket: TcpListener, key: &SigningKey, host: Arc<impl Listener>) -> MeshError {
    let acceptor = match tls::server(key) {
        Ok(config) => TlsAcceptor::from(config),
        Err(error) => return error.into(),
    };
    // The bytes that all connections together may hold of records that are not checked yet.
    let room = Arc::new(Semaphore::new(umbra_ledger::MAX_REDACTED));
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((socket, _)) = socket.accept().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        // Drop the oldest connections, so that peers that stall cannot lock a device or node out.
        connections.retain(|it| !it.is_finished());
        connections
            .drain(..connections.len().saturating_sub(MAX_CONNECTIONS - 1))
            .for_each(|it| it.abort());
        let acceptor = acceptor.clone();
        let host = host.clone();
        let room = room.clone();
        connections.push_back(tokio::spawn(async move {
            if let Err(error) = with_timeout(serve(socket, acceptor, &*host, &room)).await {
                tracing::debug!("a connection failed: {error}");
            }
        }));
    }
}

async fn serve(
    socket: TcpStream,
    acceptor: TlsAcceptor,
    host: &impl Listener,
    room: &Semaphore,
) -> Result<(), MeshError> {
    socket.set_nodelay(true)?;
    let stream = acceptor.accept(socket.compat()).await?;
    let requester = tls::peer(stream.get_ref().1).ok_or(Refusal::Unknown)?;
    let mut stream = stream.compat();
    wire::respond(&mut stream, Ok(host.summary())).await?;
    let mut batch = Vec::new();
    let mut reserved = Vec::new();
    let reports = loop {
        let page: Vec<RawRecord> = wire::receive(&mut stream, wire::MAX_REDACTED_PAGE).await?;
        let size = page.iter().map(RawRecord::size).sum::<usize>();
        batch.extend(page);
        // A base can be checked only once it is complete.
        if size > 0 && RawRecord::offers_base(&batch) {
            reserved.push(room.try_acquire_many(size as u32).map_err(|_| MeshError::Busy)?);
        } else if !batch.is_empty()
            && let Err(why) = block_in_place(|| host.take(std::mem::take(&mut batch)))
        {
            break Err(Declined::Failed(why));
        }
        if size == 0 {
            break host
                .reports(&requester)
                .ok_or(Declined::Forbidden(Refusal::Unknown.to_string()));
        }
    };
    drop(reserved);
    let mut reports = match reports {
        Ok(reports) => reports,
        Err(declined) => return wire::respond::<()>(&mut stream, Err(declined)).await,
    };
    let current = Vec::from_iter(reports.borrow_and_update().values().cloned());
    wire::respond(&mut stream, Ok(current)).await?;
    tokio::select! {
        _ = reports.changed() => Ok(()),
        _ = stream.read_u8() => Ok(()),
    }
}
