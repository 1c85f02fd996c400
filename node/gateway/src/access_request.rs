//! An access request: a sandbox asks its owner to allow a destination. It is stored as an entry in the
//! sandbox's traffic log.

use umbra_ledger::audit::Decision;
use umbra_ledger::{CvmId, Domain, Hash};
use umbra_rules::{Id, Target};

use crate::budget::MAX_LOGGED_PATH;

/// The host of the internal API. A gateway answers requests for it, and never forwards them.
pub const INTERNAL_HOST: &str = "umbra.internal";
pub(crate) const MAX_REASON: usize = 500;

/// A sandbox's request to its owner for access to a destination.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AccessRequest {
    /// The request that the sandbox wants to make.
    pub target: Target,
    /// The sandbox's explanation, which is untrusted text.
    pub reason: String,
}

impl AccessRequest {
    /// Parses the access request in an entry of the traffic log, if the entry has one.
    pub fn of(decision: &Decision) -> Option<Self> {
        let [(_, request), (_, reason)] = &decision.attributes[..] else { return None };
        let (method, url) = request.split_once(' ').filter(|_| decision.host == INTERNAL_HOST)?;
        Self::new(method, url, reason).ok()
    }

    /// The id of a request for `target`. It is a hash, so it never comes to mean another request.
    pub fn id(cvm: CvmId, target: &Target) -> Hash {
        Hash::of(Domain::Body, format!("{cvm} {target}").as_bytes())
    }

    pub(crate) fn new(method: &str, url: &str, reason: &str) -> Result<Self, umbra_rules::Invalid> {
        let target = Target::from_url(method.parse()?, url)?.0?;
        let fault = match reason.trim().chars().count() {
            0 => "it has no reason",
            length if length > MAX_REASON => "its reason is longer than 500 characters",
            _ if target.to_string().len() > MAX_LOGGED_PATH => "its URL is longer than 2 KiB",
            _ => return Ok(Self { target, reason: reason.trim().into() }),
        };
        Err(umbra_rules::Invalid(fault.into()))
    }

    pub(crate) fn attributes(&self) -> Vec<(Id, String)> {
        let fields = [("request", self.target.to_string()), ("reason", self.reason.clone())];
        fields.into_iter().filter_map(|(name, text)| Some((name.parse().ok()?, text))).collect()
    }
}
