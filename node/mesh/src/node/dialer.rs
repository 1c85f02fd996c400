//! Decides what a node dials and when, with backoff. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use libp2p::Multiaddr;
use tokio::time::Instant;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{PublicKey, Team};

use super::neighbours::{Neighbour, Neighbours};
use crate::MeshError;
use crate::network::DialTarget;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const GATEWAY_RETRY: Duration = Duration::from_secs(1);
const ANY_NODE_RETRY: Duration = Duration::from_secs(3);
const RELAY_RETRY: Duration = Duration::from_secs(5);
/// The longest wait after a refusal, which may have cost both sides a quote.
const REFUSED_RETRY: Duration = Duration::from_secs(5);
const OTHER_RETRY: Duration = Duration::from_secs(10);
/// How long a preferred target gets before a fallback is dialled too. Each handshake costs a quote.
const HEAD_START: Duration = Duration::from_secs(3);
/// The wait after a peer reports that it is busy with quotes. It is shorter without a gateway.
const BUSY_RETRY: Duration = Duration::from_secs(60);
const BUSY_RETRY_WITHOUT_GATEWAY: Duration = Duration::from_secs(5);

/// The delay before the first dial of a target, and the longest delay between two dials.
struct Backoff {
    first: Duration,
    longest: Duration,
}

struct Attempt {
    due: Instant,
    /// The wait after the next failure. It doubles up to `longest`.
    wait: Duration,
    longest: Duration,
    is_under_way: bool,
    last: Option<Outcome>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Busy,
    Failed,
}

pub(super) struct Dialer {
    own: PublicKey,
    seeds: Vec<Multiaddr>,
    neighbours: Neighbours,
    has_gateway: bool,
    attempts: HashMap<DialTarget, Attempt>,
    last_failure: String,
}

impl Dialer {
    pub(super) fn new(own: PublicKey, seeds: Vec<Multiaddr>) -> Self {
        Self {
            own,
            seeds,
            neighbours: Neighbours::default(),
            has_gateway: false,
            attempts: HashMap::new(),
            last_failure: String::new(),
        }
    }

    /// Returns the dials that are due, and when to poll again. `linked` maps each linked node to
    /// whether it has a direct link.
    pub(super) fn poll(
        &mut self,
        team: Option<&Team>,
        linked: &HashMap<PublicKey, bool>,
        now: Instant,
    ) -> (Vec<DialTarget>, Instant) {
        if let Some(team) = team.filter(|team| team.version() != self.neighbours.version) {
            self.neighbours = Neighbours::of(&self.own, team);
        }
        let is_linked_gateway =
            |it: &Neighbour| it.role == CvmRole::Gateway && linked.contains_key(&it.key);
        self.has_gateway = self.neighbours.wanted(|_| true).any(is_linked_gateway);
        let wanted = self.wanted(linked);
        self.attempts.retain(|target, _| wanted.contains_key(target));
        let mut dials = Vec::new();
        for (target, Backoff { first, longest }) in wanted {
            let new = Attempt {
                due: now + first,
                wait: FIRST_RETRY,
                longest,
                is_under_way: false,
                last: None,
            };
            let attempt = self.attempts.entry(target.clone()).or_insert(new);
            attempt.longest = longest;
            if !attempt.is_under_way && attempt.due <= now {
                attempt.is_under_way = true;
                dials.push(target);
            }
        }
        let waiting = self.attempts.values().filter(|it| !it.is_under_way);
        (dials, waiting.map(|it| it.due).min().unwrap_or(now + OTHER_RETRY))
    }

    /// The targets that are worth dialling now.
    fn wanted(&self, linked: &HashMap<PublicKey, bool>) -> HashMap<DialTarget, Backoff> {
        let mut wanted = HashMap::new();
        let mut any_node = BTreeSet::from_iter(self.seeds.clone());
        let direct = |it: &Neighbour| DialTarget::Direct(it.key, it.addresses.clone());
        let last = |it: &Neighbour| self.attempts.get(&direct(it))?.last;
        let is_unreachable = |it: &Neighbour| {
            linked.get(&it.key) != Some(&true)
                && (it.addresses.is_empty() || last(it) == Some(Outcome::Failed))
        };
        let mut is_any_node_reachable = !linked.is_empty();
        for it @ Neighbour { role, key, addresses } in self.neighbours.wanted(is_unreachable) {
            let is_needed = *role == CvmRole::Gateway && !linked.contains_key(key);
            let is_busy = last(it) == Some(Outcome::Busy);
            is_any_node_reachable |= is_busy;
            if is_needed && !is_busy {
                any_node.extend(addresses.clone());
                let backoff = Backoff { first: HEAD_START, longest: RELAY_RETRY };
                wanted.extend((!linked.is_empty()).then_some((DialTarget::Relayed(*key), backoff)));
            }
            if linked.get(key) != Some(&true) && !addresses.is_empty() {
                // If two nodes want each other, the one with the higher key waits, so that only one
                // link is made.
                let goes_first = is_needed || self.neighbours.is_decommissioned || self.own < *key;
                let first = if goes_first { Duration::ZERO } else { GATEWAY_RETRY };
                let longest = if is_needed { GATEWAY_RETRY } else { OTHER_RETRY };
                wanted.insert(direct(it), Backoff { first, longest });
            }
        }
        if !is_any_node_reachable {
            // After a long time offline, the nodes at the known addresses may all have been
            // replaced.
            let first =
                if self.neighbours.version.is_empty() { Duration::ZERO } else { HEAD_START };
            for address in any_node.into_iter().map(crate::without_peer_id) {
                wanted.insert(
                    DialTarget::AnyNode(address),
                    Backoff { first, longest: ANY_NODE_RETRY },
                );
            }
        }
        wanted
    }

    /// Whether a direct dial is under way to a node whose last dial did not fail.
    pub(super) fn has_first_try_under_way(&self) -> bool {
        let has_begun = |it: &Attempt| it.is_under_way || it.wait > FIRST_RETRY;
        self.attempts.iter().any(|(target, attempt)| {
            matches!(target, DialTarget::Direct(..)) && attempt.last.is_none() && has_begun(attempt)
        })
    }

    /// Records the outcome of a dial, and schedules the next one.
    pub(super) fn ended(&mut self, target: &DialTarget, failure: Option<MeshError>, now: Instant) {
        let Some(attempt) = self.attempts.get_mut(target) else { return };
        attempt.last =
            failure.as_ref().map(|it| if it.is_busy() { Outcome::Busy } else { Outcome::Failed });
        let wait = match attempt.last {
            // Add jitter, so that nodes that were turned away together do not retry together.
            Some(Outcome::Busy) => {
                let [jitter] = umbra_ledger::random();
                let wait = if self.has_gateway { BUSY_RETRY } else { BUSY_RETRY_WITHOUT_GATEWAY };
                wait * (128 + u32::from(jitter)) / 256
            }
            _ => attempt.wait,
        };
        attempt.is_under_way = false;
        attempt.due = now + wait;
        let is_refused = failure.as_ref().is_some_and(MeshError::is_refusal);
        let longest = attempt.longest.max(if is_refused { REFUSED_RETRY } else { Duration::ZERO });
        attempt.wait = (2 * attempt.wait).min(longest);
        if let (DialTarget::Direct(key, _), Some(Outcome::Failed)) = (target, attempt.last)
            && let Some(relayed) = self
                .attempts
                .get_mut(&DialTarget::Relayed(*key))
                .filter(|it| it.wait == FIRST_RETRY)
        {
            relayed.due = now;
        }
        // Do not log the same failure twice in a row.
        if let Some(cause) = failure.map(|it| it.to_string()).filter(|it| *it != self.last_failure)
        {
            tracing::info!("cannot connect to a peer: {cause}");
            self.last_failure = cause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_refuses_is_tried_less_often_than_one_that_is_silent() {
        let longest_wait = |failure: fn(String) -> MeshError| {
            let mut dialer = Dialer::new(PublicKey([0; 32]), vec![Multiaddr::empty()]);
            let mut now = Instant::now();
            let mut wait = Duration::ZERO;
            for _ in 0..10 {
                let (targets, _) = dialer.poll(None, &HashMap::new(), now);
                dialer.ended(&targets[0], Some(failure(String::new())), now);
                wait = dialer.poll(None, &HashMap::new(), now).1 - now;
                now += wait;
            }
            wait
        };
        assert_eq!(longest_wait(MeshError::Unreachable), ANY_NODE_RETRY);
        assert_eq!(longest_wait(MeshError::Forbidden), REFUSED_RETRY);
    }
}
