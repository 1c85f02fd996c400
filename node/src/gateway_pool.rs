//! Chooses the gateway for each new connection of a sandbox: the nearest one that is healthy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use umbra_ledger::Team;
use umbra_ledger::act::CvmRole;
use umbra_mesh::{Link, Stream};
use umbra_rules::{Endpoint, Policy};

use crate::Node;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A gateway that does not respond within this time is silent. With the heartbeat's interval, a
/// failure is detected within 3.5 s.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(2500);
/// Round trips below this count as equal.
const NEAR: Duration = Duration::from_millis(8);
/// How long a connection waits for a gateway to come back.
const WAIT: Duration = Duration::from_secs(2);

/// A gateway's rank. The lowest is the best, and the fields are compared in order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_silent: bool,
    /// The gateway cannot log, is draining, or is past the staleness limit.
    is_unhealthy: bool,
    /// How many of this sandbox's secrets the gateway does not hold.
    missing_secrets: usize,
    is_relayed: bool,
    /// 0 for a round trip below [`NEAR`], plus 1 for each doubling. It is coarse, so that jitter
    /// does not change the choice.
    latency_class: u32,
    /// The distance between the two nodes' keys, which spreads dev nodes over equally good
    /// gateways.
    distance: [u8; 32],
}

/// The result of the latest heartbeat on one link.
#[derive(Debug, Clone, Copy, Default)]
struct Heartbeat {
    is_silent: bool,
    is_unhealthy: bool,
    round_trip: Option<Duration>,
}

pub(crate) struct GatewayPool {
    node: Node,
    heartbeats: parking_lot::Mutex<HashMap<u64, Heartbeat>>,
    /// The links to gateways, best first.
    ranked: watch::Sender<Arc<[Link]>>,
}

impl GatewayPool {
    pub(crate) fn new(node: &Node) -> Self {
        Self { node: node.clone(), heartbeats: Default::default(), ranked: Default::default() }
    }

    /// How many distinct gateways are linked. Two nodes that dial each other at once have two
    /// links.
    pub(crate) fn count(&self) -> usize {
        let links = self.ranked.borrow();
        links.iter().map(|link| link.peer().key()).collect::<HashSet<_>>().len()
    }

    /// Opens a stream for one of the sandbox's connections. The error is shown to the sandbox.
    pub(crate) async fn open(&self, endpoint: Option<Endpoint>) -> Result<Stream, String> {
        let mut ranked = self.ranked.subscribe();
        let mut why = "no gateway can be reached".to_owned();
        let deadline = Instant::now() + WAIT;
        loop {
            let links = ranked.borrow_and_update().clone();
            for link in links.iter() {
                match link.open_egress(endpoint.clone()).await {
                    Ok(stream) => return Ok(stream),
                    Err(error) => why = format!("the gateway takes no more connections ({error})"),
                }
            }
            if timeout_at(deadline, ranked.changed()).await.is_err() {
                return Err(why);
            }
        }
    }

    /// Keeps the ranking up to date. `policy` returns the sandbox's current policy.
    pub(crate) async fn follow(&self, policy: impl Fn() -> Arc<Policy>) {
        let mut links = self.node.mesh.links();
        let mut team = self.node.replica.watch();
        let on_change = async {
            loop {
                self.rank(&policy());
                tokio::select! {
                    _ = links.changed() => {}
                    _ = team.changed() => {}
                }
            }
        };
        let on_heartbeat = async {
            loop {
                let next = Instant::now() + HEARTBEAT_INTERVAL;
                let links = self.ranked.borrow().clone();
                let heartbeats = join_all(links.iter().map(|link| self.probe(link))).await;
                let has_other = heartbeats.iter().any(|(_, heartbeat)| !heartbeat.is_silent);
                // Close a silent gateway's link, or the next request on a keep-alive connection
                // would hang.
                for (link, (_, heartbeat)) in links.iter().zip(&heartbeats) {
                    if heartbeat.is_silent && has_other {
                        link.close();
                    }
                }
                *self.heartbeats.lock() = heartbeats.into_iter().collect();
                self.rank(&policy());
                sleep_until(next).await;
            }
        };
        tokio::join!(on_change, on_heartbeat);
    }

    async fn probe(&self, link: &Link) -> (u64, Heartbeat) {
        let started = Instant::now();
        let last = self.heartbeats.lock().get(&link.id()).and_then(|it| it.round_trip);
        let health = timeout(HEARTBEAT_TIMEOUT, link.health()).await.ok().and_then(Result::ok);
        // Queueing only lengthens a round trip, so accept a shorter one at once and a longer one
        // gradually.
        let round_trip =
            last.map_or(started.elapsed(), |last| started.elapsed().min(last + last / 8));
        let is_unhealthy = health.as_ref().is_some_and(|health| !health.ready || health.stale);
        (
            link.id(),
            Heartbeat { is_silent: health.is_none(), is_unhealthy, round_trip: Some(round_trip) },
        )
    }

    fn rank(&self, policy: &Policy) {
        let Some(team) = self.node.replica.team() else { return };
        let is_gateway = |link: &Link| {
            let node = link.peer().node().filter(|(_, role)| *role == CvmRole::Gateway);
            node.is_some_and(|(id, _)| team.cvms.get(&id).is_none_or(|cvm| cvm.should_run()))
        };
        let mut links: Vec<Link> =
            self.node.mesh.links().borrow().iter().filter(|it| is_gateway(it)).cloned().collect();
        links.sort_by_cached_key(|link| self.rank_of(link, &team, policy));
        self.ranked.send_replace(links.into());
        self.node.health_changes.send_replace(());
    }

    fn rank_of(&self, link: &Link, team: &Team, policy: &Policy) -> Rank {
        let Heartbeat { is_silent, is_unhealthy, round_trip } =
            self.heartbeats.lock().get(&link.id()).copied().unwrap_or_default();
        let key = link.peer().key();
        let owner = team.cvms.get(&self.node.cvm).map(|cvm| cvm.owner);
        let used = policy
            .injections()
            .filter_map(|(profile, it)| team.secret(&it.value_from, profile, &owner?));
        let gateway = team.cvm_with(key);
        Rank {
            is_silent,
            is_unhealthy,
            missing_secrets: used
                .filter(|secret| !gateway.is_some_and(|it| secret.is_held_by(it)))
                .count(),
            is_relayed: link.is_relayed(),
            latency_class: round_trip
                .map_or(u32::MAX, |it| (2.0 * it.div_duration_f64(NEAR)).max(1.0).log2() as u32),
            distance: self.node.key.public().distance(key),
        }
    }
}
