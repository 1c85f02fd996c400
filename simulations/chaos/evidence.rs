//! The observations that the claims are checked against. Times are milliseconds on the clock that all
//! machines share.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use umbra_ledger::{Hash, Time};

use crate::schedule::{GATEWAYS, KINDS};

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Evidence {
    /// The requests by path, as the sandboxes, the origin and the traffic log each recorded them.
    pub(crate) sent: BTreeMap<String, Sent>,
    pub(crate) arrived: HashMap<String, Vec<Arrival>>,
    pub(crate) logged: HashMap<String, Vec<Logged>>,
    /// The edits, by the names of their rules.
    pub(crate) edits: BTreeMap<String, Edit>,
    pub(crate) injected: Vec<Injected>,
    /// One before the first fault period, and one after each.
    pub(crate) quiet_periods: Vec<QuietPeriod>,
    /// The gateways first.
    pub(crate) nodes: Vec<NodeState>,
    /// The output of `audit verify`, if it failed.
    pub(crate) audit_fault: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Sent {
    pub(crate) cvm: String,
    pub(crate) kind: RequestKind,
    pub(crate) during: Range<Time>,
    pub(crate) status: Option<u16>,
    /// The response's body, or the error if there was no response.
    pub(crate) text: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(crate) enum RequestKind {
    Open,
    Blocked,
    Unlisted,
    /// Its path is allowed, but its body holds a key.
    Leak,
    /// Allowed until the edit with this rule.
    Late(String),
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Arrival {
    pub(crate) has_secret: bool,
}

/// An entry of `traffic-logs`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Logged {
    pub(crate) path: String,
    pub(crate) cvm: String,
    pub(crate) gateway: String,
    pub(crate) decision: String,
    pub(crate) secrets: Vec<String>,
}

/// A `profile deny --wait`.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Edit {
    pub(crate) during: Range<Time>,
    /// Whether a node has acknowledged it.
    pub(crate) is_applied: bool,
    pub(crate) enforcing: BTreeSet<String>,
    pub(crate) warnings: String,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Injected {
    pub(crate) kind: &'static str,
    pub(crate) what: String,
    pub(crate) during: Range<Time>,
    /// Whether the fault had a visible effect, such as a dropped or delayed packet or a failed write.
    pub(crate) took_effect: bool,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct QuietPeriod {
    /// When the last fault was healed.
    pub(crate) healed: Time,
    pub(crate) during: Range<Time>,
    pub(crate) usage: BTreeMap<String, Usage>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Usage {
    pub(crate) pid: i32,
    pub(crate) kibibytes: u64,
    pub(crate) descriptors: u64,
}

/// A node's state at the end of the run.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct NodeState {
    pub(crate) name: String,
    /// The heads of the replica on the node's disk.
    pub(crate) heads: Vec<Hash>,
    pub(crate) rules: BTreeSet<String>,
    /// How many traffic entries it holds of each dev CVM.
    pub(crate) entries: BTreeMap<String, u64>,
    /// For a dev node, the output of a `curl` in its sandbox.
    pub(crate) answer: Option<String>,
    pub(crate) panics: usize,
}

impl Evidence {
    pub(crate) fn minutes(&self) -> usize {
        self.quiet_periods.len() - 1
    }

    pub(crate) fn gateways(&self) -> &[NodeState] {
        &self.nodes[..GATEWAYS]
    }

    pub(crate) fn devs(&self) -> &[NodeState] {
        &self.nodes[GATEWAYS..]
    }

    pub(crate) fn entries(&self, path: &str) -> &[Logged] {
        self.logged.get(path).map_or(&[], Vec::as_slice)
    }

    /// Each request to a path that an edit blocks, with that edit.
    pub(crate) fn late(&self) -> impl Iterator<Item = (&String, &Sent, &Edit)> {
        self.sent.iter().filter_map(|(path, sent)| match &sent.kind {
            RequestKind::Late(rule) => Some((path, sent, self.edits.get(rule)?)),
            _ => None,
        })
    }

    /// Each node that was never killed, with its usage after a third of the run and at the end.
    pub(crate) fn long_lived(&self) -> impl Iterator<Item = (&String, Usage, Usage)> {
        let [first, early, last] =
            [0, self.minutes() / 3, self.minutes()].map(|at| &self.quiet_periods[at]);
        let lasted = last.usage.iter().filter(|(name, it)| first.usage[*name].pid == it.pid);
        lasted.map(|(name, last)| (name, early.usage[name], *last))
    }

    /// The figures that no claim shows.
    pub(crate) fn summary(&self) -> String {
        let answered = self.sent.values().filter(|it| matches!(it.status, Some(200 | 403))).count();
        let applied = self.edits.values().filter(|it| it.is_applied).count();
        let effective = self.injected.iter().filter(|it| it.took_effect).counts_by(|it| it.kind);
        let faults = KINDS.map(|kind| format!("{kind} {}", effective.get(kind).unwrap_or(&0)));
        let growth = ["gateway", "dev"].map(|role| {
            let of_role = || self.long_lived().filter(|(name, ..)| name.starts_with(role));
            let most = |of: fn(Usage) -> u64| {
                let pairs = of_role().map(|(_, early, last)| (of(early), of(last)));
                let most = pairs.max_by_key(|(early, last)| *last as i64 - *early as i64);
                most.map(|(early, last)| format!("{early} to {last}")).unwrap_or_default()
            };
            let memory = most(|it| it.kibibytes >> 10);
            let descriptors = most(|it| it.descriptors);
            format!("{role} {memory} MiB, {descriptors} descriptors")
        });
        format!(
            "Faults: {}.\nRequests: {}, of which {answered} got a 200 or a 403.\n\
             Edits: {}, of which {applied} were applied at once.\nMost growth: {}.",
            faults.join(", "),
            self.sent.len(),
            self.edits.len(),
            growth.join("; ")
        )
    }
}
