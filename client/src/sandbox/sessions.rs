//! Listing the persistent sessions of a sandbox.

use itertools::Itertools;
use umbra_fleet::Local;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, Time};
use umbra_mesh::{Link, MeshError};

use crate::Client;

/// A persistent session. The sandbox reports these fields, so they cannot be trusted.
#[derive(Debug, Clone)]
pub struct Session {
    /// Its name.
    pub name: String,
    /// `attached`, `detached` or `exited`.
    pub state: String,
    /// When it started.
    pub started: Time,
    /// The command that it runs.
    pub command: String,
}

pub(crate) async fn list_sessions(link: &Link) -> Result<Vec<Session>, MeshError> {
    let listing = link.sessions().await?;
    let sessions = listing.split('\0').tuples().map(|(name, state, started, command)| {
        let command = command.trim_end().trim_start_matches("/run/umbra/task.sh run-piped ");
        let command = command
            .trim_start_matches("/run/umbra/task.sh run ")
            .trim_start_matches("/run/umbra/agent.sh ");
        let command = command.trim_start_matches(r#"catatonit -g -- bash -c "$@" bash "#);
        Session {
            name: name.into(),
            state: state.into(),
            started: started.parse().unwrap_or(0_u64).saturating_mul(1000),
            command: command.replace(r#"sh -c exec "$SHELL" -l"#, "shell"),
        }
    });
    Ok(sessions.collect())
}

/// The names of the sessions that stopping `cvm` would end. It is empty if the CVM cannot be reached.
pub async fn running_sessions(client: &Client, cvm: &Cvm) -> Vec<String> {
    try_running_sessions(client, cvm).await.unwrap_or_default()
}

/// Like [`running_sessions`], but `None` if the CVM should be running and cannot be reached.
pub async fn try_running_sessions(client: &Client, cvm: &Cvm) -> Option<Vec<String>> {
    if let Some(home) = client.device.local_home(cvm) {
        return Some(Local::at(home).sessions());
    } else if cvm.role != CvmRole::Dev || !cvm.should_be_reachable(client.now()) {
        return Some(Vec::new());
    } else if client.config().offline {
        return None;
    }
    let link = client.dial(cvm).await.ok()?;
    match link.session_names().await {
        Ok(names) => Some(names),
        // A version 1 node lacks that request, and lists sessions only for members who may enter.
        Err(_) => {
            let sessions = list_sessions(&link).await.ok()?.into_iter();
            Some(sessions.filter(|it| it.state != "exited").map(|it| it.name).collect())
        }
    }
}
