//! A sandbox as a place to run things: OpenSSH, with an attested stream in place of a socket.

mod filter;
mod lasting;
mod screen;
mod ssh;
mod terminal;

use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
pub(crate) use lasting::Opening;
pub(crate) use ssh::{OPTIONS, Route, from_home, proxy_command};
pub(crate) use terminal::{Shown, is_on_terminal, until_signal};
use umbra_fleet::Local;
use umbra_ledger::Cvm;
use umbra_mesh::{Link, MeshError, Stream};

use crate::context::{Context, Session};
use crate::{exit, output};

pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

/// The flags that say which sandbox, and where in it.
#[derive(Debug, clap::Args)]
pub(crate) struct Place {
    /// The dev CVM, if you have more than one
    #[arg(long)]
    pub(crate) cvm: Option<String>,
    /// Start in this folder of the sandbox
    #[arg(long, value_name = "DIR")]
    pub(crate) workspace: Option<OsString>,
}

/// A running dev CVM.
pub(crate) struct Remote<'a> {
    pub(crate) session: Session<'a>,
    pub(crate) cvm: Cvm,
    /// The folder in which commands start.
    pub(crate) workspace: Option<OsString>,
}

impl<'a> Remote<'a> {
    /// The CVM called `typed`, or the member's only one.
    pub(crate) async fn find(context: &'a Context, typed: Option<&str>) -> Result<Self> {
        // The proxy syncs with the CVM's own node, so another is asked only about an unknown name.
        let mut session = context.unsynced().await?;
        if !session.dev_cvm(typed).is_ok_and(|cvm| cvm.is_due(umbra_store::now())) {
            session = context.session().await?;
        }
        let cvm = session.dev_cvm(typed)?;
        let is_down = |home| Local::at(home).running().is_none();
        if !cvm.should_run()
            || cvm.has_expired(umbra_store::now())
            || session.device.local_home(&cvm).is_some_and(is_down)
        {
            let name = session.cvm_name(&cvm);
            bail!("{name} is not running; start it with `umbra cvm start {name}` or `umbra up`");
        }
        Ok(Self { session, cvm, workspace: None })
    }

    pub(crate) async fn at(context: &'a Context, Place { cvm, workspace }: Place) -> Result<Self> {
        Ok(Self { workspace, ..Self::find(context, cvm.as_deref()).await? })
    }

    /// How ssh reaches the sandbox.
    pub(crate) fn route(&self) -> Result<Route> {
        Route::to(&self.session, &self.cvm)
    }

    /// ssh with these options, running `words` exactly, or without any a login shell.
    pub(crate) fn ssh(&self, options: &[&str], words: &[impl AsRef<OsStr>]) -> Result<Command> {
        Ok(self.route()?.ssh(options, self.workspace.as_deref(), words))
    }

    /// ssh without a terminal, for a command that is hung up on when the connection ends, as it would
    /// be with one. An agent must not go on unseen after Ctrl-C.
    pub(crate) fn tied(&self, words: &[impl AsRef<OsStr>]) -> Result<Command> {
        let tie = [
            "exec",
            "setpriv",
            "--pdeathsig",
            "HUP",
            "catatonit",
            "-g",
            "--",
            "bash",
            "-c",
            r#""$@""#,
            "bash",
        ];
        let words = words.iter().map(AsRef::as_ref);
        let tie = tie.iter().map(OsStr::new).filter(|_| words.len() > 0);
        self.ssh(&["-T"], &tie.chain(words.clone()).collect::<Vec<_>>())
    }

    /// Runs a command with its input, output and error piped, and ends with its exit code.
    pub(crate) async fn piped(&self, words: &[impl AsRef<OsStr>]) -> Result<()> {
        let ssh = self.tied(words)?;
        if !is_on_terminal() {
            return exit::like(self.run_shown(ssh, Shown::All).await?);
        }
        // ssh writes into our pipes, so it must not outlive this process.
        let signalled = until_signal()?;
        tokio::select! {
            biased;
            interrupted = signalled => Err(interrupted),
            status = self.run_shown(ssh, Shown::All) => exit::like(status?),
        }
    }

    /// Opens a stream to a new sshd in the sandbox.
    pub(crate) async fn enter(&self) -> Result<(Link, Stream), MeshError> {
        let device = &self.session.device;
        let connect = async || {
            device
                .connect(device.team().cvms.get(&self.cvm.id).unwrap_or(&self.cvm), PATIENCE)
                .await
        };
        let link = match connect().await {
            // Its host has restarted it.
            Err(MeshError::Unreachable(_)) if self.unlock().await => connect().await,
            // It may have moved since this device last synced.
            Err(MeshError::Unreachable(_)) if device.connect_any(PATIENCE).await.is_ok() => {
                connect().await
            }
            connected => connected,
        };
        let link = link?.link;
        link.open_ssh().await.map(|stream| (link, stream))
    }

    async fn unlock(&self) -> bool {
        let device = &self.session.device;
        let team = self.session.team();
        let Some(cvm) = team.cvms.get(&self.cvm.id).filter(|it| !it.kept.is_empty()) else {
            return false;
        };
        let addresses = device.addresses(cvm);
        // A key is released by the newest ledger that can be had, which may have withdrawn its trust.
        if !device.is_locked(cvm).await {
            return false;
        }
        let _ = device.connect_any(PATIENCE).await;
        let team = device.team();
        let unlocked = device.unlock(team.cvms.get(&cvm.id).unwrap_or(cvm), &addresses).await;
        if !unlocked
            .inspect_err(|error| output::warn(format_args!("{} is locked: {error}", cvm.name)))
            .unwrap_or(false)
        {
            return false;
        }
        // The node that takes over the port needs a moment.
        tokio::time::sleep(Duration::from_secs(3)).await;
        true
    }

    /// Waits until the sandbox can be entered again, for as long as there is reason to hope.
    pub(crate) async fn await_return(&self) -> Result<()> {
        let mut pause = Duration::from_millis(250);
        loop {
            tokio::time::sleep(pause).await;
            let is_wanted =
                || self.session.team().cvms.get(&self.cvm.id).is_some_and(Cvm::should_run);
            match self.enter().await {
                Ok(_) => return Ok(()),
                Err(error) if error.is_refusal() => return Err(error).context("cannot reconnect"),
                Err(_) if !is_wanted() => bail!("{} has been stopped", self.cvm.name),
                Err(_) => pause = (2 * pause).min(Duration::from_secs(4)),
            }
        }
    }
}
