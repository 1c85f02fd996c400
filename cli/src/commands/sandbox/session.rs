//! `ps`, `attach` and `kill`: a sandbox's persistent sessions.

use anyhow::{Result, bail};
use futures::future::join_all;
use serde_json::{Value, json};
use umbra_client::sandbox::{Sandbox, Session};
use umbra_client::task::Task;
use umbra_ledger::Cvm;
use umbra_rules::Name;

use crate::commands::policy::connect::chatgpt;
use crate::context::Context;
use crate::output::{self, age, timestamp};
use crate::terminal::{self, Attach, SESSIONS_SCRIPT, Shown};

/// The sessions script's exit code when there is no session of that name.
const NO_SUCH_SESSION: i32 = 3;

#[derive(Debug, clap::Args)]
pub(crate) struct Which {
    /// The dev CVM, if you have more than one
    #[arg(long)]
    cvm: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Named {
    /// The session, from `umbra ps`
    session: Name,
    #[command(flatten)]
    which: Which,
}

/// Names running sessions in a question.
pub(crate) fn describe(sessions: &[String]) -> String {
    let plural = if sessions.len() == 1 { "" } else { "s" };
    format!("the running session{plural} {}", output::sanitize(&output::some_of(sessions, 20)))
}

/// Without `--cvm`, lists the sessions of the default sandbox and of all the member's own that are running.
pub(crate) async fn ps(context: &Context, Which { cvm }: Which) -> Result<()> {
    let named = Sandbox::find(&context.config, cvm.as_deref()).await;
    let mut others = Vec::new();
    if cvm.is_none() {
        let client = &context.open().await?;
        let own = client.own_cvm_ids()?;
        let is_other = |cvm: &&Cvm| {
            own.contains(&cvm.id) && !named.as_ref().is_ok_and(|it| it.cvm().id == cvm.id)
        };
        let team = client.team();
        let running =
            team.live_cvms().filter(is_other).filter(|cvm| umbra_client::cvm::is_up(client, cvm));
        others.extend(running.map(|cvm| Sandbox::new(client, cvm.clone())));
    }
    let mut entries = Vec::new();
    if named.is_ok() || others.is_empty() {
        entries = entries_of(&named?).await?;
    }
    for (sandbox, listed) in others.iter().zip(join_all(others.iter().map(entries_of)).await) {
        let warn =
            |error: &_| output::warn(format_args!("{} is left out: {error}", sandbox.cvm().name));
        entries.extend(listed.inspect_err(warn).unwrap_or_default());
    }
    context.list(["NAME", "CVM", "STATE", "STARTED", "COMMAND"], entries, "There are no sessions.");
    Ok(())
}

async fn entries_of(sandbox: &Sandbox) -> Result<Vec<(Value, [String; 5])>> {
    let client = sandbox.client();
    let cvm = client.cvm_name(&sandbox.cvm());
    let entries = sandbox.sessions().await?.into_iter().map(|Session { name, state, started, command }| {
        let value = json!({"name": name, "cvm": cvm, "state": state, "started": timestamp(started), "command": command});
        (value, [name, cvm.clone(), state, age(started, client.now()), command])
    });
    Ok(entries.collect())
}

/// The sandbox that `which` names. Without a name, a task's session is in that task's sandbox.
async fn sandbox_of(context: &Context, session: &Name, which: Which) -> Result<Sandbox> {
    let client = &context.open().await?;
    let task =
        Task::all(client).into_iter().find(|task| task.session().is_ok_and(|it| it == *session));
    let cvm = which.cvm.or(task.and_then(|task| Some(task.cvm(client).ok()?.id.short())));
    Ok(Sandbox::find(&context.config, cvm.as_deref()).await?)
}

pub(crate) async fn attach(context: &Context, Named { session, which }: Named) -> Result<()> {
    let sandbox = sandbox_of(context, &session, which).await?;
    chatgpt::with_renewal(
        &sandbox.client().clone(),
        terminal::attach(sandbox, Attach::Existing(session)),
    )
    .await
}

pub(crate) async fn kill(context: &Context, Named { session, which }: Named) -> Result<()> {
    let sandbox = sandbox_of(context, &session, which).await?;
    let ssh = sandbox.ssh(&["-Tn"], &[SESSIONS_SCRIPT, "kill", session.as_str()])?;
    match terminal::run(sandbox.client(), ssh, Shown::Errors).await?.code() {
        Some(0) => {
            context.result(json!({"killed": session}), format_args!("Ended session {session}."))
        }
        Some(NO_SUCH_SESSION) => {
            bail!("there is no session called {session}; `umbra ps` shows them all")
        }
        _ => bail!("cannot end session {session}"),
    }
    Ok(())
}
