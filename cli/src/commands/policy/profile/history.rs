//! The commands that look back at a profile's changes, and undo them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::Client;
use umbra_client::policy::profile::{self, edits_toward};
use umbra_client::policy::replay::edit;
use umbra_ledger::act::Edit;
use umbra_ledger::{Hash, Ledger, ProfileId, Record, RecordStatus};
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

fn changes(ledger: &Ledger, profile: ProfileId) -> impl DoubleEndedIterator<Item = &Arc<Record>> {
    ledger
        .records()
        .filter(move |record| summary::profile_edits(record).is_some_and(|(of, _)| of == profile))
}

/// The change that `typed` names, or else the latest that has passed.
fn find_change<'a>(
    ledger: &'a Ledger,
    profile: &umbra_ledger::TeamProfile,
    typed: Option<&str>,
) -> Result<&'a Arc<Record>> {
    let hash = match typed {
        Some(typed) => Some(lookup::by_prefix(
            "change",
            typed,
            changes(ledger, profile.id).map(|it| it.hash()),
            &format!("profile log {}", profile.name),
        )?),
        None => changes(ledger, profile.id)
            .map(|it| it.hash())
            .rfind(|hash| ledger.status(hash) == RecordStatus::Passed),
    };
    hash.and_then(|hash| ledger.get(&hash)).context("the profile has no changes")
}

/// The profile as it was once `records` were known.
fn items_at(ledger: &Ledger, profile: ProfileId, records: &[Hash]) -> BTreeMap<Key, Item> {
    ledger
        .team_at(records)
        .and_then(|team| Some(team.profiles.get(&profile)?.items()))
        .unwrap_or_default()
}

fn edits(record: &Record) -> &[Edit] {
    summary::profile_edits(record).map_or(&[], |(_, edits)| edits)
}

pub(super) fn log(context: &Context, client: &Client, name: &Name) -> Result<()> {
    let team = client.team();
    let ledger = client.ledger()?;
    let entries = changes(&ledger, lookup::profile(&team, name)?.id).map(|record| {
        let author = team.signer_name(&record.author());
        let text = summary::of(&ledger, &team, record).text;
        let hash = record.hash();
        let state = status_name(ledger.status(&record.hash()));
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
                let ledger = client.ledger()?;
                let record = find_change(&ledger, profile, self.record.as_deref())?;
                (items_at(&ledger, profile.id, record.parents()), edits(record).to_vec())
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
        let (undo, what) = {
            let ledger = client.ledger()?;
            let record =
                find_change(&ledger, profile, self.to.as_deref().or(self.record.as_deref()))?;
            let id = record.hash().short();
            if self.to.is_some() {
                // A proposal has an effect only together with its approvals.
                let approves = |it: &&Arc<Record>| matches!(it.act(), umbra_ledger::Act::Approve(it) if it.proposal == record.hash());
                let known: Vec<Hash> =
                    ledger.records().filter(approves).chain([record]).map(|it| it.hash()).collect();
                (
                    edits_toward(profile, &items_at(&ledger, profile.id, &known)),
                    format!("take profile {name} back to {id}"),
                )
            } else {
                let before = items_at(&ledger, profile.id, record.parents());
                let undo = edits(record)
                    .iter()
                    .map(Edit::key)
                    .map(|key| before.get(&key).cloned().map_or(Edit::Remove(key), Edit::put));
                (undo.collect(), format!("revert {id} in profile {name}"))
            }
        };
        let change = profile::edit(client, name, &[], |_| anyhow::Ok(undo)).await?;
        change::report(context, client, change, what)
    }
}
