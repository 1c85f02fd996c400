//! Whom a node dials, and when. No I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use libp2p::Multiaddr;
use libp2p::swarm::ConnectionId;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use tokio::time::Instant;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{PublicKey, Team};

use crate::transport::relayed_address;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const GATEWAY_RETRY: Duration = Duration::from_secs(1);
const ANYONE_RETRY: Duration = Duration::from_secs(3);
const RELAY_RETRY: Duration = Duration::from_secs(5);
const OTHER_RETRY: Duration = Duration::from_secs(10);
/// How long a way is given before a worse one is tried beside it. Each handshake costs a quote.
const HEAD_START: Duration = Duration::from_secs(3);
/// How many gateways and how many dev nodes a node dials.
const MAX_GATEWAYS: usize = 16;
const MAX_DEV_PEERS: usize = 8;
const MAX_ADDRESSES: usize = 16;

/// One way to get a link.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Way {
    Direct(PublicKey, Vec<Multiaddr>),
    Relayed(PublicKey),
    /// To whichever node listens there now.
    Anyone(Multiaddr),
}

struct Attempt {
    due: Instant,
    /// How long the wait is after the next failure, and how long it can get.
    wait: Duration,
    longest: Duration,
    under_way: Option<ConnectionId>,
}

pub(super) struct Dialer {
    own: PublicKey,
    seeds: Vec<Multiaddr>,
    attempts: HashMap<Way, Attempt>,
    last_failure: String,
}

impl Dialer {
    pub(super) fn new(own: PublicKey, seeds: Vec<Multiaddr>) -> Self {
        Self { own, seeds, attempts: HashMap::new(), last_failure: String::new() }
    }

    /// The dials that are due, and when to ask again. `linked` says of each node that there is a
    /// link to whether that is a direct one.
    pub(super) fn poll(
        &mut self,
        team: Option<&Team>,
        linked: &HashMap<PublicKey, bool>,
        now: Instant,
    ) -> (Vec<DialOpts>, Instant) {
        let wanted = self.wanted(team, linked);
        self.attempts.retain(|way, _| wanted.contains_key(way));
        let mut dials = Vec::new();
        for (way, (first, longest)) in wanted {
            let new = Attempt { due: now + first, wait: FIRST_RETRY, longest, under_way: None };
            let attempt = self.attempts.entry(way.clone()).or_insert(new);
            attempt.longest = longest;
            if attempt.under_way.is_none()
                && attempt.due <= now
                && let Some(dial) = way.dial()
            {
                attempt.under_way = Some(dials.push_mut(dial).connection_id());
            }
        }
        let waiting = self.attempts.values().filter(|it| it.under_way.is_none() && it.due > now);
        (dials, waiting.map(|it| it.due).min().unwrap_or(now + OTHER_RETRY))
    }

    /// Each way that is worth trying, with the wait before its first try and the longest between two.
    fn wanted(
        &self,
        team: Option<&Team>,
        linked: &HashMap<PublicKey, bool>,
    ) -> HashMap<Way, (Duration, Duration)> {
        let (mut wanted, mut anyone) = (HashMap::new(), BTreeSet::from_iter(self.seeds.clone()));
        for (role, key, addresses) in team.map(|team| self.neighbours(team)).unwrap_or_default() {
            let is_needed = role == CvmRole::Gateway && !linked.contains_key(&key);
            if is_needed {
                anyone.extend(addresses.clone());
                wanted.extend(
                    (!linked.is_empty()).then_some((Way::Relayed(key), (HEAD_START, RELAY_RETRY))),
                );
            }
            if linked.get(&key) != Some(&true) && !addresses.is_empty() {
                // Of two nodes that want each other, one waits a little, so that one link is made.
                let first =
                    if is_needed || self.own < key { Duration::ZERO } else { GATEWAY_RETRY };
                wanted.insert(
                    Way::Direct(key, addresses),
                    (first, if is_needed { GATEWAY_RETRY } else { OTHER_RETRY }),
                );
            }
        }
        if linked.is_empty() {
            // After a long absence, the nodes at the known addresses may all be new ones.
            let waits = (if team.is_some() { HEAD_START } else { Duration::ZERO }, ANYONE_RETRY);
            wanted.extend(
                anyone.into_iter().map(|it| (Way::Anyone(crate::without_peer_id(it)), waits)),
            );
        }
        wanted
    }

    /// Of each role, the nodes whose keys are nearest to this node's, which differ from node to node.
    fn neighbours(&self, team: &Team) -> Vec<(CvmRole, PublicKey, Vec<Multiaddr>)> {
        let running = team.live_cvms().filter(|cvm| cvm.should_run());
        let mut nodes: Vec<_> = running.filter_map(|cvm| Some((cvm.role, cvm.node()?))).collect();
        nodes.retain(|(_, node)| node.key != self.own);
        nodes.sort_by_key(|(_, node)| self.own.distance(&node.key));
        let of = |role, most| nodes.iter().filter(move |it| it.0 == role).take(most);
        let neighbours = of(CvmRole::Gateway, MAX_GATEWAYS).chain(of(CvmRole::Dev, MAX_DEV_PEERS));
        let neighbours = neighbours.map(|(role, node)| {
            let addresses = node.addresses.iter().filter_map(|address| address.parse().ok());
            (*role, node.key, addresses.take(MAX_ADDRESSES).collect())
        });
        neighbours.collect()
    }

    /// Notes that a dial has ended, with its cause if it has failed.
    pub(super) fn ended(&mut self, dial: ConnectionId, failure: Option<String>, now: Instant) {
        let Some((way, attempt)) =
            self.attempts.iter_mut().find(|(_, it)| it.under_way == Some(dial))
        else {
            return;
        };
        (attempt.under_way, attempt.due) = (None, now + attempt.wait);
        attempt.wait = (2 * attempt.wait).min(attempt.longest);
        if let (Way::Direct(key, _), true) = (way.clone(), failure.is_some())
            && let Some(relayed) =
                self.attempts.get_mut(&Way::Relayed(key)).filter(|it| it.wait == FIRST_RETRY)
        {
            relayed.due = now;
        }
        // A failure that only repeats the last is not logged.
        if let Some(cause) = failure.filter(|cause| *cause != self.last_failure) {
            tracing::info!("cannot connect to a peer: {cause}");
            self.last_failure = cause;
        }
    }
}

impl Way {
    fn dial(self) -> Option<DialOpts> {
        let (key, addresses) = match self {
            Self::Direct(key, addresses) => (key, addresses),
            Self::Relayed(key) => (key, vec![relayed_address()]),
            Self::Anyone(address) => {
                return Some(
                    DialOpts::unknown_peer_id().address(address).allocate_new_port().build(),
                );
            }
        };
        let dial = DialOpts::peer_id(crate::peer_id(&key)?).condition(PeerCondition::Always);
        Some(dial.addresses(addresses).allocate_new_port().build())
    }
}
