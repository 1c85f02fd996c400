//! Asking nodes how they are doing, and giving them the collateral by which they verify quotes.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use futures::stream::{self, FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use umbra_attest::{Collateral, Model};
use umbra_ledger::{Cvm, Fmspc, Host, TcbStatus};
pub use umbra_mesh::wire::{Health, Metric};
use umbra_mesh::{Link, MeshError};

use crate::client::CONNECT_TIMEOUT;
use crate::sandbox::{Session, list_sessions};
use crate::{Client, Error, Result, State, task};

/// How many nodes are dialed at the same time.
pub(crate) const MAX_CONCURRENT_DIALS: usize = 32;
/// How many nodes are watched at the same time.
const MAX_WATCHED: usize = 64;
/// How long to pause before a watched node is dialed again.
pub(crate) const REDIAL: Duration = Duration::from_secs(3);
/// How often [`watch_all`] samples a node.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// Listing a sandbox's sessions starts a program in it, so only one sample in this many does that.
const SAMPLES_PER_LISTING: usize = 6;

/// The health of the node of `cvm`.
pub async fn health(client: &Client, cvm: &Cvm) -> Result<Health, MeshError> {
    client.dial(cvm).await?.health().await
}

/// The metrics of each CVM's node, in the same order.
pub async fn metrics(client: &Client, cvms: &[Cvm]) -> Vec<Result<Vec<Metric>, MeshError>> {
    let fetch = async |cvm| client.dial(cvm).await?.metrics().await;
    stream::iter(cvms).map(fetch).buffered(MAX_CONCURRENT_DIALS).collect().await
}

/// Makes a new connection to the node of `cvm`. [`Link::peer`] has what its attestation proved.
pub async fn verify(client: &Client, cvm: &Cvm) -> Result<Link> {
    cvm.node().inspect(|node| client.device.quotes().remove(&node.key));
    client.require_online("verifying a CVM")?;
    Ok(client.device.connect(cvm, client.config().timeout).await?.link)
}

/// Whether `host` answers.
pub async fn is_host_up(client: &Client, host: &Host) -> bool {
    !client.config().offline && client.device.update_host(host).await.is_ok()
}

/// What [`watch_all`] has last seen of a node.
#[derive(Debug, Clone, Default)]
pub struct Sample {
    /// Its health.
    pub health: Health,
    /// The TCB status of its platform.
    pub tcb_status: Option<TcbStatus>,
    /// How many of this device's records it lacks.
    pub behind: usize,
    /// Its sandbox's sessions, if this member may enter it.
    pub sessions: Vec<Session>,
}

/// Samples the nodes of the first 64 running CVMs that `wanted` lists, twice a second, and keeps them
/// in sync with this device, and the status of their tasks current. `on_sample` also gets the error of a node that cannot be sampled.
pub async fn watch_all(
    client: &Client,
    wanted: impl Fn() -> Vec<Cvm>,
    on_sample: impl Fn(&Cvm, Result<&Sample, MeshError>),
) -> Infallible {
    let watch_one = async |cvm: &Cvm| {
        if let Err(error) = watch(client, cvm, |sample| on_sample(cvm, Ok(sample))).await {
            on_sample(cvm, Err(error));
            sleep(REDIAL).await;
        }
    };
    for_each_running(client, wanted, watch_one).await
}

/// Runs `work` for each running CVM that `wanted` lists, and starts it again whenever it ends.
pub(crate) async fn for_each_running(
    client: &Client,
    wanted: impl Fn() -> Vec<Cvm>,
    work: impl AsyncFn(&Cvm),
) -> Infallible {
    let run = async |cvm: Cvm| {
        work(&cvm).await;
        cvm.id
    };
    let is_due = |cvm: &Cvm| cvm.should_be_reachable(client.now()) && !client.config().offline;
    let mut team = client.replica().watch();
    let mut started = HashSet::new();
    let mut running = FuturesUnordered::new();
    loop {
        let due = wanted().into_iter().filter(is_due).take(MAX_WATCHED);
        running.extend(due.filter(|cvm| started.insert(cvm.id)).map(run));
        tokio::select! {
            Some(ended) = running.next() => drop(started.remove(&ended)),
            _ = team.changed() => {}
        }
    }
}

/// Returns when the connection fails or is due for re-attestation.
async fn watch(client: &Client, cvm: &Cvm, on_sample: impl Fn(&Sample)) -> Result<(), MeshError> {
    let link = client.dial(cvm).await?;
    let started = Instant::now();
    let tcb_status = link.peer().attested().map(|it| it.report().tcb.status);
    let mut sample = Sample { tcb_status, ..Sample::default() };
    for count in (0..).take_while(|_| started.elapsed().as_secs() < client.team().tcb.interval) {
        let silent = |_| MeshError::Unreachable("it is silent".into());
        sample.health = timeout(CONNECT_TIMEOUT, link.health()).await.map_err(silent)??;
        let is_ahead = {
            let ledger = client.replica().ledger()?;
            sample.behind = ledger.after(&sample.health.heads).len();
            sample.health.heads.iter().any(|head| ledger.get(head).is_none())
        };
        if is_ahead || !client.replica().queued().is_empty() {
            client.device.sync(&link).await?;
            sample.behind = 0;
        }
        link.peer().withdrawn(client.replica()).map_or(Ok(()), Err)?;
        on_sample(&sample);
        let may_enter = client
            .member()
            .is_ok_and(|me| client.team().cvms.get(&cvm.id).is_some_and(|it| it.admits(&me)));
        if count % SAMPLES_PER_LISTING == 0 && sample.health.ready && may_enter {
            sample.sessions = list_sessions(&link).await.unwrap_or_default();
            let _ = task::refresh_over(client, &link, cvm, false).await;
        }
        sleep(SAMPLE_INTERVAL).await;
    }
    Ok(())
}

/// The outcome of taking in collateral.
pub struct CollateralUpdate {
    /// How many documents were newer than this device's.
    pub newer: usize,
    /// Whether a node has them, or they are queued.
    pub state: State,
}

/// Stores those documents of `offered` that are newer, and passes them on to a node.
pub async fn import_collateral(client: &Client, offered: &Collateral) -> Result<CollateralUpdate> {
    if let Some(early) = offered.stamps().iter().find(|it| it.issued > client.now()) {
        return Err(Error::FutureCollateral(early.issued));
    }
    share_collateral(client, client.replica().collateral().keep(offered)?).await
}

/// Fetches collateral for the platforms of the team's nodes and for `platforms`, and passes it on.
pub async fn refresh_collateral(client: &Client, platforms: &[Fmspc]) -> Result<CollateralUpdate> {
    client.require_online("fetching collateral")?;
    let team = client.team();
    let store = client.replica().collateral();
    let root = client.replica().verifier().root(team.attestation);
    let mut models = Model::in_use(&team);
    models.extend(platforms.iter().copied().map(Model::server));
    if models.is_empty() {
        return Err(Error::NoPlatform);
    }
    let source = umbra_attest::source(team.pccs.as_ref(), team.attestation).ok_or(Error::NoPccs)?;
    let held = store.get();
    let mut newer = 0;
    for model in models {
        let least = held.wanted_evaluation(model, team.tcb.least_evaluation, client.now());
        newer += store.keep(&umbra_attest::fetch(root, &source, model, least).await?)?;
    }
    share_collateral(client, newer).await
}

async fn share_collateral(client: &Client, newer: usize) -> Result<CollateralUpdate> {
    // A moment ago, every node may have been refused for lack of this collateral.
    if client.link().is_none() && !client.config().offline && newer > 0 {
        client.reconnect().await;
    }
    let state = client.send(None).await?.state;
    Ok(CollateralUpdate { newer, state: client.link().map_or(State::Queued, |_| state) })
}
