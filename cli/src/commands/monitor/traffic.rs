//! `traffic-logs`: what sandboxes have asked for.

use anyhow::Result;
use serde_json::{Value, json};
use umbra_client::Client;
use umbra_client::logs::Reader;
use umbra_ledger::audit::Decision;
use umbra_rules::{HostPattern, Scheme};
use umbra_store::{LogFilter, LogItem, Logged};

use super::Window;
use crate::context::Context;
use crate::output;

/// How many of a request's refs or tools a table shows. JSON has them all.
const MAX_ACTIONS_SHOWN: usize = 10;

/// Show sandboxes' requests and what the gateways decided, oldest first
#[derive(Debug, clap::Args)]
pub(crate) struct TrafficLogs {
    /// Only this CVM's
    #[arg(long)]
    cvm: Option<String>,
    /// Only those to this host, or to *.example.com
    #[arg(long)]
    host: Option<HostPattern>,
    /// Only those that were blocked
    #[arg(long)]
    blocked: bool,
    #[command(flatten)]
    window: Window,
}

impl TrafficLogs {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let cvms = crate::lookup::cvm_ids(client, self.cvm.as_deref()).await?;
        let mut reader = Reader::for_traffic(client, cvms.as_ref()).await?;
        let filter = LogFilter::Traffic { cvms, host: self.host, blocked: self.blocked };
        let query = self.window.query(filter);
        let rows = reader.query(&query).await?;
        reader.require_a_source()?;
        let newest = rows[rows.len().saturating_sub(query.limit)..]
            .iter()
            .filter_map(|row| entry(client, row));
        if !self.window.follow {
            context.list(
                ["TIME", "CVM", "DECISION", "STATUS", "REQUEST", "WHY"],
                newest,
                "No request matches.",
            );
            return Ok(());
        }
        context.stream(newest);
        let show = |rows: Vec<Logged>| {
            context.stream(rows.iter().filter_map(|row| entry(client, row)));
            Ok(())
        };
        Err(reader.follow(&query, &rows, show).await.into())
    }
}

pub(super) fn entry(
    client: &Client,
    Logged { chain, what, .. }: &Logged,
) -> Option<(Value, [String; 6])> {
    let (LogItem::Request(row), Some(id)) = (what, chain.subject) else { return None };
    let Decision {
        time,
        method,
        scheme,
        host,
        port,
        path,
        secrets,
        attributes,
        actions,
        verdict,
        ..
    } = &row.decision;
    let team = client.team();
    let cvm = team.cvms.get(&id);
    let (reason, rule) = row
        .blocked()
        .map_or((None, row.decision.rule.as_ref()), |(reason, rule)| (Some(reason), rule));
    let decision = if reason.is_some() { "blocked" } else { "allowed" };
    let outcome = row.outcome.clone().unwrap_or_default();
    let status =
        outcome.status.or(row.decision.refused.filter(|_| *scheme != Scheme::Tcp).map(|_| 403));
    let value = json!({
        "time": output::timestamp(*time),
        "cvm": cvm.map(|cvm| &cvm.name),
        "owner": cvm.map(|cvm| team.name_of(&cvm.owner)),
        "gateway": team.signer_name(&chain.node),
        "method": method,
        "scheme": scheme,
        "host": host,
        "port": port,
        "path": path,
        "decision": decision,
        "reason": reason,
        "rule": rule.map(|rule| &rule.id),
        "status": status,
        "bytes_out": outcome.bytes_out,
        "bytes_in": outcome.bytes_in,
        "profile": rule.and_then(|rule| rule.profile.as_ref()),
        "secrets": secrets,
        "attributes": attributes.iter().map(|(name, value)| (name.to_string(), json!(value))).collect::<Value>(),
        "refs": actions.refs,
        "tools": actions.tools,
        "mutations": actions.mutations,
        "verdict": verdict,
        "patterns": outcome.noted.iter().map(|pattern| &pattern.id).collect::<Vec<_>>(),
    });
    let port =
        if scheme.default_port() == Some(*port) { String::new() } else { format!(":{port}") };
    let why = (reason.map(|reason| reason.to_string()).into_iter())
        .chain(rule.map(|rule| rule.id.to_string()))
        .chain(actions.phrases().take(MAX_ACTIONS_SHOWN))
        .chain(verdict.map(|it| {
            format!(
                "{} by {}",
                if it.approved { "approved" } else { "denied" },
                team.signer_name(&it.device)
            )
        }))
        .chain(secrets.iter().map(|secret| format!("injected {secret}")))
        .chain(outcome.noted.iter().map(|pattern| format!("matched {}", pattern.id)));
    let name = cvm.map_or_else(|| id.short(), |cvm| client.cvm_name(cvm));
    let status = status.map_or("-".into(), |status| status.to_string());
    Some((
        value,
        [
            output::clock(*time),
            name,
            decision.into(),
            status,
            format!("{method} {scheme}://{host}{port}{path}"),
            output::list(why),
        ],
    ))
}
