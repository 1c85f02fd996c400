//! `request`: what sandboxes have asked their owners for.

use std::time::Duration;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_ledger::Time;
use umbra_rules::{Item, Name};

use crate::context::{Context, Session};
use crate::replay::Policies;
use crate::wishes::{self, BELOW, DAY, Wish, Wishes};
use crate::{input, logs, lookup, output};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List the requests that sandboxes have filed, and that no rule grants yet
    List(Which),
    /// Sign the narrowest rule that grants one. If you are not enough, it becomes a proposal
    Propose {
        /// The request's id, or the start of it
        id: String,
        /// Put the rule in this profile, for good [default: only its sandbox gets it, for a time]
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

impl Which {
    async fn find(&self, session: &Session<'_>, policies: &mut Policies) -> Result<Vec<Wish>> {
        let cvms = self.cvm.as_deref().map(|name| session.cvm_ids(name)).transpose()?;
        let mut open =
            Wishes::among(&session.recent(wishes::filed(cvms), self.since).await?).open(policies);
        open.retain(|wish| wish.reason.is_some());
        Ok(open)
    }
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut session = context.session().await?;
        let mut policies = Policies::of(session.team());
        let (Self::List(which) | Self::Propose { which, .. }) = &self;
        let open = which.find(&session, &mut policies).await?;
        let Self::Propose { id, profile, duration, .. } = self else {
            return list(&session, &open, &mut policies);
        };
        let id =
            lookup::by_prefix("open request", &id, open.iter().map(|it| it.id), "request list")?;
        let wish = open.iter().find(|wish| wish.id == id).context("the request is gone")?;
        let rule = wish.rule(policies.get(wish.cvm))?;
        match profile {
            Some(name) => session.grant(&name, vec![Item::Allow(rule)], &[wish]).await,
            None => {
                let (act, what) = session.allowance(wish.cvm, rule, duration)?;
                input::review(context.yes, &format!("{what}, {BELOW}"))?;
                session.change(act, what).await
            }
        }
    }
}

fn list(session: &Session<'_>, open: &[Wish], policies: &mut Policies) -> Result<()> {
    let team = session.team();
    let ledger = session.device.replica().ledger()?;
    let entries = open.iter().filter_map(|wish| {
        let cvm = team.cvms.get(&wish.cvm)?;
        let rule = wish.rule(policies.get(wish.cvm)).ok();
        let proposal = rule.as_ref().and_then(|rule| wish.proposal(&ledger, rule));
        let request = wish.target.to_string();
        let state = proposal.map_or("open", |_| "proposed");
        let value = json!({
            "id": wish.id, "time": output::timestamp(wish.time), "cvm": cvm.name,
            "owner": team.name_of(&cvm.owner), "request": request, "reason": wish.reason,
            "state": state, "rule": rule, "proposal": proposal,
        });
        let age = output::age(wish.time);
        let reason = wish.reason.clone()?;
        Some((value, [wish.id.short(), age, session.cvm_name(cvm), state.into(), request, reason]))
    });
    let headings = ["ID", "FILED", "CVM", "STATE", "REQUEST", "THE SANDBOX'S REASON"];
    session.context.list(headings, entries, "No sandbox has an open request.");
    Ok(())
}

impl Session<'_> {
    /// How many requests of the member's own sandboxes are open, as far as the linked node knows.
    pub(super) async fn open_requests(&self) -> Option<usize> {
        let wanted = wishes::filed(self.cvm_ids_or_own(None).ok());
        let query = logs::newest(wanted, umbra_store::now().saturating_sub(DAY));
        let rows = self.link.as_ref()?.query(&query).await.ok()?.rows;
        let open = Wishes::among(&rows).open(&mut Policies::of(self.team()));
        Some(open.iter().filter(|wish| wish.reason.is_some()).count())
    }
}
