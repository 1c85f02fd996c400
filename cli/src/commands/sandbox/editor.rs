//! `code` and `cursor`: an editor on this machine, working in a sandbox through Remote-SSH.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use umbra_client::sandbox::{Sandbox, from_home};
use umbra_rules::Name;

use super::{SandboxArgs, ssh};
use crate::context::Context;
use crate::{exit, input};

#[derive(Debug, clap::Args)]
pub(crate) struct Editor {
    #[command(flatten)]
    sandbox: SandboxArgs,
    /// Accepted as for the agents, and ignored: an editor keeps its own state
    #[arg(long, value_name = "SESSION", hide = true)]
    name: Option<Name>,
    /// The editor's own arguments
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

impl Editor {
    pub(crate) async fn run(self, context: &Context, editor: &str) -> Result<()> {
        let program = which::which(editor).map_err(|_| {
            anyhow!("the program {editor} is not on the path; in the editor, run \"Shell Command: Install '{editor}' command\"")
        })?;
        let sandbox = self.sandbox.find(context).await?;
        confirm_once(context, &sandbox, editor)?;
        ssh::install_config(sandbox.client())?;
        let host = ssh::host_name(sandbox.client(), &sandbox.cvm());
        let folder = Path::new("/home/dev").join(from_home(&sandbox.workspace.unwrap_or_default()));
        let mut command = std::process::Command::new(program);
        command.args(["--remote", &format!("ssh-remote+{host}")]);
        command.arg(PathBuf::from_iter(folder.components())).args(self.arguments);
        exit::like(command.status().with_context(|| format!("cannot run {editor}"))?)
    }
}

/// Remote-SSH weakens the sandbox, so the user is asked first, once for each CVM.
fn confirm_once(context: &Context, sandbox: &Sandbox, editor: &str) -> Result<()> {
    let client = sandbox.client();
    let cvm = sandbox.cvm();
    if client.defaults()?.editor_cvms.contains(&cvm.id) {
        return Ok(());
    }
    let name = client.cvm_name(&cvm);
    let what = format!(
        "connect {editor} through Remote-SSH, which lets an agent in {name} run code on this machine"
    );
    input::confirm(context.yes, &what)?;
    let mut defaults = client.defaults()?;
    defaults.editor_cvms.insert(cvm.id);
    Ok(client.set_defaults(defaults)?)
}
