//! Submitting a change through the client, and printing what became of it.

use std::fmt::Display;

use anyhow::Result;
use serde_json::{Value, json};
use umbra_client::{Change, Client, State};
use umbra_ledger::{Act, Team, Ticket};

use crate::commands::recovery_warning;
use crate::context::Context;
use crate::exit;
use crate::output::{self, counted};

/// Submits `act`, which `what` describes, and prints the outcome.
pub(crate) async fn submit(
    context: &Context,
    client: &Client,
    act: impl Into<Act>,
    what: impl Display,
) -> Result<()> {
    report(context, client, client.submit(act).await?, what)
}

/// Like [`submit`], for an act that depends on the team's state. `None` means that nothing changes.
pub(crate) async fn submit_with(
    context: &Context,
    client: &Client,
    act: impl FnOnce(&Team) -> Result<Option<Act>>,
    what: impl Display,
) -> Result<()> {
    report(context, client, client.submit_with(act).await?, what)
}

/// Prints the outcome of a change. It fails if `--wait` has run out.
pub(crate) fn report(
    context: &Context,
    client: &Client,
    change: Change,
    what: impl Display,
) -> Result<()> {
    context.result(value(&change), describe(client, &change, what)?);
    if client.subject(change.record)?.is_some_and(|it| affects_recovery(it.act())) {
        recovery_warning(client).into_iter().for_each(output::warn);
    }
    check_wait(context, &change)
}

/// Like [`report`], for a change that comes with a ticket. Only the ticket goes to standard output.
pub(crate) fn report_ticket(
    context: &Context,
    client: &Client,
    change: Change,
    ticket: &Ticket,
    what: impl Display,
) -> Result<()> {
    output::note(describe(client, &change, what)?);
    let field = if ticket.purpose == umbra_ledger::Purpose::Bot { "token" } else { "ticket" };
    let ticket = ticket.encode();
    let mut value = value(&change);
    value[field] = ticket.as_str().into();
    context.result(value, ticket.as_str());
    check_wait(context, &change)
}

fn value(change: &Change) -> Value {
    let mut value = json!({"record": change.record, "state": change.state});
    if let Some(enforcement) = &change.enforcement {
        value["enforcing"] = json!(enforcement.enforcing);
        value["unreachable"] = json!(enforcement.unreachable);
    }
    value
}

fn describe(client: &Client, change: &Change, what: impl Display) -> Result<String> {
    let team = client.team();
    let what = output::sanitize(&what.to_string());
    let subject = client.subject(change.record)?.map(|subject| subject.hash());
    let nodes = change
        .enforcement
        .iter()
        .flat_map(|it| [("Enforced by", &it.enforcing), ("Not reached", &it.unreachable)]);
    let nodes: String = nodes
        .filter(|(_, names)| !names.is_empty())
        .map(|(label, names)| format!("\n{label}: {}", output::list(names)))
        .collect();
    Ok(match (change.state, team.proposals.iter().find(|it| Some(it.id) == subject)) {
        (State::Proposed, Some(proposal)) => format!(
            "proposed: {what}\nIt needs {} more. An admin can give one with `umbra proposal approve {}`.",
            counted(proposal.needed.saturating_sub(proposal.approvals.len()), "signature"),
            proposal.id.short()
        ),
        (State::Queued, _) => format!(
            "queued: {what}\nNo node has it yet. The next command that reaches one sends it."
        ),
        _ if change.record.is_none() => format!("applied already: {what}{nodes}"),
        _ => format!("applied: {what}{nodes}"),
    })
}

fn check_wait(context: &Context, change: &Change) -> Result<()> {
    let state = match change.state {
        State::Queued if context.config.wait => "queued",
        State::Proposed if context.config.wait => "proposed",
        _ => return Ok(()),
    };
    let timeout = context.config.timeout;
    Err(exit::with(exit::TIMED_OUT, format!("the change is still {state} after {timeout:?}")))
}

fn affects_recovery(act: &Act) -> bool {
    use Act::{Recover, RemoveDevice, RemoveMember, SetRecoveryKey, SetRole, SetThreshold};
    matches!(
        act,
        SetThreshold(_)
            | SetRole(_)
            | RemoveMember(_)
            | RemoveDevice(_)
            | SetRecoveryKey(_)
            | Recover(_)
    )
}
