//! `config`: this device's defaults.

use anyhow::Result;
use serde_json::json;
use umbra_client::cvm::snapshot::{self, Source};
use umbra_client::{Client, Clipboard, Defaults, Error};
use umbra_rules::Name;

use crate::context::Context;
use crate::output::{Sheet, list};
use crate::{checkout, exit, lookup};

/// Show and set this device's defaults for the current team
#[derive(Debug, clap::Args)]
pub(crate) struct Config {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show the defaults, and where this device keeps its files
    Show,
    /// Set a default
    Set {
        #[arg(ignore_case = true)]
        key: Key,
        /// A name, for profiles a list with commas, for the clipboard write or off, or CVM:SNAPSHOT
        value: String,
    },
    /// Remove a default
    Unset {
        #[arg(ignore_case = true)]
        key: Key,
    },
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Key {
    /// The dev CVM that commands mean without --cvm
    Cvm,
    /// The profiles that tasks, `run` and `cvm launch` attach without --profile
    Profiles,
    /// `write` lets programs in a sandbox copy to the clipboard, and `off` does not
    Clipboard,
    /// The snapshot from which the tasks of this checkout start
    Snapshot,
}

impl Config {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        match self.command {
            Some(Command::Set { key, value }) => set(context, key, Some(&value)).await?,
            Some(Command::Unset { key }) => set(context, key, None).await?,
            Some(Command::Show) | None => {}
        }
        let mut defaults = match Client::open(&context.config).await {
            Err(Error::NoTeam) => Defaults::default(),
            client => client?.defaults()?,
        };
        let snapshot = checkout::top()
            .and_then(|top| Some(defaults.checkout(&top).snapshot.as_ref()?.to_string()));
        let Defaults { cvm, profiles, clipboard, .. } = defaults;
        let home = context.config.home.path().to_string_lossy();
        let cache = context.config.cache.to_string_lossy();
        let mut sheet = Sheet::default();
        sheet.line("cvm", cvm.as_deref().unwrap_or("none"));
        sheet.line("profiles", if profiles.is_empty() { "none".into() } else { list(&profiles) });
        sheet.line("clipboard", if clipboard == Clipboard::Write { "write" } else { "off" });
        sheet.line("snapshot", snapshot.as_deref().unwrap_or("none"));
        sheet.line("UMBRA_HOME", &home);
        sheet.line("UMBRA_CACHE", &cache);
        context.result(json!({"cvm": cvm, "profiles": profiles, "clipboard": clipboard, "snapshot": snapshot, "home": home, "cache": cache}), sheet);
        Ok(())
    }
}

async fn set(context: &Context, key: Key, value: Option<&str>) -> Result<()> {
    let client = &context.connect().await?;
    let team = client.team();
    let mut defaults = client.defaults()?;
    match key {
        Key::Cvm => {
            let cvm = value.map(|name| client.dev_cvm(Some(name))).transpose()?;
            defaults.cvm = cvm.map(|cvm| client.cvm_name(&cvm));
        }
        Key::Clipboard => {
            let value = json!(value.unwrap_or("off").trim().to_ascii_lowercase());
            let usage = "the clipboard is write or off; a sandbox can never read it";
            defaults.clipboard =
                serde_json::from_value(value).map_err(|_| exit::with(exit::USAGE, usage))?;
        }
        Key::Snapshot => {
            let usage = |why| exit::with(exit::USAGE, why);
            let top = checkout::top()
                .ok_or_else(|| usage("this is set for a checkout, so run it in one"))?;
            let source = value.map(str::parse::<Source>).transpose()?;
            if let Some(source) = &source {
                source.snapshot.as_ref().ok_or_else(|| usage("give CVM:SNAPSHOT"))?;
                snapshot::check(client, source).await?;
            }
            defaults.checkout(&top).snapshot = source;
        }
        Key::Profiles => {
            let known = |name: &str| {
                anyhow::Ok(lookup::profile(&team, &name.parse::<Name>()?)?.name.clone())
            };
            let names = value.iter().flat_map(|names| names.split(','));
            defaults.profiles = names.map(known).collect::<Result<_>>()?;
        }
    }
    Ok(client.set_defaults(defaults)?)
}
