//! `ssh`, and what makes OpenSSH itself reach a sandbox: `ssh-config` and its proxy.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;
use tokio_util::either::Either;
use umbra_client::Client;
use umbra_client::sandbox::{SSH_OPTIONS, Sandbox, proxy_command};
use umbra_ledger::Cvm;
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;
use umbra_store::files;

use super::SandboxArgs;
use crate::context::Context;
use crate::input::fixed_name;
use crate::terminal::{self, Attach, Shown, is_on_terminal};
use crate::{exit, lookup, output};

/// Open a shell in a sandbox, or run one command there
///
/// A shell, and anything with a --name, is a session that outlives the connection. Ctrl-\ detaches.
#[derive(Debug, clap::Args)]
pub(crate) struct Ssh {
    #[command(flatten)]
    sandbox: SandboxArgs,
    /// Return to the session of this name, or start it
    #[arg(long, value_name = "SESSION")]
    name: Option<Name>,
    /// Enter a broken sandbox with the image's own tools. Its files are in /sandbox, and there is no network
    #[arg(long, conflicts_with = "name")]
    rescue: bool,
    /// The command. Its arguments are passed exactly, and no shell reads them
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Ssh {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut sandbox = self.sandbox.find(context).await?;
        sandbox.is_rescue = self.rescue;
        if self.rescue && self.command.is_empty() && std::io::stdin().is_terminal() {
            output::note(
                "This is the image's own system. The sandbox's files are in /sandbox, and only changes there last.",
            );
            let ssh = sandbox.ssh(&["-t"], &self.command)?;
            return exit::like(terminal::run(sandbox.client(), ssh, Shown::Interactive).await?);
        }
        open(sandbox, self.name, self.command).await
    }
}

/// Runs `command`, or a shell if it is empty.
pub(crate) async fn open(
    sandbox: Sandbox,
    session: Option<Name>,
    command: Vec<OsString>,
) -> Result<()> {
    let shell = ["sh", "-c", r#"exec "$SHELL" -l"#].map(OsString::from).to_vec();
    match (session, command.is_empty()) {
        (Some(name), true) => terminal::attach(sandbox, Attach::Named(name, shell)).await,
        (Some(name), false) => terminal::attach(sandbox, Attach::Named(name, command)).await,
        (None, true) if std::io::stdin().is_terminal() => {
            terminal::attach(sandbox, Attach::Numbered(fixed_name("shell"), shell)).await
        }
        (None, _) if is_on_terminal() => terminal::run_piped(&sandbox, &command).await,
        (None, _) => Err(sandbox.command(&command)?.exec()).context("cannot run ssh"),
    }
}

/// Print the ssh configuration with which ssh, scp, rsync and git reach a sandbox as CVM.umbra
///
/// A sandbox that another member shares with you is CVM.OWNER.umbra.
#[derive(Debug, clap::Args)]
pub(crate) struct Config {
    /// Write it to ~/.ssh/umbra.conf, and have ~/.ssh/config include that
    #[arg(long)]
    install: bool,
}

impl Config {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.open().await?;
        let config = ssh_config(client)?;
        let path = self.install.then(|| install_config(client)).transpose()?;
        let text = path
            .as_ref()
            .map_or(config.trim_end().into(), |path| format!("Wrote {}.", path.display()));
        context.result(json!({"config": config, "path": path}), text);
        Ok(())
    }
}

/// The name by which ssh knows a CVM.
pub(super) fn host_name(client: &Client, cvm: &Cvm) -> String {
    client.cvm_name(cvm).rsplit('/').chain(["umbra"]).collect::<Vec<_>>().join(".")
}

fn ssh_config(client: &Client) -> Result<String> {
    let proxy = String::from_utf8(proxy_command(client)).ok().filter(|it| !it.contains('\n'));
    let proxy = proxy.context("ssh's configuration cannot hold the path of this home")?;
    let options: String =
        SSH_OPTIONS.iter().map(|option| format!("    {}\n", option.replace('=', " "))).collect();
    Ok(format!(
        "# Sandboxes of the Umbra team {}\nHost *.umbra\n    ProxyCommand {proxy} %h\n{options}",
        client.team().name
    ))
}

/// Writes `~/.ssh/umbra.conf`, and includes it at the very top of `~/.ssh/config`, because ssh uses the
/// first value that it finds for a setting such as `ForwardAgent`.
pub(super) fn install_config(client: &Client) -> Result<PathBuf> {
    let folder = std::env::home_dir().context("this user has no home folder")?.join(".ssh");
    let own = folder.join("umbra.conf");
    let main = folder.join("config");
    files::create_folder(&folder)?;
    files::write(&own, ssh_config(client)?.as_bytes())?;
    // It may be a link into the user's dotfiles.
    let main = main.canonicalize().unwrap_or(main);
    let old = files::read(&main)?.unwrap_or_default();
    let include = format!("Include \"{}\"\n", own.display());
    if memchr::memmem::find(&old, include.as_bytes()).is_none() {
        files::write(&main, &[include.as_bytes(), &old].concat())?;
        output::note(format_args!("{} now starts by including {}.", main.display(), own.display()));
    }
    Ok(own)
}

/// ssh's proxy command: it connects standard input and output to a sandbox, over an attested stream
#[derive(Debug, clap::Args)]
pub(crate) struct Proxy {
    /// The CVM's id, or its name as ssh has it
    host: String,
    /// Connect to its rescue container
    #[arg(long)]
    rescue: bool,
}

impl Proxy {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.open().await?;
        if self.find(client).is_err() {
            client.reconnect().await;
        }
        let mut sandbox = Sandbox::new(client, self.find(client)?);
        sandbox.is_rescue = self.rescue;
        // Every session and task begins here. It must not fail for the sake of one secret.
        let _renewing = crate::commands::policy::secret::keep_fresh(client).await;
        let (input, output) = standard_streams()?;
        // On a worker, a keystroke stays on the thread that drives the connection.
        Ok(tokio::spawn(async move { sandbox.proxy(input, output).await }).await??)
    }

    fn find(&self, client: &Client) -> Result<Cvm> {
        let team = client.team();
        let named = || team.live_cvms().filter(|cvm| cvm.role == CvmRole::Dev && !cvm.suspended);
        let by_name =
            || named().find(|cvm| host_name(client, cvm).eq_ignore_ascii_case(&self.host));
        let found = self.host.parse().ok().and_then(|id| team.cvms.get(&id)).or_else(by_name);
        let known = named().map(|cvm| host_name(client, cvm));
        found.cloned().ok_or_else(|| lookup::unknown("sandbox", &self.host, known, "cvm list"))
    }
}

/// Standard input and output. OpenSSH gives pipes, which need no thread to wait on them.
fn standard_streams() -> Result<(impl AsyncRead + Unpin, impl AsyncWrite + Unpin)> {
    let input = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?);
    let output = pipe::Sender::from_owned_fd(std::io::stdout().as_fd().try_clone_to_owned()?);
    Ok((
        input.map_or_else(|_| Either::Right(tokio::io::stdin()), Either::Left),
        output.map_or_else(|_| Either::Right(tokio::io::stdout()), Either::Left),
    ))
}
