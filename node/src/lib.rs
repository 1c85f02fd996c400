//! The daemon. It wires the store, the mesh and one role's crate into a node, and little else.
#![cfg(all(target_os = "linux", not(portable)))]

mod boot;
mod collateral;
mod dev;
mod disk;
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
use std::time::Duration;

use identity::Identity;
pub use locked::unlock;
use tokio::sync::mpsc;
use umbra_ledger::act::{CvmRole, Power};
use umbra_ledger::{CvmId, DiskKey, Hash, Purpose, SigningKey, Ticket, Time};
use umbra_mesh::wire::{self, Declined};
use umbra_mesh::{Incoming, Mesh, MeshError, Multiaddr, NodeConfig, Stream};
use umbra_rules::Name;
use umbra_store::{AuditLog, NodeFolder, Replica, StoreError};

/// How many requests may wait for the node to take them up.
const MAX_WAITING: usize = 8192;
/// The longest between two looks for audit entries to drop.
const EXPIRY: Duration = Duration::from_secs(600);
const FIRST_SYNC: Duration = Duration::from_secs(120);
/// How long a guest stays on once it is stopped, so that its peers get its last records and entries.
const FAREWELL: Duration = Duration::from_secs(5);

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
    let replica = Arc::new(Replica::open_checked(folder.path(), options.ticket.team)?);
    let log = AuditLog::open(folder.path(), replica.id(), identity.key.clone())?;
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
    let (key, enrolment) = (identity.key.clone(), identity.enrolment.hash());
    let is_guest = options.disk_key.is_some();
    let (cvm, started) = (identity.cvm, umbra_store::now());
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
    let ended = match &identity.opening {
        Some(opening) => gateway::run(&node, opening, incoming, end).await,
        None => dev::run(&node, options.cache, options.sandbox_image, incoming, end).await,
    };
    ended.and(node.log.flush().map_err(Into::into))
}

impl Node {
    async fn gone(&self) {
        let mut team = self.replica.watch();
        let power = |team: &umbra_ledger::Team| team.cvms.get(&self.cvm).map(|cvm| cvm.power);
        tokio::select! {
            () = self.mesh.dismissed() => {}
            () = self.expired() => {}
            () = async {
                drop(team.wait_for(|team| team.as_deref().and_then(power) == Some(Power::Terminated)).await);
                // Whoever brought the news is still owed the answer that it is stored.
                tokio::time::sleep(Duration::from_millis(500)).await;
            } => {}
        }
        tracing::info!(
            "the CVM is terminated or past its time, or its owner is removed or over quota"
        );
    }

    /// Resolves in a guest whose CVM has been stopped, so that the machine turns itself off.
    async fn stopped(&self) {
        if !self.is_guest {
            return std::future::pending().await;
        }
        let mut team = self.replica.watch();
        let wish = |team: &Option<Arc<umbra_ledger::Team>>| {
            Some(team.as_ref()?.cvms.get(&self.cvm)?.should_run())
        };
        // Its disk remembers the last stop, and the start has yet to be heard of.
        let _ = tokio::time::timeout(FIRST_SYNC, team.wait_for(|it| wish(it) == Some(true))).await;
        loop {
            let _ = team.wait_for(|it| wish(it) == Some(false)).await;
            tokio::time::sleep(FAREWELL).await;
            if wish(&team.borrow()) == Some(false) {
                return;
            }
        }
    }

    /// The replica finds damage as it opens, and later when it stores a change.
    async fn keep_logging_damage(&self) {
        let mut team = self.replica.watch();
        loop {
            self.replica.take_damage().iter().for_each(|it| self.log.record_damage(it.to_string()));
            let _ = team.changed().await;
        }
    }

    /// Drops audit entries as they pass the retention time.
    async fn keep_expiring(&self) {
        let mut team = self.replica.watch();
        loop {
            let retention = team.borrow_and_update().as_ref().map(|team| team.retention);
            if let Some(retention) = retention {
                let (log, oldest) = (
                    self.log.clone(),
                    umbra_store::now().saturating_sub(retention.as_millis() as u64),
                );
                if let Ok(Err(error)) =
                    tokio::task::spawn_blocking(move || log.expire(oldest)).await
                {
                    tracing::error!("cannot drop old audit entries: {error}");
                }
            }
            let pause =
                retention.map_or(EXPIRY, |it| (it / 10).clamp(Duration::from_secs(1), EXPIRY));
            let _ = tokio::time::timeout(
                pause,
                team.wait_for(|team| team.as_ref().map(|it| it.retention) != retention),
            )
            .await;
        }
    }

    async fn expired(&self) {
        let mut team = self.replica.watch();
        let expires =
            |team: &Option<Arc<umbra_ledger::Team>>| team.as_ref()?.cvms.get(&self.cvm)?.expires;
        let expires = team
            .wait_for(|team| expires(team).is_some())
            .await
            .ok()
            .and_then(|team| expires(&team));
        // A timer stands still while a laptop sleeps, so the clock is read again and again.
        while let Some(left @ 1..) =
            expires.map(|expires| expires.saturating_sub(umbra_store::now()))
        {
            tokio::time::sleep(Duration::from_millis(left.min(10_000))).await;
        }
    }
}

/// Serves each request on a task of its own.
async fn serve<F: Future<Output = Result<(), MeshError>> + Send + 'static>(
    mut incoming: mpsc::Receiver<Incoming>,
    handle: impl Fn(Incoming) -> F,
) {
    while let Some(request) = incoming.recv().await {
        let handling = handle(request);
        tokio::spawn(async {
            if let Err(error) = handling.await {
                tracing::debug!("a request failed: {error}");
            }
        });
    }
}

async fn forbid(mut stream: Stream, why: &str) -> Result<(), MeshError> {
    wire::answer::<()>(&mut stream, Err(Declined::Forbidden(why.to_owned()))).await
}
