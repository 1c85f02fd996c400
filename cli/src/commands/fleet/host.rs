//! `host`: servers that run the team's CVMs.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use futures::future::join_all;
use serde_json::json;
use umbra_client::Client;
use umbra_client::node::is_host_up;
use umbra_client::team::{Issued, add_host};
use umbra_ledger::act::RemoveHost;
use umbra_ledger::{Host, Team, Time};
use umbra_mesh::Address;
use umbra_rules::Name;

use crate::context::Context;
use crate::output::{self, list};
use crate::{change, input, lookup};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Add a server, and print the ticket for its `umbra host run`
    Add {
        /// Its name
        name: Name,
        /// Where members reach it. Its CVMs take the ports above this one
        #[arg(long, value_name = "MULTIADDR")]
        address: Address,
    },
    /// List the team's hosts, and their CVMs
    List,
    /// Remove a host that has no CVM left
    Remove {
        /// Its name
        name: Name,
    },
    /// On the server: run the CVMs that are assigned to it, with their state in UMBRA_HOME
    ///
    /// The CVMs keep running when this command ends. `umbra down` stops them.
    Run {
        /// The ticket that `umbra host add` printed
        #[arg(long, value_name = "FILE")]
        ticket_file: PathBuf,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Add { name, address } => {
                add(context, &context.connect().await?, name, &address).await
            }
            Self::List => show(context, &context.connect().await?).await,
            Self::Remove { name } => {
                let client = &context.connect().await?;
                let now = client.now();
                let act = |team: &Team| {
                    let host = lookup::host(team, &name)?;
                    let left = list(cvms_on(team, host, now));
                    ensure!(
                        left.is_empty(),
                        "{name} still has CVMs ({left}); terminate them first"
                    );
                    Ok(Some(RemoveHost { host: host.id }.into()))
                };
                change::submit_with(context, client, act, format_args!("remove host {name}")).await
            }
            Self::Run { ticket_file } => {
                let ticket =
                    input::ticket(&ticket_file).context("cannot read the host's ticket")?;
                let folder = context.config.home.team_folder(&ticket.team);
                let stop = crate::daemon::begin()?;
                let qemu = context.config.providers()?.of("qemu")?;
                tokio::select! {
                    ended = umbra_fleet::run_host(ticket, &folder, &context.config.program, &context.config.cache, qemu) => Ok(ended?),
                    () = stop => Ok(()),
                }
            }
        }
    }
}

async fn add(context: &Context, client: &Client, name: Name, address: &Address) -> Result<()> {
    let Issued { change, ticket } = add_host(client, name.clone(), address).await?;
    change::report_ticket(context, client, change, &ticket, format_args!("add host {name}"))?;
    output::note("On the server, start it with `umbra host run --ticket-file FILE`.");
    Ok(())
}

async fn show(context: &Context, client: &Client) -> Result<()> {
    let team = client.team();
    let mut hosts: Vec<&Host> = team.hosts.values().filter(|host| !host.removed).collect();
    hosts.sort_by_key(|host| &host.name);
    let are_up = join_all(hosts.iter().map(|host| is_host_up(client, host))).await;
    let entries = hosts.iter().zip(are_up).map(|(host, is_up)| {
        let state = if is_up { "running" } else { "unreachable" };
        let cvms = cvms_on(&team, host, client.now());
        let is_default = team.default_host == Some(host.id);
        let value = json!({"name": host.name, "address": host.address, "state": state, "default": is_default, "cvms": cvms});
        (value, [format!("{}{}", host.name, if is_default { " (default)" } else { "" }), host.address.clone(), state.into(), list(cvms)])
    });
    context.list(
        ["NAME", "ADDRESS", "STATE", "CVMS"],
        entries,
        "There are no hosts. Add one with `umbra host add`.",
    );
    Ok(())
}

fn cvms_on(team: &Team, host: &Host, now: Time) -> Vec<String> {
    let live = team.live_cvms().filter(|cvm| cvm.is_on(host) && !cvm.is_deletable(now));
    live.map(|cvm| team.full_name(cvm)).collect()
}
