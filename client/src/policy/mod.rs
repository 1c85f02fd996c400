//! Changing what sandboxes may reach, and finding out what they have asked for.

mod access_request;
pub mod inbox;
pub mod profile;
pub mod replay;
pub mod service;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use access_request::{AccessRequest, AccessRequests};
use umbra_ledger::act::AllowCvm;
use umbra_ledger::{CvmId, Team, Time};
use umbra_rules::{Policy, Rule};

use crate::{Client, Error, Result};

/// The policy of each CVM in one state of the team. Each is composed when it is first needed.
pub struct Policies {
    /// That state of the team.
    pub team: Arc<Team>,
    now: Time,
    composed: HashMap<CvmId, Policy>,
}

impl Policies {
    /// The policies in `team` at the time `now`.
    pub fn new(team: impl Into<Arc<Team>>, now: Time) -> Self {
        Self { team: team.into(), now, composed: HashMap::new() }
    }

    /// The policies that hold now.
    pub fn current(client: &Client) -> Self {
        Self::new(client.team(), client.now())
    }

    /// The policy of one CVM. An unknown CVM's allows nothing.
    pub fn get(&mut self, cvm: CvmId) -> &Policy {
        let compose = || Some(self.team.compose(self.team.cvms.get(&cvm)?, self.now));
        self.composed.entry(cvm).or_insert_with(|| compose().unwrap_or_default())
    }
}

/// The act that gives one CVM `rule` for a time, if such a rule would have any effect there.
pub fn allowance(client: &Client, cvm: CvmId, rule: Rule, duration: Duration) -> Result<AllowCvm> {
    let team = client.team();
    let cvm = team.live_cvms().find(|it| it.id == cvm).ok_or(Error::RequesterTerminated)?;
    if team.compose(cvm, client.now()).boundary().is_some() {
        return Err(Error::Boundary(client.cvm_name(cvm)));
    }
    Ok(AllowCvm { cvm: cvm.id, rule: Box::new(rule), until: client.time_in(duration) })
}

/// Attaches profiles, and returns once the gateways and the CVM enforce them.
pub async fn attach_now(client: &Client, attach: umbra_ledger::act::Attach) -> Result<()> {
    let change = client.submit(attach).await?;
    client.enforce(change.record).await.map(drop)
}
