//! `audit events`: the ledger's records and the nodes' events, as one list.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};
use umbra_ledger::audit::Event;
use umbra_ledger::{Hash, Time};
use umbra_store::{Logged, Query, Wanted, What};

use crate::context::Session;
use crate::{input, output, summary};

/// Show what members have signed and what nodes have reported, oldest first
///
/// A developer sees only those of the nodes' events that concern them.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  umbra audit events --actor bob --since 7d\n  umbra audit events --action secret.use --follow"
)]
pub(crate) struct Events {
    /// Only this member's or node's
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only this action, such as session.open, or this group, such as profile
    #[arg(long)]
    action: Option<String>,
    /// Only those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Time>,
    /// The newest so many, up to 100000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=100_000))]
    limit: u32,
    /// Go on, and show each event as it comes
    #[arg(long, short)]
    follow: bool,
}

type Shown = (Time, (Value, [String; 5]));

impl Events {
    pub(super) async fn show(self, session: &Session<'_>) -> Result<()> {
        let (context, me) = (session.context, session.device.member().ok().map(|me| me.id));
        let wanted =
            Wanted::Events { actor: self.actor.clone(), action: self.action.clone(), member: None };
        let query = Query {
            wanted,
            since: self.since.unwrap_or(0),
            limit: self.limit as usize,
            ended: false,
            after: None,
        };
        // Every node gets every event, but the member's own have their latest first.
        let mut sources = session.sources(|cvm| Some(cvm.owner) == me).await;
        let (rows, mut seen) = (session.merged(&mut sources, &query).await?, HashSet::new());
        if sources.is_empty() {
            output::warn("no node was asked, so only the ledger's records are shown");
        }
        let mut newest = self.entries(session, &rows, &mut seen)?;
        newest.drain(..newest.len().saturating_sub(query.limit));
        let newest = newest.into_iter().map(|(_, entry)| entry);
        if !self.follow {
            context.list(["TIME", "ACTOR", "ACTION", "STATE", "WHAT"], newest, "No event matches.");
            return Ok(());
        }
        session.need_one(&sources)?;
        newest.for_each(|entry| context.item(entry));
        let show = |rows: Vec<Logged>| {
            self.entries(session, &rows, &mut seen)?
                .into_iter()
                .for_each(|(_, entry)| context.item(entry));
            Ok(())
        };
        session.follow(sources, (query, &rows), show).await
    }

    /// `rows`, and the records that match and have not been `seen`, oldest first.
    fn entries(
        &self,
        session: &Session<'_>,
        rows: &[Logged],
        seen: &mut HashSet<Hash>,
    ) -> Result<Vec<Shown>> {
        let (team, mut entries) = (session.team(), Vec::new());
        if !team.heads.iter().all(|head| seen.contains(head)) {
            let ledger = session.device.replica().ledger()?;
            let fresh = ledger.records().filter(|record| seen.insert(record.hash()));
            for record in fresh.filter(|record| record.time() >= self.since.unwrap_or(0)) {
                let event = summary::event(&ledger, &team, record);
                if event.matches(self.actor.as_deref(), self.action.as_deref()) {
                    let state = super::standing(ledger.standing(&record.hash()));
                    entries.push(entry(
                        &event,
                        &event.detail,
                        state,
                        ("record", json!(record.hash())),
                    ));
                }
            }
        }
        for Logged { chain, what, .. } in rows {
            let What::Event(event) = what else { continue };
            let text = [&event.target, &event.detail].into_iter().filter(|part| !part.is_empty());
            let node = ("node", json!(team.signer_name(&chain.node)));
            entries.push(entry(event, &itertools::join(text, ": "), "reported", node));
        }
        entries.sort_by_key(|(time, _)| *time);
        Ok(entries)
    }
}

fn entry(event: &Event, text: &str, state: &str, (field, source): (&str, Value)) -> Shown {
    let Event { time, actor, action, target, .. } = event;
    let value = json!({
        "time": output::timestamp(*time),
        "actor": actor,
        "action": action,
        "target": target,
        "summary": text,
        "state": state,
        field: source,
    });
    (
        *time,
        (value, [output::clock(*time), actor.clone(), action.clone(), state.into(), text.into()]),
    )
}
