//! `task`: from a checkout to a reviewed branch.

mod pager;
mod review;
mod setup;
mod start;
mod watch;

use std::ffi::OsString;

use anyhow::Result;
use serde_json::{Value, json};
pub(crate) use start::StartArgs;
use umbra_client::sandbox::{Devcontainer, Sandbox};
use umbra_client::task::{self, Task};
use umbra_client::{Client, Error, cvm};
use umbra_rules::Name;
pub(crate) use watch::in_background as watch_in_background;

use super::sandbox::ssh;
use crate::context::Context;
use crate::input::fixed_name;
use crate::terminal::{self, Attach, Shown};
use crate::{checkout, exit, output};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Run a command on a copy of this checkout, on the branch umbra/YOU/TASK, or run it again
    Start {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        start: StartArgs,
        /// The command [default: the one that the task last ran]
        #[arg(last = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// List your tasks
    List,
    /// Return to a task's command, and resume its agent if that has ended. Ctrl-\ detaches again
    Attach(Named),
    /// Open a shell in a task's checkout, or run one command there
    Shell {
        #[command(flatten)]
        named: Named,
        /// The command. Its arguments are passed exactly, and no shell reads them
        #[arg(last = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Print what a task's command has printed, as plain text
    Logs {
        #[command(flatten)]
        named: Named,
        /// Go on printing until the command ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Wait for a task's command to end, and exit with its code
    Wait(Named),
    /// End a task's command, and stop its sandbox. Its files stay
    Stop(Named),
    /// Show all that a task has changed, committed or not
    Diff {
        #[command(flatten)]
        named: Named,
        /// Show only how much each file has changed
        #[arg(long)]
        stat: bool,
    },
    /// Make or advance a task's branch here. Your working tree, index and HEAD are not touched
    Pull(Named),
    /// Give a task your newer commits, as the branches laptop/NAME
    Update(Named),
    /// Make a second task from a task's files as they are now
    Fork {
        #[command(flatten)]
        named: Named,
        /// The new task's name
        new: Name,
    },
    /// Delete a task. It asks first if the task has work that was neither pulled nor pushed
    Drop(Named),
    /// Notify the desktop when a task waits or ends, until none is working
    #[command(hide = true)]
    Watch,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Named {
    /// The task, from `umbra task list`
    task: Name,
}

impl Command {
    pub(crate) fn runs_remote_command(&self) -> bool {
        matches!(self, Self::Start { .. } | Self::Attach(_) | Self::Shell { .. } | Self::Wait(_))
    }

    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Start { named, start, command } => {
                start.run(context, Some(named.task), None, command).await
            }
            Self::List => list(context).await,
            Self::Attach(Named { task }) => start::attach(context, &task).await,
            Self::Shell { named, command } => {
                let sandbox = enter(context, &named.task).await?;
                sandbox.check_shell().await?;
                if !Task::find(sandbox.client(), &named.task)?.has_devcontainer {
                    return ssh::open(sandbox, None, command).await;
                }
                let is_shell = command.is_empty() && terminal::is_interactive();
                let command = [Devcontainer::script("run"), command].concat();
                match is_shell {
                    true => {
                        terminal::attach(sandbox, Attach::Numbered(fixed_name("shell"), command))
                            .await
                    }
                    false => ssh::open(sandbox, None, command).await,
                }
            }
            Self::Logs { named, follow } => {
                let (client, task) = find(context, &named.task).await?;
                logs(&client, &task, follow).await
            }
            Self::Wait(Named { task }) => wait(context, &task).await,
            Self::Stop(Named { task }) => stop(context, &task).await,
            Self::Diff { named, stat } => review::diff(context, &named.task, stat).await,
            Self::Pull(Named { task }) => review::pull(context, &task).await,
            Self::Update(Named { task }) => review::update(context, &task).await,
            Self::Fork { named, new } => fork(context, &named.task, &new).await,
            Self::Drop(Named { task }) => review::drop(context, &task).await,
            Self::Watch => watch::run(context).await,
        }
    }
}

/// Opens the team. That no node answers is no cause for a warning, because a task's command starts them.
async fn open(context: &Context) -> Result<Client> {
    let client = context.open().await?;
    if !context.config.offline {
        client.reconnect().await;
    }
    Ok(client)
}

async fn find(context: &Context, name: &Name) -> Result<(Client, Task)> {
    let client = open(context).await?;
    let mut task = Task::find(&client, name)?;
    if let Some(here) = (!task.checkout.local().exists()).then(checkout::top).flatten() {
        task.follow_move(&client, &here)?;
    }
    Ok((client, task))
}

/// The sandbox of a task, which is started if it is stopped.
pub(crate) async fn enter(context: &Context, name: &Name) -> Result<Sandbox> {
    let (client, task) = find(context, name).await?;
    cvm::ensure_running(&client, &task.cvm(&client)?).await?;
    Ok(task.sandbox(&client)?)
}

/// A task as `task list` prints it.
fn entry(client: &Client, task: &Task) -> (Value, [String; 7]) {
    let status = task.status(client);
    let repository = task.checkout.local().to_string_lossy();
    let cvm = task.cvm(client).map(|cvm| client.cvm_name(&cvm)).unwrap_or_default();
    let value = json!({
        "name": task.name, "repository": repository, "branch": task.branch, "cvm": cvm,
        "state": status.state, "commits": status.commits, "changed": status.changed,
    });
    let [commits, changed] = [status.commits, status.changed].map(|count| count.to_string());
    (
        value,
        [
            task.name.to_string(),
            status.state.as_str().into(),
            commits,
            changed,
            task.branch.clone(),
            cvm,
            repository.into(),
        ],
    )
}

async fn list(context: &Context) -> Result<()> {
    let headings = ["NAME", "STATE", "COMMITS", "CHANGED", "BRANCH", "CVM", "REPOSITORY"];
    let when_empty =
        "There are no tasks. Start one in a checkout, with `umbra claude` or `umbra task start`.";
    let client = &match open(context).await {
        Err(error) if matches!(error.downcast_ref(), Some(Error::NoTeam)) => {
            context.list(headings, [], when_empty);
            return Ok(());
        }
        client => client?,
    };
    let tasks = Task::all(client);
    task::refresh(client, &tasks, true).await;
    context.list(headings, tasks.iter().map(|task| entry(client, task)), when_empty);
    Ok(())
}

async fn logs(client: &Client, task: &Task, follows: bool) -> Result<()> {
    let cvm = task.cvm(client)?;
    let mut arguments = task.script("logs");
    arguments.extend(follows.then(|| "follow".into()));
    let print = async {
        let sandbox = Sandbox::new(client, cvm.clone());
        sandbox.check_shell().await?;
        let mut ssh = sandbox.command(&arguments)?;
        ssh.stdin(std::process::Stdio::null());
        let status = terminal::run(client, ssh, Shown::All).await?;
        anyhow::ensure!(status.success(), "cannot read the log of task {}", task.name);
        Ok(())
    };
    cvm::while_running(client, &cvm, print).await
}

async fn wait(context: &Context, name: &Name) -> Result<()> {
    let (client, task) = &find(context, name).await?;
    let limit = context.timeout.unwrap_or(std::time::Duration::MAX);
    let Ok(code) = tokio::time::timeout(limit, task.wait(client)).await else {
        output::note(format_args!("Task {name} is still running after {limit:?}."));
        return exit::like_code(exit::COMMAND_TIMED_OUT);
    };
    let code = code?;
    if context.json {
        output::json(&json!({"name": name, "state": task.status(client).state, "exit_code": code}));
    }
    exit::like_code(code)
}

async fn stop(context: &Context, name: &Name) -> Result<()> {
    let (client, mut task) = find(context, name).await?;
    task.stop(&client).await?;
    let text = format!(
        "Stopped task {name}. Its files stay, and `umbra task start {name}` starts it again."
    );
    context.result(entry(&client, &task).0, text);
    Ok(())
}

async fn fork(context: &Context, name: &Name, new: &Name) -> Result<()> {
    let (client, original) = &find(context, name).await?;
    let fork = task::fork(client, original, new).await?;
    task::refresh(client, std::slice::from_ref(&fork), true).await;
    let start = fork
        .agent()
        .map_or(format!("task start {new}"), |agent| format!("agent {agent} --task {new}"));
    let text = format!(
        "Task {new} has the files of {name}, on {}. Start it with `umbra {start}`.",
        fork.branch
    );
    context.result(entry(client, &fork).0, text);
    Ok(())
}
