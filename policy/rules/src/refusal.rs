//! Why a request is refused.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::keywords::keywords;
use crate::{Id, Invalid, Name};

/// Why the policy refuses a request. No field contains a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    /// The kind of refusal.
    pub reason: Reason,
    /// The rule, pattern or injection that caused it, if one did.
    pub rule: Option<RuleRef>,
    /// The cause, as a clause for a person or an agent.
    pub detail: String,
}

impl Refusal {
    /// A refusal that no single rule caused.
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, rule: None, detail: detail.into() }
    }

    /// A refusal that `rule` caused.
    pub fn by(rule: RuleRef, reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, rule: Some(rule), detail: detail.into() }
    }

    /// The refusal of a request that the restriction `rule` cannot check.
    pub fn unreadable(rule: &RuleRef, why: &Invalid) -> Self {
        let detail = format!("rule {rule} must read what it does, but {why}");
        Self::by(rule.clone(), Reason::ActionNotAllowed, detail)
    }
}

/// The kinds of refusal. Their keywords are sent to the sandbox and kept in the traffic log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// A block matched.
    BlockedDestination,
    /// No allow matched.
    DestinationNotAllowed,
    /// The request could be read in more than one way.
    AmbiguousRequest,
    /// The host's address is not public.
    PrivateAddress,
    /// The body is not one that the rule allows.
    BodyAssertionFailed,
    /// A secret pattern matched.
    SecretDetected,
    /// The body could not be decoded for scanning.
    BodyUnscannable,
    /// The secret that the request needs is not available.
    InjectionUnfulfilled,
    /// Injections disagree about a header.
    InjectionConflict,
    /// The gateway cannot be sure of the policy.
    PolicyStale,
    /// It changes a ref, calls a tool or does something at GitHub that is not allowed.
    ActionNotAllowed,
    /// It was held for the sandbox's owner, who did not approve it.
    NotApproved,
}
keywords!(Reason, "a reason", {
    BlockedDestination => "blocked_destination",
    DestinationNotAllowed => "destination_not_allowed",
    AmbiguousRequest => "ambiguous_request",
    PrivateAddress => "private_address",
    BodyAssertionFailed => "body_assertion_failed",
    SecretDetected => "dlp_secret_detected",
    BodyUnscannable => "body_unscannable",
    InjectionUnfulfilled => "secret_injection_unfulfilled",
    InjectionConflict => "policy_secret_injection_conflict",
    PolicyStale => "policy_stale",
    ActionNotAllowed => "action_not_allowed",
    NotApproved => "not_approved",
});

/// A reference to a rule, pattern or injection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleRef {
    /// The profile that defines it. A built-in pattern has none.
    pub profile: Option<Name>,
    /// Its id within that profile.
    pub id: Id,
}

impl RuleRef {
    /// The entry `id` of `profile`.
    pub fn new(profile: &Name, id: &Id) -> Self {
        Self { profile: Some(profile.clone()), id: id.clone() }
    }
}

impl fmt::Display for RuleRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id)?;
        self.profile.iter().try_for_each(|profile| write!(f, " of profile {profile}"))
    }
}
