//! `provider`: this device's settings for what starts CVMs, and the machines that it has there.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde_json::json;
use umbra_fleet::{Listed, MachineName};
use umbra_ledger::{Cvm, Team};

use super::fleet::Fleet;
use crate::context::{Context, Session};
use crate::output::{self, counted, list};
use crate::{exit, input, lookup};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Change this device's settings for a provider, or with none given show them
    Configure {
        /// The provider
        name: Fleet,
        /// An empty value removes the key. The value - is read from standard input
        #[arg(value_name = "KEY=VALUE", value_parser = pair)]
        settings: Vec<(String, String)>,
    },
    /// List the team's machines that this device's providers have, and any that the team no longer wants
    List,
    /// Delete the machines of terminated CVMs, and turn off those of stopped ones
    Prune,
}

/// A machine that a provider has, with its CVM if the ledger knows of one.
pub(super) struct Machine {
    fleet: Fleet,
    listed: Listed,
    /// Whether its disk may go. A CVM that the ledger does not know may only be news to this replica.
    is_spent: bool,
    cvm: Option<Cvm>,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Configure { name, settings } => configure(context, name, settings),
            Self::List => show(&context.session().await?).await,
            Self::Prune => prune(&context.session().await?).await,
        }
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    Ok((key.trim().to_ascii_lowercase().replace('_', "-"), value.trim().into()))
}

fn configure(context: &Context, fleet: Fleet, pairs: Vec<(String, String)>) -> Result<()> {
    let _alone = (!pairs.is_empty()).then(|| context.home.lock()).transpose()?;
    let mut settings = context.providers()?;
    let name = fleet.name();
    let is_change = !pairs.is_empty();
    let mut values = settings.providers.remove(name).unwrap_or_default();
    for (key, value) in pairs {
        if !fleet.keys().iter().any(|(known, _)| *known == key) {
            let known = fleet.keys().iter().map(|(key, _)| key.to_string());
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
            fleet.check(&settings)?;
        }
        settings.write()?;
    }
    let entries = fleet.keys().iter().map(|(key, help)| {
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

impl Machine {
    fn is_needlessly_on(&self) -> bool {
        self.listed.is_running
            && self
                .cvm
                .as_ref()
                .is_some_and(|cvm| !cvm.should_run() || cvm.has_expired(umbra_store::now()))
    }

    /// What is wrong with it, if it bills for nothing.
    pub(super) fn waste(&self) -> Option<String> {
        let what = match &self.cvm {
            None => "belongs to no CVM that this device knows of",
            Some(_) if self.is_spent => "is left of a terminated CVM",
            Some(_) if self.is_needlessly_on() => "is on, though its CVM is stopped",
            Some(_) => return None,
        };
        Some(format!("{} at {} {what}", self.listed.name, self.fleet.name()))
    }
}

impl Session<'_> {
    /// Asks every provider that this device has settings for.
    pub(super) async fn machines(&self) -> Result<Vec<Machine>> {
        let team = self.team();
        let mut machines = Vec::new();
        for fleet in Fleet::value_variants().iter().copied() {
            if fleet.is_configured(self.context)? && fleet.is_reachable(self.context) {
                let listed = fleet.machines(self.context, &team.id).await?;
                machines.extend(listed.into_iter().map(|listed| {
                    let cvm = cvm_of(&team, &listed);
                    let is_spent = cvm.as_ref().is_none_or(|cvm| {
                        umbra_fleet::is_due_for_deletion(
                            cvm,
                            self.device.folder(),
                            umbra_store::now(),
                        )
                    });
                    Machine { fleet, cvm, listed, is_spent }
                }));
            }
        }
        Ok(machines)
    }
}

fn cvm_of(team: &Team, listed: &Listed) -> Option<Cvm> {
    team.cvms.values().find(|cvm| MachineName::of(&team.id, &cvm.id) == listed.name).cloned()
}

async fn show(session: &Session<'_>) -> Result<()> {
    let machines = session.machines().await?;
    let entries = machines.iter().map(|machine| {
        let provider = machine.fleet.name();
        let name = machine.listed.name.to_string();
        let cvm = machine.cvm.as_ref().map(|cvm| session.cvm_name(cvm));
        let state = if machine.listed.is_running { "on" } else { "off" };
        let wanted = machine.waste().is_none();
        let value = json!({"provider": provider, "machine": name, "cvm": cvm, "state": state, "wanted": wanted});
        (value, [provider.into(), name, cvm.unwrap_or_default(), state.into(), if wanted { "yes" } else { "no" }.into()])
    });
    let headings = ["PROVIDER", "MACHINE", "CVM", "STATE", "WANTED"];
    session.context.list(
        headings,
        entries,
        "This device's providers have no machine of the team's.",
    );
    let unseen: BTreeSet<String> = (session.team().live_cvms())
        .filter_map(|cvm| {
            Fleet::of(cvm).filter(|it| it.is_configured(session.context).is_ok_and(|is| !is))
        })
        .map(|fleet| fleet.name().into())
        .collect();
    if !unseen.is_empty() {
        output::warn(format_args!(
            "the team also has CVMs at {}, for which this device has no settings",
            list(unseen)
        ));
    }
    Ok(())
}

async fn prune(session: &Session<'_>) -> Result<()> {
    let context = session.context;
    let team = session.team();
    let mut machines = session.machines().await?;
    machines.retain(|machine| machine.waste().is_some());
    if session.link.is_none()
        && machines.iter().any(|it| it.cvm.is_none())
        && team.devices.len() > 1
    {
        let why = "a machine belongs to no CVM in this replica, which may be behind; try again once a node answers";
        return Err(exit::with(exit::TIMED_OUT, why));
    }
    let spent: Vec<_> =
        machines.iter().filter(|it| it.is_spent).map(|it| &it.listed.name).collect();
    if !spent.is_empty() {
        input::confirm(context.yes, &format!("delete {}, with any disk", list(&spent)))?;
    }
    let mut failures = Vec::new();
    for machine in &machines {
        let provider =
            machine.fleet.machine(context, &team.id, machine.listed.name.clone(), None)?;
        failures.extend(
            if machine.is_spent { provider.delete().await } else { provider.stop().await }.err(),
        );
    }
    if !failures.is_empty() {
        bail!("{}", list(failures));
    }
    let deleted = spent.len();
    let stopped = machines.len() - spent.len();
    let text = format!("Deleted {}, and turned off {stopped}.", counted(deleted, "machine"));
    context.result(json!({"deleted": deleted, "stopped": stopped}), text);
    Ok(())
}
