//! Changing the ledger: sign a record, send it to a node, and optionally wait until it is enforced.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Act, Cvm, CvmId, Hash, Ledger, Record, RecordStatus, Team};
use umbra_store::StoreError;

use super::upkeep;
use crate::{Client, Error, Event, Result};

/// How far a change has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It has the signatures that it needs, and a node has it.
    Applied,
    /// No node has it yet. The next sync sends it.
    Queued,
    /// It needs more signatures.
    Proposed,
}

/// The outcome of submitting a change.
#[derive(Debug, Clone)]
pub struct Change {
    /// The signed record, or `None` if there was nothing to change.
    pub record: Option<Hash>,
    /// How far the change has come.
    pub state: State,
    /// Which nodes enforce it, if [`Config::wait`](crate::Config::wait) is set and it is applied.
    pub enforcement: Option<Enforcement>,
}

/// The names of the CVMs that a change concerns.
#[derive(Debug, Clone, Default)]
pub struct Enforcement {
    /// The CVMs that have confirmed the change.
    pub enforcing: BTreeSet<String>,
    /// The CVMs that could not be reached.
    pub unreachable: BTreeSet<String>,
}

/// Why nothing was signed.
enum Unsigned<E> {
    Unchanged,
    Failed(E),
}

impl<E: From<Error>> From<StoreError> for Unsigned<E> {
    fn from(error: StoreError) -> Self {
        Self::Failed(Error::Store(error).into())
    }
}

impl Client {
    /// Signs `act` and sends it. With [`Config::wait`](crate::Config::wait), waits until it is enforced.
    pub async fn submit(&self, act: impl Into<Act>) -> Result<Change> {
        self.send(Some(self.sign(act)?)).await
    }

    /// Like [`Client::submit`], for an act that depends on the team's state. `act` returns `None` if
    /// there is nothing to change. No other process can sign in this home while it runs.
    pub async fn submit_with<E: From<Error>>(
        &self,
        act: impl FnOnce(&Team) -> Result<Option<Act>, E>,
    ) -> Result<Change, E> {
        Ok(self.send(self.sign_with(act)?).await?)
    }

    /// Signs `act` and queues it, without waiting for the network. The next sync sends it.
    pub fn queue(&self, act: impl Into<Act>) -> Result<RecordStatus> {
        let record = self.sign(act)?;
        Ok(self.ledger()?.status(&record))
    }

    pub(crate) fn sign(&self, act: impl Into<Act>) -> Result<Hash> {
        self.replica().sign(&self.device.key, |_| Ok(act.into()))
    }

    pub(crate) fn sign_with<E: From<Error>>(
        &self,
        act: impl FnOnce(&Team) -> Result<Option<Act>, E>,
    ) -> Result<Option<Hash>, E> {
        let signed = self.replica().sign(&self.device.key, |ledger| {
            let act = ledger.team().map(|team| act(team)).transpose().map_err(Unsigned::Failed)?;
            act.flatten().ok_or(Unsigned::Unchanged)
        });
        match signed {
            Ok(record) => Ok(Some(record)),
            Err(Unsigned::Unchanged) => Ok(None),
            Err(Unsigned::Failed(error)) => Err(error),
        }
    }

    /// The first open proposal whose act satisfies `is_wanted`.
    pub fn find_proposal(&self, is_wanted: impl Fn(&Act) -> bool) -> Result<Option<Hash>> {
        let team = self.team();
        let ledger = self.ledger()?;
        let mut open = team.proposals.iter().map(|proposal| proposal.id);
        Ok(open.find(|id| ledger.get(id).is_some_and(|record| is_wanted(record.act()))))
    }

    /// Sends every queued record, and returns the state of `record`. With
    /// [`Config::wait`](crate::Config::wait), first waits for a node and for any missing signatures.
    pub async fn send(&self, record: Option<Hash>) -> Result<Change> {
        if let Some(link) = self.link()
            && let Err(error) = self.device.sync(&link).await
        {
            // A node closes the connection when it learns that it is terminated, or this device removed.
            self.reconnect().await;
            if self.link().is_none() {
                self.report(Event::Unconfirmed { name: None, error: &error });
            }
        }
        if self.link().is_some() {
            // Revoking an admin can void a checkpoint, and gateways forward nothing until the next.
            Box::pin(upkeep::replace_void_checkpoint(self)).await;
        }
        let config = self.config();
        if config.wait {
            let is_pending = || self.state(record).is_ok_and(|state| state != State::Applied);
            self.wait_until(config.timeout, |_| !is_pending()).await;
        }
        let state = self.state(record)?;
        let enforcement = match config.wait && state == State::Applied {
            true => Some(self.enforce(record).await?),
            false => None,
        };
        Ok(Change { record, state, enforcement })
    }

    fn state(&self, record: Option<Hash>) -> Result<State> {
        // A record that has been dropped since it was signed has had its effect.
        let status_in =
            |ledger: &Ledger, record| ledger.get(&record).map(|_| ledger.status(&record));
        let status = match record {
            Some(record) => status_in(&*self.ledger()?, record),
            None => None,
        };
        let is_queued =
            self.replica().queued().iter().any(|it| record.is_none_or(|own| own == *it));
        match status {
            Some(RecordStatus::Void) => Err(Error::Void),
            Some(RecordStatus::Proposed) => Ok(State::Proposed),
            _ if is_queued => Ok(State::Queued),
            _ => Ok(State::Applied),
        }
    }

    /// Has every gateway, and each running dev CVM that `record` concerns, confirm all that this
    /// device has signed. Without a record, every dev CVM is concerned.
    pub(crate) async fn enforce(&self, record: Option<Hash>) -> Result<Enforcement> {
        let team = self.team();
        let subject = self.subject(record)?;
        let is_concerned = |cvm: &&Cvm| {
            cvm.role == CvmRole::Gateway
                || subject.as_ref().is_none_or(|it| concerns(it.act(), cvm))
        };
        let cvms = Vec::from_iter(
            team.live_cvms().filter(|cvm| cvm.should_be_reachable(self.now())).filter(is_concerned),
        );

        // The connected node already has links to most others, so they confirm in one round trip.
        let mut confirmed: Vec<CvmId> = Vec::new();
        if let Some(link) = self.link()
            && let Ok(others) = link.propagate(cvms.iter().map(|cvm| cvm.id).collect()).await
        {
            confirmed.extend(others.into_iter().chain(link.peer().node().map(|(cvm, _)| cvm)));
        }
        let confirms = async |cvm: &Cvm| {
            let name = self.cvm_name(cvm);
            let warn = |error: &_| self.report(Event::Unconfirmed { name: Some(&name), error });
            confirmed.contains(&cvm.id)
                || !self.config().offline && self.dial(cvm).await.inspect_err(warn).is_ok()
        };
        let mut enforcement = Enforcement::default();
        for (cvm, has_confirmed) in
            cvms.iter().zip(join_all(cvms.iter().map(|cvm| confirms(cvm))).await)
        {
            match has_confirmed {
                true => enforcement.enforcing.insert(self.cvm_name(cvm)),
                false => enforcement.unreachable.insert(self.cvm_name(cvm)),
            };
        }
        Ok(enforcement)
    }

    /// The record whose act takes effect: `record` itself or, if that is an approval, its proposal.
    pub fn subject(&self, record: Option<Hash>) -> Result<Option<Arc<Record>>> {
        let Some(record) = record else { return Ok(None) };
        let ledger = self.ledger()?;
        Ok(match ledger.get(&record).map(|record| record.act()) {
            Some(Act::Approve(approve)) => ledger.get(&approve.proposal).cloned(),
            _ => ledger.get(&record).cloned(),
        })
    }
}

/// Whether a dev CVM must have `act` before it counts as enforced. An edit of a profile concerns every
/// CVM, because a required profile applies to CVMs that have not attached it.
fn concerns(act: &Act, cvm: &Cvm) -> bool {
    match act {
        Act::Attach(it) => it.cvm == cvm.id,
        Act::AllowCvm(it) => it.cvm == cvm.id,
        Act::Share(it) => it.cvm == cvm.id,
        Act::SetPower(it) => it.cvm == cvm.id,
        Act::Retain(it) => it.cvm == cvm.id,
        Act::SetSecret(_) | Act::RemoveSecret(_) | Act::Launch(_) => false,
        _ => true,
    }
}
