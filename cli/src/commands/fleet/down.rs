//! `down`: stopping this home's CVMs, or deleting its teams.

use anyhow::{Result, ensure};
use serde_json::json;
use umbra_client::cvm::local::{self, LocalCvms};
use umbra_client::cvm::{Location, provider_test};

use crate::commands::sandbox::session;
use crate::commands::team::member::warn_if_last_key_holder;
use crate::context::Context;
use crate::input;
use crate::output::{self, counted, list};

/// Stop this home's local CVMs, and keep their data. With --team, only that team's
#[derive(Debug, clap::Args)]
pub(crate) struct Down {
    /// Also delete this device's key, its teams and its sandboxes' disks. With --team, only that team
    #[arg(long)]
    purge: bool,
}

impl Down {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let found = LocalCvms::find(&context.config)?;
        let sessions = found.sessions().await;
        let ending =
            (!sessions.is_empty()).then(|| format!("end {}", session::describe(&sessions)));
        let consequences =
            Vec::from_iter(ending.into_iter().chain(self.purge.then(|| losses(context, &found))));
        input::confirm(context.yes || consequences.is_empty(), &consequences.join(", and "))?;

        let team = found.only.and(found.teams.first()).map(|client| client.team());
        if found.only.is_none() {
            self.end_tests(context).await?;
        }
        let stopped = local::down(&context.config, self.purge).await?;
        if self.purge {
            output::note(format_args!("Built images stay in {}.", context.config.cache.display()));
        }
        let rest = match team {
            _ if !self.purge => "`umbra up` brings everything back.".into(),
            Some(team) => format!("The team {} is deleted from this device.", team.name),
            None => "The home is empty.".into(),
        };
        let text = format!("Stopped {}. {rest}", counted(stopped, "local CVM"));
        context.result(json!({"stopped": stopped, "purged": self.purge}), text);
        Ok(())
    }

    /// Deletes the machines that tests of providers have left. A purge would lose the only record of them.
    async fn end_tests(&self, context: &Context) -> Result<()> {
        match provider_test::remove_leftovers(&context.config).await {
            Ok(0) => {}
            Ok(deleted) => output::note(format_args!(
                "Deleted {} that a test had left.",
                counted(deleted, "machine")
            )),
            Err(error) => output::warn(crate::advice::explain(&error)),
        }
        let left =
            list(provider_test::leftovers(&context.config).iter().map(Location::provider_name));
        ensure!(
            !self.purge || left.is_empty(),
            "a test may still have machines at {left}; let it end, or run `umbra provider prune` online. If you have deleted them yourself, remove {}",
            context.config.home.provider_tests().display()
        );
        Ok(())
    }
}

/// Describes what `--purge` would delete. It also warns of CVMs elsewhere that would be left stranded.
fn losses(context: &Context, found: &LocalCvms) -> String {
    let home = &context.config.home;
    let mut losses = Vec::new();
    for client in &found.teams {
        let team = client.team();
        warn_if_last_key_holder(&team, &client.public_key());
        for cvm in team.live_cvms().filter(|cvm| Location::of(&team, cvm).is_cloud()) {
            output::warn(format_args!(
                "{} stays at {}, and goes on billing",
                team.full_name(cvm),
                cvm.provider
            ));
        }
        let disks =
            list(team.live_cvms().filter(|cvm| found.contains(client, cvm)).map(|cvm| &cvm.name));
        let disks = if disks.is_empty() { disks } else { format!(" (with the disks of {disks})") };
        losses.push(format!("the team {}{disks}", team.name));
    }
    let unnamed =
        found.team_ids.iter().filter(|id| found.teams.iter().all(|it| it.team().id != **id));
    losses.extend(unnamed.map(|id| format!("the team {}", id.short())));
    if found.only.is_none() {
        losses.extend(home.transfers().exists().then(|| "what `umbra undo` keeps".into()));
        losses.push("this device's key".into());
    }
    format!("delete from {}: {}", home.path().display(), list(losses))
}
