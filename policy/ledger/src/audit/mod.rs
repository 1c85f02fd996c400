//! The audit log's formats: entries about requests and events, and the signed segments that chain
//! them.
//!
//! At each boot a node starts one chain for its events, and one for each CVM whose traffic it logs.
//! So a CVM's owner can be given whole chains to verify, which reveal nothing about anyone else.

mod boots;
mod chain;
mod packed;
mod retired;

pub use boots::{BootTracker, UnfinishedBoot};
pub use chain::{
    Chain, ChainContinuation, ChainError, ChainTip, Heading, RetentionTag, Segment, Verifier,
};
pub use packed::{Packed, Part};
pub use retired::{EndedCvm, RetiredRecord};
use serde::{Deserialize, Serialize};
use umbra_rules::{Actions, Endpoint, Id, Reason, RuleRef, Scheme, Target};

use crate::{Hash, MemberId, PublicKey, Team, Time, Verdict};

/// One entry of a chain. No entry holds a query string, a header's value or a body.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Written before anything is forwarded.
    Decision(Box<Decision>),
    /// Written when an allowed request has ended.
    Outcome(Outcome),
    /// Something that happened at a node.
    Event(Box<Event>),
    /// A record that the ledger no longer holds. Only a gateway logs these.
    Record(Box<RetiredRecord>),
    /// A CVM that the ledger no longer lists.
    Cvm(Box<EndedCvm>),
}

impl Entry {
    /// When the entry was written, if it says.
    pub fn time(&self) -> Option<Time> {
        match self {
            Self::Decision(decision) => Some(decision.time),
            Self::Event(event) => Some(event.time),
            Self::Outcome(_) | Self::Record(_) | Self::Cvm(_) => None,
        }
    }

    /// The decision, if it is one.
    pub fn decision(&self) -> Option<&Decision> {
        if let Self::Decision(decision) = self { Some(decision) } else { None }
    }

    /// Whether it is the decision on a git push. Such an entry is signed in a segment of its own, so
    /// that a receipt can show it without any other traffic.
    pub fn is_push(&self) -> bool {
        self.decision().is_some_and(|decision| !decision.actions.refs.is_empty())
    }

    /// The ended CVM, if it is one.
    pub fn ended_cvm(&self) -> Option<&EndedCvm> {
        if let Self::Cvm(cvm) = self { Some(cvm) } else { None }
    }

    /// Whether the entry is about what the ledger has dropped.
    pub fn is_history(&self) -> bool {
        matches!(self, Self::Record(_) | Self::Cvm(_))
    }

    /// The outcome, if it is one.
    pub fn outcome(&self) -> Option<&Outcome> {
        if let Self::Outcome(outcome) = self { Some(outcome) } else { None }
    }
}

/// Something that happened at a node. Names are recorded as they were at the time.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    /// When it happened.
    pub time: Time,
    /// The member or node that acted.
    pub actor: String,
    /// What the actor did, such as `session.open`.
    pub action: String,
    /// What the action was done to.
    pub target: String,
    /// Further details, as free text.
    pub detail: String,
    /// The developers who may see it.
    pub concerns: Vec<MemberId>,
}

impl Event {
    /// A node has restored lost parts of its own chains from a peer.
    pub const RESTORED: &str = "audit.restore";

    /// A node has moved a damaged file aside.
    pub const DAMAGED: &str = "store.damage";

    /// The first event of each boot.
    pub const STARTED: &str = "node.start";

    /// A node is shutting down cleanly.
    pub const STOPPED: &str = "node.stop";

    /// An event whose actor is the holder of `key`. That member, or that CVM's owner, may see it.
    pub fn by(team: &Team, key: &PublicKey, action: &str, target: String, detail: String) -> Self {
        let member = team.devices.iter().rfind(|device| device.key == *key).map(|it| it.member);
        let concerns = member.or_else(|| Some(team.cvm_with(key)?.owner)).into_iter().collect();
        let actor = team.signer_name(key);
        Self { time: 0, actor, action: action.into(), target, detail, concerns }
    }

    /// Whether the event matches both filters, ignoring case. `session` matches `session.open`.
    pub fn matches(&self, actor: Option<&str>, action: Option<&str>) -> bool {
        actor.is_none_or(|actor| self.actor.eq_ignore_ascii_case(actor.trim()))
            && action.is_none_or(|action| Self::is_action(&self.action, action))
    }

    /// Whether `action` is the `wanted` one or is in that group, ignoring case.
    pub fn is_action(action: &str, wanted: &str) -> bool {
        let group = action.split('.').next().unwrap_or_default();
        [action, group].iter().any(|name| name.eq_ignore_ascii_case(wanted.trim()))
    }
}

/// A sandbox's request, and the gateway's decision on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// When the gateway decided.
    pub time: Time,
    /// The method. A tunnel's is `CONNECT`.
    pub method: String,
    /// The scheme.
    pub scheme: Scheme,
    /// The host.
    pub host: String,
    /// The port.
    pub port: u16,
    /// The path. A tunnel's is empty.
    pub path: String,
    /// The rule that decided, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    /// Why it was refused, or `None` if it was allowed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<Reason>,
    /// The names of the secrets that were injected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Id>,
    /// The body fields that the rule asked to have logged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<(Id, String)>,
    /// Its refs, tools and mutations, if the gateway has read its body for them.
    #[serde(default, skip_serializing_if = "Actions::is_empty")]
    pub actions: Actions,
    /// For a push that is forwarded, the heads of the ledger, which identify the policy in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub heads: Vec<Hash>,
    /// The answer of the sandbox's owner, if they were asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
}

impl Decision {
    /// The request's target, or `None` if that was malformed.
    pub fn target(&self) -> Option<Target> {
        let endpoint =
            Endpoint { scheme: self.scheme, host: self.host.parse().ok()?, port: self.port };
        let request = match self.scheme {
            Scheme::Tcp => None,
            _ => Some((self.method.parse().ok()?, self.path.parse().ok()?)),
        };
        Some(Target { endpoint, request })
    }
}

/// How an allowed request ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The entry number of the request's decision, in the same chain.
    pub of: u64,
    /// The status that the sandbox got, if it got one.
    pub status: Option<u16>,
    /// Bytes of body sent to the origin.
    pub bytes_out: u64,
    /// Bytes of body sent to the sandbox.
    pub bytes_in: u64,
    /// Why the request was cut off after being allowed, as when a secret appears late in a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<(Reason, Option<RuleRef>)>,
    /// The `log` patterns that matched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub noted: Vec<RuleRef>,
}

/// One request: its decision, and its outcome once it has one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// The decision.
    pub decision: Decision,
    /// The outcome.
    pub outcome: Option<Outcome>,
}

impl Traffic {
    /// Why the request was refused or cut off, and by which rule.
    pub fn blocked(&self) -> Option<(Reason, Option<&RuleRef>)> {
        let cut = self.outcome.as_ref().and_then(|outcome| outcome.cut.as_ref());
        let refused = self.decision.refused.map(|reason| (reason, self.decision.rule.as_ref()));
        refused.or(cut.map(|(reason, rule)| (*reason, rule.as_ref())))
    }
}
