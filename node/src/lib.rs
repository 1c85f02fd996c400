//! The daemon of a dev node or a gateway.
//!
//! This crate wires the store, the mesh and one role's crate (`umbra-sandbox` or `umbra-gateway`)
//! together, and runs the node's background tasks. It may not parse a sandbox's traffic or print to
//! a terminal, and only [`run`] may choose the system's clock.
#![cfg(all(target_os = "linux", not(portable)))]

mod background;
mod boot;
mod collateral;
mod dev;
mod disk;
mod disk_keys;
mod escrow;
mod gateway;
mod gateway_pool;
mod hosts;
mod identity;
mod idle;
mod locked;
mod metrics;
mod reseal;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use identity::Identity;
pub use locked::unlock;
use tokio::sync::{RwLock, mpsc, watch};
use tokio::task::JoinSet;
use tracing::Instrument;
use umbra_attest::QuoteQueue;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, DiskKey, Purpose, SigningKey, Ticket, Time};
use umbra_mesh::{Incoming, Mesh, MeshError, Multiaddr, NodeConfig};
use umbra_rules::Name;
use umbra_store::{AuditLog, Clock, NodeFolder, Replica, StoreError};

/// How many requests may be queued for the daemon.
const MAX_WAITING: usize = 8192;

/// What a node is started with.
pub struct Options {
    /// The folder for the node's state.
    pub home: PathBuf,
    /// The folder for built images.
    pub cache: PathBuf,
    /// The node's boot ticket.
    pub ticket: Ticket,
    /// The addresses to listen on. If empty, the node listens on loopback, at its previous port if
    /// that is free.
    pub listen: Vec<Multiaddr>,
    /// The addresses that others should dial, if they differ from those that the node listens on.
    pub announce: Vec<Multiaddr>,
    /// The image that the emulator measures, in place of the one that the ticket names.
    pub emulate_image: Option<Name>,
    /// How long the emulator takes for a quote.
    pub emulate_quote_time: Duration,
    /// The ids that dstack has measured: the value of `UMBRA_BOOT` in the compose file.
    pub composed: Option<String>,
    /// In a guest VM, the key that unlocked the disk. Such a node exits when its CVM is stopped.
    pub disk_key: Option<DiskKey>,
    /// The sandbox's root file system, if the CVM's image includes one.
    pub sandbox_image: Option<PathBuf>,
}

/// Why a node cannot run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum NodeError {
    #[error("this is not a boot ticket; `umbra cvm launch --provider manual` prints one")]
    NotABootTicket,
    #[error("this UMBRA_HOME holds the node of another CVM; give each node its own")]
    OtherCvm,
    #[error("a TDX team never accepts an emulated quote; leave out --emulate-image")]
    NotEmulated,
    #[error("this machine is a trust domain, which runs only the CVMs of a TDX team")]
    NotTdx,
    #[error("nobody has unlocked its disk within an hour")]
    StillLocked,
    #[error("cannot get a quote: {0}")]
    Quote(#[from] umbra_attest::QuoteError),
    #[error(transparent)]
    Sandbox(#[from] umbra_sandbox::SandboxError),
    #[error(transparent)]
    Image(#[from] umbra_images::ImageError),
    #[error(transparent)]
    Mesh(#[from] MeshError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// The state that both roles share.
#[derive(Clone)]
struct Node {
    cvm: CvmId,
    folder: NodeFolder,
    key: SigningKey,
    quotes: Arc<QuoteQueue>,
    is_guest: bool,
    replica: Arc<Replica>,
    log: Arc<AuditLog>,
    mesh: Mesh,
    started: Time,
    /// Fires when the node's health may have changed, to wake the requests that wait for that.
    health_changes: watch::Sender<()>,
    /// Write-locked from when the node signs its own stop until another node has that record. Until then, the
    /// node must neither exit nor tell its host, which would end it.
    unsent_stop: Arc<RwLock<()>>,
}

/// Runs a node until `stop` resolves or its CVM is terminated.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<(), NodeError> {
    let folder = NodeFolder::in_home(&options.home);
    match options.ticket.purpose {
        Purpose::Boot { role: CvmRole::Dev, .. } => {
            umbra_sandbox::check_host()?;
            umbra_sandbox::become_root(&folder.sandbox())?;
        }
        Purpose::Boot { .. } => {}
        _ => return Err(NodeError::NotABootTicket),
    }
    let lock = folder.lock()?;
    let clock = Clock::system();
    let team = options.ticket.team;
    let identity = Identity::load(&folder, &options, &clock).await?;
    let replica = Arc::new(Replica::open_checked(folder.path(), team, clock.clone())?);
    let has_lost_log = identity::has_listened(&folder) && !AuditLog::exists(folder.path());
    let log = AuditLog::open(folder.path(), team, identity.key.clone(), clock.clone())?;
    if identity.role == CvmRole::Gateway {
        replica.archive_to(log.clone());
    }
    if has_lost_log {
        log.record_damage("its audit log was missing, though it had run before".into());
    }
    let (requests, incoming) = mpsc::channel(MAX_WAITING);
    let mut listen = options.listen;
    if listen.is_empty() {
        listen.push(identity::loopback(&folder));
    }
    let config = NodeConfig {
        key: identity.key.clone(),
        credential: identity.credential(),
        replica: replica.clone(),
        log: log.clone(),
        listen,
        seeds: options.ticket.peers.iter().filter_map(|peer| peer.parse().ok()).collect(),
    };
    // If the queue is full, the stream is dropped and the peer sees a reset.
    let mesh = Mesh::start(config, move |request| drop(requests.try_send(request))).await?;
    let Identity { cvm, role, attestation, .. } = identity;
    let node = Node {
        cvm,
        folder,
        key: identity.key.clone(),
        quotes: identity.quotes.clone(),
        is_guest: options.disk_key.is_some(),
        replica,
        log,
        mesh,
        started: clock.now(),
        health_changes: watch::Sender::default(),
        unsent_stop: Arc::default(),
    };
    tracing::info!("{role} {cvm:?} is starting; its attestation is {attestation}");

    let end = async {
        tokio::select! {
            () = stop => Ok(()),
            () = node.gone() => Ok(()),
            () = collateral::refresh(&node, &identity) => Ok(()),
            () = node.keep_expiring() => Ok(()),
            () = node.keep_logging_damage() => Ok(()),
            () = hosts::keep_hosts_updated(&node) => Ok(()),
            () = disk_keys::keep_sharing(&node, options.disk_key.as_ref()) => Ok(()),
            failed = identity.keep_registered(&node, &lock, &options.announce) => failed,
        }
    };
    let hand_over = async {
        if !node.mesh.hand_over_log(node.replica.team().as_deref(), &node.log).await {
            tracing::info!("no other node has stored this node's last audit entries");
        }
    };
    let ended = match &identity.opening {
        Some(opening) => {
            let ended = gateway::run(&node, opening, incoming, end).await;
            hand_over.await;
            ended
        }
        None => {
            dev::run(&node, options.cache, options.sandbox_image, incoming, end, hand_over).await
        }
    };
    ended.and(node.log.flush().map_err(Into::into))?;
    // Neither a supervisor nor a host should take this end for a crash.
    let _ = lock.mark_ended();
    Ok(())
}

/// Serves each request on its own task. The caller shuts `tasks` down before the handover, so that
/// the entries that they log as they end are handed over too.
async fn serve<F: Future<Output = Result<(), MeshError>> + Send + 'static>(
    mut incoming: mpsc::Receiver<Incoming>,
    tasks: &mut JoinSet<()>,
    handle: impl Fn(Incoming) -> F,
) {
    while let Some(request) = incoming.recv().await {
        while tasks.try_join_next().is_some() {}
        let span = request.span.clone();
        let handling =
            handle(request).unwrap_or_else(|error| tracing::debug!("a request failed: {error}"));
        tasks.spawn(handling.instrument(span));
    }
}
