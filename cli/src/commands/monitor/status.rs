//! `status`: the team, this member's role, and what needs attention.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use umbra_client::Client;
use umbra_client::cvm::{self, Crash, Location, Restorable, retained};
use umbra_client::policy::{AccessRequests, inbox};
use umbra_ledger::act::{Attestation, Power};
use umbra_ledger::{Cvm, Team};

use crate::commands::attestation::collateral;
use crate::commands::policy::connect::outdated;
use crate::commands::policy::reseal;
use crate::commands::sandbox::run::WORK;
use crate::commands::team::{auth, proposal, recovery};
use crate::context::Context;
use crate::input::DAY;
use crate::output::{self, Sheet, age, clock, counted, list};
use crate::summary;

/// How many queued records are named.
const SHOWN: usize = 10;

pub(crate) async fn run(context: &Context) -> Result<()> {
    let client = &context.connect().await?;
    warnings(client).into_iter().for_each(output::warn);
    let filed = AccessRequests::count_own(client, client.now().saturating_sub(DAY)).await;
    let held = if filed.is_some() { inbox::held(client).await.len() } else { 0 };
    let requests = filed.map(|filed| filed + held);
    if context.json {
        let mut value = value(client);
        value["requests"] = requests.into();
        output::json(&value);
        return Ok(());
    }
    let team = client.team();
    let mut sheet = Sheet::default();
    let mut line = |label: &str, text: String| sheet.line(label, text);
    line("Team", format!("{} ({}), threshold {}", team.name, team.id.short(), team.threshold));
    line("Attestation", attestation(&team).into());
    let me = client.member().ok().and_then(|me| Some(format!("{}, {}", me.name, me.role?)));
    line("You", me.unwrap_or("not a member any more".into()));
    line(
        "Ledger",
        match (client.connected_cvm(), client.last_synced()) {
            (Some(node), _) => format!("synced just now with {}", client.cvm_name(&node)),
            (None, Some(time)) => format!("last synced {}", age(time, client.now())),
            (None, None) => "never synced".into(),
        },
    );
    let describe = |cvm: &Cvm| match cvm.power {
        Power::Stopped => format!("{} (stopped)", client.cvm_name(cvm)),
        _ => client.cvm_name(cvm),
    };
    let cvms = list(BTreeSet::from_iter(team.live_cvms().map(describe)));
    line("CVMs", if cvms.is_empty() { "none".into() } else { cvms });

    for Crash { cvm, is_back, is_supervised, log } in cvm::crashes(client) {
        let state = match (is_back, is_supervised) {
            (true, _) => "and has come back",
            (false, true) => "and is being started again",
            (false, false) => "or this machine has restarted; `umbra up` starts it",
        };
        line("Crashed", format!("{} has crashed, {state}. Its log is {}", cvm.name, log.display()));
    }
    for cvm in retained::uncollected(client) {
        let until = clock(cvm.deletion_time().unwrap_or(0));
        let command = collect_command(client, &cvm);
        let is_elsewhere =
            retained::sent_folder(client, &cvm).is_none() && is_on_a_device(client, &cvm);
        let place = if is_elsewhere { ", in the home that ran it, which has its disk" } else { "" };
        line(
            "Uncollected",
            format!("{} is kept until {until}; get its work with `{command}`{place}", cvm.name),
        );
    }
    for Restorable { cvm, unique_name, by, until } in cvm::restorable(client) {
        let remedy =
            format!("until {}, `umbra cvm start {unique_name}` brings it back", clock(until));
        line("Terminated", format!("{}, by {by}; {remedy}", cvm.name));
    }

    let queued = client.replica().queued();
    if !queued.is_empty() {
        line(
            "Queued",
            format!("{}, for the next node that answers", counted(queued.len(), "record")),
        );
        let ledger = client.ledger()?;
        let records =
            ledger.records().rev().filter(|record| queued.contains(&record.hash())).take(SHOWN);
        records
            .collect::<Vec<_>>()
            .iter()
            .rev()
            .for_each(|it| line("", format!("- {}", summary::of(&ledger, &team, it).text)));
    }
    let waiting = team.devices.iter().filter(|device| device.waiting).count();
    for (label, count, noun, lister) in [
        ("Proposals", team.proposals.len(), "open proposal", "proposal list"),
        ("Requests", requests.unwrap_or(0), "request", "request list"),
        ("Conflicts", conflicts(&team), "conflict", "profile conflicts"),
        ("Waiting", waiting, "device", "device list"),
    ] {
        if count > 0 {
            line(label, format!("{}; see `umbra {lister}`", counted(count, noun)));
        }
    }
    for (holds, text) in [
        (
            team.dispute.is_some(),
            "Admins' records void each other; see `umbra team show`. `umbra team recover` settles it, and `umbra team choose` changes sides.",
        ),
        (
            team.is_frozen(),
            "There are fewer admins than the threshold. Nothing can be widened until `umbra team recover`.",
        ),
        (
            team.needs_upgrade,
            "The team has signed a record that this umbra cannot read. Upgrade it.",
        ),
    ] {
        if holds {
            line("Attention", text.into());
        }
    }
    if let Some(checkpoint) = team.checkpoints.void {
        let remedy =
            format!("If its signers were honest, an admin runs `umbra team choose {checkpoint}`.");
        line(
            "Attention",
            format!("The ledger's checkpoint is void, so gateways forward nothing. {remedy}"),
        );
    }
    output::say(sheet);
    Ok(())
}

pub(crate) fn value(client: &Client) -> Value {
    let team = client.team();
    let me = client.member().ok();
    let uncollected = retained::uncollected(client).into_iter().map(|cvm| {
        json!({
            "cvm": cvm.name,
            "folder": retained::sent_folder(client, &cvm).map(|it| it.to_string_lossy().into_owned()),
            "until": output::timestamp(cvm.deletion_time().unwrap_or(0)),
            "command": collect_command(client, &cvm),
        })
    });
    let restorable = cvm::restorable(client).into_iter().map(|it| {
        let command = format!("umbra cvm start {}", it.unique_name);
        json!({"cvm": it.cvm.name, "by": it.by, "until": output::timestamp(it.until), "command": command})
    });
    json!({
        "team": team.name,
        "team_id": team.id,
        "attestation": team.attestation,
        "member": me.as_ref().map(|me| &me.name),
        "role": me.as_ref().and_then(|me| me.role),
        "heads": team.heads,
        "crashed": Vec::from_iter(cvm::crashes(client).iter().map(|it| json!({"cvm": it.cvm.name, "running": it.is_back}))),
        "queued": client.replica().queued().len(),
        "conflicts": conflicts(&team),
        "proposals": team.proposals.len(),
        "disputed": team.dispute.is_some(),
        "frozen": team.is_frozen(),
        "uncollected": Vec::from_iter(uncollected),
        "restorable": Vec::from_iter(restorable),
        "warnings": warnings(client),
    })
}

/// Only the device that sent the folder can collect the work. Any other can still copy the files,
/// unless the CVM is local.
fn collect_command(client: &Client, cvm: &Cvm) -> String {
    match retained::sent_folder(client, cvm).is_some() || is_on_a_device(client, cvm) {
        true => format!("umbra cvm collect {}", cvm.name),
        false => format!("umbra cp {}:{WORK} DIR", cvm.name),
    }
}

fn is_on_a_device(client: &Client, cvm: &Cvm) -> bool {
    Location::of(&client.team(), cvm) == Location::Local
}

fn warnings(client: &Client) -> Vec<String> {
    let replica = client.replica();
    let stranded = replica.deliverable().map_or(0, |it| replica.queued().len() - it.len());
    let stranded = (stranded > 0).then(|| {
        format!(
            "{} cannot be sent until the records before them, which damage has lost here, come back from a node or by `umbra sync --import`",
            counted(stranded, "queued change")
        )
    });
    let damaged = replica.damaged_outbox().map(|path| {
        format!(
            "a file of unsent changes was damaged, so some may be lost. Look for your last changes in `umbra audit events`, sign again what is missing, and delete {} and its like",
            path.display()
        )
    });
    let team = client.team();
    let withdrawn = team.profiles.values().filter(|it| it.is_withdrawn).map(|profile| {
        format!(
            "profile {0} was deleted on a signature that has lost its authority, so only its restrictions count; `umbra profile delete {0}` finishes that",
            profile.name
        )
    });
    let paused = cvm::paused(client).into_iter().map(|(cvm, pid)| {
        format!("the node of {} is paused; `kill -CONT {pid}` resumes it", cvm.name)
    });
    let others = (stranded.into_iter().chain(damaged).chain(withdrawn).chain(paused))
        .chain(proposal::late_warning(client))
        .chain(auth::expiry_warning(client))
        .chain(recovery::warning(client))
        .collect();
    [collateral::warnings(client), reseal::warnings(client), outdated::warnings(client), others]
        .concat()
}

pub(crate) fn attestation(team: &Team) -> &'static str {
    match team.attestation {
        Attestation::Tdx => "tdx: only nodes with a quote from Intel TDX hardware are admitted.",
        Attestation::Emulated => {
            "emulated: there is no hardware proof. Whoever controls a node's machine can read all \
             that the node holds, secrets included."
        }
    }
}

fn conflicts(team: &Team) -> usize {
    team.profiles.values().map(|profile| profile.conflicts().count()).sum()
}
