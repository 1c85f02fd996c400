//! Changing the ledger: sign, store, send, perhaps wait, and say what became of it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Act, Cvm, CvmId, Hash, Record, RecordStatus, Team};

use crate::context::{PROMPTLY, Session};
use crate::exit;
use crate::output::{self, counted};

const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Applied,
    Queued,
    Proposed,
}

/// A record that this command has signed, or `None` if there was nothing to change.
#[derive(Debug, Clone)]
pub(crate) struct Change {
    pub(crate) record: Option<Hash>,
    pub(crate) state: State,
    /// What `--wait` has found.
    pub(crate) spread: Option<Spread>,
}

impl Change {
    fn value(&self) -> Value {
        let mut value = json!({"record": self.record, "state": self.state});
        if let Some(Spread { enforcing, unreachable }) = &self.spread {
            (value["enforcing"], value["unreachable"]) = (json!(enforcing), json!(unreachable));
        }
        value
    }
}

/// Of the nodes that a change concerns, those that have confirmed it and those that have not.
#[derive(Debug, Clone, Default)]
pub(crate) struct Spread {
    enforcing: BTreeSet<String>,
    unreachable: BTreeSet<String>,
}

impl Session<'_> {
    /// Signs the act that `act` makes of the latest team, if it makes one. No other command in
    /// this home can sign in between.
    pub(crate) fn sign(
        &self,
        act: impl FnOnce(&Team) -> Result<Option<Act>>,
    ) -> Result<Option<Hash>> {
        let mut unchanged = false;
        let signed = self.device.sign(|ledger| {
            let act = ledger.team().map(|team| act(team)).transpose()?.flatten();
            unchanged = act.is_none();
            act.ok_or_else(|| anyhow::anyhow!("nothing to change"))
        });
        if unchanged { Ok(None) } else { signed.map(Some) }
    }

    /// Signs and sends `act`, and says what became of it.
    pub(crate) async fn change(&mut self, act: impl Into<Act>, what: impl Display) -> Result<()> {
        self.change_with(|_| Ok(Some(act.into())), what).await
    }

    /// Like [`Session::change`], for an act that depends on the team as it is at signing.
    pub(crate) async fn change_with(
        &mut self,
        act: impl FnOnce(&Team) -> Result<Option<Act>>,
        what: impl Display,
    ) -> Result<()> {
        let record = self.sign(act)?;
        let change = self.send(record).await?;
        self.report(change, what)
    }

    /// Sends what is queued. With `--wait`, goes on until `record` is enforced or time is up.
    pub(crate) async fn send(&mut self, record: Option<Hash>) -> Result<Change> {
        let deadline = Instant::now() + self.context.timeout;
        loop {
            if let Some(link) = &self.link
                && let Err(error) = self.device.sync(link).await
            {
                // A node hangs up on news of its own end, and on a device's removal of itself.
                self.reconnect().await;
                if self.link.is_none() {
                    output::warn(format_args!("the node did not confirm the change: {error}"));
                }
            }
            let change = Change { record, state: self.state(record)?, spread: None };
            if !self.context.wait {
                return Ok(change);
            }
            if change.state == State::Applied {
                return Ok(Change { spread: Some(self.spread(record).await?), ..change });
            }
            if Instant::now() >= deadline {
                return Ok(change);
            }
            sleep(RETRY).await;
            if self.link.is_none() && !self.context.offline {
                let patience =
                    PROMPTLY.min(deadline.saturating_duration_since(Instant::now())).max(RETRY);
                self.link =
                    self.device.connect_any(patience).await.ok().map(|connection| connection.link);
            }
        }
    }

    fn state(&self, record: Option<Hash>) -> Result<State> {
        let replica = self.device.replica();
        let standing = record
            .map(|record| replica.ledger().map(|ledger| ledger.standing(&record)))
            .transpose()?;
        Ok(match standing {
            Some(RecordStatus::Void) => {
                bail!("the change is void: a concurrent record took away its authority")
            }
            Some(RecordStatus::Proposed) => State::Proposed,
            _ if replica.queued().iter().any(|queued| record.is_none_or(|it| it == *queued)) => {
                State::Queued
            }
            _ => State::Applied,
        })
    }

    /// Gets every gateway, and each running CVM that `record` concerns, to confirm what is signed.
    pub(crate) async fn spread(&self, record: Option<Hash>) -> Result<Spread> {
        let team = self.team();
        let subject = self.subject(record)?;
        let now = umbra_store::now();
        let running = team.live_cvms().filter(|cvm| cvm.is_due(now));
        let is_concerned = |cvm: &&Cvm| {
            cvm.role == CvmRole::Gateway
                || subject.as_ref().is_none_or(|it| concerns(it.act(), cvm))
        };
        let cvms: Vec<&Cvm> = running.filter(is_concerned).collect();
        // The node has its connections already, so through it most confirm in one round trip.
        let mut confirmed: Vec<CvmId> = Vec::new();
        if let Some(link) = &self.link
            && let Ok(others) = link.propagate(cvms.iter().map(|cvm| cvm.id).collect()).await
        {
            confirmed.extend(others.into_iter().chain(link.peer().node().map(|(cvm, _)| cvm)));
        }
        let confirms = async |cvm: &Cvm| {
            let warn = |error: &_| {
                output::warn(format_args!(
                    "{} has not confirmed the change: {error}",
                    self.cvm_name(cvm)
                ))
            };
            confirmed.contains(&cvm.id)
                || !self.context.offline
                    && self.device.connect(cvm, PROMPTLY).await.inspect_err(warn).is_ok()
        };
        let mut spread = Spread::default();
        for (cvm, has) in cvms.iter().zip(join_all(cvms.iter().map(|cvm| confirms(cvm))).await) {
            if has { &mut spread.enforcing } else { &mut spread.unreachable }
                .insert(self.cvm_name(cvm));
        }
        Ok(spread)
    }

    /// The record itself, or for an approval its proposal.
    fn subject(&self, record: Option<Hash>) -> Result<Option<Arc<Record>>> {
        let Some(record) = record else { return Ok(None) };
        let ledger = self.device.replica().ledger()?;
        Ok(match ledger.get(&record).map(|record| record.act()) {
            Some(Act::Approve(approve)) => ledger.get(&approve.proposal).cloned(),
            _ => ledger.get(&record).cloned(),
        })
    }

    pub(crate) fn report(&self, change: Change, what: impl Display) -> Result<()> {
        self.context.result(change.value(), self.describe(&change, what)?);
        if self.subject(change.record)?.is_some_and(|it| bears_on_recovery(it.act())) {
            self.recovery_warning().into_iter().for_each(output::warn);
        }
        self.check_waited(&change)
    }

    /// Reports a change that comes with a ticket, which is then alone on standard output.
    pub(crate) fn report_with(
        &self,
        change: Change,
        what: impl Display,
        field: &str,
        ticket: &str,
    ) -> Result<()> {
        output::note(self.describe(&change, what)?);
        let mut value = change.value();
        value[field] = ticket.into();
        self.context.result(value, ticket);
        self.check_waited(&change)
    }

    pub(crate) fn describe(
        &self,
        &Change { record, state, ref spread }: &Change,
        what: impl Display,
    ) -> Result<String> {
        let team = self.team();
        let what = output::tame(&what.to_string());
        let proposed = self.subject(record)?.map(|subject| subject.hash());
        let nodes = spread
            .iter()
            .flat_map(|it| [("Enforced by", &it.enforcing), ("Not reached", &it.unreachable)]);
        let nodes: String = nodes
            .filter(|(_, names)| !names.is_empty())
            .map(|(label, names)| format!("\n{label}: {}", output::list(names)))
            .collect();
        Ok(match (state, team.proposals.iter().find(|proposal| Some(proposal.id) == proposed)) {
            (State::Proposed, Some(proposal)) => format!(
                "proposed: {what}\nIt needs {} more. An admin can give one with `umbra proposal approve {}`.",
                counted(proposal.needed.saturating_sub(proposal.approvals.len()), "signature"),
                proposal.id.short()
            ),
            (State::Queued, _) => format!(
                "queued: {what}\nNo node has it yet. The next command that reaches one sends it."
            ),
            _ if record.is_none() => format!("applied already: {what}{nodes}"),
            _ => format!("applied: {what}{nodes}"),
        })
    }

    fn check_waited(&self, change: &Change) -> Result<()> {
        let still = match change.state {
            State::Queued if self.context.wait => "queued",
            State::Proposed if self.context.wait => "proposed",
            _ => return Ok(()),
        };
        Err(exit::with(
            exit::TIMED_OUT,
            format!("the change is still {still} after {:?}", self.context.timeout),
        ))
    }
}

fn bears_on_recovery(act: &Act) -> bool {
    matches!(
        act,
        Act::SetThreshold(_)
            | Act::SetRole(_)
            | Act::RemoveMember(_)
            | Act::RemoveDevice(_)
            | Act::SetRecoveryKey(_)
            | Act::Recover(_)
    )
}

/// Whether a dev CVM must hear of `act` for it to be enforced. A profile may be a required one,
/// so an edit concerns them all.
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
