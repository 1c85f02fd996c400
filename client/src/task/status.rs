//! What a task is doing. The last answer of its sandbox is kept, for when that cannot be asked.

use futures::future::join_all;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use umbra_ledger::Cvm;
use umbra_mesh::{Link, MeshError};
use umbra_store::files;

use super::{Task, folder};
use crate::cvm::is_up;
use crate::{Client, Event};

const LAST_STATUS: &str = "status.json";
const ANNOUNCED: &str = "announced";

/// The state of a task's command.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It is running.
    Working,
    /// It is an agent that waits for its user.
    Waiting,
    /// It has exited with 0.
    Done,
    /// It has exited with another code.
    Failed,
    /// It was ended from outside, or has not been started.
    #[default]
    Stopped,
}

impl State {
    /// Whether the command is running.
    pub fn is_running(self) -> bool {
        matches!(self, Self::Working | Self::Waiting)
    }

    /// Its name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Working => "working",
            Self::Waiting => "waiting",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }
}

/// What a task's sandbox reports, so it cannot be trusted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The state of its command.
    pub state: State,
    /// The command's exit code, once it has one.
    pub exit_code: Option<u8>,
    /// Whether a terminal is attached to it.
    pub is_attached: bool,
    /// How many commits it has made.
    pub commits: u64,
    /// How many files it has changed, committed or not.
    pub changed: u64,
    /// When the state began, by the sandbox's clock. It tells one wait or end from the next.
    since: String,
}

impl Task {
    /// Its status when its sandbox was last asked.
    pub fn status(&self, client: &Client) -> Status {
        let bytes = files::read(&folder(client, &self.name).join(LAST_STATUS)).ok().flatten();
        let last: Status =
            bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        match last.state.is_running() && !self.cvm(client).is_ok_and(|cvm| is_up(client, &cvm)) {
            true => Status { state: State::Stopped, is_attached: false, ..last },
            false => last,
        }
    }

    pub(super) fn set_status(&self, client: &Client, status: &Status) {
        let text = serde_json::to_vec(status).expect("every key is a string");
        // It is only a cache, and the task may just have been dropped.
        let _ = files::write(&folder(client, &self.name).join(LAST_STATUS), &text);
    }

    /// Its state, if it has begun to wait or has ended since this was last called.
    pub fn take_unannounced(&self, client: &Client) -> Option<State> {
        let Status { state, since, .. } = self.status(client);
        let path = folder(client, &self.name).join(ANNOUNCED);
        let is_new = files::read(&path).ok()?.is_none_or(|last| last != since.as_bytes());
        (is_new && !matches!(state, State::Working | State::Stopped))
            .then(|| files::write(&path, since.as_bytes()).ok().map(|()| state))?
    }
}

/// Asks the running sandboxes of `tasks` for their status. Counting commits and files takes longer.
/// Returns whether all have answered.
pub async fn refresh(client: &Client, tasks: &[Task], with_counts: bool) -> bool {
    let cvms = tasks.iter().filter_map(|task| task.cvm(client).ok()).unique_by(|cvm| cvm.id);
    let ask = async |cvm: Cvm| {
        let asked =
            async { refresh_over(client, &client.link_to(&cvm).await?, &cvm, with_counts).await };
        asked
            .await
            .inspect_err(|error| client.report(Event::TasksUnknown { cvm: &cvm, error }))
            .is_ok()
    };
    let running = cvms.filter(|cvm| is_up(client, cvm) && !client.config().offline);
    join_all(running.map(ask)).await.into_iter().all(|has_answered| has_answered)
}

/// Asks `cvm` over `link`, if any task is there.
pub(crate) async fn refresh_over(
    client: &Client,
    link: &Link,
    cvm: &Cvm,
    with_counts: bool,
) -> Result<(), MeshError> {
    let tasks = Vec::from_iter(Task::all(client).into_iter().filter(|task| task.cvm == cvm.id));
    if tasks.is_empty() {
        return Ok(());
    }
    let listing = link.tasks(with_counts).await?;
    for task in tasks {
        let last = task.status(client);
        let listed = listing
            .split('\0')
            .tuples::<(_, _, _, _, _)>()
            .find(|(name, ..)| *name == task.name.as_str());
        let (_, state, attached, commits, changed) = listed.unwrap_or(("", "", "", "", ""));
        let mut words = state.split_whitespace();
        let kind = words.next();
        let since = words.next().unwrap_or_default().chars().take(40).collect();
        let exit_code = words.next().and_then(|code| code.parse().ok());
        let state = match (kind, exit_code) {
            (Some("working"), _) => State::Working,
            (Some("waiting"), _) => State::Waiting,
            (_, Some(0)) => State::Done,
            (_, Some(_)) => State::Failed,
            (_, None) => State::Stopped,
        };
        let status = Status {
            state,
            exit_code,
            is_attached: !attached.is_empty(),
            commits: commits.parse().unwrap_or(last.commits),
            changed: changed.parse().unwrap_or(last.changed),
            since,
        };
        if status != last {
            task.set_status(client, &status);
        }
    }
    Ok(())
}
