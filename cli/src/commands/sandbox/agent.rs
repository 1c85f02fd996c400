//! `claude` and `codex`: the agents, with their approvals off.

use std::ffi::OsString;
use std::io::IsTerminal;

use anyhow::Result;
use umbra_rules::Name;

use super::SandboxArgs;
use crate::commands::policy::connect::{self, chatgpt};
use crate::context::Context;
use crate::input::fixed_name;
use crate::output;
use crate::terminal::{self, Attach};

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Agent<C: clap::Subcommand> {
    #[command(subcommand)]
    pub(crate) connect: Option<C>,
    #[command(flatten)]
    sandbox: SandboxArgs,
    /// Return to the session of this name, or start it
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
            None => {
                chatgpt::with_renewal(&context.open().await?, self.start(context, "codex")).await
            }
        }
    }
}

impl<C: clap::Subcommand> Agent<C> {
    async fn start(self, context: &Context, agent: &'static str) -> Result<()> {
        let sandbox = self.sandbox.find(context).await?;
        let client = sandbox.client();
        let name = fixed_name(agent);
        if client.team().compose(&sandbox.cvm(), client.now()).injections().next().is_none() {
            output::warn(format_args!(
                "this sandbox is given no credential; see `umbra {agent} connect`"
            ));
        }
        let command = [vec!["/run/umbra/agent.sh".into(), agent.into()], self.arguments].concat();
        match self.name {
            _ if !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() => {
                terminal::run_piped(&sandbox, &command).await
            }
            Some(name) => terminal::attach(sandbox, Attach::Named(name, command)).await,
            None => terminal::attach(sandbox, Attach::Numbered(name, command)).await,
        }
    }
}
