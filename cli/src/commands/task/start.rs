//! Starting a task, resuming one, and staying with its command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use umbra_client::catalog::Agent;
use umbra_client::cvm::{self, local};
use umbra_client::sandbox::Devcontainer;
use umbra_client::task::{self, Connection, Place, Plan, State, Task};
use umbra_client::{Client, Error};
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;

use super::{entry, find, logs, setup, watch};
use crate::commands::policy::connect::chatgpt;
use crate::commands::sandbox::{IncludeArgs, copy_report, devcontainer};
use crate::context::Context;
use crate::output::{self, counted};
use crate::terminal::{self, Attach, Shown};
use crate::{checkout, exit, input, notify};

#[derive(Debug, clap::Args)]
pub(crate) struct StartArgs {
    /// Return once the command has started, and leave it running
    #[arg(long, short)]
    detach: bool,
    /// Give a new task this profile [default: your default profiles, or else those of your dev CVM]
    #[arg(long = "profile", value_name = "PROFILE", conflicts_with = "cvm")]
    profiles: Vec<Name>,
    /// Work in this dev CVM, and not in a new sandbox for the task
    #[arg(long)]
    cvm: Option<String>,
    /// Work in the sandbox itself, although the checkout has a dev container
    #[arg(long)]
    no_devcontainer: bool,
    #[command(flatten)]
    include: IncludeArgs,
}

impl StartArgs {
    /// The CVM for an agent that is started outside a task, where the other flags have no meaning.
    pub(crate) fn cvm_of_session(&self) -> Result<Option<&str>> {
        if self.detach || !self.profiles.is_empty() || !self.include.patterns.is_empty() {
            bail!(
                "--detach, --profile and --include are for a task; run this in a git checkout, without --workspace or --name"
            );
        }
        Ok(self.cvm.as_deref())
    }

    /// Starts the task `name`, or returns to it. `arguments` are those of `agent`, or else a whole command.
    pub(crate) async fn run(
        self,
        context: &Context,
        name: Option<Name>,
        agent: Option<&Agent>,
        arguments: Vec<OsString>,
    ) -> Result<()> {
        let here = checkout::top();
        let client = &match context.open().await {
            Err(error) if here.is_some() && matches!(error.downcast_ref(), Some(Error::NoTeam)) => {
                let client = local::open_or_found(&context.config, input::identity(None)).await?;
                local::up(&client, &[CvmRole::Gateway, CvmRole::Dev]).await.map(|_| client)?
            }
            client => client?,
        };
        local::up(client, &[CvmRole::Gateway]).await?;
        let existing = match &name {
            Some(name) => Task::load(client, name)?,
            None => self.latest(client, here.as_deref(), agent.map(Agent::name))?,
        };
        let mut task = match existing {
            Some(task) => self.reopen(context, client, task, here.as_deref(), agent).await?,
            None if agent.is_none() && arguments.is_empty() => {
                bail!("a new task needs a command, after --")
            }
            None => {
                let here =
                    here.context("a task starts from a git checkout, and this folder is in none")?;
                self.create(context, client, name, here, agent).await?
            }
        };
        let command = match agent.map(Agent::command) {
            Some(_) if arguments.is_empty() && task.agent() == agent.map(Agent::name) => None,
            Some(start) => Some([start, arguments].concat()),
            None => Some(arguments).filter(|command| !command.is_empty()),
        };
        stay_with(context, client, &mut task, command, self.detach).await
    }

    /// The task in this checkout that has most recently run `agent`.
    fn latest(
        &self,
        client: &Client,
        here: Option<&Path>,
        agent: Option<&str>,
    ) -> Result<Option<Task>> {
        let cvm = self.cvm.as_deref().map(|name| client.dev_cvm(Some(name))).transpose()?;
        let is_meant = |task: &Task| {
            Some(task.checkout.local()) == here
                && task.agent() == agent
                && cvm.as_ref().is_none_or(|cvm| task.cvm(client).is_ok_and(|it| it.id == cvm.id))
        };
        Ok(Task::all(client).into_iter().filter(is_meant).max_by_key(|task| task.started))
    }

    async fn reopen(
        &self,
        context: &Context,
        client: &Client,
        mut task: Task,
        here: Option<&Path>,
        agent: Option<&Agent>,
    ) -> Result<Task> {
        let name = task.name.clone();
        here.map(|here| task.follow_move(client, here)).transpose()?;
        if here.is_some_and(|here| here != task.checkout.local()) {
            bail!(
                "task {name} belongs to {}; choose another name",
                task.checkout.local().display()
            );
        }
        let cvm = task.cvm(client)?;
        let attached = cvm::profiles_of(&client.team(), &cvm);
        let named = self.cvm.as_deref().map(|name| client.dev_cvm(Some(name))).transpose()?;
        if named.is_some_and(|it| it.id != cvm.id)
            || self.profiles.iter().any(|it| !attached.contains(it))
        {
            bail!(
                "task {name} exists already, in {} and with its own profiles; see `umbra cvm attach`, or choose another name",
                cvm.name
            );
        }
        if !self.include.patterns.is_empty() {
            output::note(format_args!(
                "Task {name} has its copy already, so --include sends nothing more."
            ));
        }
        if self.no_devcontainer && task.has_devcontainer {
            task.use_devcontainer(client, false)?;
            output::note(format_args!("From now on, task {name} works without its dev container."));
        }
        cvm::ensure_running(client, &cvm).await?;
        setup::prepare(context, client, &mut Place::Shared(cvm.into()), agent, None).await?;
        task::refresh(client, std::slice::from_ref(&task), false).await;
        Ok(task)
    }

    async fn create(
        &self,
        context: &Context,
        client: &Client,
        name: Option<Name>,
        checkout: PathBuf,
        agent: Option<&Agent>,
    ) -> Result<Task> {
        let include = self.include.compile(&[])?;
        let name =
            name.map_or_else(|| task::free_name(client, &checkout, checkout::has_branch), Ok)?;
        let mut place = Place::find(client, self.cvm.as_deref())?;
        match &mut place {
            _ if self.profiles.is_empty() => {}
            Place::Own { profiles, .. } => profiles.clone_from(&self.profiles),
            Place::Shared(cvm) => {
                bail!(
                    "tasks here share the sandbox of {}, so they have its profiles; see `umbra cvm attach`",
                    cvm.name
                )
            }
        }
        let wants_registries = self.profiles.is_empty().then_some(&*checkout);
        setup::prepare(context, client, &mut place, agent, wants_registries).await?;
        let here = std::env::current_dir()?.canonicalize()?;
        let subfolder = here.strip_prefix(&checkout).unwrap_or(Path::new("")).to_owned();
        let container = Devcontainer::of(&checkout).filter(|_| !self.no_devcontainer);
        // A snapshot that the user has chosen may hold an agent's work, which must not reach other tasks.
        let is_new = matches!(place, Place::Own { .. })
            && client.defaults()?.checkout(&checkout).snapshot.is_none();
        let (mut task, sent) =
            task::create(client, Plan { name, checkout, subfolder, include, place }).await?;
        copy_report::print_sent(&sent);
        let profiles = match output::list(cvm::profiles_of(&client.team(), &task.cvm(client)?)) {
            names if names.is_empty() => "no profile attached".into(),
            names => format!("the profiles {names}"),
        };
        output::note(format_args!("Task {} works on {}, with {profiles}.", task.name, task.branch));
        if let Some(container) = container {
            task.use_devcontainer(client, true)?;
            if let Err(error) =
                devcontainer::build(&container, &task.sandbox(client)?, is_new, &self.include).await
            {
                task.remove(client).await?;
                return Err(error);
            }
        }
        Ok(task)
    }
}

/// `task attach`. A command other than an agent is not run again.
pub(super) async fn attach(context: &Context, name: &Name) -> Result<()> {
    let (client, mut task) = find(context, name).await?;
    let client = &client;
    if task.agent().is_some() {
        local::up(client, &[CvmRole::Gateway]).await?;
        cvm::ensure_running(client, &task.cvm(client)?).await?;
    }
    task::refresh(client, std::slice::from_ref(&task), false).await;
    let can_resume =
        task.agent().is_some() && (terminal::is_interactive() || task.is_interrupted(client));
    if can_resume || task.status(client).state.is_running() {
        return stay_with(context, client, &mut task, None, false).await;
    }
    logs(client, &task, false).await?;
    exit::like_code(task.wait(client).await?)
}

/// Starts `command` unless the task is running, and stays with it unless `detaches`. Without a command, an
/// agent is resumed, and any other command is run again.
async fn stay_with(
    context: &Context,
    client: &Client,
    task: &mut Task,
    command: Option<Vec<OsString>>,
    detaches: bool,
) -> Result<()> {
    let name = task.name.clone();
    let is_running = task.status(client).state.is_running();
    if is_running && command.as_ref().is_some_and(|command| *command != task.command) {
        let how = if task.agent().is_some() { " with --task" } else { "" };
        bail!(
            "task {name} is running another command; return to it with `umbra task attach {name}`, or give a new task another name{how}"
        );
    }
    let command = match command {
        Some(command) if command == task.command && task.is_interrupted(client) => None,
        None if task.is_interrupted(client) => None,
        // An agent's last arguments had a prompt, which it has answered.
        None if task.agent().is_some() => Some(task.command[..2].to_vec()),
        command => Some(command.unwrap_or_else(|| task.command.clone())),
    };
    let is_codex = command.as_ref().unwrap_or(&task.command).get(1).is_some_and(|it| it == "codex");
    let work = async {
        if detaches {
            if !is_running {
                task.start_detached(client, command).await?;
            }
            watch::in_background(client);
            let text =
                format!("Task {name} is running. Return to it with `umbra task attach {name}`.");
            context.result(entry(client, task).0, text);
            return Ok(());
        }
        let container = Devcontainer::of(task.checkout.local()).filter(|_| task.has_devcontainer);
        let sandbox = task.sandbox(client)?;
        let _ports = container.and_then(|it| devcontainer::forward_ports(&it, &sandbox));
        let outcome = match terminal::is_interactive() {
            true => on_terminal(client, task, is_running, command).await,
            false if is_running => logs(client, task, true)
                .await
                .and(async { exit::like_code(task.wait(client).await?) }.await),
            false => piped(client, task, command).await,
        };
        summarize(client, task).await;
        outcome
    };
    if is_codex { chatgpt::with_renewal(client, work).await } else { work.await }
}

async fn on_terminal(
    client: &Client,
    task: &mut Task,
    is_running: bool,
    command: Option<Vec<OsString>>,
) -> Result<()> {
    let (sandbox, target) = match is_running {
        true => (task.sandbox(client)?, Attach::Existing(task.session()?)),
        false => {
            let (sandbox, arguments) =
                task.prepare_start(client, command, Connection::Terminal).await?;
            (sandbox, Attach::StartedBy(task.session()?, arguments))
        }
    };
    watch::in_background(client);
    terminal::attach_until_detached(sandbox, target).await.map(drop)
}

/// Ctrl-C stops the task. Any other loss of this process or of its connection leaves it running.
async fn piped(client: &Client, task: &mut Task, command: Option<Vec<OsString>>) -> Result<()> {
    let (sandbox, arguments) = task.prepare_start(client, command, Connection::Piped).await?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let run = async {
        let ssh = terminal::run(client, sandbox.ssh(&["-T"], &arguments)?, Shown::All);
        match notify::ring_during(&sandbox, ssh).await?.code() {
            Some(code) if code != i32::from(exit::OWN_FAILURE) => exit::like_code(code as u8),
            // The connection may have been lost, and the rest of the output is then only in the log.
            _ => exit::like_code(task.wait(client).await?),
        }
    };
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        outcome = run => return outcome,
    }
    task.stop(client).await?;
    bail!("interrupted, so task {} is stopped", task.name)
}

/// Says what the task has done so far, and what comes next.
async fn summarize(client: &Client, task: &Task) {
    task::refresh(client, std::slice::from_ref(task), true).await;
    // The user has just seen it.
    task.take_unannounced(client);
    let name = &task.name;
    let status = task.status(client);
    let work = format!(
        "{} and {}",
        counted(status.commits as usize, "commit"),
        counted(status.changed as usize, "changed file")
    );
    let state = match status.state {
        State::Working | State::Waiting => {
            return output::note(format_args!(
                "Task {name} goes on. Return to it with `umbra task attach {name}`."
            ));
        }
        State::Done => "is done",
        State::Failed => "has failed",
        State::Stopped => "is stopped",
    };
    output::note(format_args!(
        "Task {name} {state}, with {work}. See `umbra task diff {name}`, and `umbra task pull {name}`."
    ));
}
