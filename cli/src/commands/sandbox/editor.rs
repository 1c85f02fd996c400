//! `code` and `cursor`: an editor that works in a sandbox, in the browser or through Remote-SSH.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use umbra_client::editor;
use umbra_client::sandbox::{Sandbox, from_home};
use umbra_rules::Name;

use super::{SandboxArgs, ssh};
use crate::context::Context;
use crate::terminal::{self, Shown};
use crate::{browser, exit, input, output};

/// Open VS Code on a sandbox, in your browser
///
/// It runs until you interrupt it. ARGS go to code-server first, as in `-- --install-extension ID`.
#[derive(Debug, clap::Args)]
pub(crate) struct Code {
    /// Use this machine's own VS Code, which lets the sandbox run programs here
    #[arg(long)]
    remote_ssh: bool,
    /// Only print the address
    #[arg(long, conflicts_with = "remote_ssh")]
    no_browser: bool,
    #[command(flatten)]
    editor: Editor,
}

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

impl Code {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        if self.remote_ssh {
            return self.editor.run(context, "code").await;
        }
        let sandbox = self.editor.sandbox.find(context).await?;
        sandbox.check_access().await?;
        if !self.editor.arguments.is_empty() {
            let ssh = sandbox.command(&editor::Editor::command(self.editor.arguments))?;
            exit::like(terminal::run(sandbox.client(), ssh, Shown::All).await?)?;
        }
        let interrupted = terminal::until_signal()?;
        let editor = editor::Editor::start(sandbox).await?;
        output::note("The editor is at this address, until you press Ctrl-C:");
        context.result(serde_json::json!({"url": editor.url()}), editor.url());
        if !self.no_browser {
            browser::open(&editor.single_use_url());
        }
        tokio::select! {
            _ = interrupted => Ok(()),
            failed = editor.serve() => match failed? {},
        }
    }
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
