//! Which gateway a dev node sends a new connection to: the nearest that is healthy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{PublicKey, Team};
use umbra_mesh::wire::Request;
use umbra_mesh::{Link, Stream};
use umbra_rules::{Endpoint, Policy};

use crate::Node;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A gateway that has not answered within this is silent. With the heartbeat it makes 3.5 s.
const SILENCE: Duration = Duration::from_millis(2500);
/// Round trips below this count as equal.
const NEAR: Duration = Duration::from_millis(8);
/// How long a connection waits for a gateway to come back.
const WAIT: Duration = Duration::from_secs(2);

/// How a gateway stands. The least is the best, and each field counts before the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct RecordStatus {
    is_silent: bool,
    /// It cannot log, or it is past the staleness limit.
    is_ailing: bool,
    /// How many of the secrets that this sandbox uses it cannot open.
    lacks: usize,
    is_relayed: bool,
    /// How many times the round trip is twice [`NEAR`]'s. It is coarse, so that choices are steady.
    remoteness: u32,
    /// From this node's key, which spreads dev nodes over gateways that are equal otherwise.
    distance: [u8; 32],
}

/// What the heartbeat has last found.
#[derive(Debug, Clone, Copy, Default)]
struct Pulse {
    is_silent: bool,
    is_ailing: bool,
    round_trip: Option<Duration>,
}

pub(crate) struct Gateways {
    node: Node,
    own: PublicKey,
    pulses: parking_lot::Mutex<HashMap<u64, Pulse>>,
    /// The links, the best first.
    ranked: watch::Sender<Arc<[Link]>>,
}

impl Gateways {
    pub(crate) fn new(node: &Node) -> Self {
        let (pulses, ranked) = Default::default();
        Self { node: node.clone(), own: node.key.public(), pulses, ranked }
    }

    /// How many gateways it is connected to. Two nodes that dial each other at once have two links.
    pub(crate) fn count(&self) -> usize {
        let links = self.ranked.borrow();
        links.iter().map(|link| link.peer().key()).collect::<HashSet<_>>().len()
    }

    /// Opens a stream for one of the sandbox's connections. The error says why there is none.
    pub(crate) async fn open(&self, endpoint: Option<Endpoint>) -> Result<Stream, String> {
        let request = Request::Egress(endpoint);
        let mut ranked = self.ranked.subscribe();
        let mut why = "no gateway can be reached".to_owned();
        let deadline = Instant::now() + WAIT;
        loop {
            let links = ranked.borrow_and_update().clone();
            for link in links.iter() {
                match link.open(&request).await {
                    Ok(stream) => return Ok(stream),
                    Err(error) => why = format!("the gateway takes no more connections ({error})"),
                }
            }
            if timeout_at(deadline, ranked.changed()).await.is_err() {
                return Err(why);
            }
        }
    }

    /// Keeps the ranking current. `policy` is the sandbox's.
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
        let heartbeat = async {
            loop {
                let next = Instant::now() + HEARTBEAT;
                let links = self.ranked.borrow().clone();
                let pulses = join_all(links.iter().map(|link| self.feel(link))).await;
                let has_other = pulses.iter().any(|(_, pulse)| !pulse.is_silent);
                // Connections that are kept alive on it must end too, or their next requests would hang.
                for (link, _) in
                    links.iter().zip(&pulses).filter(|(_, (_, pulse))| pulse.is_silent && has_other)
                {
                    link.close();
                }
                *self.pulses.lock() = pulses.into_iter().collect();
                self.rank(&policy());
                sleep_until(next).await;
            }
        };
        tokio::join!(on_change, heartbeat);
    }

    async fn feel(&self, link: &Link) -> (u64, Pulse) {
        let asked = Instant::now();
        let last = self.pulses.lock().get(&link.id()).and_then(|it| it.round_trip);
        let health = timeout(SILENCE, link.health()).await.ok().and_then(Result::ok);
        // Queues only ever add to a round trip, so a shorter one is believed at once.
        let round_trip = last.map_or(asked.elapsed(), |last| asked.elapsed().min(last + last / 8));
        let is_ailing = health.as_ref().is_some_and(|health| !health.ready || health.stale);
        (link.id(), Pulse { is_silent: health.is_none(), is_ailing, round_trip: Some(round_trip) })
    }

    fn rank(&self, policy: &Policy) {
        let Some(team) = self.node.replica.team() else { return };
        let is_gateway = |link: &Link| {
            let node = link.peer().node().filter(|(_, role)| *role == CvmRole::Gateway);
            node.is_some_and(|(id, _)| team.cvms.get(&id).is_none_or(|cvm| cvm.should_run()))
        };
        let mut links: Vec<Link> =
            self.node.mesh.links().borrow().iter().filter(|it| is_gateway(it)).cloned().collect();
        links.sort_by_cached_key(|link| self.standing(link, &team, policy));
        self.ranked.send_replace(links.into());
    }

    fn standing(&self, link: &Link, team: &Team, policy: &Policy) -> RecordStatus {
        let Pulse { is_silent, is_ailing, round_trip } =
            self.pulses.lock().get(&link.id()).copied().unwrap_or_default();
        let key = link.peer().key();
        let owner = team.cvms.get(&self.node.cvm).map(|cvm| cvm.owner);
        let used = policy
            .injections()
            .filter_map(|(profile, it)| team.secret(&it.value_from, profile, &owner?));
        RecordStatus {
            is_silent,
            is_ailing,
            lacks: used
                .filter(|secret| {
                    !team.cvm_with(key).is_some_and(|gateway| secret.is_held_by(gateway))
                })
                .count(),
            is_relayed: link.is_relayed(),
            remoteness: round_trip
                .map_or(u32::MAX, |it| (2.0 * it.div_duration_f64(NEAR)).max(1.0).log2() as u32),
            distance: self.own.distance(key),
        }
    }
}
