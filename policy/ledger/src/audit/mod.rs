//! What nodes report: requests and events, and the signed segments that chain them.
//!
//! For each boot, a node starts a chain of events and one for each CVM whose traffic it logs. So a
//! CVM's owner can be shown whole chains that reveal nothing about anyone else.

mod chain;
mod endings;

pub use chain::{Break, Chain, ChainRecovery, Heading, RetentionTag, Segment, Tip, Verifier};
pub use endings::{Endings, Unfinished};
use serde::{Deserialize, Serialize};
use umbra_rules::{Endpoint, Id, Reason, RuleRef, Scheme, Target};

use crate::{MemberId, PublicKey, Team, Time};

/// One entry of a chain. None holds a query string, a header's value or a body.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Written before anything is forwarded.
    Decision(Box<Decision>),
    /// Written when an allowed request has ended.
    Outcome(Outcome),
    /// Something that happened at a node.
    Event(Box<Event>),
}

impl Entry {
    /// When it was written. An outcome does not say.
    pub fn time(&self) -> Option<Time> {
        match self {
            Self::Decision(decision) => Some(decision.time),
            Self::Event(event) => Some(event.time),
            Self::Outcome(_) => None,
        }
    }

    /// The decision, if it is one.
    pub fn decision(&self) -> Option<&Decision> {
        if let Self::Decision(decision) = self { Some(decision) } else { None }
    }

    /// The outcome, if it is one.
    pub fn outcome(&self) -> Option<&Outcome> {
        if let Self::Outcome(outcome) = self { Some(outcome) } else { None }
    }
}

/// Who did what, by the names that they had then.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    /// When.
    pub time: Time,
    /// A member or a node.
    pub actor: String,
    /// Such as `session.open`.
    pub action: String,
    /// To what.
    pub target: String,
    /// Anything more, in words.
    pub detail: String,
    /// The developers who may see it.
    pub concerns: Vec<MemberId>,
}

impl Event {
    /// The action of a node that has got back from a peer what it had lost of its own chains.
    pub const RESTORED: &str = "audit.restore";

    /// The action of a node that has set a damaged file aside.
    pub const DAMAGED: &str = "store.damage";

    /// The action with which a node begins each boot.
    pub const STARTED: &str = "node.start";

    /// The action with which a node ends a boot in good order.
    pub const STOPPED: &str = "node.stop";

    /// An event whose actor holds `key`. It concerns that member, or that dev CVM's owner.
    pub fn by(team: &Team, key: &PublicKey, action: &str, target: String, detail: String) -> Self {
        let member = team.devices.iter().rfind(|device| device.key == *key).map(|it| it.member);
        let concerns = member.or_else(|| Some(team.cvm_with(key)?.owner)).into_iter().collect();
        Self {
            time: 0,
            actor: team.signer_name(key),
            action: action.into(),
            target,
            detail,
            concerns,
        }
    }

    /// Whether it is of this actor, and of this action or group of actions, in any letter case.
    pub fn matches(&self, actor: Option<&str>, action: Option<&str>) -> bool {
        let is = |wanted: &str, name: &str| name.eq_ignore_ascii_case(wanted.trim());
        let group = self.action.split('.').next().unwrap_or_default();
        actor.is_none_or(|actor| is(actor, &self.actor))
            && action.is_none_or(|action| is(action, &self.action) || is(action, group))
    }
}

/// What a sandbox asked for, and what the gateway decided.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// When.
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
}

impl Decision {
    /// What it was aimed at, unless that was malformed.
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
    /// The number of its decision in the chain.
    pub of: u64,
    /// The status that the sandbox got, if it got one.
    pub status: Option<u16>,
    /// Bytes of body sent to the origin.
    pub bytes_out: u64,
    /// Bytes of body sent to the sandbox.
    pub bytes_in: u64,
    /// Why it was cut after it had been allowed, as when a secret turns up late in a stream.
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
    /// Why it was refused or cut, and by which rule.
    pub fn blocked(&self) -> Option<(Reason, Option<&RuleRef>)> {
        let cut = self.outcome.as_ref().and_then(|outcome| outcome.cut.as_ref());
        let refused = self.decision.refused.map(|reason| (reason, self.decision.rule.as_ref()));
        refused.or(cut.map(|(reason, rule)| (*reason, rule.as_ref())))
    }
}
