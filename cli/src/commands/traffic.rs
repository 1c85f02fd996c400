//! `traffic-logs`: what sandboxes have asked for.

use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::future::join_all;
use serde_json::{Value, json};
use umbra_ledger::act::CvmRole;
use umbra_ledger::audit::{Decision, Traffic};
use umbra_ledger::{Cvm, Time};
use umbra_mesh::wire::Request;
use umbra_mesh::{Link, MeshError};
use umbra_rules::{HostPattern, Scheme};
use umbra_store::{Page, Query};

use crate::context::{Context, PROMPTLY, Session};
use crate::{exit, input, output};

const POLL: Duration = Duration::from_millis(200);

/// Show sandboxes' requests and what the gateways decided, oldest first
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  umbra traffic-logs --blocked --since 15m\n  umbra traffic-logs --follow --json"
)]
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
    /// Only those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Time>,
    /// The newest so many, up to 100000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=100_000))]
    limit: u32,
    /// Go on, and show each request as it ends
    #[arg(long, short)]
    follow: bool,
}

impl Session<'_> {
    /// A link to each gateway that answers. Those that do not are named in a warning.
    pub(super) async fn gateways(&self) -> Result<Vec<(Cvm, Link)>> {
        if self.context.offline {
            return Err(exit::with(
                exit::USAGE,
                "the traffic log is on the gateways, which --offline does not ask",
            ));
        }
        let team = self.team();
        for gone in team.cvms.values().filter(|cvm| cvm.role == CvmRole::Gateway && cvm.is_gone()) {
            output::warn(format_args!(
                "the log of the terminated gateway {} is left out",
                gone.name
            ));
        }
        let reach = async |gateway: &Cvm| {
            let linked = self
                .link
                .clone()
                .filter(|link| link.peer().node().is_some_and(|(id, _)| id == gateway.id));
            let link = match linked {
                Some(link) => Ok(link),
                None => {
                    self.device.connect(gateway, PROMPTLY).await.map(|connection| connection.link)
                }
            };
            let warn = |error: &MeshError| {
                output::warn(format_args!("the log of {} is left out: {error}", gateway.name))
            };
            Some((gateway.clone(), link.inspect_err(warn).ok()?))
        };
        let links: Vec<_> =
            join_all(team.gateways().map(reach)).await.into_iter().flatten().collect();
        match links.is_empty() && team.gateways().next().is_some() {
            true => Err(exit::with(
                exit::TIMED_OUT,
                "no gateway answered, and the traffic log is kept there; try `umbra up`",
            )),
            false => Ok(links),
        }
    }
}

impl TrafficLogs {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let session = context.session().await?;
        let cvms = self.cvm.map(|name| match session.cvms_called(&name) {
            named if named.is_empty() => session.cvm(&name).map(|cvm| [cvm.id].into()),
            named => Ok(named.iter().map(|cvm| cvm.id).collect()),
        });
        let (since, limit) = (self.since.unwrap_or(0), self.limit as usize);
        let query = Query {
            cvms: cvms.transpose()?,
            host: self.host,
            blocked: self.blocked,
            since,
            limit,
            ended: self.follow,
            after: None,
        };
        let mut sources: Vec<_> = session
            .gateways()
            .await?
            .into_iter()
            .map(|(gateway, link)| (gateway, link, query.clone()))
            .collect();
        let (mut keep, mut lost) = (limit, std::collections::BTreeSet::new());
        loop {
            let mut rows = Vec::new();
            for (gateway, link, query) in &mut sources {
                let fetched = match fetch(link, query).await {
                    // A follower keeps its place until the gateway is back.
                    Err(error) if query.after.is_some() && !error.is_refusal() => {
                        if lost.insert(gateway.id) {
                            output::warn(format_args!("{} does not answer: {error}", gateway.name));
                        }
                        if let Ok(connection) = session.device.connect(gateway, PROMPTLY).await {
                            *link = connection.link;
                            lost.remove(&gateway.id);
                        }
                        continue;
                    }
                    fetched => fetched
                        .with_context(|| format!("cannot read the log of {}", gateway.name))?,
                };
                rows.extend(fetched.into_iter().map(|row| (gateway.name.to_string(), row)));
            }
            rows.sort_by_key(|(_, row)| row.decision.time);
            rows.drain(..rows.len().saturating_sub(keep));
            if let Some((_, link, _)) = sources
                .first()
                .filter(|_| rows.iter().any(|(_, row)| !session.team().cvms.contains_key(&row.cvm)))
            {
                session.device.sync(link).await?;
            }
            let entries = rows.iter().map(|(gateway, row)| entry(&session, gateway, row));
            if !self.follow {
                context.list(
                    ["TIME", "CVM", "DECISION", "STATUS", "REQUEST", "WHY"],
                    entries,
                    "No request matches.",
                );
                return Ok(());
            }
            entries.for_each(|(value, row)| {
                context.result(value, output::tame(row.join("  ").trim_end()))
            });
            keep = usize::MAX;
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Runs `query`, and moves it on past what it has returned.
async fn fetch(link: &Link, query: &mut Query) -> Result<Vec<Traffic>, MeshError> {
    let (mut page, mut stream): (Page, _) = link.ask(&Request::Traffic(query.clone())).await?;
    let mut rows = Vec::new();
    while !page.rows.is_empty() {
        rows.append(&mut page.rows);
        page = stream.answer().await?;
    }
    query.after = Some(page.cursor);
    Ok(rows)
}

fn entry(session: &Session<'_>, gateway: &str, row: &Traffic) -> (Value, [String; 6]) {
    let Decision { time, method, scheme, host, port, path, secrets, attributes, .. } =
        &row.decision;
    let team = session.team();
    let cvm = team.cvms.get(&row.cvm);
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
        "gateway": gateway,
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
        "patterns": outcome.noted.iter().map(|pattern| &pattern.id).collect::<Vec<_>>(),
    });
    let port =
        if scheme.default_port() == Some(*port) { String::new() } else { format!(":{port}") };
    let why = (reason.map(|reason| reason.to_string()).into_iter())
        .chain(rule.map(|rule| rule.id.to_string()))
        .chain(secrets.iter().map(|secret| format!("injected {secret}")))
        .chain(outcome.noted.iter().map(|pattern| format!("matched {}", pattern.id)));
    let name = cvm.map_or_else(|| row.cvm.short(), |cvm| session.cvm_name(cvm));
    let status = status.map_or("-".into(), |status| status.to_string());
    (
        value,
        [
            output::clock(*time),
            name,
            decision.into(),
            status,
            format!("{method} {scheme}://{host}{port}{path}"),
            output::list(why),
        ],
    )
}
