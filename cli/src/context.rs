//! What every command starts from: the global flags, and the client's configuration.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use directories::BaseDirs;
use umbra_client::{Client, Config, Home};
use umbra_store::Clock;

use crate::commands::team::auth::keys;
use crate::progress::Printer;
use crate::{input, output};

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Everywhere")]
pub(crate) struct Globals {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Work from this device's copy of the team's records, and contact no node
    #[arg(long, global = true)]
    offline: bool,
    /// Use this team instead of the current one
    #[arg(long, global = true, value_name = "NAME")]
    team: Option<String>,
    /// Do not ask before something that cannot be undone
    #[arg(long, short, global = true)]
    yes: bool,
    /// After a change, return only once the nodes that it concerns enforce it
    #[arg(long, global = true)]
    wait: bool,
    /// How long --wait waits [default: 30]. It also limits the command of `run`, and `task wait`
    #[arg(long, global = true, value_name = "SECONDS", value_parser = input::duration)]
    timeout: Option<Duration>,
}

pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) json: bool,
    pub(crate) yes: bool,
    /// `--timeout`, if it was given.
    pub(crate) timeout: Option<Duration>,
}

impl Context {
    pub(crate) fn new(
        Globals { json, offline, team, yes, wait, timeout }: Globals,
    ) -> Result<Self> {
        let home = folder("UMBRA_HOME", BaseDirs::data_dir)?;
        let home = Home::new(home, Clock::system(), Arc::new(Printer::default()));
        let cache = folder("UMBRA_CACHE", BaseDirs::cache_dir)?;
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let token = std::env::var("UMBRA_TOKEN").ok().filter(|token| !token.trim().is_empty());
        let mut config = Config { team, token, offline, wait, ..Config::new(home, cache, program) };
        config.timeout = timeout.unwrap_or(config.timeout);
        Ok(Self { config, json, yes, timeout })
    }

    /// The team, synced with a node if one answers.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let client = Client::connect(&self.config).await?;
        keys::follow_when_due(&client).await;
        Ok(client)
    }

    /// The team as this device has it, without syncing.
    pub(crate) async fn open(&self) -> Result<Client> {
        Ok(Client::open(&self.config).await?)
    }

    /// Prints a list: its entries' values as JSON, or else a table of their rows.
    pub(crate) fn list<const N: usize>(
        &self,
        headings: [&str; N],
        entries: impl IntoIterator<Item = (serde_json::Value, [String; N])>,
        when_empty: &str,
    ) {
        let (values, rows): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        if self.json { output::json(&values) } else { output::table(headings, rows, when_empty) }
    }

    /// Prints the next entries of a list that is being followed, one a line.
    pub(crate) fn stream<const N: usize>(
        &self,
        entries: impl IntoIterator<Item = (serde_json::Value, [String; N])>,
    ) {
        for (value, row) in entries {
            self.result(value, output::sanitize(row.join("  ").trim_end()));
        }
    }

    /// Prints one result: `value` as JSON, or else `text`.
    pub(crate) fn result(&self, value: serde_json::Value, text: impl std::fmt::Display) {
        if self.json { output::json(&value) } else { output::say(text) }
    }
}

/// The folder that `variable` names, or else `umbra` in one of the platform's own folders.
fn folder(variable: &str, default: fn(&BaseDirs) -> &Path) -> Result<PathBuf> {
    let set = std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = set.or_else(|| Some(default(&BaseDirs::new()?).join("umbra")));
    let path = path.with_context(|| format!("this user has no home folder; set {variable}"))?;
    std::path::absolute(path).with_context(|| format!("cannot use {variable}"))
}
