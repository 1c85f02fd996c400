//! Starting a task's command, waiting for it, and stopping it.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use tokio::time::MissedTickBehavior;
use umbra_ledger::act::Power;
use umbra_rules::Name;

use super::{State, Status, Task, refresh};
use crate::catalog::Agent;
use crate::sandbox::{Devcontainer, Sandbox};
use crate::{Client, Error, Result, cvm};

/// A broken shell returns at once, without waiting for the command.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

/// How the caller is connected to a command that it starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Connection {
    /// By a terminal, as to any persistent session.
    Terminal,
    /// By its own standard streams. The command goes on if those are lost.
    Piped,
    /// Not at all.
    Detached,
}

impl Task {
    /// Whether its agent was ended by a restart, and not by itself or by the user.
    pub fn is_interrupted(&self, client: &Client) -> bool {
        self.agent().is_some() && !self.is_stopped && self.status(client).state == State::Stopped
    }

    /// Records `command` as the task's, and returns the sandbox and the command line that start it. With
    /// no command, an interrupted agent goes on with its conversation. The CVM must be running.
    pub async fn prepare_start(
        &mut self,
        client: &Client,
        command: Option<Vec<OsString>>,
        connection: Connection,
    ) -> Result<(Sandbox, Vec<OsString>)> {
        let mut sandbox = self.sandbox(client)?;
        if !self.command.is_empty() {
            // An earlier command may have broken the sandbox.
            sandbox.check_shell().await?;
        }
        sandbox.environment.push(format!("UMBRA_BRANCH={}", self.branch).into());
        sandbox.environment.extend(command.is_none().then(|| "UMBRA_INTERRUPTED=working".into()));
        self.change(client, |task| {
            task.command = command.unwrap_or(std::mem::take(&mut task.command));
            task.started = client.now();
            task.is_stopped = false;
        })?;
        let agents = match self.agent() {
            Some(name) => vec![Agent::find(client.config(), &name.parse()?)?],
            // Any command may start an agent that the image has.
            None => {
                Agent::all(client.config()).into_iter().filter(|it| it.install.is_none()).collect()
            }
        };
        sandbox.install_agent_settings(&agents).await;
        sandbox.environment.extend(self.agent().into_iter().flat_map(|_| agents[0].environment()));
        let mut status = self.status(client);
        status.state = State::Working;
        status.exit_code = None;
        self.set_status(client, &status);
        let connection = match connection {
            Connection::Terminal => "terminal",
            Connection::Piped => "piped",
            Connection::Detached => "detached",
        };
        let folder = Path::new(".").join(&self.subfolder).into();
        let container =
            if self.has_devcontainer { Devcontainer::script("run") } else { Vec::new() };
        let start = [self.script("start"), vec![connection.into(), folder], container];
        Ok((sandbox, [start.concat(), self.command.clone()].concat()))
    }

    /// Starts a command as [`Self::prepare_start`] does, and returns once it is running.
    pub async fn start_detached(
        &mut self,
        client: &Client,
        command: Option<Vec<OsString>>,
    ) -> Result<()> {
        let (sandbox, arguments) =
            self.prepare_start(client, command, Connection::Detached).await?;
        sandbox.run(&arguments).await
    }

    /// Waits until its command has ended, through any loss of the connection, and returns the exit code.
    pub async fn wait(&self, client: &Client) -> Result<u8> {
        let sandbox = Sandbox::new(client, self.cvm(client)?);
        let mut rounds = tokio::time::interval(MIN_POLL_INTERVAL);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let has_answered = refresh(client, std::slice::from_ref(self), false).await;
            if !has_answered && let Err(error @ Error::Broken(..)) = sandbox.check_shell().await {
                return Err(error);
            }
            match self.status(client) {
                Status { exit_code: Some(code), .. } => return Ok(code),
                Status { state: State::Stopped, .. } => {
                    return Err(Error::TaskStopped(self.name.clone()));
                }
                _ if sandbox.run(&self.script("wait")).await.is_ok() => {}
                _ => sandbox.wait_until_reachable().await?,
            }
        }
    }

    /// Ends its command, and stops a CVM of its own. Its files stay.
    pub async fn stop(&mut self, client: &Client) -> Result<()> {
        self.change(client, |task| task.is_stopped = true)?;
        let cvm = self.cvm(client)?;
        refresh(client, std::slice::from_ref(self), true).await;
        if self.status(client).state.is_running() {
            // An agent gets the chance to save its conversation. Stopping its CVM ends it in any case.
            let sandbox = Sandbox::new(client, cvm.clone());
            let arguments = self.script("stop");
            match tokio::time::timeout(STOP_TIMEOUT, sandbox.run(&arguments)).await {
                _ if self.has_own_cvm => {}
                Ok(stopped) => stopped?,
                Err(_) => return Err(Error::Ssh(format!("{} does not end the command", cvm.name))),
            }
            let mut status = self.status(client);
            status.state = State::Stopped;
            self.set_status(client, &status);
        }
        if self.has_own_cvm && cvm.power == Power::Running {
            cvm::stop(client, &cvm).await?;
        }
        Ok(())
    }
}

/// Restarts the agents that a stop of their running CVMs has interrupted, and returns their tasks' names.
pub async fn resume_interrupted(client: &Client) -> Result<Vec<Name>> {
    let is_running =
        |task: &Task| task.cvm(client).is_ok_and(|cvm| cvm.should_be_reachable(client.now()));
    let mut tasks = Task::all(client);
    tasks.retain(|task| task.agent().is_some() && !task.is_stopped && is_running(task));
    refresh(client, &tasks, false).await;
    tasks.retain(|task| task.is_interrupted(client));
    for task in &mut tasks {
        task.start_detached(client, None).await?;
    }
    Ok(tasks.into_iter().map(|task| task.name).collect())
}
