//! `audit events`: the ledger's records and the nodes' events, as one list.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};
use umbra_client::Client;
use umbra_client::logs::Reader;
use umbra_ledger::audit::Event;
use umbra_ledger::{Hash, Time};
use umbra_store::{LogFilter, LogItem, Logged};

use crate::commands::monitor::Window;
use crate::context::Context;
use crate::{output, summary};

/// Show what members have signed and what nodes have reported, oldest first
///
/// A developer sees only those of the nodes' events that concern them.
#[derive(Debug, clap::Args)]
pub(crate) struct Events {
    /// Only this member's or node's
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only this action, such as session.open, or this group, such as profile
    #[arg(long)]
    action: Option<String>,
    #[command(flatten)]
    window: Window,
}

type Shown = (Time, (Value, [String; 5]));

impl Events {
    pub(super) async fn show(self, context: &Context, client: &Client) -> Result<()> {
        let me = client.member().ok().map(|me| me.id);
        let filter = LogFilter::Events {
            actor: self.actor.clone(),
            action: self.action.clone(),
            member: None,
        };
        let query = self.window.query(filter);
        // Every event reaches every node in time, but the member's own nodes have their newest ones first.
        let mut reader = Reader::connect(client, |cvm| Some(cvm.owner) == me).await;
        let rows = reader.query(&query).await?;
        let mut seen = HashSet::new();
        if reader.is_empty() {
            output::warn("no node was asked, so only the ledger's records are shown");
        }
        let mut newest = self.entries(client, &rows, &mut seen)?;
        newest.drain(..newest.len().saturating_sub(query.limit));
        let newest = newest.into_iter().map(|(_, entry)| entry);
        if !self.window.follow {
            context.list(["TIME", "ACTOR", "ACTION", "STATE", "WHAT"], newest, "No event matches.");
            return Ok(());
        }
        reader.require_a_source()?;
        context.stream(newest);
        let show = |rows: Vec<Logged>| {
            context.stream(
                self.entries(client, &rows, &mut seen)?.into_iter().map(|(_, entry)| entry),
            );
            Ok(())
        };
        Err(reader.follow(&query, &rows, show).await.into())
    }

    /// `rows`, and the records that match and have not been `seen`, oldest first.
    fn entries(
        &self,
        client: &Client,
        rows: &[Logged],
        seen: &mut HashSet<Hash>,
    ) -> umbra_client::Result<Vec<Shown>> {
        let team = client.team();
        let mut entries = Vec::new();
        if !team.heads.iter().all(|head| seen.contains(head)) {
            let ledger = client.ledger()?;
            let fresh = ledger.records().filter(|record| seen.insert(record.hash()));
            for record in fresh.filter(|record| record.time() >= self.window.since.unwrap_or(0)) {
                let event = summary::event(&ledger, &team, record);
                if event.matches(self.actor.as_deref(), self.action.as_deref()) {
                    let state = super::status_name(ledger.status(&record.hash()));
                    entries.push(entry(
                        &event,
                        &event.detail,
                        state,
                        "record",
                        json!(record.hash()),
                    ));
                }
            }
        }
        for Logged { chain, what, .. } in rows {
            let LogItem::Event(event) = what else { continue };
            let text = [&event.target, &event.detail].into_iter().filter(|part| !part.is_empty());
            let node = json!(team.signer_name(&chain.node));
            entries.push(entry(event, &itertools::join(text, ": "), "reported", "node", node));
        }
        entries.sort_by_key(|(time, _)| *time);
        Ok(entries)
    }
}

fn entry(event: &Event, text: &str, state: &str, field: &str, source: Value) -> Shown {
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
