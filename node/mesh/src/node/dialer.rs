//! When a node dials, and by which way. No I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use libp2p::Multiaddr;
use tokio::time::Instant;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{PublicKey, Team};

use super::neighbours::{Neighbour, Neighbours};
use crate::MeshError;
use crate::network::Way;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const GATEWAY_RETRY: Duration = Duration::from_secs(1);
const ANYONE_RETRY: Duration = Duration::from_secs(3);
const RELAY_RETRY: Duration = Duration::from_secs(5);
/// The longest wait after a refusal, which may have cost both sides a quote.
const REFUSED_RETRY: Duration = Duration::from_secs(5);
const OTHER_RETRY: Duration = Duration::from_secs(10);
/// How long a way is given before a worse one is tried beside it. Each handshake costs a quote.
const HEAD_START: Duration = Duration::from_secs(3);
/// How long a node with a queue for its quotes is left alone: by one that has no gateway yet, and by others.
const BUSY_RETRY: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];

struct Attempt {
    due: Instant,
    /// How long the wait is after the next failure, and how long it can get.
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
    attempts: HashMap<Way, Attempt>,
    last_failure: String,
}

impl Dialer {
    pub(super) fn new(own: PublicKey, seeds: Vec<Multiaddr>) -> Self {
        let (neighbours, has_gateway, attempts, last_failure) = Default::default();
        Self { own, seeds, neighbours, has_gateway, attempts, last_failure }
    }

    /// The dials that are due, and when to ask again. `linked` says of each node that there is a
    /// link to whether that is a direct one.
    pub(super) fn poll(
        &mut self,
        team: Option<&Team>,
        linked: &HashMap<PublicKey, bool>,
        now: Instant,
    ) -> (Vec<Way>, Instant) {
        if let Some(team) = team.filter(|team| team.heads != self.neighbours.heads) {
            self.neighbours = Neighbours::of(&self.own, team);
        }
        let is_linked_gateway =
            |it: &Neighbour| it.role == CvmRole::Gateway && linked.contains_key(&it.key);
        self.has_gateway = self.neighbours.wanted(|_| true).any(is_linked_gateway);
        let wanted = self.wanted(linked);
        self.attempts.retain(|way, _| wanted.contains_key(way));
        let mut dials = Vec::new();
        for (way, (first, longest)) in wanted {
            let new = Attempt {
                due: now + first,
                wait: FIRST_RETRY,
                longest,
                is_under_way: false,
                last: None,
            };
            let attempt = self.attempts.entry(way.clone()).or_insert(new);
            attempt.longest = longest;
            if !attempt.is_under_way && attempt.due <= now {
                attempt.is_under_way = true;
                dials.push(way);
            }
        }
        let waiting = self.attempts.values().filter(|it| !it.is_under_way);
        (dials, waiting.map(|it| it.due).min().unwrap_or(now + OTHER_RETRY))
    }

    /// Each way that is worth trying, with the wait before its first try and the longest between two.
    fn wanted(&self, linked: &HashMap<PublicKey, bool>) -> HashMap<Way, (Duration, Duration)> {
        let mut wanted = HashMap::new();
        let mut anyone = BTreeSet::from_iter(self.seeds.clone());
        let direct = |it: &Neighbour| Way::Direct(it.key, it.addresses.clone());
        let last = |it: &Neighbour| self.attempts.get(&direct(it))?.last;
        let is_out_of_reach = |it: &Neighbour| {
            linked.get(&it.key) != Some(&true)
                && (it.addresses.is_empty() || last(it) == Some(Outcome::Failed))
        };
        let mut is_anyone_there = !linked.is_empty();
        for it @ Neighbour { role, key, addresses } in self.neighbours.wanted(is_out_of_reach) {
            let is_needed = *role == CvmRole::Gateway && !linked.contains_key(key);
            let is_busy = last(it) == Some(Outcome::Busy);
            is_anyone_there |= is_busy;
            if is_needed && !is_busy {
                anyone.extend(addresses.clone());
                wanted.extend(
                    (!linked.is_empty()).then_some((Way::Relayed(*key), (HEAD_START, RELAY_RETRY))),
                );
            }
            if linked.get(key) != Some(&true) && !addresses.is_empty() {
                // Of two nodes that want each other, one waits a little, so that one link is made.
                let goes_first = is_needed || self.neighbours.is_decommissioned || self.own < *key;
                let first = if goes_first { Duration::ZERO } else { GATEWAY_RETRY };
                wanted.insert(
                    direct(it),
                    (first, if is_needed { GATEWAY_RETRY } else { OTHER_RETRY }),
                );
            }
        }
        if !is_anyone_there {
            // After a long absence, the nodes at the known addresses may all be new ones.
            let first = if self.neighbours.heads.is_empty() { Duration::ZERO } else { HEAD_START };
            wanted.extend(
                anyone
                    .into_iter()
                    .map(|it| (Way::Anyone(crate::without_peer_id(it)), (first, ANYONE_RETRY))),
            );
        }
        wanted
    }

    /// Whether some node is being dialled that has not failed to answer before.
    pub(super) fn has_first_try_under_way(&self) -> bool {
        let has_begun = |it: &Attempt| it.is_under_way || it.wait > FIRST_RETRY;
        self.attempts.iter().any(|(way, attempt)| {
            matches!(way, Way::Direct(..)) && attempt.last.is_none() && has_begun(attempt)
        })
    }

    /// Notes that a dial has ended, with its cause if it has failed.
    pub(super) fn ended(&mut self, way: &Way, failure: Option<MeshError>, now: Instant) {
        let Some(attempt) = self.attempts.get_mut(way) else { return };
        attempt.last =
            failure.as_ref().map(|it| if it.is_busy() { Outcome::Busy } else { Outcome::Failed });
        let wait = match attempt.last {
            // Those who were turned away together must not come back together.
            Some(Outcome::Busy) => {
                let [chance] = umbra_ledger::random();
                BUSY_RETRY[usize::from(self.has_gateway)] * (128 + u32::from(chance)) / 256
            }
            _ => attempt.wait,
        };
        (attempt.is_under_way, attempt.due) = (false, now + wait);
        let is_refused = failure.as_ref().is_some_and(MeshError::is_refusal);
        let longest = attempt.longest.max(if is_refused { REFUSED_RETRY } else { Duration::ZERO });
        attempt.wait = (2 * attempt.wait).min(longest);
        if let (Way::Direct(key, _), Some(Outcome::Failed)) = (way, attempt.last)
            && let Some(relayed) =
                self.attempts.get_mut(&Way::Relayed(*key)).filter(|it| it.wait == FIRST_RETRY)
        {
            relayed.due = now;
        }
        // A failure that only repeats the last is not logged.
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
                let (ways, _) = dialer.poll(None, &HashMap::new(), now);
                dialer.ended(&ways[0], Some(failure(String::new())), now);
                wait = dialer.poll(None, &HashMap::new(), now).1 - now;
                now += wait;
            }
            wait
        };
        assert_eq!(longest_wait(MeshError::Unreachable), ANYONE_RETRY);
        assert_eq!(longest_wait(MeshError::Forbidden), REFUSED_RETRY);
    }
}
