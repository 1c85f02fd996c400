//! `code` and `cursor`: an editor on this machine, working in a sandbox through Remote-SSH.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use umbra_rules::Name;

use crate::context::Context;
use crate::defaults::Defaults;
use crate::remote::{Place, Remote, from_home};
use crate::{exit, input};

#[derive(Debug, clap::Args)]
pub(crate) struct Editor {
    #[command(flatten)]
    place: Place,
    /// Taken for likeness with the agents. An editor keeps its own state
    #[arg(long, value_name = "SESSION", hide = true)]
    name: Option<Name>,
    /// The editor's own arguments
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

impl Editor {
    pub(super) async fn run(self, context: &Context, editor: &str) -> Result<()> {
        let program = which::which(editor).map_err(|_| {
            anyhow!("the program {editor} is not on the path; in the editor, run \"Shell Command: Install '{editor}' command\"")
        })?;
        let remote = Remote::at(context, self.place).await?;
        agree(&remote, editor)?;
        remote.session.install_ssh_config()?;
        let folder =
            Path::new("/home/dev").join(from_home(&remote.workspace.clone().unwrap_or_default()));
        let folder: std::path::PathBuf = folder.components().collect();
        let mut command = std::process::Command::new(program);
        command
            .arg("--remote")
            .arg(format!("ssh-remote+{}", remote.session.host_name(&remote.cvm)));
        exit::like(
            command
                .arg(folder)
                .args(self.arguments)
                .status()
                .with_context(|| format!("cannot run {editor}"))?,
        )
    }
}

/// Asks whether the user gives up that part of the sandbox, once for each CVM.
fn agree(remote: &Remote<'_>, editor: &str) -> Result<()> {
    let Remote { session, cvm, .. } = remote;
    if Defaults::of(&session.device)?.editor_cvms.contains(&cvm.id) {
        return Ok(());
    }
    let name = session.cvm_name(cvm);
    let what = format!(
        "connect {editor} through Remote-SSH, which lets an agent in {name} run code on this machine"
    );
    input::confirm(session.context.yes, &what)?;
    let mut defaults = Defaults::of(&session.device)?;
    defaults.editor_cvms.insert(cvm.id);
    defaults.keep(&session.device)
}
