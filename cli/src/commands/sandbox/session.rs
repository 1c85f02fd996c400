//! `ps`, `attach` and `kill`: a sandbox's persistent sessions.

use anyhow::{Result, bail};
use serde_json::json;
use umbra_client::sandbox::{Sandbox, Session};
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

pub(crate) async fn ps(context: &Context, Which { cvm }: Which) -> Result<()> {
    let sandbox = Sandbox::find(&context.config, cvm.as_deref()).await?;
    let client = sandbox.client();
    let cvm = client.cvm_name(&sandbox.cvm());
    let entries = sandbox.sessions().await?.into_iter().map(|Session { name, state, started, command }| {
        let value = json!({"name": name, "cvm": cvm, "state": state, "started": timestamp(started), "command": command});
        (value, [name, state, age(started, client.now()), command])
    });
    context.list(["NAME", "STATE", "STARTED", "COMMAND"], entries, "There are no sessions.");
    Ok(())
}

pub(crate) async fn attach(context: &Context, Named { session, which }: Named) -> Result<()> {
    let sandbox = Sandbox::find(&context.config, which.cvm.as_deref()).await?;
    chatgpt::with_renewal(
        &sandbox.client().clone(),
        terminal::attach(sandbox, Attach::Existing(session)),
    )
    .await
}

pub(crate) async fn kill(context: &Context, Named { session, which }: Named) -> Result<()> {
    let sandbox = Sandbox::find(&context.config, which.cvm.as_deref()).await?;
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
