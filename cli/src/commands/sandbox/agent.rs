//! `agent`, `claude` and `codex`: the agents, with their approvals off.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;
use umbra_client::catalog::{self, Agent, Entry};
use umbra_client::sandbox::Sandbox;
use umbra_rules::Name;

use crate::commands::policy::connect::{self, chatgpt};
use crate::commands::task::StartArgs;
use crate::context::Context;
use crate::input::fixed_name;
use crate::terminal::{self, Attach};
use crate::{checkout, output};

/// Start any agent with approvals off, in a checkout as a task. Ctrl-\ detaches, and it goes on
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Any {
    #[command(subcommand)]
    pub(crate) list: Option<List>,
    /// The agent, such as gemini, opencode, copilot or aider
    #[arg(value_name = "NAME", required = true)]
    agent: Option<Name>,
    #[command(flatten)]
    launch: Launch,
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum List {
    /// List the agents, and the services whose models each can use
    List,
}

/// An agent that has a command of its own.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Named<C: clap::Subcommand> {
    #[command(subcommand)]
    pub(crate) connect: Option<C>,
    #[command(flatten)]
    launch: Launch,
}

#[derive(Debug, clap::Args)]
struct Launch {
    /// Start or resume the task of this name [default: this checkout's latest task with this agent]
    #[arg(long, value_name = "TASK", conflicts_with_all = ["workspace", "name"])]
    task: Option<Name>,
    #[command(flatten)]
    start: StartArgs,
    /// Start in this folder of the sandbox, and not as a task
    #[arg(long, value_name = "DIR")]
    workspace: Option<OsString>,
    /// Return to the session of this name or start it, and not as a task
    #[arg(long, value_name = "SESSION")]
    name: Option<Name>,
    /// The agent's own arguments
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

impl Any {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self.agent {
            Some(name) => self.launch.run(context, name).await,
            None => list(context),
        }
    }
}

fn list(context: &Context) -> Result<()> {
    let config = &context.config;
    let entries = catalog::names(config).into_iter().filter_map(|name| {
        let entry = Entry::load(config, &name).inspect_err(|why| output::warn(why));
        let Entry { description, agent, path, .. } = entry.ok()??;
        let providers = agent?.providers;
        let value =
            json!({"name": name, "description": description, "providers": providers, "file": path});
        let from = path.map_or("built in".into(), |path| path.display().to_string());
        Some((value, [name.to_string(), description, output::list(providers), from]))
    });
    context.list(["NAME", "AGENT", "CREDENTIALS", "FROM"], entries, "");
    Ok(())
}

impl Named<connect::Claude> {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self.connect {
            Some(connect) => connect.run(context).await,
            None => self.launch.run(context, fixed_name("claude")).await,
        }
    }
}

impl Named<connect::Codex> {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self.connect {
            Some(connect) => connect.run(context).await,
            None => self.launch.run(context, fixed_name("codex")).await,
        }
    }
}

impl Launch {
    async fn run(self, context: &Context, name: Name) -> Result<()> {
        let agent = Agent::find(&context.config, &name)?;
        let is_session = self.workspace.is_some() || self.name.is_some();
        if self.task.is_some() || (!is_session && checkout::top().is_some()) {
            return self.start.run(context, self.task, Some(&agent), self.arguments).await;
        }
        let mut sandbox = Sandbox::find(&context.config, self.start.cvm_of_session()?).await?;
        sandbox.workspace = self.workspace;
        let client = &sandbox.client().clone();
        if client.team().compose(&sandbox.cvm(), client.now()).injections().next().is_none() {
            output::warn(format_args!(
                "this sandbox is given no credential; see `umbra connect {name}`"
            ));
        }
        sandbox.install_agent_settings(std::slice::from_ref(&agent)).await;
        sandbox.environment = agent.environment();
        let command = [agent.command(), self.arguments].concat();
        let is_codex = name.as_str() == "codex";
        let session = async {
            match self.name {
                _ if !terminal::is_interactive() => terminal::run_piped(&sandbox, &command).await,
                Some(name) => terminal::attach(sandbox, Attach::Named(name, command)).await,
                None => terminal::attach(sandbox, Attach::Numbered(name, command)).await,
            }
        };
        if is_codex { chatgpt::with_renewal(client, session).await } else { session.await }
    }
}
