//! The dev role: keeps the sandbox running, serves sessions, and sends egress to a gateway.

mod image;
mod sessions;
mod snapshots;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, Notify, mpsc, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::timeout;
use tokio_util::io::InspectWriter;
use umbra_ledger::act::{Act, Role};
use umbra_ledger::audit::Event;
use umbra_ledger::{Cvm, MemberId, PublicKey, Team};
use umbra_mesh::wire::{Declined, Health};
use umbra_mesh::{Admitted, Call, Incoming, MeshError, Stream};
use umbra_rules::{Endpoint, Policy};
use umbra_sandbox::{CertificateAuthority, Egress, Guest, Sandbox, SandboxError, Spec};
use umbra_store::AtPath;

use crate::gateway_pool::GatewayPool;
use crate::idle::Activity;
use crate::metrics::metric;
use crate::{Node, NodeError};

/// How long a session waits for the sandbox to start.
const SANDBOX_WAIT: Duration = Duration::from_secs(25);
const RESTART: Duration = Duration::from_secs(1);
const WHO_MAY_ENTER: &str =
    "only its owner, and those with whom it is shared, may enter a running CVM";

enum State {
    Starting,
    /// The sandbox's guests and routes match this version of the team.
    Running(Arc<Sandbox>, Option<Arc<Team>>),
    Failed(String),
}

struct Dev {
    node: Node,
    cache: PathBuf,
    /// The sandbox's image, if the CVM's image includes one.
    image: Option<PathBuf>,
    activity: Activity,
    authority: Arc<CertificateAuthority>,
    gateways: GatewayPool,
    state: watch::Sender<State>,
    /// Held while the sandbox is being removed. Removal continues even if its caller is cancelled.
    removal: Arc<Mutex<()>>,
    /// Held while the sandbox starts, and by work during which it must not start.
    start_lock: Arc<Mutex<()>>,
    /// Cuts short the pause before the sandbox is started again.
    restart_now: Notify,
    /// From what the sandbox was last started, even if that failed.
    spec: parking_lot::Mutex<Option<Spec>>,
    /// Held during any work on snapshots. That work continues even if its caller is cancelled.
    snapshot_lock: Arc<Mutex<()>>,
    rescue: Mutex<Weak<sessions::SharedRescue>>,
    /// The variables that each device has set for its sessions.
    personal: parking_lot::Mutex<HashMap<PublicKey, BTreeMap<String, String>>>,
    policy: parking_lot::Mutex<CachedPolicy>,
}

#[derive(Default)]
struct CachedPolicy {
    policy: Arc<Policy>,
    composed_from: Option<Arc<Team>>,
}

/// Serves until `end`, and then runs `hand_over` once the last session has been logged.
pub(crate) async fn run(
    node: &Node,
    cache: PathBuf,
    image: Option<PathBuf>,
    incoming: mpsc::Receiver<Incoming>,
    end: impl Future<Output = Result<(), NodeError>>,
    hand_over: impl Future<Output = ()>,
) -> Result<(), NodeError> {
    let authority = Arc::new(CertificateAuthority::open(node.folder.path(), &node.cvm.short())?);
    let dev = Arc::new(Dev {
        node: node.clone(),
        cache,
        image,
        activity: Activity::default(),
        authority,
        gateways: GatewayPool::new(node),
        state: watch::Sender::new(State::Starting),
        removal: Arc::default(),
        start_lock: Arc::default(),
        restart_now: Notify::new(),
        spec: Default::default(),
        snapshot_lock: Arc::default(),
        rescue: Mutex::default(),
        personal: Default::default(),
        policy: Default::default(),
    });
    let mut requests = JoinSet::new();
    let ended = tokio::select! {
        () = crate::serve(incoming, &mut requests, |request| dev.clone().handle(request)) => Ok(()),
        () = dev.supervise() => Ok(()),
        () = dev.gateways.follow(|| dev.policy()) => Ok(()),
        () = dev.activity.stop_when_idle(node) => Ok(()),
        () = node.stopped() => Ok(()),
        ended = end => ended,
    };
    requests.shutdown().await;
    // Run both at once, because unmounting a disk can take longer than the node is given to exit.
    let ((), released) = tokio::join!(hand_over, dev.release_sandbox());
    released.and(ended)
}

impl Dev {
    fn set_state(&self, state: State) {
        self.state.send_replace(state);
        self.node.health_changes.send_replace(());
    }

    /// Removes the sandbox, unless it has sessions and the node is only restarting. The next node
    /// then takes the sandbox over.
    async fn release_sandbox(&self) -> Result<(), NodeError> {
        let is_wanted = self.wanted(self.node.replica.team().as_deref()).is_some()
            && !self.node.mesh.is_cvm_gone();
        let running = match &*self.state.borrow() {
            State::Running(sandbox, _) if is_wanted => Some(sandbox.clone()),
            _ => None,
        };
        match running {
            Some(sandbox) if sandbox.has_sessions().await => {
                tracing::info!(
                    "the sandbox is left running for its sessions; `umbra down` ends it"
                );
                Ok(())
            }
            _ => self.remove_sandbox().await,
        }
    }

    /// Removal blocks until the sandbox's writes are on disk, so it runs on its own thread.
    async fn remove_sandbox(&self) -> Result<(), NodeError> {
        let folder = self.node.folder.sandbox();
        let lock = self.removal.clone().lock_owned().await;
        let remove = move || {
            let _lock = lock;
            umbra_sandbox::remove(&folder)
        };
        Ok(tokio::task::spawn_blocking(remove).await.at(self.node.folder.path())??)
    }

    /// The CVM's record, if the ledger wants it running.
    fn wanted(&self, team: Option<&Team>) -> Option<Cvm> {
        let cvm = team?.cvms.get(&self.node.cvm)?;
        (cvm.should_run() && !cvm.has_expired(self.node.replica.now())).then(|| cvm.clone())
    }

    /// Runs the sandbox whenever the ledger wants it, and starts it again if it ends.
    async fn supervise(self: &Arc<Self>) {
        let mut team = self.node.replica.watch();
        loop {
            let Some(cvm) = self.wanted(team.borrow_and_update().as_deref()) else {
                if team.changed().await.is_err() {
                    return;
                }
                continue;
            };
            let outcome = match self.run_sandbox(&cvm).await {
                // Restarting the sandbox fixes this, so it is not a fault.
                Err(NodeError::Sandbox(SandboxError::UnmarkedGuest)) => Ok(()),
                outcome => outcome,
            };
            self.set_state(match &outcome {
                Ok(()) => State::Starting,
                Err(error) => State::Failed(error.to_string()),
            });
            let removed = {
                let _lock = self.start_lock.lock().await;
                self.remove_sandbox().await
            };
            let failed = outcome.and(removed).inspect_err(|error| tracing::error!("{error}"));
            let pause = if failed.is_err() { 6 * RESTART } else { RESTART };
            let _ = timeout(pause, self.restart_now.notified()).await;
        }
    }

    /// Runs the sandbox until it ends or is no longer wanted.
    async fn run_sandbox(self: &Arc<Self>, cvm: &Cvm) -> Result<(), NodeError> {
        let mut spec = Spec {
            folder: self.node.folder.sandbox(),
            id: cvm.id.short(),
            hostname: cvm.name.to_string(),
            image: self.image.clone().unwrap_or_default(),
            size: cvm.size,
            owns_machine: self.node.is_guest
                || ["dstack", "phala"].contains(&cvm.provider.as_str()),
        };
        if self.image.is_none() {
            let team = self.node.replica.team();
            let choice = image::Choice {
                spec: spec.clone(),
                revision: cvm.revision,
                cache: self.cache.clone(),
                recipe: team.map(|team| team.sandbox.clone()).unwrap_or_default(),
            };
            spec.image = tokio::task::spawn_blocking(|| choice.make()).await.at(&spec.folder)??;
        }
        *self.spec.lock() = Some(spec.clone());
        let mut starting = Some(self.start_lock.lock().await);
        let sandbox = Arc::new(Sandbox::start(spec, &self.authority).await?);
        if sandbox.may_have_unmarked() {
            sandbox.note_unmarked(&block_in_place(|| self.guests_ever(cvm))?)?;
        }
        // Do this before the sandbox gets egress: a guest may have lost access while no node was
        // running.
        let mut guests = self.guests(self.node.replica.team().as_deref());
        self.set_guests(&sandbox, &guests).await?;
        let disk = block_in_place(|| sandbox.watch_disk())?;
        let mut overrun = std::pin::pin!(disk.overrun());
        let _forwarder = umbra_sandbox::forward(
            &sandbox,
            self.authority.clone(),
            self.clone(),
            self.node.replica.clock(),
        )
        .await
        .inspect_err(|error| tracing::warn!("the sandbox has no egress: {error}"));
        let mut team = self.node.replica.watch();
        let mut routed = BTreeSet::new();
        loop {
            let current = team.borrow_and_update().clone();
            if self.wanted(current.as_deref()).is_none_or(|now| now.revision != cvm.revision) {
                // Its processes then exit while runc starts.
                sandbox.kill();
                break;
            }
            let admitted = self.guests(current.as_deref());
            if admitted != guests {
                self.set_guests(&sandbox, &admitted).await?;
                guests = admitted;
            }
            let literals = self.policy().literal_addresses();
            if literals != routed {
                // The agent can make this fail, but that only cuts off its own traffic.
                if let Err(error) = sandbox.route_literals(literals.iter().copied()).await {
                    tracing::warn!("{error}");
                }
                routed = literals;
            }
            self.set_state(State::Running(sandbox.clone(), current));
            drop(starting.take());
            tokio::select! {
                () = sandbox.ended() => break,
                why = &mut overrun => {
                    self.set_state(State::Starting);
                    sandbox.kill();
                    disk.make_room();
                    tracing::warn!("the sandbox was restarted: {why}");
                    self.record("sandbox.restart", why.to_string(), None);
                    self.remove_sandbox().await?;
                    // The sandbox's last writes may have used up the space that was just freed.
                    disk.make_room();
                    break;
                }
                _ = team.changed() => {}
            }
        }
        Ok(())
    }

    /// The members other than the owner who may enter the CVM.
    fn guests(&self, team: Option<&Team>) -> BTreeSet<Guest> {
        let Some((team, cvm)) = team.zip(self.wanted(team)) else { return BTreeSet::new() };
        let members = cvm.shared_with.iter().filter_map(|id| team.members.get(id));
        let guests = members.filter(|member| member.id != cvm.owner && cvm.admits(member));
        guests.map(|member| Guest::of(&member.id)).collect()
    }

    /// Everybody with whom the CVM has ever been shared.
    fn guests_ever(&self, cvm: &Cvm) -> Result<BTreeSet<Guest>, NodeError> {
        let ledger = self.node.replica.ledger()?;
        let members = ledger.records().filter_map(|record| match record.act() {
            Act::Share(share) if share.cvm == cvm.id => Some(share.member),
            _ => None,
        });
        Ok(members.filter(|member| *member != cvm.owner).map(|member| Guest::of(&member)).collect())
    }

    /// Ends the programs of former guests. On failure the sandbox restarts, which ends all
    /// programs.
    async fn set_guests(
        &self,
        sandbox: &Sandbox,
        guests: &BTreeSet<Guest>,
    ) -> Result<(), NodeError> {
        let former = sandbox.set_guests(guests).await.inspect_err(|error| {
            self.record("sandbox.restart", error.to_string(), None);
        })?;
        let Some(team) = self.node.replica.team() else { return Ok(()) };
        for member in team.members.values().filter(|it| former.contains(&Guest::of(&it.id))) {
            let detail =
                format!("{} may no longer enter, so what they started is ended", member.name);
            self.record("session.end", detail, Some(member.id));
        }
        Ok(())
    }

    /// Logs an action of this node on its sandbox. The event concerns the owner and `other`.
    fn record(&self, action: &str, detail: String, other: Option<MemberId>) {
        if let Some(mut event) = self.event(&self.node.key.public(), action, detail) {
            event.concerns.extend(other);
            self.node.log.record(event);
        }
    }

    async fn handle(
        self: Arc<Self>,
        Incoming { peer, call, .. }: Incoming,
    ) -> Result<(), MeshError> {
        match (call, peer.node()) {
            (Call::Health(responder), _) => {
                responder.send_updates(|| self.health(), self.node.health_changes.subscribe()).await
            }
            (Call::Metrics(responder), None) => {
                let health = self.health();
                let count = health.gateways as u64;
                let own = vec![metric("gateways", "Gateways that it is connected to.", count)];
                self.node.send_metrics(&peer, responder, &health, own).await
            }
            (Call::Sessions(mut responder), None)
                if self.may_enter(&self.node.replica.team(), &peer) =>
            {
                let list =
                    async { self.sandbox().await?.sessions().await.map_err(Declined::failed) };
                responder.send(list.await).await
            }
            (Call::SessionNames(mut responder), None) if self.may_stop(&peer) => {
                let folder = self.node.folder.sandbox();
                responder
                    .send(Ok(block_in_place(|| umbra_sandbox::running_sessions(&folder))))
                    .await
            }
            (Call::Tasks(with_counts, mut responder), None) if self.is_owner(&peer) => {
                let list = async {
                    self.sandbox().await?.tasks(with_counts).await.map_err(Declined::failed)
                };
                responder.send(list.await).await
            }
            (Call::Personalize(variables, mut responder), None)
                if self.may_enter(&self.node.replica.team(), &peer) =>
            {
                self.personal.lock().insert(*peer.key(), variables);
                responder.send(Ok(())).await
            }
            (call @ (Call::Sessions(_) | Call::SessionNames(_)), None) => {
                call.forbid(WHO_MAY_ENTER).await
            }
            (Call::Session(responder), None) => self.session(&peer, responder).await,
            (Call::Rescue(responder), None) if self.is_owner(&peer) => {
                self.rescue_session(&peer, responder).await
            }
            (Call::Snapshots(action, mut responder), None) if self.is_owner(&peer) => {
                responder.send(self.act_on_snapshots(&peer, action).await).await
            }
            (Call::ExportSnapshot(name, responder), None) if self.is_owner(&peer) => {
                self.export_snapshot(&peer, name, responder).await
            }
            (Call::ImportSnapshot(offer, responder), None) if self.is_owner(&peer) => {
                self.import_snapshot(&peer, offer, responder).await
            }
            (
                call @ (Call::Tasks(..)
                | Call::Rescue(_)
                | Call::Snapshots(..)
                | Call::ExportSnapshot(..)
                | Call::ImportSnapshot(..)),
                None,
            ) => call.forbid("only the owner of a running CVM may do that").await,
            (call, _) => call.forbid("a dev CVM does not serve that to this peer").await,
        }
    }

    fn health(&self) -> Health {
        let (ready, fault) = match &*self.state.borrow() {
            State::Starting => (false, None),
            State::Running(..) => (true, None),
            State::Failed(why) => (false, Some(why.clone())),
        };
        Health { ready, fault, gateways: self.gateways.count(), ..self.node.health() }
    }

    fn may_enter(&self, team: &Option<Arc<Team>>, device: &Admitted) -> bool {
        let member = team.as_ref().and_then(|team| team.member_with(device.key()));
        member.zip(self.wanted(team.as_deref())).is_some_and(|(member, cvm)| cvm.admits(member))
    }

    fn is_owner(&self, device: &Admitted) -> bool {
        self.guest_mark(device) == Some(None)
    }

    fn may_stop(&self, device: &Admitted) -> bool {
        let team = self.node.replica.team();
        let member = team.as_ref().and_then(|team| team.member_with(device.key()));
        member.is_some_and(|it| it.role == Some(Role::Admin)) || self.may_enter(&team, device)
    }

    /// An event for an action of `key` at this CVM. It also concerns the CVM's owner.
    fn event(&self, key: &PublicKey, action: &str, detail: String) -> Option<Event> {
        let team = self.node.replica.team()?;
        let cvm = team.cvms.get(&self.node.cvm)?;
        let mut event = Event::by(&team, key, action, team.full_name(cvm), detail);
        event.concerns.push(cvm.owner);
        event.concerns.dedup();
        Some(event)
    }

    fn running(&self) -> Option<Arc<Sandbox>> {
        if let State::Running(sandbox, _) = &*self.state.borrow() {
            Some(sandbox.clone())
        } else {
            None
        }
    }

    /// Waits until the sandbox has started or has failed to, and returns from what it was started.
    async fn spec(&self) -> Result<Spec, Declined> {
        let started = self.sandbox().await;
        let spec = self.spec.lock().clone();
        spec.ok_or_else(|| started.err().unwrap_or(Declined::failed("the sandbox has no disk yet")))
    }

    /// Waits until the sandbox runs and matches the current ledger.
    async fn sandbox(&self) -> Result<Arc<Sandbox>, Declined> {
        let mut state = self.state.subscribe();
        let heads = |team: &Option<Arc<Team>>| team.as_ref().map(|team| team.version());
        let is_settled = |state: &State| match state {
            State::Starting => false,
            State::Running(_, team) => heads(team) == heads(&self.node.replica.team()),
            State::Failed(_) => true,
        };
        let settled = timeout(SANDBOX_WAIT, state.wait_for(is_settled)).await;
        match settled.ok().and_then(Result::ok).as_deref() {
            Some(State::Running(sandbox, _)) => Ok(sandbox.clone()),
            Some(State::Failed(why)) => Err(Declined::failed(why)),
            _ => Err(Declined::failed("the sandbox is still starting")),
        }
    }
}

impl Egress for Dev {
    type Stream = InspectWriter<Stream, Box<dyn FnMut(&[u8]) + Send>>;

    fn policy(&self) -> Arc<Policy> {
        let team = self.node.replica.team();
        let mut cached = self.policy.lock();
        if let Some(team) = team
            && !cached.composed_from.as_ref().is_some_and(|old| Arc::ptr_eq(old, &team))
        {
            let policy =
                team.policy_for(&self.node.cvm, self.node.replica.now()).unwrap_or_default();
            *cached = CachedPolicy { policy: Arc::new(policy), composed_from: Some(team) };
        }
        cached.policy.clone()
    }

    async fn open(&self, endpoint: Option<Endpoint>) -> Result<Self::Stream, String> {
        let stream = self.gateways.open(endpoint).await?;
        Ok(InspectWriter::new(stream, Box::new(self.activity.on_egress())))
    }
}
