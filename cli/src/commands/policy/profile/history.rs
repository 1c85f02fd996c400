//! The commands that look back at a profile's changes, and undo them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::Client;
use umbra_client::history::{Selection, Signed};
use umbra_client::policy::profile::{self, edits_toward};
use umbra_client::policy::replay::edit;
use umbra_ledger::act::Edit;
use umbra_ledger::{Act, Hash, ProfileId, Record, RecordStatus};
use umbra_rules::{Item, Key, Name};

use crate::commands::monitor::audit::status_name;
use crate::commands::policy::replay;
use crate::context::Context;
use crate::{change, lookup, output, summary};

/// Show what a change did to a profile, or what a file would do, and replay recent traffic against it
#[derive(Debug, clap::Args)]
pub(crate) struct Diff {
    /// The profile
    #[arg(value_name = "PROFILE")]
    name: Name,
    /// The change, from `umbra profile log` [default: the latest]
    record: Option<String>,
    /// Compare the profile with this file
    #[arg(long, value_name = "FILE", conflicts_with = "record")]
    policy_file: Option<PathBuf>,
}

/// Undo a change to a profile, with a new change
#[derive(Debug, clap::Args)]
pub(crate) struct Revert {
    /// The profile
    #[arg(value_name = "PROFILE")]
    name: Name,
    /// The change to undo, from `umbra profile log` [default: the latest]
    record: Option<String>,
    /// Go back to how the whole profile was after this change
    #[arg(long, value_name = "RECORD", conflicts_with = "record")]
    to: Option<String>,
}

/// The profile's changes and their approvals, oldest first.
async fn history(client: &Client, profile: ProfileId) -> Result<Vec<Signed>> {
    let selection = Selection { profile: Some(profile), ..Selection::default() };
    let is_wanted =
        |it: &Record| it.edited_profile() == Some(profile) || matches!(it.act(), Act::Approve(_));
    Ok(client.records(selection, is_wanted).await?)
}

fn changes(history: &[Signed]) -> impl DoubleEndedIterator<Item = &Signed> + Clone {
    history.iter().filter(|it| it.record.edited_profile().is_some())
}

/// The change that `typed` names, or else the latest that has passed.
fn find_change<'a>(
    history: &'a [Signed],
    profile: &Name,
    typed: Option<&str>,
) -> Result<&'a Record> {
    let hashes = changes(history).map(|it| it.record.hash());
    let lister = format!("profile log {profile}");
    let hash =
        typed.map(|typed| lookup::by_prefix("change", typed, hashes, &lister)).transpose()?;
    let is_it = |it: &&Signed| {
        hash.map_or(it.status == RecordStatus::Passed, |hash| it.record.hash() == hash)
    };
    Ok(&changes(history).rfind(is_it).context("the profile has no changes")?.record)
}

/// The profile as it was once `records` were known.
async fn items_at(
    client: &Client,
    profile: ProfileId,
    records: &[Hash],
) -> Result<BTreeMap<Key, Item>> {
    let team = client.team_at(records).await?;
    Ok(team.profiles.get(&profile).map(|profile| profile.items()).unwrap_or_default())
}

pub(super) async fn log(context: &Context, client: &Client, name: &Name) -> Result<()> {
    let team = client.team();
    let history = history(client, lookup::profile(&team, name)?.id).await?;
    let ledger = client.ledger()?;
    let entries = changes(&history).map(|Signed { record, status }| {
        let author = team.signer_name(&record.author());
        let text = summary::of(&ledger, &team, record).text;
        let hash = record.hash();
        let state = status_name(*status);
        let value = json!({"record": hash, "time": output::timestamp(record.time()), "author": author, "state": state, "summary": text});
        (value, [hash.short(), output::clock(record.time()), author, state.into(), text])
    });
    context.list(
        ["RECORD", "TIME", "AUTHOR", "STATE", "WHAT"],
        entries,
        "The profile has no changes.",
    );
    Ok(())
}

impl Diff {
    pub(super) async fn run(self, context: &Context, client: &Client) -> Result<()> {
        let team = client.team();
        let profile = lookup::profile(&team, &self.name)?;
        let (items, edits) = match &self.policy_file {
            Some(path) => (profile.items(), edits_toward(profile, &super::read(path)?.items)),
            None => {
                let history = history(client, profile.id).await?;
                let record = find_change(&history, &profile.name, self.record.as_deref())?;
                (
                    items_at(client, profile.id, record.parents()).await?,
                    record.act().edits().to_vec(),
                )
            }
        };
        let lines = summary::diff(&items, &edits);
        let mut before = (*team).clone();
        if self.policy_file.is_none() {
            edit(&mut before, profile.id, &edits_toward(profile, &items));
        }
        let mut after = before.clone();
        edit(&mut after, profile.id, &edits);
        let replay = if lines.is_empty() { None } else { replay::run(client, before, after).await };
        let mut text =
            if lines.is_empty() { "There is no difference.".into() } else { lines.join("\n") };
        text.extend(replay.iter().map(|replay| format!("\n\n{}", replay::describe(replay))));
        context.result(json!({"diff": lines, "replay": replay}), text);
        Ok(())
    }
}

impl Revert {
    pub(super) async fn run(self, context: &Context, client: &Client) -> Result<()> {
        let team = client.team();
        let name = &self.name;
        let profile = lookup::profile(&team, name)?;
        let history = history(client, profile.id).await?;
        let record = find_change(&history, name, self.to.as_deref().or(self.record.as_deref()))?;
        let id = record.hash().short();
        let (undo, what) = if self.to.is_some() {
            // A proposal has an effect only together with its approvals. Each names the checkpoint
            // of its time, and the last one's is the one to start from.
            let all = history.iter().map(|it| &*it.record);
            let approvals = all.filter(|it| it.act().proposal() == Some(&record.hash()));
            let signatures = Vec::from_iter([record].into_iter().chain(approvals));
            let parents = signatures.last().into_iter().flat_map(|it| it.parents()).copied();
            let known = Vec::from_iter(parents.chain(signatures.iter().map(|it| it.hash())));
            let items = items_at(client, profile.id, &known).await?;
            (edits_toward(profile, &items), format!("take profile {name} back to {id}"))
        } else {
            let before = items_at(client, profile.id, record.parents()).await?;
            let keys = record.act().edits().iter().map(Edit::key);
            let undo =
                keys.map(|key| before.get(&key).cloned().map_or(Edit::Remove(key), Edit::put));
            (undo.collect(), format!("revert {id} in profile {name}"))
        };
        let change = profile::edit(client, name, &[], |_| anyhow::Ok(undo)).await?;
        change::report(context, client, change, what)
    }
}
