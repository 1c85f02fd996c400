//! `profile suggest`: from what was blocked to the rules that would let it through.

use anyhow::{Context as _, Result, bail};
use itertools::Itertools;
use serde_json::json;
use umbra_client::Client;
use umbra_client::logs;
use umbra_client::policy::{AccessRequest, AccessRequests, Policies, profile, replay};
use umbra_ledger::act::Edit;
use umbra_ledger::{TeamProfile, Time};
use umbra_rules::{HostPattern, Item, Name, Profile, Reason};
use umbra_store::{LogFilter, Logged};

use crate::advice::explain;
use crate::commands::policy::request::COVERS_SUBPATHS;
use crate::context::Context;
use crate::output::{self, counted, sanitize};
use crate::{change, input, lookup};

/// How many of the blocks that get no rule are explained.
const SHOWN: usize = 10;

/// Print the narrowest rules that would let recent blocked requests through
///
/// A sandbox chooses what it asks for, so read the rules before you apply them.
#[derive(Debug, clap::Args)]
pub(crate) struct Suggest {
    /// For this CVM's requests [default: those of all your own]
    #[arg(long)]
    cvm: Option<String>,
    /// Only for those to this host, or to *.example.com
    #[arg(long)]
    host: Option<HostPattern>,
    /// For those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = input::time)]
    since: Time,
    /// Record the rules in this profile
    #[arg(long, value_name = "PROFILE")]
    apply: Option<Name>,
}

impl Suggest {
    pub(super) async fn run(self, context: &Context, client: &Client) -> Result<()> {
        let cvms = Some(match &self.cvm {
            Some(name) => client.cvm_ids(name).await?,
            None => {
                client.recall_all_cvms().await;
                client.own_cvm_ids()?
            }
        });
        let filter = LogFilter::Traffic { cvms, host: self.host, blocked: true };
        let rows = logs::recent(client, filter, self.since).await?;
        let mut policies = Policies::current(client);
        let open = AccessRequests::among(&rows).open(&mut policies);
        let mut left = other_causes(&rows);
        let requests = Vec::from_iter(open.iter().filter(|request| {
            let rule = request.rule(policies.get(request.cvm));
            rule.inspect_err(|why| {
                left.push(format!("{}: {}", request.target.endpoint, explain(why)))
            })
            .is_ok()
        }));
        for cause in left.iter().unique().take(SHOWN) {
            output::warn(format_args!("no rule is suggested for {cause}"));
        }
        let rules = umbra_rules::suggest(requests.iter().map(|request| &request.target));
        let items = Vec::from_iter(rules.into_iter().map(Item::Allow));
        if let Some(name) = &self.apply {
            items.iter().for_each(|item| output::note(sanitize(&format!("+ {item}"))));
            return grant(context, client, name, items, &requests).await;
        }
        let count = items.len();
        let profile = Profile::from_iter(items);
        if count > 0 || context.json {
            let text = toml::to_string(&profile)?.lines().map(sanitize).join("\n");
            context.result(json!(profile), text);
        }
        output::note(match count {
            0 => "No recent request lacks a rule.".into(),
            _ => format!(
                "To record {}, add --apply PROFILE. --host chooses among them.",
                counted(count, "rule")
            ),
        });
        Ok(())
    }
}

/// The blocks that no rule about destinations would lift.
fn other_causes(rows: &[Logged]) -> Vec<String> {
    let causes =
        rows.iter().rev().filter_map(logs::request).filter_map(|(_, traffic)| {
            match traffic.blocked()?.0 {
                Reason::DestinationNotAllowed | Reason::BlockedDestination => None,
                reason => Some(format!("{}: it was refused as {reason}", traffic.decision.host)),
            }
        });
    causes.collect()
}

/// Puts `items` in a profile, and warns of each CVM whose `requests` they would still not grant.
pub(crate) async fn grant(
    context: &Context,
    client: &Client,
    name: &Name,
    items: Vec<Item>,
    requests: &[&AccessRequest],
) -> Result<()> {
    let what = match &items[..] {
        [only] => format!("{only} in profile {name}"),
        all => format!("add {} to profile {name}", counted(all.len(), "rule")),
    };
    let mut team = (*client.team()).clone();
    let edits = Vec::from_iter(items.into_iter().map(Edit::put));
    let profile = lookup::profile(&team, name)
        .with_context(|| format!("make it first, with `umbra profile create {name}`"))?
        .id;
    replay::edit(&mut team, profile, &edits);
    let mut policies = Policies::new(team, client.now());
    let unmet = requests.iter().filter(|it| policies.get(it.cvm).decide(&it.target).is_err());
    let unmet = Vec::from_iter(unmet.map(|it| it.cvm));
    let team = client.team();
    for cvm in team.live_cvms().filter(|cvm| unmet.contains(&cvm.id)) {
        let cvm_name = client.cvm_name(cvm);
        output::warn(match cvm.profiles.contains_key(&profile) {
            true => format!(
                "the allows of {name} do not count in {cvm_name}; see `umbra profile check`"
            ),
            false => {
                format!("{cvm_name} gets them after `umbra cvm attach {cvm_name} --profile {name}`")
            }
        });
    }
    input::review(context.yes || edits.is_empty(), &format!("{what}, {COVERS_SUBPATHS}"))?;
    let additions = |profile: &TeamProfile| {
        // A rule's id derives from the request, so a sandbox could aim to replace an existing block.
        let items = profile.items();
        match edits.iter().find(|it| items.get(&it.key()).is_some_and(|old| Some(old) != it.item()))
        {
            Some(edit) => {
                bail!("that would replace {}; add it with `umbra profile allow --id`", edit.key())
            }
            None => Ok(edits),
        }
    };
    change::report(context, client, profile::edit(client, name, &[], additions).await?, what)
}
