//! `audit verify`: checking the nodes' copies of the log.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::json;
use umbra_client::Client;
use umbra_client::logs::Reader;
use umbra_client::logs::verify::{self, Fault, Findings};
use umbra_ledger::Team;
use umbra_ledger::act::Role;
use umbra_ledger::audit::{Chain, Event};

use crate::context::Context;
use crate::output::{self, clock, counted, list};

/// How many faults an error names, and how many unfinished nodes get a warning.
const SHOWN: usize = 20;

pub(super) async fn run(context: &Context, client: &Client) -> Result<()> {
    let reader = verify::connect(client).await?;
    let Report { chains, entries, restored, damaged, unfinished, faults } =
        compare(client, &reader).await?;
    let value = json!({
        "chains": chains,
        "entries": entries,
        "replicas": reader.reachable(),
        "unreachable": reader.unreachable(),
        "restored": restored,
        "damaged": damaged,
        "unfinished": unfinished,
        "faults": faults,
    });
    if faults.is_empty() || context.json {
        let chains = counted(chains, "chain");
        let nodes = list(reader.reachable());
        context.result(
            value,
            format_args!(
                "Every signature and link holds: {entries} entries in {chains}, on {nodes}."
            ),
        );
    }
    fail_on(&faults)
}

/// The findings of a comparison, as messages.
pub(super) struct Report {
    chains: usize,
    entries: u64,
    restored: BTreeSet<String>,
    damaged: BTreeSet<String>,
    unfinished: Vec<String>,
    pub(super) faults: Vec<String>,
}

/// Compares the copies, and prints the findings that are only warnings.
pub(super) async fn compare(client: &Client, reader: &Reader) -> Result<Report> {
    let findings = verify::compare(reader).await?;
    let report = Report::new(&client.team(), findings);
    report.damaged.iter().chain(&report.restored).for_each(output::warn);
    let hidden = report.unfinished.len().saturating_sub(SHOWN);
    report.unfinished[hidden..].iter().for_each(output::warn);
    if hidden > 0 {
        output::warn(format_args!("so have {hidden} more; `--json` lists them all"));
    }
    if reader.reachable().len() == 1 {
        output::warn("with one copy, entries that were cut from a chain's end cannot be found");
    }
    if client.member()?.role == Some(Role::Developer) {
        output::note("Of the nodes' chains, a developer gets only the traffic of their own CVMs.");
    }
    Ok(report)
}

impl Report {
    fn new(team: &Team, findings: Findings) -> Self {
        let restored =
            findings.restorations.iter().map(|Event { time, actor, target, detail, .. }| {
                format!(
                    "at {}, {actor} got chain {target} back from a peer: {detail}",
                    clock(*time)
                )
            });
        let damaged = findings.damage.iter().map(|(chain, Event { time, detail, .. })| {
            let node = team.signer_name(&chain.node);
            format!(
                "at {}, {node} may have lost what no other node had yet: {detail}",
                clock(*time)
            )
        });
        let silent = findings.silent.iter().map(|cvm| {
            format!(
                "{} did not end in good order: none of its events are here",
                team.full_name(cvm)
            )
        });
        let cut_off = findings.cut_off.iter().map(|(chain, time)| {
            let chain = describe(team, chain);
            format!(
                "{chain} did not end in good order: events after {} may be missing",
                clock(*time)
            )
        });
        let faults = findings.faults.iter().map(|Fault { replica, chain, cause }| {
            format!("on {replica}, {} {cause}", describe(team, chain))
        });
        Self {
            chains: findings.lengths.len(),
            entries: findings.lengths.values().sum(),
            restored: restored.collect(),
            damaged: damaged.collect(),
            unfinished: silent.chain(cut_off).collect(),
            faults: faults.collect(),
        }
    }
}

pub(super) fn fail_on(faults: &[String]) -> Result<()> {
    let more = (faults.len() > SHOWN).then(|| format!("and {} more", faults.len() - SHOWN));
    let lines = itertools::join(faults.iter().take(SHOWN).chain(&more), "\n");
    ensure!(faults.is_empty(), "the log is broken:\n{lines}");
    Ok(())
}

pub(super) fn describe(team: &Team, chain: &Chain) -> String {
    let cvm = chain
        .subject
        .map(|id| team.cvms.get(&id).map_or_else(|| id.short(), |cvm| team.full_name(cvm)));
    let subject = cvm.map_or("events".into(), |cvm| format!("traffic of {cvm}"));
    format!("chain {} ({subject} at {})", chain.id().short(), team.signer_name(&chain.node))
}
