//! What every command starts from: the home, the team, and a node if one answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use umbra_device::{Device, DeviceError, Home};
use umbra_ledger::{Cvm, CvmId, RawRecord, Team, Ticket};
use umbra_mesh::wire::Health;
use umbra_mesh::{Link, MeshError, Multiaddr};

use crate::output::{self, age};

/// How long a command waits for a node before it works from the replica.
pub(crate) const PROMPTLY: Duration = Duration::from_secs(3);

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Everywhere")]
pub(crate) struct Globals {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Work from this device's replica, and try no node
    #[arg(long, global = true)]
    offline: bool,
    /// Use this team, and not the current one
    #[arg(long, global = true, value_name = "NAME")]
    team: Option<String>,
    /// Do not ask before something that cannot be undone
    #[arg(long, short, global = true)]
    yes: bool,
    /// After a change, return only once the nodes that it concerns enforce it
    #[arg(long, global = true)]
    wait: bool,
    /// How long to wait
    #[arg(long, global = true, value_name = "SECONDS", default_value = "30", value_parser = crate::input::duration)]
    timeout: Duration,
}

pub(crate) struct Context {
    pub(crate) home: Home,
    pub(crate) cache: PathBuf,
    pub(crate) json: bool,
    pub(crate) offline: bool,
    pub(crate) yes: bool,
    pub(crate) wait: bool,
    pub(crate) timeout: Duration,
    pub(crate) team: Option<String>,
}

impl Context {
    pub(crate) fn new(
        Globals { json, offline, team, yes, wait, timeout }: Globals,
    ) -> Result<Self> {
        let folder = |variable: &str, default: fn(&directories::BaseDirs) -> &std::path::Path| {
            let set = std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
            let path = set.or_else(|| Some(default(&directories::BaseDirs::new()?).join("umbra")));
            std::path::absolute(
                path.with_context(|| format!("this user has no home folder; set {variable}"))?,
            )
            .with_context(|| format!("cannot use {variable}"))
        };
        let home = Home::at(folder("UMBRA_HOME", directories::BaseDirs::data_dir)?)
            .reporting(output::warn);
        let cache = folder("UMBRA_CACHE", directories::BaseDirs::cache_dir)?;
        Ok(Self { home, cache, json, offline, yes, wait, timeout, team })
    }

    /// This device's settings for providers.
    pub(crate) fn providers(&self) -> Result<umbra_fleet::Settings> {
        Ok(umbra_fleet::Settings::read(&self.home.providers())?)
    }

    /// What this device keeps of its copies to and from sandboxes.
    pub(crate) fn transfers(&self) -> umbra_transfer::Store {
        umbra_transfer::Store::at(self.home.transfers(), &[self.home.path(), &self.cache])
    }

    /// The bot's credential, if the command runs as one.
    pub(crate) fn token(&self) -> Result<Option<Ticket>> {
        let token = std::env::var("UMBRA_TOKEN").ok().filter(|token| !token.trim().is_empty());
        token.map(|token| token.parse().context("UMBRA_TOKEN")).transpose()
    }

    /// The device, with no node tried unless damage has emptied its replica.
    pub(crate) async fn device(&self) -> Result<Device> {
        self.device_refilled_from(&[], &[]).await
    }

    /// The same, with more places from which to refill it.
    pub(crate) async fn device_refilled_from(
        &self,
        peers: &[Multiaddr],
        records: &[RawRecord],
    ) -> Result<Device> {
        if let Some(token) = self.token()? {
            return Ok(self.home.bot(&token).await?);
        }
        match self.home.team(self.team.as_deref()) {
            Err(DeviceError::Emptied(team)) => {
                self.home
                    .refill(team, records.to_vec(), Some(peers).filter(|_| !self.offline))
                    .await?;
                output::warn("this device's replica has been refilled");
                Ok(self.home.team(self.team.as_deref())?)
            }
            found => Ok(found?),
        }
    }

    /// The device, with no node asked.
    pub(crate) async fn unsynced(&self) -> Result<Session<'_>> {
        Ok(Session { context: self, device: self.device().await?, link: None })
    }

    /// The device, synced with a node if one answers promptly.
    pub(crate) async fn session(&self) -> Result<Session<'_>> {
        if self.offline {
            return self.unsynced().await;
        }
        let device = self.device().await?;
        let link = match device.connect_any(PROMPTLY).await {
            Ok(connection) => Some(connection.link),
            // In a dispute, the nodes may be on the side that has shut this device out.
            Err(error @ MeshError::Forbidden(_))
                if device.team().dispute.is_none() || device.member().is_err() =>
            {
                return Err(error.into());
            }
            Err(error) => {
                if error.is_refusal() {
                    output::warn(
                        "this replica may be behind; while no node is admitted, `umbra sync --export` and `--import` carry records between devices",
                    );
                }
                match device.last_synced() {
                    Some(time) => output::warn(format_args!(
                        "{error}; working from the replica, last synced {}",
                        age(time)
                    )),
                    // A team that is being set up has no node to miss.
                    None if device.team().cvms.is_empty() => {}
                    None => {
                        output::warn("no node has answered yet; working from this device's replica")
                    }
                }
                None
            }
        };
        let mut session = Session { context: self, device, link };
        if session.link.is_some() {
            session.sign_what_is_due().await;
        }
        Ok(session)
    }

    /// Prints a list: its `entries` as JSON, or else a table of their rows.
    pub(crate) fn list<const N: usize>(
        &self,
        headings: [&str; N],
        entries: impl IntoIterator<Item = (serde_json::Value, [String; N])>,
        when_empty: &str,
    ) {
        let (values, rows): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        if self.json { output::json(&values) } else { output::table(headings, rows, when_empty) }
    }

    /// Prints one entry of a list that goes on.
    pub(crate) fn item<const N: usize>(&self, (value, row): (serde_json::Value, [String; N])) {
        self.result(value, output::tame(row.join("  ").trim_end()));
    }

    /// Prints one result: `value` as JSON, or else `text`.
    pub(crate) fn result(&self, value: serde_json::Value, text: impl std::fmt::Display) {
        if self.json { output::json(&value) } else { output::say(text) }
    }
}

/// One command's use of a team.
pub(crate) struct Session<'a> {
    pub(crate) context: &'a Context,
    pub(crate) device: Device,
    /// The node that was synced with.
    pub(crate) link: Option<Link>,
}

impl Session<'_> {
    pub(crate) fn team(&self) -> Arc<Team> {
        self.device.team()
    }

    /// Asks the node of `cvm` how it is.
    pub(crate) async fn health(&self, cvm: &Cvm) -> Result<Health, MeshError> {
        let link = self.device.connect(cvm, PROMPTLY).await?.link;
        Ok(link.health().await?)
    }

    /// The gateways of version 1 that answer and are open. The team's own recovery keys close them.
    pub(crate) async fn old_gateways(&self) -> Vec<Cvm> {
        let team = self.team();
        let may_be_open = team.recovery.has_legacy_key() && !self.context.offline;
        let mut old = Vec::new();
        for gateway in team.gateways().filter(|it| may_be_open && it.should_run()) {
            if self.health(gateway).await.is_ok_and(|it| it.version.is_none()) {
                old.push(gateway.clone());
            }
        }
        old
    }

    /// Asks before a change that those cannot enforce, and gives them.
    pub(crate) async fn confirm_closing_old_gateways(&self) -> Result<Vec<CvmId>> {
        let old = self.old_gateways().await;
        let names = output::list(old.iter().map(|it| &it.name));
        let what = format!("close {names} until upgraded, as the operator's guide says");
        crate::input::confirm(self.context.yes || old.is_empty(), &what)?;
        Ok(old.iter().map(|it| it.id).collect())
    }

    /// Syncs with any node that answers promptly, or quietly goes on without one.
    pub(crate) async fn reconnect(&mut self) {
        self.link = self.device.connect_any(PROMPTLY).await.ok().map(|connection| connection.link);
    }
}
