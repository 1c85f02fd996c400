//! The daemon. It wires the store, the mesh and one role's crate into a node, and little else.
#![cfg(all(target_os = "linux", not(portable)))]

mod boot;
mod collateral;
mod dev;
mod disk;
mod duties;
mod escrow;
mod gateway;
mod gateways;
mod hosts;
mod identity;
mod idle;
mod keeping;
mod locked;
mod metrics;
mod reseal;

use std::path::PathBuf;
use std::sync::Arc;

use identity::Identity;
pub use locked::unlock;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, DiskKey, Hash, Purpose, SigningKey, Ticket, Time};
use umbra_mesh::wire::{self, Declined};
use umbra_mesh::{Incoming, Mesh, MeshError, Multiaddr, NodeConfig, Stream};
use umbra_rules::Name;
use umbra_store::{AuditLog, NodeFolder, Replica, StoreError};

/// How many requests may wait for the node to take them up.
const MAX_WAITING: usize = 8192;

/// What a node is started with.
pub struct Options {
    /// Where it keeps its state.
    pub home: PathBuf,
    /// Where built images are.
    pub cache: PathBuf,
    /// Its boot ticket.
    pub ticket: Ticket,
    /// Where it listens. If empty, on loopback, at the port that it had last time if that is free.
    pub listen: Vec<Multiaddr>,
    /// Where others should dial it, if not where it listens.
    pub announce: Vec<Multiaddr>,
    /// The image that the emulator measures, in place of the one that the ticket names.
    pub emulate_image: Option<Name>,
    /// The ids that dstack has measured: the value of `UMBRA_BOOT` in the compose file.
    pub composed: Option<String>,
    /// In a guest, the key with which its disk was unlocked. A guest's node ends when its CVM is stopped.
    pub disk_key: Option<DiskKey>,
    /// The sandbox's root, where the CVM's image brings one.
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

/// What both roles work with.
#[derive(Clone)]
struct Node {
    cvm: CvmId,
    folder: NodeFolder,
    key: SigningKey,
    enrolment: Hash,
    is_guest: bool,
    replica: Arc<Replica>,
    log: Arc<AuditLog>,
    mesh: Mesh,
    started: Time,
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
    let identity = Identity::load(&folder, &options).await?;
    let replica = Arc::new(Replica::open_checked(
        folder.path(),
        options.ticket.team,
        umbra_store::Clock::system(),
    )?);
    let has_lost_log = identity::has_listened(&folder) && !AuditLog::exists(folder.path());
    let log = AuditLog::open(
        folder.path(),
        replica.id(),
        identity.key.clone(),
        umbra_store::Clock::system(),
    )?;
    if has_lost_log {
        log.record_damage("its audit log was missing, though it had run before".into());
    }
    let (requests, incoming) = mpsc::channel(MAX_WAITING);
    let config = NodeConfig {
        key: identity.key.clone(),
        credential: identity.credential(),
        replica: replica.clone(),
        log: log.clone(),
        listen: if options.listen.is_empty() {
            vec![identity::loopback(&folder)]
        } else {
            options.listen
        },
        seeds: options.ticket.peers.iter().filter_map(|peer| peer.parse().ok()).collect(),
    };
    // Past the limit a stream is dropped, which its sender sees as a reset.
    let mesh = Mesh::start(config, move |request| drop(requests.try_send(request))).await?;
    let key = identity.key.clone();
    let enrolment = identity.enrolment.hash();
    let is_guest = options.disk_key.is_some();
    let cvm = identity.cvm;
    let started = umbra_store::now();
    let node = Node { cvm, folder, key, enrolment, is_guest, replica, log, mesh, started };
    tracing::info!(
        "{} {:?} is starting; its attestation is {}",
        identity.role,
        node.cvm,
        identity.attestation
    );

    let end = async {
        tokio::select! {
            () = stop => Ok(()),
            () = node.gone() => Ok(()),
            () = collateral::refresh(&node, &identity) => Ok(()),
            () = node.keep_expiring() => Ok(()),
            () = node.keep_logging_damage() => Ok(()),
            () = hosts::keep_telling(&node) => Ok(()),
            () = keeping::share(&node, options.disk_key.as_ref()) => Ok(()),
            failed = identity.stay_listed(&node, &lock, &options.announce) => failed,
        }
    };
    let hand_over = async {
        if !node.mesh.hand_over_log(node.replica.team().as_deref(), &node.log).await {
            tracing::info!("no other node has taken its last audit entries");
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
    ended.and(node.log.flush().map_err(Into::into))
}

/// Serves each request on a task of its own. The caller shuts `tasks` down before the node ends, so
/// that what they log as they end is handed over.
async fn serve<F: Future<Output = Result<(), MeshError>> + Send + 'static>(
    mut incoming: mpsc::Receiver<Incoming>,
    tasks: &mut JoinSet<()>,
    handle: impl Fn(Incoming) -> F,
) {
    while let Some(request) = incoming.recv().await {
        while tasks.try_join_next().is_some() {}
        let handling = handle(request);
        tasks.spawn(async {
            if let Err(error) = handling.await {
                tracing::debug!("a request failed: {error}");
            }
        });
    }
}

async fn forbid(mut stream: Stream, why: &str) -> Result<(), MeshError> {
    wire::answer::<()>(&mut stream, Err(Declined::Forbidden(why.to_owned()))).await
}
