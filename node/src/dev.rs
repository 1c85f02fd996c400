//! A dev CVM's node: it keeps the sandbox running, lets its people in, and sends its egress on.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};
use tokio_util::io::InspectWriter;
use umbra_images::SandboxImage;
use umbra_ledger::act::{Act, Role, SandboxRecipe};
use umbra_ledger::audit::Event;
use umbra_ledger::{Cvm, Hash, MemberId, PublicKey, Team};
use umbra_mesh::wire::{self, Declined, Health, Request};
use umbra_mesh::{Admitted, Incoming, MeshError, Stream};
use umbra_rules::{Endpoint, Policy};
use umbra_sandbox::{
    CertificateAuthority, Egress, Environment, Guest, Sandbox, SandboxError, Spec,
};
use umbra_store::{AtPath, files};

use crate::gateways::Gateways;
use crate::idle::Activity;
use crate::{Node, NodeError, forbid};

/// How long a session waits for the sandbox to start.
const SANDBOX_WAIT: Duration = Duration::from_secs(25);
const RESTART: Duration = Duration::from_secs(1);
const WHO_MAY_ENTER: &str =
    "only its owner, and those with whom it is shared, may enter a running CVM";

enum State {
    Starting,
    /// With the team to which it has been adjusted.
    Running(Arc<Sandbox>, Option<Arc<Team>>),
    Failed(String),
}

struct Dev {
    node: Node,
    cache: PathBuf,
    /// The image, where the CVM brings its own.
    image: Option<PathBuf>,
    activity: Activity,
    authority: Arc<CertificateAuthority>,
    gateways: Gateways,
    state: watch::Sender<State>,
    /// Held while the sandbox is being removed, which goes on if its caller is cancelled.
    removal: Arc<tokio::sync::Mutex<()>>,
    /// The policy, and the team that it was composed from.
    policy: parking_lot::Mutex<(Option<Arc<Team>>, Arc<Policy>)>,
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
    let state = watch::Sender::new(State::Starting);
    let dev = Arc::new(Dev {
        node: node.clone(),
        cache,
        image,
        activity: Activity::default(),
        authority,
        gateways: Gateways::new(node),
        state,
        removal: Arc::default(),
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
    // Unmounting a disk can take longer than the node is given to end.
    let ((), released) = tokio::join!(hand_over, dev.release_sandbox());
    released.and(ended)
}

impl Dev {
    /// Sessions outlive a node that is only being restarted. The next one takes the sandbox over.
    async fn release_sandbox(&self) -> Result<(), NodeError> {
        let is_wanted = self.wanted(self.node.replica.team().as_deref()).is_some()
            && !self.node.mesh.is_dismissed();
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

    /// It waits until the sandbox's writes are on the disk, so it runs on a thread of its own.
    async fn remove_sandbox(&self) -> Result<(), NodeError> {
        let folder = self.node.folder.sandbox();
        let turn = self.removal.clone().lock_owned().await;
        let remove = move || {
            let _turn = turn;
            umbra_sandbox::remove(&folder)
        };
        Ok(tokio::task::spawn_blocking(remove).await.at(self.node.folder.path())??)
    }

    /// The CVM's record, if the ledger wants it running.
    fn wanted(&self, team: Option<&Team>) -> Option<Cvm> {
        team?
            .cvms
            .get(&self.node.cvm)
            .filter(|cvm| cvm.should_run() && !cvm.has_expired(umbra_store::now()))
            .cloned()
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
            let outcome = match self.host(&cvm).await {
                // A restart is all that this takes.
                Err(NodeError::Sandbox(SandboxError::UnmarkedGuest)) => Ok(()),
                outcome => outcome,
            };
            self.state.send_replace(match &outcome {
                Ok(()) => State::Starting,
                Err(error) => State::Failed(error.to_string()),
            });
            let removed = self.remove_sandbox().await;
            if let Err(error) = outcome.and(removed) {
                tracing::error!("{error}");
                sleep(5 * RESTART).await;
            }
            sleep(RESTART).await;
        }
    }

    /// Runs the sandbox until it ends or is no longer wanted.
    async fn host(self: &Arc<Self>, cvm: &Cvm) -> Result<(), NodeError> {
        let folder = self.node.folder.sandbox();
        let cache = self.cache.clone();
        let disk_folder = folder.clone();
        let revision = cvm.revision;
        let recipe = self.node.replica.team().map(|team| team.sandbox.clone()).unwrap_or_default();
        let build = move || image_under(&disk_folder, revision, &cache, &recipe);
        let image = match &self.image {
            Some(image) => image.clone(),
            None => tokio::task::spawn_blocking(build).await.at(&folder)??,
        };
        let id = cvm.id.short();
        let hostname = cvm.name.to_string();
        let owns_machine = self.node.is_guest || cvm.provider.as_str() == "dstack";
        let spec = Spec { folder, id, hostname, image, size: cvm.size, owns_machine };
        let sandbox = Arc::new(Sandbox::start(spec, &self.authority).await?);
        if sandbox.may_have_unmarked() {
            sandbox.note_unmarked(&block_in_place(|| self.guests_ever(cvm))?)?;
        }
        // Before it has a way out, since a guest may have left while no node was running.
        let mut guests = self.guests(self.node.replica.team().as_deref());
        self.set_guests(&sandbox, &guests).await?;
        let disk = block_in_place(|| sandbox.watch_disk())?;
        let mut overrun = std::pin::pin!(disk.overrun());
        let clock = self.node.replica.clock();
        let _forwarder =
            umbra_sandbox::forward(&sandbox, self.authority.clone(), self.clone(), clock)
                .await
                .inspect_err(|error| tracing::warn!("the sandbox has no way out: {error}"));
        let mut team = self.node.replica.watch();
        let mut routed = BTreeSet::new();
        loop {
            let current = team.borrow_and_update().clone();
            if self.wanted(current.as_deref()).is_none_or(|now| now.revision != revision) {
                break;
            }
            let admitted = self.guests(current.as_deref());
            if admitted != guests {
                self.set_guests(&sandbox, &admitted).await?;
                guests = admitted;
            }
            let literals = self.policy().literal_addresses();
            if literals != routed {
                // The agent can break this, and so cut only itself off.
                if let Err(error) = sandbox.route_literals(literals.iter().copied()).await {
                    tracing::warn!("{error}");
                }
                routed = literals;
            }
            self.state.send_replace(State::Running(sandbox.clone(), current));
            tokio::select! {
                () = sandbox.ended() => break,
                why = &mut overrun => {
                    self.state.send_replace(State::Starting);
                    sandbox.kill();
                    disk.make_room();
                    tracing::warn!("the sandbox was restarted: {why}");
                    self.record("sandbox.restart", why.to_string(), None);
                    self.remove_sandbox().await?;
                    // Its last writes may have taken that room.
                    disk.make_room();
                    break;
                }
                _ = team.changed() => {}
            }
        }
        Ok(())
    }

    /// The members besides its owner who may enter.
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
            Act::Share(share) if share.cvm == cvm.id && share.shared => Some(share.member),
            _ => None,
        });
        Ok(members.filter(|member| *member != cvm.owner).map(|member| Guest::of(&member)).collect())
    }

    /// If this fails, the sandbox is restarted, which ends everybody's programs.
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

    /// Logs what this node has done to its sandbox, for its owner and perhaps another member.
    fn record(&self, action: &str, detail: String, other: Option<MemberId>) {
        if let Some(mut event) = self.event(&self.node.key.public(), action, detail) {
            event.concerns.extend(other);
            self.node.log.record(event);
        }
    }

    async fn handle(
        self: Arc<Self>,
        Incoming { peer, request, mut stream }: Incoming,
    ) -> Result<(), MeshError> {
        match (request, peer.node()) {
            (Request::Health, _) => wire::answer(&mut stream, Ok(self.health())).await,
            (Request::Metrics, None) => {
                let health = self.health();
                let own =
                    [("gateways", "Gateways that it is connected to.", health.gateways as u64)];
                self.node.tell_metrics((&peer, stream), &health, &own).await
            }
            (Request::Sessions, None) if self.may_enter(&self.node.replica.team(), &peer) => {
                let listing =
                    async { self.sandbox().await?.sessions().await.map_err(|it| it.to_string()) };
                wire::answer(&mut stream, listing.await.map_err(Declined::Failed)).await
            }
            (Request::SessionNames, None) if self.may_stop(&peer) => {
                let folder = self.node.folder.sandbox();
                let names = block_in_place(|| umbra_sandbox::running_sessions(&folder));
                wire::answer(&mut stream, Ok(names)).await
            }
            (Request::Sessions | Request::SessionNames, None) => {
                forbid(stream, WHO_MAY_ENTER).await
            }
            (Request::Session, None) => self.session(&peer, stream).await,
            _ => forbid(stream, "a dev CVM does not serve that to this peer").await,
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

    /// If a device may enter, the mark that its sessions get. The owner's get none.
    fn entrant(&self, device: &Admitted) -> Option<Option<Guest>> {
        let team = self.node.replica.team()?;
        let member = team.member_with(device.key())?;
        let cvm = self.wanted(Some(&team)).filter(|cvm| cvm.admits(member))?;
        Some((member.id != cvm.owner).then(|| Guest::of(&member.id)))
    }

    fn may_stop(&self, device: &Admitted) -> bool {
        let team = self.node.replica.team();
        let member = team.as_ref().and_then(|team| team.member_with(device.key()));
        member.is_some_and(|it| it.role == Some(Role::Admin)) || self.may_enter(&team, device)
    }

    async fn session(&self, device: &Admitted, mut stream: Stream) -> Result<(), MeshError> {
        let Some(guest) = self.entrant(device) else {
            self.event(device.key(), "session.refuse", String::new())
                .into_iter()
                .for_each(|event| _ = self.node.log.record_throttled(event));
            return forbid(stream, WHO_MAY_ENTER).await;
        };
        let _in_use = self.activity.session();
        let sandbox = match self.sandbox().await {
            Ok(sandbox) => sandbox,
            Err(why) => return wire::answer::<()>(&mut stream, Err(Declined::Failed(why))).await,
        };
        let mut team = self.node.replica.watch();
        // A session lasts for days, and must not keep the team and the policy of its first moment.
        let environment = {
            let policy = self.policy();
            let current = self.node.replica.team();
            let record =
                current.as_deref().and_then(|team| Some((team, team.cvms.get(&self.node.cvm)?)));
            Environment::new(record.iter().flat_map(|(team, cvm)| team.environment(cvm, &policy)))
        };
        let environment = match environment {
            Ok(environment) => environment,
            Err(why) => {
                return wire::answer::<()>(&mut stream, Err(Declined::Failed(why.into()))).await;
            }
        };
        wire::answer(&mut stream, Ok(())).await?;
        let _logged = LoggedSession::open(self, device);
        tokio::select! {
            served = sandbox.session(environment, guest, stream) => {
                served.inspect_err(|error| tracing::warn!("{error}")).map_err(|error| MeshError::Failed(error.to_string()))
            }
            () = async { drop(team.wait_for(|team| !self.may_enter(team, device)).await) } => Ok(()),
        }
    }

    /// What the holder of `key` has done at this CVM, which concerns its owner too.
    fn event(&self, key: &PublicKey, action: &str, detail: String) -> Option<Event> {
        let team = self.node.replica.team()?;
        let cvm = team.cvms.get(&self.node.cvm)?;
        let mut event = Event::by(&team, key, action, team.full_name(cvm), detail);
        event.concerns.push(cvm.owner);
        event.concerns.dedup();
        Some(event)
    }

    async fn sandbox(&self) -> Result<Arc<Sandbox>, String> {
        let mut state = self.state.subscribe();
        let heads = |team: &Option<Arc<Team>>| team.as_ref().map(|team| team.heads.clone());
        let is_settled = |state: &State| match state {
            State::Starting => false,
            State::Running(_, team) => heads(team) == heads(&self.node.replica.team()),
            State::Failed(_) => true,
        };
        let settled = timeout(SANDBOX_WAIT, state.wait_for(is_settled)).await;
        match settled.ok().and_then(Result::ok).as_deref() {
            Some(State::Running(sandbox, _)) => Ok(sandbox.clone()),
            Some(State::Failed(why)) => Err(why.clone()),
            _ => Err("the sandbox is still starting".into()),
        }
    }
}

/// Logs the end of a session however that comes, also when the node is ending.
struct LoggedSession<'a> {
    dev: &'a Dev,
    device: &'a Admitted,
    opened: Instant,
}

impl<'a> LoggedSession<'a> {
    fn open(dev: &'a Dev, device: &'a Admitted) -> Self {
        let session = Self { dev, device, opened: Instant::now() };
        session.record("session.open", String::new());
        session
    }

    fn record(&self, action: &str, detail: String) {
        if let Some(event) = self.dev.event(self.device.key(), action, detail) {
            self.dev.node.log.record(event);
        }
    }
}

impl Drop for LoggedSession<'_> {
    fn drop(&mut self) {
        self.record("session.close", format!("after {} s", self.opened.elapsed().as_secs()));
    }
}

impl Egress for Dev {
    type Stream = InspectWriter<Stream, Box<dyn FnMut(&[u8]) + Send>>;

    fn policy(&self) -> Arc<Policy> {
        let team = self.node.replica.team();
        let mut cached = self.policy.lock();
        if let Some(team) =
            team.filter(|team| !cached.0.as_ref().is_some_and(|old| Arc::ptr_eq(old, team)))
        {
            let policy = team.policy_for(&self.node.cvm, umbra_store::now()).unwrap_or_default();
            *cached = (Some(team), Arc::new(policy));
        }
        cached.1.clone()
    }

    async fn open(&self, endpoint: Option<Endpoint>) -> Result<Self::Stream, String> {
        Ok(InspectWriter::new(
            self.gateways.open(endpoint).await?,
            Box::new(self.activity.on_egress()),
        ))
    }
}

/// The image under the disk in `folder`. A disk keeps the image that it was made on, since its
/// package database describes that one, until the CVM is updated or the image has left the cache.
fn image_under(
    folder: &Path,
    revision: Hash,
    cache: &Path,
    recipe: &SandboxRecipe,
) -> Result<PathBuf, NodeError> {
    let note = folder.join("image");
    let noted = String::from_utf8(files::read(&note)?.unwrap_or_default()).unwrap_or_default();
    if let Some(path) =
        noted.strip_prefix(&format!("{revision} ")).and_then(|id| SandboxImage::find(cache, id))
    {
        return Ok(path);
    }
    let image = SandboxImage::for_host(cache, recipe)?;
    let path = image.build(&mut |_| {})?;
    // One that an earlier node has left running is on the old image.
    umbra_sandbox::remove(folder)?;
    files::create_folder(folder)?;
    files::write(&note, format!("{revision} {}", image.id()).as_bytes())?;
    Ok(path)
}
