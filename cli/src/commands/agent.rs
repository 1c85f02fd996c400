//! `claude` and `codex`: the agents, with their approvals off.

use std::ffi::OsString;
use std::io::IsTerminal;

use anyhow::Result;
use umbra_rules::Name;

use super::connect::{self, chatgpt};
use crate::context::Context;
use crate::input::fixed_name;
use crate::output;
use crate::remote::{Opening, Place, Remote};

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Agent<C: clap::Subcommand> {
    #[command(subcommand)]
    pub(super) connect: Option<C>,
    #[command(flatten)]
    place: Place,
    /// Return to the session of this name, or start it
    #[arg(long, value_name = "SESSION")]
    name: Option<Name>,
    /// The agent's own arguments
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

impl Agent<connect::Claude> {
    pub(super) async fn run(mut self, context: &Context) -> Result<()> {
        match self.connect.take() {
            Some(connect) => connect.run(context).await,
            None => self.start(context, "claude").await,
        }
    }
}

impl Agent<connect::Codex> {
    pub(super) async fn run(mut self, context: &Context) -> Result<()> {
        match self.connect.take() {
            Some(connect) => connect.run(context).await,
            None => {
                chatgpt::keeping_fresh(&context.device().await?, self.start(context, "codex")).await
            }
        }
    }
}

impl<C: clap::Subcommand> Agent<C> {
    async fn start(self, context: &Context, agent: &'static str) -> Result<()> {
        let remote = Remote::at(context, self.place).await?;
        let team = remote.session.team();
        let name = fixed_name(agent);
        if team.compose(&remote.cvm, umbra_store::now()).injections().next().is_none() {
            output::warn(format_args!(
                "this sandbox is given no credential; see `umbra {agent} connect`"
            ));
        }
        let command = [vec!["/run/umbra/agent.sh".into(), agent.into()], self.arguments].concat();
        match self.name {
            _ if !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() => {
                remote.piped(&command).await
            }
            Some(name) => remote.show(Opening::Named(name, command)).await,
            None => remote.show(Opening::Numbered(name, command)).await,
        }
    }
}
