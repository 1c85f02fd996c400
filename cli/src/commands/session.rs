//! `ps`, `attach` and `kill`: the sessions that last in a sandbox.

use std::io::Read;
use std::process::Stdio;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use umbra_rules::Name;

use crate::context::Context;
use crate::output::{age, timestamp};
use crate::remote::{Opening, Remote};

const MAX_LISTING: u64 = 4 << 20;
/// How the sessions script says that there is none of that name.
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

pub(super) async fn ps(context: &Context, Which { cvm }: Which) -> Result<()> {
    let remote = Remote::find(context, cvm.as_deref()).await?;
    let (mut ssh, mut listing) =
        (remote.sessions(&["list"])?.stdout(Stdio::piped()).spawn()?, Vec::new());
    ssh.stdout
        .take()
        .context("ssh has no output")?
        .take(MAX_LISTING + 1)
        .read_to_end(&mut listing)?;
    if listing.len() as u64 > MAX_LISTING {
        ssh.kill()?;
        bail!("the sandbox's list of sessions is larger than 4 MiB");
    }
    ensure!(ssh.wait()?.success(), "cannot list the sessions");
    // All of this is the sandbox's own word.
    let (listing, cvm) = (String::from_utf8_lossy(&listing), remote.session.cvm_name(&remote.cvm));
    let fields: Vec<&str> = listing.split('\0').collect();
    let entries = fields.as_chunks().0.iter().map(|[name, state, started, command]| {
        let (started, command) = (started.parse().unwrap_or(0_u64).saturating_mul(1000), command.trim_end());
        let command = command.trim_start_matches("/run/umbra/agent.sh ").replace(r#"sh -c exec "$SHELL" -l"#, "shell");
        let value = json!({"name": name, "cvm": cvm, "state": state, "started": timestamp(started), "command": command});
        (value, [name.to_string(), state.to_string(), age(started), command])
    });
    context.list(["NAME", "STATE", "STARTED", "COMMAND"], entries, "There are no sessions.");
    Ok(())
}

pub(super) async fn attach(context: &Context, Named { session, which }: Named) -> Result<()> {
    let remote = Remote::find(context, which.cvm.as_deref()).await?;
    let device = remote.session.device.clone();
    super::connect::chatgpt::keeping_fresh(&device, remote.show(Opening::Existing(session))).await
}

pub(super) async fn kill(context: &Context, Named { session, which }: Named) -> Result<()> {
    let remote = Remote::find(context, which.cvm.as_deref()).await?;
    match remote.sessions(&["kill", session.as_str()])?.stdout(Stdio::null()).status()?.code() {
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
