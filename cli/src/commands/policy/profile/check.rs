//! `profile check`: deciding a request locally, as a gateway would.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use serde_json::json;
use umbra_gateway::{DryRun, Hold, SecretOwner};
use umbra_rules::{Layer, Method, Name, Policy, Reason, Refusal, Target};

use crate::context::Context;
use crate::{exit, input, lookup, output};

const MAX_BODY: usize = 256 << 20;

/// Decide a request with the gateway's own code and no network. Exits 0 if allowed or held, 1 if blocked
#[derive(Debug, clap::Args)]
pub(crate) struct Check {
    /// By the policy of this CVM [default: your only one]
    #[arg(long, conflicts_with_all = ["profiles", "policy_files"])]
    cvm: Option<String>,
    /// By these profiles, and the required ones
    #[arg(long = "profile", value_name = "PROFILE", conflicts_with = "policy_files")]
    profiles: Vec<Name>,
    /// By these files. No team is needed
    #[arg(long = "policy-file", value_name = "FILE")]
    policy_files: Vec<PathBuf>,
    /// The request's method
    method: Method,
    /// Its URL. tcp://HOST:PORT is a tunnel
    url: String,
    /// Its body. Without a Content-Type it is taken for JSON if it opens with { or [, else for a form
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// One of its headers
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parsed = text
        .split_once(':')
        .and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
    parsed.ok_or("write it as 'Name: value'")
}

impl Check {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (target, resource) = Target::from_url(self.method.clone(), &self.url)
            .map_err(|why| exit::with(exit::USAGE, why.0))?;
        let body = self.body.as_deref().map(|path| input::file(path, MAX_BODY)).transpose()?;
        let mut headers: HeaderMap = self.headers.iter().cloned().collect();
        if let Some(body) = &body {
            let kind = if body.trim_ascii_start().starts_with(b"{")
                || body.trim_ascii_start().starts_with(b"[")
            {
                "application/json"
            } else {
                "application/x-www-form-urlencoded"
            };
            headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static(kind));
        }
        let (policy, owner) = self.policy(context).await?;
        let verdict = match target {
            Ok(target) => {
                let owner = owner.as_ref().map(|(team, member)| SecretOwner { team, member });
                let body = body.map(|it| it.to_vec()).unwrap_or_default();
                umbra_gateway::dry_run(&policy, owner, &target, &resource, headers, body.into())
                    .await
            }
            Err(why) => Err(Refusal::new(Reason::AmbiguousRequest, why.0)),
        };
        let (decision, reason, rule, text) = match &verdict {
            Ok(DryRun { hold: Some(Hold::Rule(rule)), .. }) => {
                ("held", None, Some(rule), format!("held for the sandbox's owner by rule {rule}"))
            }
            Ok(DryRun { hold: Some(Hold::Token), permit, .. }) => {
                let text = "held for the sandbox's owner, as every push with their GitHub token is";
                ("held", None, Some(permit.rule()), text.into())
            }
            Ok(DryRun { permit, .. }) => {
                ("allowed", None, Some(permit.rule()), format!("allowed by rule {}", permit.rule()))
            }
            Err(it) => (
                "blocked",
                Some(it.reason),
                it.rule.as_ref(),
                format!("blocked ({}): {it}", it.reason),
            ),
        };
        let id = rule.map(|rule| &rule.id);
        let profile = rule.and_then(|rule| rule.profile.as_ref());
        let secrets = verdict.as_ref().ok().and_then(|it| it.secrets.as_ref());
        let dropped = verdict.as_ref().ok().map(|it| &it.dropped);
        let mut lines = vec![output::sanitize(&text)];
        if let Some(secrets) = secrets.filter(|it| !it.is_empty()) {
            lines.push(format!("It gets the secret {}.", output::list(secrets)));
        }
        if let Some(dropped) = dropped.filter(|it| !it.is_empty()) {
            let names = output::sanitize(&output::list(dropped));
            lines.push(format!("It loses its own {names}, unless the origin issued that."));
        }
        let actions = verdict.as_ref().map(|it| it.actions.clone()).unwrap_or_default();
        if !actions.is_empty() {
            lines.push(output::sanitize(&format!("It has: {actions}.")));
        }
        let needs_lookup = verdict.as_ref().is_ok_and(|it| it.needs_lookup);
        if needs_lookup {
            lines.push(
                "The gateway first asks GitHub whether its ids are within the token's scope."
                    .into(),
            );
        }
        let value = json!({
            "decision": decision,
            "reason": reason,
            "rule": id,
            "profile": profile,
            "secrets": secrets,
            "dropped_credentials": dropped,
            "refs": actions.refs,
            "tools": actions.tools,
            "mutations": actions.mutations,
            "needs_lookup": needs_lookup,
        });
        context.result(value, lines.join("\n"));
        verdict.map(drop).map_err(|_| exit::with(exit::FAILED, ""))
    }

    /// The policy, and for a CVM's the team and the member whose secrets it would use.
    async fn policy(
        &self,
        context: &Context,
    ) -> Result<(Policy, Option<(std::sync::Arc<umbra_ledger::Team>, umbra_ledger::MemberId)>)>
    {
        if !self.policy_files.is_empty() {
            let files = self
                .policy_files
                .iter()
                .map(|path| super::read(path))
                .collect::<Result<Vec<_>>>()?;
            let mut taken = BTreeSet::new();
            let layers =
                self.policy_files.iter().zip(&files).enumerate().map(|(number, (path, file))| {
                    let stem = path
                        .file_stem()
                        .and_then(|stem| stem.to_str()?.parse::<Name>().ok())
                        .filter(|it| taken.insert(it.clone()));
                    Ok(Layer::new(
                        stem.map_or_else(|| format!("file-{}", number + 1).parse(), Ok)?,
                        &file.items,
                    ))
                });
            return Ok((Policy::compose(&layers.collect::<Result<Vec<_>>>()?), None));
        }
        let client = &context.open().await?;
        let team = client.team();
        if self.profiles.is_empty() {
            let cvm = client
                .dev_cvm(self.cvm.as_deref())
                .context("give --cvm, --profile or --policy-file")?;
            return Ok((team.compose(&cvm, client.now()), Some((team, cvm.owner))));
        }
        let ids = self
            .profiles
            .iter()
            .map(|name| Ok(lookup::profile(&team, name)?.id))
            .collect::<Result<BTreeSet<_>>>()?;
        let policy =
            Policy::compose(&team.layers(|profile| ids.contains(&profile.id).then_some(true)));
        Ok((policy.owned_by(client.member()?.name), None))
    }
}
