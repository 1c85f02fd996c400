//! `request`: what sandboxes have asked their owners for.

mod entries;
mod watch;

use std::time::Duration;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::Client;
use umbra_client::policy::inbox::{self, Held};
use umbra_client::policy::{self, AccessRequest, AccessRequests, Policies};
use umbra_ledger::Time;
use umbra_ledger::act::AllowCvm;
use umbra_rules::{Item, Name};

pub(crate) use self::entries::describe_held;
use super::profile::grant;
use crate::context::Context;
use crate::input::DAY;
use crate::{change, input, lookup, output};

/// Added when a rule is shown for approval, because it is easy to overlook.
pub(crate) const COVERS_SUBPATHS: &str = "with all that lies below each path";

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List the requests that are held for you, and those for access that no rule grants yet
    List(Which),
    /// Print held and filed requests as they come, and raise a desktop notification for them
    Watch(Which),
    /// Let one held request go on. For a request for access, this is `propose`
    Approve(Answer),
    /// Refuse a held request, or close a request for access
    Deny(Answer),
    /// Sign the narrowest rule that grants a request for access. If it needs more signatures than yours, it becomes a proposal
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
pub(crate) struct Answer {
    /// The request's id, or the start of it
    id: String,
    #[command(flatten)]
    which: Which,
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

enum Chosen {
    Held(Held),
    Filed(AccessRequest),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        match self {
            Self::List(which) => {
                let (held, filed) = which.fetch(client).await?;
                let mut policies = Policies::current(client);
                let held = held.iter().filter_map(|it| entries::held(client, it));
                let filed = filed.iter().filter_map(|it| entries::filed(client, &mut policies, it));
                context.list(
                    entries::HEADINGS,
                    held.chain(filed),
                    "No sandbox has an open request.",
                );
                Ok(())
            }
            Self::Watch(Which { cvm, since }) => {
                let cvms = crate::lookup::cvm_ids(client, cvm.as_deref()).await?;
                watch::run(context, client, cvms, since).await
            }
            Self::Approve(Answer { id, which }) => match which.choose(client, &id).await? {
                Chosen::Held(held) => answer(context, client, &held, true).await,
                Chosen::Filed(request) => {
                    propose(context, client, &request, None, Duration::from_millis(DAY)).await
                }
            },
            Self::Deny(Answer { id, which }) => match which.choose(client, &id).await? {
                Chosen::Held(held) => answer(context, client, &held, false).await,
                Chosen::Filed(request) => {
                    inbox::deny(client, &request).await?;
                    let text = output::sanitize(&format!("denied: {}", request.target));
                    context.result(json!({"id": request.id, "state": "denied"}), text);
                    Ok(())
                }
            },
            Self::Propose { id, profile, duration, which } => {
                match which.choose(client, &id).await? {
                    Chosen::Held(_) => anyhow::bail!(
                        "that request is held, and needs no rule; answer it with `umbra request approve {id}`"
                    ),
                    Chosen::Filed(request) => {
                        propose(context, client, &request, profile, duration).await
                    }
                }
            }
        }
    }
}

impl Which {
    async fn fetch(&self, client: &Client) -> Result<(Vec<Held>, Vec<AccessRequest>)> {
        let cvms = crate::lookup::cvm_ids(client, self.cvm.as_deref()).await?;
        let (mut held, filed) = tokio::join!(
            inbox::held(client),
            AccessRequests::filed(client, cvms.clone(), self.since)
        );
        held.retain(|it| cvms.as_ref().is_none_or(|cvms| cvms.contains(&it.request.cvm)));
        Ok((held, filed?))
    }

    async fn choose(&self, client: &Client, prefix: &str) -> Result<Chosen> {
        let (held, filed) = self.fetch(client).await?;
        let ids = held.iter().map(|it| it.id).chain(filed.iter().map(|it| it.id));
        let id = lookup::by_prefix("open request", prefix, ids, "request list")?;
        let held = held.into_iter().find(|it| it.id == id).map(Chosen::Held);
        held.or(filed.into_iter().find(|it| it.id == id).map(Chosen::Filed))
            .context("the request is gone")
    }
}

async fn answer(context: &Context, client: &Client, held: &Held, is_approved: bool) -> Result<()> {
    inbox::answer(client, held, is_approved).await?;
    let state = if is_approved { "approved" } else { "denied" };
    let text = output::sanitize(&format!("{state}: {}", describe_held(held)));
    context.result(json!({"id": held.id, "state": state}), text);
    Ok(())
}

async fn propose(
    context: &Context,
    client: &Client,
    request: &AccessRequest,
    profile: Option<Name>,
    duration: Duration,
) -> Result<()> {
    let rule = request.rule(Policies::current(client).get(request.cvm))?;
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

pub(crate) fn describe_allowance(
    client: &Client,
    AllowCvm { cvm, rule, until }: &AllowCvm,
) -> String {
    let name = client.team().cvms.get(cvm).map_or_else(|| cvm.short(), |cvm| client.cvm_name(cvm));
    format!("allow {name} to reach {rule} until {}", output::clock(*until))
}
