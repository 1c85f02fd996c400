//! `audit events`: the ledger's records and the nodes' events, as one list.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use umbra_client::Client;
use umbra_client::history::{Selection, Signed};
use umbra_client::logs::Reader;
use umbra_ledger::audit::Event;
use umbra_ledger::{Hash, Record, Time};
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
        // Every event reaches the gateways in time, but the member's own nodes have their newest ones first.
        let mut reader = Reader::connect(client, |cvm| Some(cvm.owner) == me).await;
        let rows = reader.query(&query).await?;
        let mut seen = HashSet::new();
        if reader.is_empty() {
            output::warn("no node was asked, so only the ledger's records are shown");
        }
        let selection = Selection {
            action: self.action.clone(),
            since: query.since,
            limit: Some(query.limit),
            ..Selection::default()
        };
        if self.actor.is_some() {
            // The actor may be a node that has ended.
            client.recall_all_cvms().await;
        }
        let records = client.records(selection, |record| self.selects(client, record)).await?;
        let mut newest = self.entries(client, &rows, &records, &mut seen)?;
        newest.drain(..newest.len().saturating_sub(query.limit));
        let newest = newest.into_iter().map(|(_, entry)| entry);
        if !self.window.follow {
            context.list(["TIME", "ACTOR", "ACTION", "STATE", "WHAT"], newest, "No event matches.");
            return Ok(());
        }
        reader.require_a_source()?;
        context.stream(newest);
        let show = |rows: Vec<Logged>| {
            let ledger = client.ledger()?;
            let fresh = ledger
                .records()
                .filter(|it| !seen.contains(&it.hash()) && self.selects(client, it));
            let signed =
                |it: &Arc<Record>| Signed { record: it.clone(), status: ledger.status(&it.hash()) };
            let records = Vec::from_iter(fresh.map(signed));
            drop(ledger);
            let entries = self.entries(client, &rows, &records, &mut seen)?;
            context.stream(entries.into_iter().map(|(_, entry)| entry));
            Ok(())
        };
        Err(reader.follow(&query, &rows, show).await.into())
    }

    fn selects(&self, client: &Client, record: &Record) -> bool {
        let event = || {
            Event::by(&client.team(), &record.author(), record.kind(), String::new(), String::new())
        };
        record.time() >= self.window.since.unwrap_or(0)
            && event().matches(self.actor.as_deref(), self.action.as_deref())
    }

    /// `rows`, and those of `records` that have not been `seen`, oldest first.
    fn entries(
        &self,
        client: &Client,
        rows: &[Logged],
        records: &[Signed],
        seen: &mut HashSet<Hash>,
    ) -> umbra_client::Result<Vec<Shown>> {
        let team = client.team();
        let ledger = client.ledger()?;
        let mut entries = Vec::new();
        for Signed { record, status } in records.iter().filter(|it| seen.insert(it.record.hash())) {
            let event = summary::event(&ledger, &team, record);
            let state = super::status_name(*status);
            entries.push(entry(&event, &event.detail, state, "record", json!(record.hash())));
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
