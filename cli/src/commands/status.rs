//! `status`: where things stand.

use anyhow::Result;
use serde_json::{Value, json};
use umbra_ledger::Team;
use umbra_ledger::act::Attestation;

use super::retained::Uncollected;
use super::terminated::Restorable;
use crate::context::{Context, Session};
use crate::output::{self, Sheet, age, clock, counted, list};
use crate::summary;

/// How many queued records are named.
const SHOWN: usize = 10;

pub(super) async fn run(context: &Context) -> Result<()> {
    let session = context.session().await?;
    warnings(&session).into_iter().for_each(output::warn);
    let requests = session.open_requests().await;
    if context.json {
        let mut value = value(&session);
        value["requests"] = requests.into();
        output::json(&value);
        return Ok(());
    }
    let team = session.team();
    let device = &session.device;
    let mut sheet = Sheet::default();
    let mut line = |label: &str, text: String| sheet.line(label, text);
    line("Team", format!("{} ({}), threshold {}", team.name, team.id.short(), team.threshold));
    line("Attestation", attestation(&team).into());
    let me = device.member().ok().and_then(|me| Some(format!("{}, {}", me.name, me.role?)));
    line("You", me.unwrap_or("not a member any more".into()));
    let node = session.link.as_ref().and_then(|link| team.cvms.get(&link.peer().node()?.0));
    line(
        "Ledger",
        match (node, device.last_synced()) {
            (Some(node), _) => format!("synced just now with {}", session.cvm_name(node)),
            (None, Some(time)) => format!("last synced {}", age(time)),
            (None, None) => "never synced".into(),
        },
    );
    let cvms = list(
        team.live_cvms()
            .map(|cvm| session.cvm_name(cvm))
            .collect::<std::collections::BTreeSet<_>>(),
    );
    line("CVMs", if cvms.is_empty() { "none".into() } else { cvms });

    for Uncollected { cvm, until, command, .. } in session.uncollected() {
        line(
            "Uncollected",
            format!("{cvm} is kept until {}; get its work with `{command}`", clock(until)),
        );
    }

    for Restorable { cvm, by, until, command } in session.restorable() {
        let until = clock(until);
        line("Terminated", format!("{cvm}, by {by}; until {until}, `{command}` brings it back"));
    }

    let queued = device.replica().queued();
    if !queued.is_empty() {
        line(
            "Queued",
            format!("{}, for the next node that answers", counted(queued.len(), "record")),
        );
        let ledger = device.replica().ledger()?;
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
    output::say(sheet);
    Ok(())
}

pub(super) fn value(session: &Session<'_>) -> Value {
    let team = session.team();
    let me = session.device.member().ok();
    let uncollected = session.uncollected().into_iter().map(|Uncollected { cvm, folder, until, command }| {
        let folder = folder.as_ref().map(|folder| folder.to_string_lossy());
        json!({"cvm": cvm, "folder": folder, "until": output::timestamp(until), "command": command})
    });
    let restorable = session.restorable().into_iter().map(|Restorable { cvm, by, until, command }| {
        json!({"cvm": cvm, "by": by, "until": output::timestamp(until), "command": command})
    });
    json!({
        "team": team.name,
        "team_id": team.id,
        "attestation": team.attestation,
        "member": me.as_ref().map(|me| &me.name),
        "role": me.as_ref().and_then(|me| me.role),
        "heads": team.heads,
        "queued": session.device.replica().queued().len(),
        "conflicts": conflicts(&team),
        "proposals": team.proposals.len(),
        "disputed": team.dispute.is_some(),
        "frozen": team.is_frozen(),
        "uncollected": Vec::from_iter(uncollected),
        "restorable": Vec::from_iter(restorable),
        "warnings": warnings(session),
    })
}

fn warnings(session: &Session<'_>) -> Vec<String> {
    let replica = session.device.replica();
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
    let team = session.team();
    let withdrawn = team.profiles.values().filter(|it| it.is_withdrawn).map(|profile| {
        format!(
            "profile {0} was deleted on a signature that has lost its authority, so only its restrictions count; `umbra profile delete {0}` finishes that",
            profile.name
        )
    });
    let others = (stranded.into_iter().chain(damaged).chain(withdrawn))
        .chain(session.login_warning())
        .chain(session.recovery_warning())
        .collect();
    [session.collateral_warnings(), session.secret_warnings(), session.connect_warnings(), others]
        .concat()
}

pub(super) fn attestation(team: &Team) -> &'static str {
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
