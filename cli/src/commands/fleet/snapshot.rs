//! `cvm snapshot`, `cvm snapshots` and `cvm restore`.

use anyhow::{Context as _, Result};
use indicatif::HumanBytes;
use serde_json::{Value, json};
use umbra_client::cvm::snapshot::{self, Action, Snapshot};
use umbra_rules::Name;

use super::cvm::ending_sessions;
use crate::context::Context;
use crate::{input, output};

#[derive(Debug, clap::Args)]
pub(crate) struct Named {
    /// Your dev CVM
    cvm: String,
    /// The snapshot's name
    name: Name,
}

fn value(Snapshot { name, time, bytes, copied }: &Snapshot) -> Value {
    json!({"name": name, "time": output::timestamp(*time), "bytes": bytes, "copied": copied})
}

pub(super) async fn take(context: &Context, Named { cvm, name }: Named) -> Result<()> {
    let client = &context.connect().await?;
    let all =
        snapshot::apply(client, &snapshot::own_cvm(client, &cvm)?, Action::Take(name.clone()))
            .await?;
    let taken =
        all.iter().find(|it| it.name == name).context("the node does not list the snapshot")?;
    let text = format!(
        "Took snapshot {name} of {cvm}: {} of files, of which {} had to be copied.",
        HumanBytes(taken.bytes),
        HumanBytes(taken.copied)
    );
    context.result(value(taken), text);
    Ok(())
}

pub(super) async fn delete(context: &Context, Named { cvm, name }: Named) -> Result<()> {
    let client = &context.connect().await?;
    snapshot::apply(client, &snapshot::own_cvm(client, &cvm)?, Action::Delete(name.clone()))
        .await?;
    context.result(json!({"deleted": name}), format_args!("Deleted snapshot {name} of {cvm}."));
    Ok(())
}

pub(super) async fn list(context: &Context, cvm: &str) -> Result<()> {
    let client = &context.connect().await?;
    let all = snapshot::apply(client, &snapshot::own_cvm(client, cvm)?, Action::List).await?;
    let entries = all.iter().map(|it| {
        let [bytes, copied] = [it.bytes, it.copied].map(|size| HumanBytes(size).to_string());
        (value(it), [it.name.to_string(), output::clock(it.time), bytes, copied])
    });
    context.list(["NAME", "TIME", "FILES", "COPIED"], entries, "There are no snapshots.");
    Ok(())
}

pub(super) async fn restore(context: &Context, Named { cvm: cvm_name, name }: Named) -> Result<()> {
    let client = &context.connect().await?;
    let cvm = snapshot::own_cvm(client, &cvm_name)?;
    let ending = ending_sessions(client, &cvm).await;
    input::confirm(context.yes || ending.is_empty(), &format!("restart {cvm_name}{ending}"))?;
    let all = snapshot::apply(client, &cvm, Action::Restore(name.clone())).await?;
    let kept = &all.last().context("the node does not list the snapshot")?.name;
    let text = format!(
        "{cvm_name} has the files of snapshot {name}. What they replaced is the snapshot {kept}."
    );
    context.result(json!({"restored": name, "kept": kept}), text);
    Ok(())
}
