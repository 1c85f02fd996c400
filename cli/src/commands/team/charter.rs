//! `team`: choosing among a home's teams, and the charter's own settings.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;
use umbra_client::Client;
use umbra_ledger::act::SetThreshold;
use umbra_ledger::{Hash, Team};
use umbra_rules::Name;

use super::recovery;
use super::setting::Setting;
use crate::commands::monitor::status;
use crate::context::Context;
use crate::output::{Sheet, list};
use crate::{change, summary};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List this home's teams
    List,
    /// Make a team the current one
    Use {
        /// Its name, or the start of its id
        name: String,
    },
    /// Show the charter: the team's admins, threshold, trusted images and settings
    Show,
    /// Set how many admins must sign a change
    Threshold {
        /// From 1 to the number of admins
        #[arg(value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
        threshold: u16,
    },
    /// Change one of the team's settings
    #[command(subcommand)]
    Set(Setting),
    RecoveryKey(recovery::MakeKey),
    Recover(recovery::Recover),
    Choose(recovery::Choose),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::List => {
                let current =
                    Client::named(&context.config, None).ok().map(|client| client.team().id);
                let entries = Client::all(&context.config)?.into_iter().map(|client| {
                    let team = client.team();
                    let me = client.member().ok();
                    let member = me.as_ref().map(|me| &me.name);
                    let role = me.as_ref().and_then(|me| me.role);
                    let is_current = current == Some(team.id);
                    let value = json!({"name": team.name, "id": team.id, "attestation": team.attestation, "member": member, "role": role, "current": is_current});
                    let name = format!("{}{}", team.name, if is_current { " (current)" } else { "" });
                    (value, [name, team.id.short(), team.attestation.to_string(), list(member), list(role)])
                });
                context.list(
                    ["NAME", "ID", "ATTESTATION", "YOU", "ROLE"],
                    entries,
                    "This home has no team. Start with `umbra up`.",
                );
                Ok(())
            }
            Self::Use { name } => {
                let client = Client::named(&context.config, Some(&name))?;
                client.make_current()?;
                let team = client.team();
                context.result(
                    json!({"team": team.name, "team_id": team.id}),
                    format_args!("The current team is {}.", team.name),
                );
                Ok(())
            }
            Self::Show => show(context, &context.connect().await?),
            Self::Threshold { threshold } => {
                let act = |team: &Team| {
                    Ok((team.threshold != usize::from(threshold))
                        .then(|| SetThreshold { threshold }.into()))
                };
                change::submit_with(
                    context,
                    &context.connect().await?,
                    act,
                    format_args!("set the threshold to {threshold}"),
                )
                .await
            }
            Self::Set(setting) => setting.run(context).await,
            Self::RecoveryKey(command) => command.run(context).await,
            Self::Recover(command) => command.run(context).await,
            Self::Choose(command) => command.run(context).await,
        }
    }
}

fn show(context: &Context, client: &Client) -> Result<()> {
    let team = client.team();
    let admins = recovery::admins(&team);
    let images: Vec<&Name> =
        team.images.keys().filter(|image| team.trusted(image).is_some()).collect();
    let mut sheet = Sheet::default();
    let staleness_limit = team.staleness_limit.map(|limit| limit.as_secs());
    sheet.line("Team", &team.name);
    sheet.line("Id", team.id);
    sheet.line("Attestation", status::attestation(&team));
    sheet.line("Threshold", team.threshold);
    sheet.line("Admins", list(&admins));
    let recovery_keys = recovery::holders(&team);
    sheet.line(
        "Recovery keys",
        if recovery_keys.is_empty() { "none".into() } else { list(&recovery_keys) },
    );
    sheet.line("Images", list(&images));
    sheet.line("Sandboxes", summary::recipe(&team.sandbox));
    sheet.line("TCB policy", summary::tcb(&team.tcb));
    sheet.line("PCCS", team.pccs.as_ref().map_or("none", |it| &it.url));
    sheet.line("Staleness", summary::seconds(staleness_limit));
    let default_host =
        team.default_host.and_then(|id| team.hosts.get(&id)).map(|host| host.name.as_str());
    sheet.line("Default host", default_host.unwrap_or("none"));
    sheet.line("Retention", summary::retention(team.retention.period.as_secs()));
    sheet.line("Log budget", summary::log_budget(team.log_budget));
    let sign_on = &team.sign_on;
    let link = umbra_client::team::link(client).map(|link| link.to_string());
    if let Some(issuer) = &sign_on.issuer {
        sheet.line("Issuer", summary::issuer(issuer));
        sheet.line("Client", sign_on.client.as_deref().unwrap_or("none"));
        sheet.line(
            "May log in",
            format_args!("[{}], for {} s", list(&sign_on.allowed), sign_on.lifetime),
        );
        link.iter().for_each(|link| sheet.line("Team link", link));
    }
    if let Some(dispute) = &team.dispute {
        let ledger = client.ledger()?;
        let mut side = |label: &str, records: &BTreeSet<Hash>| {
            for record in records.iter().filter_map(|record| ledger.get(record)) {
                let author = team.signer_name(&record.author());
                let what = summary::of(&ledger, &team, record).text;
                sheet.line(
                    "In dispute",
                    format_args!("{label}: {author} signed \"{what}\" ({})", record.hash().short()),
                );
            }
        };
        side("kept here", &dispute.kept);
        side("void here", &dispute.voided);
    }
    let value = json!({
        "team": team.name,
        "team_id": team.id,
        "attestation": team.attestation,
        "threshold": team.threshold,
        "admins": admins,
        "recovery_keys": recovery_keys,
        "images": images,
        "default_quota": team.default_quota,
        "staleness_limit": staleness_limit,
        "default_host": default_host,
        "retention": team.retention.period.as_secs(),
        "log_budget": team.log_budget,
        "oidc_issuer": sign_on.issuer.as_ref().map(|issuer| &issuer.url),
        "oidc_client_id": sign_on.client,
        "oidc_allow": Vec::from_iter(sign_on.allowed.iter().map(ToString::to_string)),
        "oidc_lifetime": sign_on.lifetime,
        "link": link,
        "tcb": team.tcb,
        "pccs": team.pccs.as_ref().map(|it| &it.url),
        "sandbox": team.sandbox,
        "dispute": team.dispute.as_ref().map(|it| json!({"kept": it.kept, "voided": it.voided})),
    });
    context.result(value, sheet);
    Ok(())
}
