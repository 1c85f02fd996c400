//! `doctor`: what is wrong, and how to fix it.

use anyhow::Result;
use futures::future::join_all;
use serde::Serialize;
use umbra_client::Client;
use umbra_client::cvm::{self, machines};
use umbra_client::node::{self, Health};
use umbra_client::sandbox::Sandbox;
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{Checkpoints, Cvm, Member, Time, Usage};

use crate::advice::explain;
use crate::commands::attestation::collateral;
use crate::commands::fleet::provider::describe_waste;
use crate::commands::policy::{reseal, secret};
use crate::commands::team::{auth, recovery};
use crate::context::Context;
use crate::{exit, output};

/// How far two clocks may differ before tickets and fresh collateral are wrongly refused.
const SKEW: Time = 60_000;
const WARN_AT_PERCENT: usize = 25;
const OVERDUE_RECORDS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: String,
    state: State,
    detail: String,
}

fn finding(check: &str, state: State, detail: impl ToString) -> Finding {
    Finding { check: check.into(), state, detail: detail.to_string() }
}

pub(crate) async fn run(context: &Context) -> Result<()> {
    let client = context.open().await;
    let mut findings = vec![host(client.as_ref().ok())];
    findings.extend(
        umbra_sandbox::program("ssh", "openssh-client")
            .err()
            .map(|why| finding("ssh", State::Failed, why)),
    );
    findings.extend(client.as_ref().ok().and_then(|client| clock(client).ok()));
    match client {
        Ok(client) => findings.extend(team(&client).await),
        Err(error) => findings.push(finding("team", State::Warning, explain(&*error))),
    }
    findings.extend(cvm::provider_test::leftovers(&context.config).iter().map(|location| {
        let name = location.provider_name();
        let detail = format!(
            "a test has machines at {name}; unless it is still running, run `umbra provider prune`"
        );
        finding("provider", State::Warning, detail)
    }));
    let failed = findings.iter().filter(|finding| finding.state == State::Failed).count();
    let entries = findings.into_iter().map(|finding| {
        let value = serde_json::json!(finding);
        let state = value["state"].as_str().unwrap_or_default().to_owned();
        (value, [finding.check, state, finding.detail])
    });
    context.list(["CHECK", "STATE", "DETAIL"], entries, "");
    match failed {
        0 => Ok(()),
        _ => Err(exit::with(exit::FAILED, format!("{} failed", output::counted(failed, "check")))),
    }
}

/// A laptop whose sandboxes are elsewhere need not be able to run one.
fn host(client: Option<&Client>) -> Finding {
    let is_needed = client.is_none_or(|client| {
        client.team().live_cvms().any(|it| it.role == CvmRole::Dev && cvm::is_local(client, it))
    });
    match umbra_sandbox::check_host() {
        Ok(()) => finding("host", State::Ok, "this machine can run sandboxes"),
        Err(error) => {
            finding("host", if is_needed { State::Failed } else { State::Warning }, error)
        }
    }
}

/// With no node to compare with, a clock can still be seen to be behind what the team has signed.
fn clock(client: &Client) -> Result<Finding> {
    let team = client.team();
    let ledger = client.ledger()?;
    let newest = team.heads.iter().filter_map(|head| Some(ledger.get(head)?.time())).max();
    Ok(match newest.unwrap_or(0).saturating_sub(client.now()) {
        ..=SKEW => finding("clock", State::Ok, "it is not behind the ledger's newest record"),
        ahead => {
            let detail = format!(
                "the newest record is dated {} s from now; set clocks by NTP",
                ahead / 1000
            );
            finding("clock", State::Warning, detail)
        }
    })
}

async fn team(client: &Client) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !client.config().offline {
        client.reconnect().await;
        let team = client.team();
        let me = client.member().ok();
        let matters = |cvm: &&Cvm| {
            cvm.should_run()
                && !cvm.has_expired(client.now())
                && (cvm.role == CvmRole::Gateway || me.as_ref().is_some_and(|me| cvm.admits(me)))
        };
        findings = join_all(team.live_cvms().filter(matters).map(|cvm| node(client, cvm))).await;
    }
    let team = client.team();
    if !team.gateways().any(Cvm::should_run) {
        let detail =
            "none is running, so every sandbox is closed; see `umbra cvm launch --role gateway`";
        findings.push(finding("gateway", State::Warning, detail));
    }
    let state = if team.attestation == Attestation::Tdx { State::Ok } else { State::Warning };
    findings.push(finding("attestation", state, super::status::attestation(&team)));
    match machines::list(client).await {
        Ok(machines) => findings.extend(machines.iter().filter_map(describe_waste).map(|waste| {
            finding("provider", State::Warning, format!("{waste}; run `umbra provider prune`"))
        })),
        Err(error) => findings.push(finding("provider", State::Failed, explain(&error))),
    }
    findings.extend(secret::lapses(client).into_iter().map(|(secret, lapse)| {
        let state = if lapse.needs_attention { State::Warning } else { State::Ok };
        finding("secret", state, format!("{} {}", secret.binding.name, lapse.text))
    }));
    findings.extend(recovery::warning(client).map(|it| finding("recovery", State::Warning, it)));
    findings.extend(
        auth::expiry_warning(client).map(|detail| finding("login", State::Warning, detail)),
    );
    if let Some(known) = team.sign_on.issuer.as_ref().filter(|_| !client.config().offline) {
        findings.push(match auth::issuer::fetch(&known.url).await {
            Ok(present) if present == *known => {
                finding("issuer", State::Ok, "the charter has its keys")
            }
            Ok(_) => finding(
                "issuer",
                State::Warning,
                "its keys have changed, and new logins may wait until enough admins have run `umbra sync`",
            ),
            Err(why) => finding("issuer", State::Warning, format!("{why:#}")),
        });
    }
    findings.extend(ledger(client).unwrap_or_default());
    findings.extend(logs(client).await);
    let warnings = collateral::warnings(client);
    if warnings.is_empty() {
        findings.push(finding(
            "collateral",
            State::Ok,
            "none that a node needs expires within a week",
        ));
    }
    findings.extend(warnings.iter().map(|detail| finding("collateral", State::Warning, detail)));
    findings.extend(
        reseal::warnings(client).iter().map(|detail| finding("secret", State::Warning, detail)),
    );
    findings
}

/// How near the ledger is to each limit, and whether checkpoints are keeping it small.
fn ledger(client: &Client) -> Result<Vec<Finding>> {
    let mut findings =
        Vec::from_iter(client.ledger()?.usage().map(|Usage { what, used, limit, .. }| {
            let percent = 100 * used / limit;
            let state = if percent >= WARN_AT_PERCENT { State::Warning } else { State::Ok };
            finding("ledger", state, format!("{what}: {used} of {limit} ({percent}%)"))
        }));
    let team = client.team();
    let Checkpoints { open, is_due, records_since, .. } = &team.checkpoints;
    if *is_due && *records_since >= OVERDUE_RECORDS {
        let has_signed = |admin: &&Member| open.iter().any(|it| it.approvals.contains(&admin.id));
        let others = team.current_members().filter(|it| it.is_admin() && !has_signed(it));
        let detail = format!(
            "{records_since} records wait for a checkpoint, which admins' devices sign as they sync with a gateway; ask {} to run `umbra sync`",
            output::list(others.map(|admin| &admin.name))
        );
        findings.push(finding("ledger", State::Warning, detail));
    }
    Ok(findings)
}

/// How much of its disk each gateway's audit log has taken, if this member may see that.
async fn logs(client: &Client) -> Vec<Finding> {
    let team = client.team();
    let is_asked = |cvm: &&Cvm| cvm.should_be_reachable(client.now()) && !client.config().offline;
    let gateways = Vec::from_iter(team.gateways().filter(is_asked).cloned());
    let answers = gateways.iter().zip(node::metrics(client, &gateways).await);
    let each = answers.filter_map(|(gateway, metrics)| {
        let metrics = metrics.ok()?;
        let value = |name| Some(metrics.iter().find(|it| it.name == name)?.value);
        let used = value("umbra_log_bytes")?;
        let free = value("umbra_disk_free_bytes")?;
        let detail = format!(
            "{} has {} MiB of it, and room for {} MiB more",
            gateway.name,
            used >> 20,
            free >> 20
        );
        Some(match used >= free {
            true => {
                finding("log", State::Warning, format!("{detail}; see `umbra team set retention`"))
            }
            false => finding("log", State::Ok, detail),
        })
    });
    each.collect()
}

async fn node(client: &Client, cvm: &Cvm) -> Finding {
    let name = client.cvm_name(cvm);
    let way_in = crate::advice::way_into_broken(&name);
    let (state, detail) = match node::health(client, cvm).await {
        Err(error) if error.is_refusal() => (State::Failed, error.to_string()),
        Err(error) => {
            (State::Failed, format!("{error}; try `umbra cvm start {name}`, or check its host"))
        }
        Ok(Health { fault: Some(fault), .. }) if cvm.role == CvmRole::Dev => (State::Failed, format!("{fault}; {way_in}")),
        Ok(Health { fault: Some(fault), .. }) => (State::Failed, fault),
        Ok(Health { ready: true, .. })
            if cvm.role == CvmRole::Dev
                && let Err(why) = Sandbox::new(client, cvm.clone()).check_usable().await =>
        {
            (State::Failed, format!("its sandbox is broken: {why}; {way_in}"))
        }
        Ok(Health { stale: true, .. }) => (State::Warning, "it has not heard from an admin's device within the staleness limit, so it forwards nothing".into()),
Ok(Health { time, .. }) if time.abs_diff(client.now()) > SKEW => {
            let seconds = time.abs_diff(client.now()) / 1000;
            (
                State::Warning,
                format!("its clock and this machine's differ by {seconds} s; set both by NTP"),
            )
        }
        Ok(Health { version: None, .. }) => (
            State::Warning,
            "it runs the first release of umbra; see how to upgrade in the operator's guide".into(),
        ),
        Ok(Health { gateways: 0, .. }) if cvm.role == CvmRole::Dev => {
            (State::Warning, "it reaches no gateway, so its sandbox is closed".into())
        }
        Ok(_) => (State::Ok, "it answers, attests, and has this machine's time".into()),
    };
    finding(&format!("cvm {name}"), state, detail)
}
