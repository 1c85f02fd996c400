//! Whom a node dials, and when. No I/O.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use libp2p::Multiaddr;
use libp2p::swarm::dial_opts::DialOpts;
use tokio::time::Instant;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{PublicKey, Team};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const GATEWAY_RETRY: Duration = Duration::from_secs(1);
const ANYONE_RETRY: Duration = Duration::from_secs(3);
const OTHER_RETRY: Duration = Duration::from_secs(30);
/// How many dev nodes a node dials. It dials every gateway.
const MAX_DEV_PEERS: usize = 8;
const MAX_ADDRESSES: usize = 16;

pub(super) struct Dialer {
    own: PublicKey,
    seeds: Vec<Multiaddr>,
    /// For each set of addresses being tried, when it is next due and the wait before that.
    retries: HashMap<(Option<PublicKey>, Vec<Multiaddr>), (Instant, Duration)>,
    last_failure: String,
}

impl Dialer {
    pub(super) fn new(own: PublicKey, seeds: Vec<Multiaddr>) -> Self {
        Self { own, seeds, retries: HashMap::new(), last_failure: String::new() }
    }

    /// The dials that are due, and when to ask again.
    pub(super) fn poll(
        &mut self,
        team: Option<&Team>,
        linked: &HashSet<PublicKey>,
        now: Instant,
    ) -> (Vec<DialOpts>, Instant) {
        let mut wanted = team.map_or_else(Vec::new, |team| self.neighbours(team));
        wanted.retain(|(key, ..)| !key.is_some_and(|key| linked.contains(&key)));
        if linked.is_empty() {
            // After a long absence, the nodes at the known addresses may all be new ones.
            let gateways = wanted.iter().filter(|(.., longest)| *longest == GATEWAY_RETRY);
            let known =
                gateways.flat_map(|(_, addresses, _)| addresses).chain(&self.seeds).cloned();
            let anyone: BTreeSet<Multiaddr> = known.map(crate::without_peer_id).collect();
            wanted.extend(anyone.into_iter().map(|address| (None, vec![address], ANYONE_RETRY)));
        }
        self.retries.retain(|tried, _| {
            wanted.iter().any(|(key, addresses, _)| (key, addresses) == (&tried.0, &tried.1))
        });
        let mut dials = Vec::new();
        for (key, addresses, longest) in wanted {
            // Known nodes get the first try, so that the same one is not dialled twice.
            let first = match (key, team) {
                (Some(_), _) => (now, FIRST_RETRY),
                (None, Some(_)) => (now + GATEWAY_RETRY, GATEWAY_RETRY),
                (None, None) => (now, GATEWAY_RETRY),
            };
            let (due, wait) = self.retries.entry((key, addresses.clone())).or_insert(first);
            if *due <= now {
                (*due, *wait) = (now + *wait, (*wait * 2).min(longest));
                dials.extend(match key.as_ref().and_then(crate::peer_id) {
                    Some(peer) => Some(
                        DialOpts::peer_id(peer).addresses(addresses).allocate_new_port().build(),
                    ),
                    None => addresses.into_iter().next().map(|address| {
                        DialOpts::unknown_peer_id().address(address).allocate_new_port().build()
                    }),
                });
            }
        }
        (dials, self.retries.values().map(|(due, _)| *due).min().unwrap_or(now + OTHER_RETRY))
    }

    /// Every gateway, and the dev nodes whose keys are nearest to this node's, which differ from
    /// node to node.
    fn neighbours(&self, team: &Team) -> Vec<(Option<PublicKey>, Vec<Multiaddr>, Duration)> {
        let running = team.live_cvms().filter(|cvm| cvm.should_run());
        let mut nodes: Vec<_> = running.filter_map(|cvm| Some((cvm.role, cvm.node()?))).collect();
        nodes.retain(|(_, node)| node.key != self.own && !node.addresses.is_empty());
        let distance =
            |key: &PublicKey| -> [u8; 32] { std::array::from_fn(|at| key.0[at] ^ self.own.0[at]) };
        nodes.sort_by_key(|(role, node)| (*role == CvmRole::Dev, distance(&node.key)));
        nodes
            .truncate(nodes.partition_point(|(role, _)| *role == CvmRole::Gateway) + MAX_DEV_PEERS);
        let neighbours = nodes.into_iter().map(|(role, node)| {
            let addresses = node.addresses.iter().filter_map(|address| address.parse().ok());
            let longest = if role == CvmRole::Gateway { GATEWAY_RETRY } else { OTHER_RETRY };
            (Some(node.key), addresses.take(MAX_ADDRESSES).collect(), longest)
        });
        neighbours.collect()
    }

    /// Logs a failed dial, unless it only repeats the last.
    pub(super) fn failed(&mut self, cause: String) {
        if cause != self.last_failure {
            tracing::info!("cannot connect to a peer: {cause}");
            self.last_failure = cause;
        }
    }
}
