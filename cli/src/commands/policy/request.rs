//! `request`: what sandboxes have asked their owners for.

use std::time::Duration;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::Client;
use umbra_client::policy::{self, AccessRequest, AccessRequests, Policies};
use umbra_ledger::Time;
use umbra_ledger::act::AllowCvm;
use umbra_rules::{Item, Name};

use super::profile::grant;
use crate::context::Context;
use crate::{change, input, lookup, output};

/// Added when a rule is shown for approval, because it is easy to overlook.
pub(crate) const COVERS_SUBPATHS: &str = "with all that lies below each path";

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List the requests that sandboxes have filed, and that no rule grants yet
    List(Which),
    /// Sign the narrowest rule that grants one. If it needs more signatures than yours, it becomes a proposal
    Propose {
        /// The request's id, or the start of it
        id: String,
        /// Put the rule in this profile permanently [default: only its sandbox gets it, for a time]
        #[arg(long)]
        profile: Option<Name>,
        /// How long the rule lasts
        #[arg(long = "for", value_name = "DURATION", default_value = "24h", value_parser = input::duration, conflicts_with = "profile")]
        duration: Duration,
        #[command(flatten)]
        which: Which,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Which {
    /// Only this CVM's [default: all whose traffic you may see]
    #[arg(long)]
    cvm: Option<String>,
    /// Those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = input::time)]
    since: Time,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let mut policies = Policies::current(client);
        let (Self::List(which) | Self::Propose { which, .. }) = &self;
        let cvms = which.cvm.as_deref().map(|name| client.cvm_ids(name)).transpose()?;
        let open = AccessRequests::filed(client, cvms, which.since).await?;
        let Self::Propose { id, profile, duration, .. } = self else {
            return list(context, client, &open, &mut policies);
        };
        let id =
            lookup::by_prefix("open request", &id, open.iter().map(|it| it.id), "request list")?;
        let request =
            open.iter().find(|request| request.id == id).context("the request is gone")?;
        let rule = request.rule(policies.get(request.cvm))?;
        match profile {
            Some(name) => grant(context, client, &name, vec![Item::Allow(rule)], &[request]).await,
            None => {
                let act = policy::allowance(client, request.cvm, rule, duration)?;
                let what = describe_allowance(client, &act);
                input::review(context.yes, &format!("{what}, {COVERS_SUBPATHS}"))?;
                change::submit(context, client, act, what).await
            }
        }
    }
}

fn list(
    context: &Context,
    client: &Client,
    open: &[AccessRequest],
    policies: &mut Policies,
) -> Result<()> {
    let team = client.team();
    let entries = open.iter().filter_map(|request| {
        let cvm = team.cvms.get(&request.cvm)?;
        let rule = request.rule(policies.get(request.cvm)).ok();
        let proposal = rule.as_ref().and_then(|rule| request.proposal(client, rule));
        let target = request.target.to_string();
        let state = proposal.map_or("open", |_| "proposed");
        let value = json!({
            "id": request.id, "time": output::timestamp(request.time), "cvm": cvm.name,
            "owner": team.name_of(&cvm.owner), "request": target, "reason": request.reason,
            "state": state, "rule": rule, "proposal": proposal,
        });
        let age = output::age(request.time, client.now());
        let reason = request.reason.clone()?;
        Some((value, [request.id.short(), age, client.cvm_name(cvm), state.into(), target, reason]))
    });
    let headings = ["ID", "FILED", "CVM", "STATE", "REQUEST", "THE SANDBOX'S REASON"];
    context.list(headings, entries, "No sandbox has an open request.");
    Ok(())
}

pub(crate) fn describe_allowance(
    client: &Client,
    AllowCvm { cvm, rule, until }: &AllowCvm,
) -> String {
    let name = client.team().cvms.get(cvm).map_or_else(|| cvm.short(), |cvm| client.cvm_name(cvm));
    format!("allow {name} to reach {rule} until {}", output::clock(*until))
}
