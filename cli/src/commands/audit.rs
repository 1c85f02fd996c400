//! `audit`: what the team has signed, and whether its logs are whole.

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_ledger::audit::{Segment, Verifier};
use umbra_ledger::{Standing, Time};
use umbra_mesh::wire::Request;

use crate::context::{Context, Session};
use crate::{input, output, summary};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Show the ledger's records as events, oldest first
    Events(Events),
    /// Check every signature and link in the gateways' traffic logs
    Verify,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Events {
    /// Only this member's or node's
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only this action, such as profile.edit, or this group, such as profile
    #[arg(long)]
    action: Option<String>,
    /// Only those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Time>,
    /// The newest so many
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let session = context.session().await?;
        match self {
            Self::Events(events) => events.show(&session),
            Self::Verify => verify(&session).await,
        }
    }
}

impl Events {
    fn show(self, session: &Session<'_>) -> Result<()> {
        let (team, ledger) = (session.team(), session.device.replica().ledger()?);
        let is = |wanted: &Option<String>, names: &[&str]| {
            wanted.as_ref().is_none_or(|wanted| {
                names.iter().any(|name| name.eq_ignore_ascii_case(wanted.trim()))
            })
        };
        let mut records: Vec<_> =
            ledger.records().filter(|record| record.time() >= self.since.unwrap_or(0)).collect();
        records.retain(|record| {
            let group = record.kind().split('.').next().unwrap_or_default();
            is(&self.action, &[record.kind(), group])
                && is(&self.actor, &[&team.signer_name(&record.author())])
        });
        records.sort_by_key(|record| record.time());
        let entries = records[records.len().saturating_sub(self.limit)..].iter().map(|record| {
            let (actor, summary) =
                (team.signer_name(&record.author()), summary::of(&ledger, &team, record));
            let state = standing(ledger.standing(&record.hash()));
            let value = json!({
                "time": output::timestamp(record.time()),
                "actor": actor,
                "action": record.kind(),
                "target": summary.target,
                "summary": summary.text,
                "state": state,
                "record": record.hash(),
            });
            (value, [output::clock(record.time()), actor, state.into(), summary.text])
        });
        session.context.list(["TIME", "ACTOR", "STATE", "WHAT"], entries, "No event matches.");
        Ok(())
    }
}

pub(super) fn standing(standing: Standing) -> &'static str {
    match standing {
        Standing::Passed => "applied",
        Standing::Proposed => "proposed",
        Standing::Void => "void",
    }
}

async fn verify(session: &Session<'_>) -> Result<()> {
    let (mut chains, mut entries) = (0, 0);
    for (gateway, link) in session.gateways().await? {
        let mut verifier = Verifier::new(session.team().id, *link.peer().key());
        let (mut page, mut stream): (Vec<Segment>, _) = link.ask(&Request::Segments).await?;
        while !page.is_empty() {
            let checked = page.iter().try_for_each(|segment| verifier.check(segment));
            checked.with_context(|| format!("the log of {} is broken", gateway.name))?;
            page = stream.answer().await?;
        }
        chains += verifier.totals().0;
        entries += verifier.totals().1;
    }
    let text = format!(
        "Every signature and link holds: {entries} entries in {}.",
        output::counted(chains, "chain")
    );
    session.context.result(json!({"chains": chains, "entries": entries}), text);
    Ok(())
}
