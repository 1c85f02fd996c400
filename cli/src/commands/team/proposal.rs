//! `proposal`: changes that lack signatures.

use anyhow::{Context as _, Result};
use itertools::Itertools;
use serde_json::{Value, json};
use umbra_client::Client;
use umbra_client::policy::replay::team_after;
use umbra_ledger::act::{Approve, Edit, Reject};
use umbra_ledger::{Act, Ledger, Proposal, Record, Team};

use super::auth;
use crate::commands::policy::replay;
use crate::context::Context;
use crate::output::{self, list};
use crate::{change, lookup, summary};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List the open proposals
    List,
    /// Show what a proposal would change, and replay recent traffic against it
    Show(Id),
    /// Add your signature to a proposal
    Approve(Id),
    /// Close a proposal, or withdraw your own
    Reject(Id),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Id {
    /// The proposal's id, or the start of it
    #[arg(value_name = "PROPOSAL")]
    id: String,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &match self {
            // The device must not first sign for an issuer's keys that its user is about to judge.
            Self::Approve(_) | Self::Reject(_) => Client::connect(&context.config).await?,
            _ => context.connect().await?,
        };
        let team = client.team();
        let find = |Id { id }: &Id| {
            let id = lookup::by_prefix(
                "open proposal",
                id,
                team.proposals.iter().map(|it| it.id),
                "proposal list",
            )?;
            team.proposals.iter().find(|proposal| proposal.id == id).context("the proposal is gone")
        };
        let what_of = |proposal| client.ledger().map(|ledger| describe(&ledger, &team, proposal));
        match &self {
            Self::List => {
                let entries = team.proposals.iter().map(|proposal| {
                    let summary = what_of(proposal)?;
                    let signed = format!("{} of {}", proposal.approvals.len(), proposal.needed);
                    Ok((
                        value(&team, proposal, &summary),
                        [proposal.id.short(), team.name_of(&proposal.author), signed, summary],
                    ))
                });
                let entries = entries.collect::<Result<Vec<_>>>()?;
                context.list(
                    ["ID", "AUTHOR", "SIGNED", "SUMMARY"],
                    entries,
                    "There are no open proposals.",
                );
                Ok(())
            }
            Self::Show(id) => show(context, client, find(id)?).await,
            Self::Approve(id) => {
                let proposal = find(id)?;
                let me = client.member()?;
                let what = what_of(proposal)?;
                if proposal.approvals.contains(&me.id) {
                    output::warn(
                        "you have signed it already, and a member counts once on any number of devices",
                    );
                    let change = client.send(Some(proposal.id)).await?;
                    return change::report(context, client, change, what);
                }
                auth::keys::check_proposed(client, proposal.id).await?;
                change::submit(context, client, Approve { proposal: proposal.id }, what).await
            }
            Self::Reject(id) => {
                let proposal = find(id)?;
                let what = format!("reject \"{}\"", what_of(proposal)?);
                change::submit(context, client, Reject { proposal: proposal.id }, what).await
            }
        }
    }
}

pub(crate) fn describe(ledger: &Ledger, team: &Team, proposal: &Proposal) -> String {
    ledger
        .get(&proposal.id)
        .map(|record| summary::of(ledger, team, record).text)
        .unwrap_or_default()
}

fn value(team: &Team, proposal: &Proposal, summary: &str) -> Value {
    json!({
        "id": proposal.id,
        "author": team.name_of(&proposal.author),
        "summary": summary,
        "approvals": proposal.approvals.len(),
        "needed": proposal.needed,
        "approved_by": proposal.approvals.iter().map(|member| team.name_of(member)).collect::<Vec<_>>(),
    })
}

/// What a proposal would change in a profile, if it is about one.
pub(crate) fn diff(team: &Team, record: &Record) -> Vec<String> {
    let items =
        |profile| team.profiles.get(&profile).map(|profile| profile.items()).unwrap_or_default();
    match (record.edited_profile(), record.act()) {
        (Some(profile), act) => summary::diff(&items(profile), act.edits()),
        (None, Act::DeleteProfile(delete)) => {
            let items = items(delete.profile);
            summary::diff(&items, &items.keys().cloned().map(Edit::Remove).collect::<Vec<_>>())
        }
        _ => Vec::new(),
    }
}

/// Whether an admin signed `proposal` without having seen the ledger's checkpoint, and has not signed again.
fn has_lost_signature(client: &Client, proposal: &Proposal) -> bool {
    client.team().members.get(&proposal.author).is_some_and(|author| author.is_admin())
        && !proposal.approvals.contains(&proposal.author)
        && client.ledger().is_ok_and(|ledger| ledger.is_late(&proposal.id))
}

/// Tells this member of their changes that a checkpoint has turned into proposals.
pub(crate) fn late_warning(client: &Client) -> Option<String> {
    let me = client.member().ok()?.id;
    let team = client.team();
    let own = team.proposals.iter().filter(|proposal| proposal.author == me);
    let count = own.filter(|proposal| has_lost_signature(client, proposal)).count();
    (count > 0).then(|| {
        format!(
            "you must approve {} again, because the team signed a checkpoint while you were offline; see `umbra proposal list`",
            output::counted(count, "change")
        )
    })
}

async fn show(context: &Context, client: &Client, proposal: &Proposal) -> Result<()> {
    let team = client.team();
    let record = client.ledger()?.get(&proposal.id).context("the proposal is gone")?.clone();
    let summary = describe(&*client.ledger()?, &team, proposal);
    let diff = diff(&team, &record);
    let replay = match team_after(&team, proposal.id, record.act()) {
        Some(after) => replay::run(client, (*team).clone(), after).await,
        None => None,
    };
    let signers = list(proposal.approvals.iter().map(|member| team.name_of(member)));
    let mut text = format!(
        "Proposal  {}\nAuthor    {}\nSigned    {} of {} {signers}\nEffect    {}",
        proposal.id.short(),
        team.name_of(&proposal.author),
        proposal.approvals.len(),
        proposal.needed,
        output::sanitize(&summary)
    );
    if has_lost_signature(client, proposal) {
        text += "\nIts author was offline while the team signed a checkpoint, so their signature does not count.";
    }
    if proposal.locks_out {
        text += "\nIt leaves fewer admins than the threshold: nothing can be widened until `umbra team recover`.";
    }
    let mut value = value(&team, proposal, &summary);
    value["diff"] = json!(diff);
    value["replay"] = json!(replay);
    let parts = [text, diff.join("\n"), replay.as_ref().map(replay::describe).unwrap_or_default()];
    context.result(value, parts.iter().filter(|part| !part.is_empty()).join("\n\n"));
    Ok(())
}
