//! `claude` and `codex`: the agents, with their approvals off.

use std::ffi::OsString;

use anyhow::Result;
use umbra_client::sandbox::Sandbox;
use umbra_client::task::AGENT_SCRIPT;
use umbra_rules::Name;

use crate::commands::policy::connect::{self, chatgpt};
use crate::commands::task::StartArgs;
use crate::context::Context;
use crate::input::fixed_name;
use crate::terminal::{self, Attach};
use crate::{checkout, output};

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Agent<C: clap::Subcommand> {
    #[command(subcommand)]
    pub(crate) connect: Option<C>,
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

impl Agent<connect::Claude> {
    pub(crate) async fn run(mut self, context: &Context) -> Result<()> {
        match self.connect.take() {
            Some(connect) => connect.run(context).await,
            None => self.start(context, "claude").await,
        }
    }
}

impl Agent<connect::Codex> {
    pub(crate) async fn run(mut self, context: &Context) -> Result<()> {
        match self.connect.take() {
            Some(connect) => connect.run(context).await,
            None => self.start(context, "codex").await,
        }
    }
}

impl<C: clap::Subcommand> Agent<C> {
    async fn start(self, context: &Context, agent: &'static str) -> Result<()> {
        let is_session = self.workspace.is_some() || self.name.is_some();
        if self.task.is_some() || (!is_session && checkout::top().is_some()) {
            return self.start.run(context, self.task, Some(agent), self.arguments).await;
        }
        let mut sandbox = Sandbox::find(&context.config, self.start.cvm_of_session()?).await?;
        sandbox.workspace = self.workspace;
        let client = &sandbox.client().clone();
        let name = fixed_name(agent);
        if client.team().compose(&sandbox.cvm(), client.now()).injections().next().is_none() {
            output::warn(format_args!(
                "this sandbox is given no credential; see `umbra {agent} connect`"
            ));
        }
        sandbox.install_agent_settings(&[agent]).await;
        let command = [vec![AGENT_SCRIPT.into(), agent.into()], self.arguments].concat();
        let session = async {
            match self.name {
                _ if !terminal::is_interactive() => terminal::run_piped(&sandbox, &command).await,
                Some(name) => terminal::attach(sandbox, Attach::Named(name, command)).await,
                None => terminal::attach(sandbox, Attach::Numbered(name, command)).await,
            }
        };
        if agent == "codex" { chatgpt::with_renewal(client, session).await } else { session.await }
    }
}
