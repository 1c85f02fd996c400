//! `provider`: this device's settings for what starts CVMs, and the machines that it has there.

mod test;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use umbra_client::cvm::machines::{self, Machine, Waste};
use umbra_client::cvm::{Location, provider_test};
use umbra_client::{Client, Error};

use super::launch::managed_provider;
use crate::context::Context;
use crate::output::{self, counted, list};
use crate::{input, lookup};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Change this device's settings for a provider, or show them if none are given
    Configure {
        /// The provider
        #[arg(value_parser = managed_provider())]
        name: Location,
        /// An empty value removes the key. The value - is read from standard input
        #[arg(value_name = "KEY=VALUE", value_parser = pair)]
        settings: Vec<(String, String)>,
    },
    /// List the team's machines that this device's providers have, and any that the team no longer wants
    List,
    /// Delete the machines of terminated CVMs and of killed tests, and turn off those of stopped CVMs
    Prune,
    Test(test::Test),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Configure { name, settings } => configure(context, name, settings),
            Self::List => show(context, &context.connect().await?).await,
            Self::Prune => prune(context).await,
            Self::Test(test) => test.run(context).await,
        }
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    Ok((key.trim().to_ascii_lowercase().replace('_', "-"), value.trim().into()))
}

fn configure(context: &Context, location: Location, pairs: Vec<(String, String)>) -> Result<()> {
    let _lock = (!pairs.is_empty()).then(|| context.config.home.lock()).transpose()?;
    let mut settings = context.config.providers()?;
    let name = location.provider_name();
    let is_change = !pairs.is_empty();
    let mut values = settings.providers.remove(name).unwrap_or_default();
    for (key, value) in pairs {
        if !location.setting_keys().iter().any(|(known, _)| *known == key) {
            let known = location.setting_keys().iter().map(|(key, _)| key);
            return Err(lookup::unknown(
                "setting",
                &key,
                known,
                &format!("provider configure {name}"),
            ));
        }
        match value.as_str() {
            "" => values.remove(&key),
            "-" => values.insert(key, input::text(Path::new("-"), 64 << 10)?.trim().into()),
            _ => values.insert(key, value),
        };
    }
    if is_change {
        if !values.is_empty() {
            settings.providers.insert(name.into(), values.clone());
            location.check_settings(&settings)?;
        }
        settings.write()?;
    }
    let entries = location.setting_keys().iter().map(|(key, help)| {
        let is_secret = *key == "token" || key.ends_with("-key");
        let value = values.get(*key).map(|value| if is_secret { "(set)" } else { value });
        (
            json!({"key": key, "value": value}),
            [*key, value.unwrap_or_default(), help].map(Into::into),
        )
    });
    context.list(["KEY", "VALUE", "MEANING"], entries, "");
    Ok(())
}

/// Why a machine costs money for nothing, if it does.
pub(crate) fn describe_waste(machine: &Machine) -> Option<String> {
    let what = match machine.waste? {
        Waste::Orphaned => "belongs to no CVM that this device knows of",
        Waste::Terminated => "is left of a terminated CVM",
        Waste::NeedlesslyOn => "is on, though its CVM is stopped",
    };
    Some(format!("{} at {} {what}", machine.listed.name, machine.location.provider_name()))
}

async fn show(context: &Context, client: &Client) -> Result<()> {
    let entries = machines::list(client).await?.into_iter().map(|machine| {
        let provider = machine.location.provider_name();
        let name = machine.listed.name.to_string();
        let cvm = machine.cvm.map(|cvm| client.cvm_name(&cvm));
        let state = if machine.listed.is_running { "on" } else { "off" };
        let wanted = machine.waste.is_none();
        let value = json!({"provider": provider, "machine": name, "cvm": cvm, "state": state, "wanted": wanted});
        let wanted = if wanted { "yes" } else { "no" };
        (value, [provider.into(), name, cvm.unwrap_or_default(), state.into(), wanted.into()])
    });
    let headings = ["PROVIDER", "MACHINE", "CVM", "STATE", "WANTED"];
    context.list(headings, entries, "This device's providers have no machine of the team's.");
    let team = client.team();
    let in_use = team.live_cvms().map(|cvm| Location::of(&team, cvm)).filter(Location::is_managed);
    let unseen = in_use.filter(|it| matches!(it.is_configured(&context.config), Ok(false)));
    let unseen = list(BTreeSet::from_iter(unseen.map(|it| it.provider_name())));
    if !unseen.is_empty() {
        output::warn(format_args!(
            "the team also has CVMs at {unseen}, for which this device has no settings"
        ));
    }
    Ok(())
}

async fn prune(context: &Context) -> Result<()> {
    let of_tests = provider_test::remove_leftovers(&context.config).await?;
    let (deleted, stopped) = match context.connect().await {
        // A test needs no team.
        Err(error) if matches!(error.downcast_ref(), Some(Error::NoTeam)) => (0, 0),
        client => prune_team(context, &client?).await?,
    };
    let deleted = deleted + of_tests;
    let text = format!("Deleted {}, and turned off {stopped}.", counted(deleted, "machine"));
    context.result(json!({"deleted": deleted, "stopped": stopped}), text);
    Ok(())
}

/// Returns how many machines it has deleted, and how many it has turned off.
async fn prune_team(context: &Context, client: &Client) -> Result<(usize, usize)> {
    let wasted = machines::wasted(client).await?;
    let to_delete = wasted.iter().filter(|it| it.waste != Some(Waste::NeedlesslyOn));
    let names = Vec::from_iter(to_delete.map(|it| &it.listed.name));
    input::confirm(
        context.yes || names.is_empty(),
        &format!("delete {}, with any disk", list(&names)),
    )?;
    machines::prune(client, &wasted).await?;
    Ok((names.len(), wasted.len() - names.len()))
}
