//! Finding boots that ended without a `node.stop` event: a crash, or a truncated log.

use std::collections::BTreeMap;

use super::{Chain, Entry, Event, Segment};
use crate::{PublicKey, Time};

/// Tracks the events of each boot, across all copies of its chains.
#[derive(Debug, Default)]
pub struct BootTracker(BTreeMap<Chain, Boot>);

#[derive(Debug, Default)]
struct Boot {
    /// Whether its start was seen, or has expired. Version 1 logs neither a start nor a stop.
    would_log_a_stop: bool,
    has_stopped: bool,
    /// The number after the boot's last entry, and whether that entry has expired.
    end: (u64, bool),
    time: Time,
}

/// A boot that has ended with no `node.stop` in any copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnfinishedBoot {
    /// Its chain of events.
    pub chain: Chain,
    /// The date of its last segment.
    pub time: Time,
}

impl BootTracker {
    /// Records a verified segment and its entries.
    pub fn note(&mut self, segment: &Segment, entries: &[Entry]) {
        let Segment { chain, heading, .. } = segment;
        if chain.subject.is_some() {
            return;
        }
        let has =
            |action| entries.iter().any(|it| matches!(it, Entry::Event(it) if it.action == action));
        let (origin, end) = chain.origin(heading.at.next.saturating_add(heading.count.into()));
        let has_expired = segment.entries.is_none();
        let boot = self.0.entry(origin).or_default();
        boot.would_log_a_stop |= has_expired || has(Event::STARTED);
        boot.has_stopped |= has(Event::STOPPED);
        boot.end = boot.end.max((end, has_expired));
        boot.time = boot.time.max(heading.time);
    }

    /// Whether any events of `node` have been seen.
    pub fn knows(&self, node: &PublicKey) -> bool {
        let first = Chain { node: *node, boot: 0, subject: None, salvage: None };
        self.0.range(first..).next().is_some_and(|(chain, _)| chain.node == *node)
    }

    /// The unfinished boots, oldest first, except the newest of each node that `is_running`.
    pub fn unfinished(&self, is_running: impl Fn(&PublicKey) -> bool) -> Vec<UnfinishedBoot> {
        let is_open = |boot: &Boot| boot.would_log_a_stop && !boot.has_stopped;
        let mut open = Vec::from_iter(self.0.iter().filter(|(_, boot)| is_open(boot)));
        open.sort_by_key(|(_, boot)| boot.time);
        let newest = BTreeMap::from_iter(open.iter().map(|(chain, _)| (chain.node, **chain)));
        let is_current = |chain: &Chain| newest[&chain.node] == *chain && is_running(&chain.node);
        let ended = open.iter().filter(|(chain, boot)| !is_current(chain) && !boot.end.1);
        ended.map(|(chain, boot)| UnfinishedBoot { chain: **chain, time: boot.time }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::ChainTip;
    use crate::{SigningKey, TeamId};

    /// Which of `boots` are unfinished. Each action becomes a segment, and `expired` a checkpoint.
    fn unfinished(boots: &[&[&str]], is_running: bool) -> Vec<u32> {
        let key = SigningKey::from_seed(&[1; 32]);
        let mut tracker = BootTracker::default();
        for (boot, actions) in (0..).zip(boots) {
            let chain = Chain { node: key.public(), boot, subject: None, salvage: None };
            for (next, action) in (0..).zip(*actions) {
                let (actor, target, detail, concerns) = Default::default();
                let event =
                    Event { time: 0, actor, action: action.to_string(), target, detail, concerns };
                let entries = [Entry::Event(Box::new(event))];
                let at = ChainTip { next, previous: None };
                let mut segment =
                    Segment::sign(&key, &TeamId([2; 32]), chain, at, boot.into(), &entries);
                segment.entries.take_if(|_| *action == "expired");
                tracker.note(&segment, &segment.entries().unwrap());
            }
        }
        tracker.unfinished(|_| is_running).iter().map(|it| it.chain.boot).collect()
    }

    #[test]
    fn a_boot_without_a_stop_is_unfinished_unless_it_is_still_running_or_its_end_has_expired() {
        let whole: &[&str] = &["node.start", "node.stop", "peer.admit"];
        let cut: &[&str] = &["node.start", "session.open"];
        assert_eq!(unfinished(&[whole, cut, cut], false), [1, 2]);
        assert_eq!(unfinished(&[whole, cut, cut], true), [1]);
        assert_eq!(unfinished(&[&["expired", "session.open"], whole], false), [0]);
        let of_version_1: &[&str] = &["session.open"];
        assert!(unfinished(&[of_version_1, &["node.start", "expired"], whole], false).is_empty());
    }
}
