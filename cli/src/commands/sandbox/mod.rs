//! Working in a sandbox: agents, shells, editors, tunnels and copies.

pub(super) mod agent;
pub(super) mod collect;
pub(super) mod copy_report;
pub(super) mod cp;
pub(crate) mod devcontainer;
pub(crate) mod editor;
pub(super) mod run;
mod run_result;
pub(super) mod session;
pub(super) mod ssh;
pub(super) mod tunnel;
pub(super) mod undo;

use std::ffi::OsString;

use anyhow::Result;
use umbra_client::sandbox::Sandbox;
use umbra_rules::Name;
use umbra_transfer::Include;

use crate::context::Context;
use crate::exit;

/// The flags that say which sandbox.
#[derive(Debug, clap::Args)]
pub(crate) struct WhichSandbox {
    /// The dev CVM, if you have more than one
    #[arg(long)]
    cvm: Option<String>,
    /// The sandbox of this task, and its checkout there
    #[arg(long, value_name = "TASK", conflicts_with = "cvm")]
    task: Option<Name>,
}

impl WhichSandbox {
    async fn find(self, context: &Context) -> Result<Sandbox> {
        match self.task {
            Some(name) => super::task::enter(context, &name).await,
            None => Ok(Sandbox::find(&context.config, self.cvm.as_deref()).await?),
        }
    }
}

/// The flags that say which sandbox, and where in it.
#[derive(Debug, clap::Args)]
pub(crate) struct SandboxArgs {
    #[command(flatten)]
    which: WhichSandbox,
    /// Start in this folder of the sandbox
    #[arg(long, value_name = "DIR")]
    workspace: Option<OsString>,
}

impl SandboxArgs {
    async fn find(self, context: &Context) -> Result<Sandbox> {
        let mut sandbox = self.which.find(context).await?;
        sandbox.workspace = self.workspace.or(sandbox.workspace);
        Ok(sandbox)
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct IncludeArgs {
    /// Also copy files that git ignores or that hold a key, if they match this .gitignore pattern
    #[arg(long = "include", value_name = "PATTERN")]
    pub(super) patterns: Vec<String>,
}

impl IncludeArgs {
    /// Compiles the `earlier` patterns, followed by these.
    pub(super) fn compile(&self, earlier: &[String]) -> Result<Include> {
        Include::new(&[earlier, &self.patterns].concat())
            .map_err(|error| exit::with(exit::USAGE, error.to_string()))
    }
}
