//! The commands that change a profile.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use umbra_client::Client;
use umbra_client::policy::profile::{self, edits_toward, effective};
use umbra_ledger::act::{DeleteProfile, Edit, SetAccess};
use umbra_ledger::{Team, TeamProfile};
use umbra_rules::{Id, InlineSecret, Item, Key, Name, ProfileFile};

use crate::context::Context;
use crate::{change, input, lookup, output};

pub(super) async fn create(
    context: &Context,
    client: &Client,
    name: Name,
    file: ProfileFile,
) -> Result<()> {
    let change = profile::create(client, &name, file).await?;
    change::report(context, client, change, format_args!("create profile {name}"))
}

pub(super) async fn configure(
    context: &Context,
    client: &Client,
    name: &Name,
    file: ProfileFile,
) -> Result<()> {
    replace(context, client, name, &file.secrets, |profile| edits_toward(profile, &file.items))
        .await
}

/// Makes the edits, and prints the first 50 lines of their diff.
async fn replace(
    context: &Context,
    client: &Client,
    name: &Name,
    secrets: &[InlineSecret],
    edits: impl FnOnce(&TeamProfile) -> Vec<Edit>,
) -> Result<()> {
    let edits = |profile: &TeamProfile| {
        let edits = effective(profile, edits(profile));
        crate::summary::diff(&profile.items(), &edits).iter().take(50).for_each(output::note);
        anyhow::Ok(edits)
    };
    let change = profile::edit(client, name, secrets, edits).await?;
    change::report(context, client, change, format_args!("configure profile {name}"))
}

pub(super) async fn in_editor(context: &Context, name: &Name) -> Result<()> {
    let opened = lookup::profile(&context.connect().await?.team(), name)?.clone();
    let mut draft = tempfile::Builder::new().prefix(name.as_str()).suffix(".toml").tempfile()?;
    std::fs::write(draft.path(), super::show::toml(&opened)?)?;
    let editor = ["VISUAL", "EDITOR"]
        .into_iter()
        .find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()));
    let editor = editor.unwrap_or("vi".into());
    // The setting is a shell command, as it is for git.
    let status = std::process::Command::new("/bin/sh")
        .args(["-c", &format!("{editor} \"$1\""), "sh"])
        .arg(draft.path())
        .status()?;
    ensure!(
        status.success(),
        "the editor ({editor}) failed, so nothing was changed; set EDITOR to another"
    );
    draft.disable_cleanup(true);
    let saved = async {
        let file = super::read(draft.path())?;
        // Only what the person changed is recorded, so that edits made meanwhile survive.
        let shown = opened.items();
        let mut edits = edits_toward(&opened, &file.items);
        edits.retain(|edit| shown.get(&edit.key()) != edit.item());
        replace(context, &context.connect().await?, name, &file.secrets, |_| edits).await
    };
    saved.await.with_context(|| format!("your text is kept in {}", draft.path().display()))?;
    draft.disable_cleanup(false);
    Ok(())
}

pub(super) async fn put(context: &Context, name: &Name, item: Item) -> Result<()> {
    let client = &context.connect().await?;
    let what = format!("{item} in profile {name}");
    let change = profile::edit(client, name, &[], |_| anyhow::Ok(vec![Edit::put(item)])).await?;
    change::report(context, client, change, what)
}

pub(super) async fn remove_rule(
    context: &Context,
    client: &Client,
    name: &Name,
    id: Id,
) -> Result<()> {
    let removal = |profile: &TeamProfile| {
        let mut keys =
            [Key::Rule, Key::Pattern, Key::Injection].into_iter().map(|kind| kind(id.clone()));
        let key = keys.find(|key| profile.places.contains_key(key)).ok_or_else(|| {
            let ids = profile.places.keys().filter_map(|key| match key {
                Key::Rule(id) | Key::Pattern(id) | Key::Injection(id) => Some(id.to_string()),
                _ => None,
            });
            lookup::unknown("rule", id.as_str(), ids, &format!("profile show {name}"))
        })?;
        anyhow::Ok(vec![Edit::Remove(key)])
    };
    let change = profile::edit(client, name, &[], removal).await?;
    change::report(context, client, change, format_args!("remove {id} from profile {name}"))
}

pub(super) async fn delete(context: &Context, client: &Client, name: &Name) -> Result<()> {
    let team = client.team();
    let profile = lookup::profile(&team, name)?.id;
    let users: BTreeSet<String> = team
        .live_cvms()
        .filter(|it| it.profiles.contains_key(&profile))
        .map(|it| client.cvm_name(it))
        .collect();
    let detached = if users.is_empty() {
        String::new()
    } else {
        format!(", and detach it from {}", output::list(users))
    };
    input::confirm(
        context.yes,
        &format!("delete profile {name} and its shared secrets{detached}"),
    )?;
    change::submit(
        context,
        client,
        DeleteProfile { profile },
        format_args!("delete profile {name}"),
    )
    .await
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Members {
    /// Let a member, or everyone, attach the profile
    Add(Access),
    /// Withdraw that permission. Where the profile is attached already, only its blocks still apply
    Remove(Access),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Access {
    /// The profile
    profile: Name,
    /// The member
    #[arg(required_unless_present = "everyone")]
    member: Option<Name>,
    /// All members, present and future
    #[arg(long, conflicts_with = "member")]
    everyone: bool,
}

impl Members {
    pub(super) async fn run(self, context: &Context, client: &Client) -> Result<()> {
        let allowed = matches!(self, Self::Add(_));
        let (Self::Add(Access { profile: name, member, .. })
        | Self::Remove(Access { profile: name, member, .. })) = self;
        let who = member.as_ref().map_or("everyone", Name::as_str);
        let what = format!(
            "{} {who} attach profile {name}",
            if allowed { "let" } else { "no longer let" }
        );
        let act = |team: &Team| {
            let profile = lookup::profile(team, &name)?;
            let member = member
                .as_ref()
                .map(|name| lookup::member(team, name).map(|it| it.id))
                .transpose()?;
            if !allowed && member.is_some() && profile.access.contains(&None) {
                output::warn(format_args!(
                    "everyone may still attach it, until `umbra profile members remove {name} --everyone`"
                ));
            }
            Ok(Some(SetAccess { profile: profile.id, member, allowed }.into()))
        };
        change::submit_with(context, client, act, what).await
    }
}
