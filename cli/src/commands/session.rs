//! `ps`, `attach` and `kill`: the sessions that last in a sandbox.

use anyhow::{Result, bail};
use itertools::Itertools;
use serde_json::json;
use umbra_device::Connection;
use umbra_fleet::Local;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, Time};
use umbra_mesh::{Link, MeshError};
use umbra_rules::Name;

use crate::context::{Context, PROMPTLY, Session};
use crate::output::{self, age, timestamp};
use crate::remote::{Opening, PATIENCE, Remote, Shown};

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

/// A session, by the sandbox's own word.
#[derive(Debug, Clone)]
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) state: String,
    pub(super) started: Time,
    pub(super) command: String,
}

pub(super) async fn list(link: &Link) -> Result<Vec<Listed>, MeshError> {
    let listing = link.sessions().await?;
    let listed = listing.split('\0').tuples().map(|(name, state, started, command)| {
        let command = command.trim_end().trim_start_matches("/run/umbra/agent.sh ");
        Listed {
            name: name.into(),
            state: state.into(),
            started: started.parse().unwrap_or(0_u64).saturating_mul(1000),
            command: command.replace(r#"sh -c exec "$SHELL" -l"#, "shell"),
        }
    });
    Ok(listed.collect())
}

impl Session<'_> {
    /// The names of the sessions that would end with `cvm`. A CVM that cannot be reached has none
    /// that this device could know of.
    pub(super) async fn running_sessions(&self, cvm: &Cvm) -> Vec<String> {
        if let Some(home) = self.device.local_home(cvm) {
            return Local::at(home).sessions();
        }
        let is_due = cvm.role == CvmRole::Dev && cvm.is_due(umbra_store::now());
        if !is_due || self.context.offline {
            return Vec::new();
        }
        let Ok(Connection { link, .. }) = self.device.connect(cvm, PROMPTLY).await else {
            return Vec::new();
        };
        match link.session_names().await {
            Ok(names) => names,
            // A node of an earlier version tells only those who may enter.
            Err(_) => {
                let listed = list(&link).await.unwrap_or_default().into_iter();
                listed.filter(|it| it.state != "exited").map(|it| it.name).collect()
            }
        }
    }
}

/// Running sessions, for a question.
pub(super) fn named(sessions: &[String]) -> String {
    let plural = if sessions.len() == 1 { "" } else { "s" };
    format!("the running session{plural} {}", output::tame(&output::some_of(sessions, 20)))
}

pub(super) async fn ps(context: &Context, Which { cvm }: Which) -> Result<()> {
    let Remote { session, cvm, .. } = Remote::find(context, cvm.as_deref()).await?;
    let listed = list(&session.device.connect(&cvm, PATIENCE).await?.link).await?;
    let cvm = session.cvm_name(&cvm);
    let entries = listed.into_iter().map(|Listed { name, state, started, command }| {
        let value = json!({"name": name, "cvm": cvm, "state": state, "started": timestamp(started), "command": command});
        (value, [name, state, age(started), command])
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
    match remote
        .run_shown(remote.sessions(&["kill", session.as_str()])?, Shown::Errors)
        .await?
        .code()
    {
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
