//! `run`: one command in a CVM that is thrown away afterwards.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;

use super::fleet::Fleet;
use super::launch::{Plan, SizeArgs, Where};
use crate::context::Context;
use crate::defaults::Defaults;
use crate::remote::Remote;
use crate::{exit, input, output, transfer};

/// Where the copy of the folder goes, in the sandbox's home.
const WORK: &str = "work";
/// How long before the time to live is over the command is ended, to bring its changes back.
const COPYING: Duration = Duration::from_secs(120);

/// Run a command in a new CVM, and terminate that afterwards
#[derive(Debug, clap::Args)]
pub(crate) struct Run {
    /// Attach this profile
    #[arg(long = "profile", value_name = "PROFILE")]
    profiles: Vec<Name>,
    /// Run in a copy of this folder
    #[arg(long, value_name = "DIR")]
    copy: Option<PathBuf>,
    /// Bring the changes home. Git's hooks and configuration, and links that lead out, are left
    #[arg(long, requires = "copy")]
    copy_back: bool,
    /// End the CVM after this long at the latest, even if this command has been killed
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = input::duration)]
    ttl: Duration,
    /// Run it on this host [default: the team's default host, or else this machine]
    #[arg(long, value_name = "HOST")]
    on: Option<Name>,
    /// Run it at this provider
    #[arg(long, ignore_case = true, conflicts_with = "on")]
    provider: Option<Fleet>,
    #[command(flatten)]
    size: SizeArgs,
    /// The command. Its arguments are passed exactly, and no shell reads them
    #[arg(trailing_var_arg = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Run {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        if let Some(folder) = &self.copy {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        }
        let (mut session, _) = super::up::bring_up(context, None, &[CvmRole::Gateway]).await?;
        let name: Name =
            format!("run-{}", &umbra_ledger::Hash(umbra_ledger::random()).short()[..6]).parse()?;
        let mut plan = Plan::new(name.clone(), CvmRole::Dev);
        let place = match self.provider {
            Some(fleet) => Where::Fleet(fleet),
            None => Where::default_or(&session.team(), self.on.as_ref())?,
        };
        if matches!(place, Where::Local) {
            super::image::prepare_sandbox(context, &session.team().sandbox)?;
        }
        plan.size = self.size.over(plan.size);
        plan.profiles = Defaults::profiles_unless(&session.device, self.profiles.clone())?;
        plan.expires = Some(input::from_now(self.ttl));
        // From here on, a signal must not leave the CVM behind.
        let [mut interrupt, mut terminate, mut hang_up] = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ];
        let launched = session.launch(plan, place).await;
        let Ok(cvm) = session.cvm(name.as_str()) else { return launched.map(drop) };
        let mut remote = Remote { session, cvm, workspace: None };
        let mut is_spent = true;
        let outcome = tokio::select! {
            outcome = async { launched?; self.work(&mut remote, &mut is_spent).await } => outcome,
            _ = async { tokio::select! { _ = interrupt.recv() => {} _ = terminate.recv() => {} _ = hang_up.recv() => {} } } => {
                Err(exit::with(exit::OWN_FAILURE, "interrupted"))
            }
        };
        let is_late = remote.cvm.has_expired(umbra_store::now());
        if is_spent || is_late {
            remote.session.terminate(&remote.cvm).await?;
        } else {
            output::note(format_args!(
                "{name} is kept until its time is up; `umbra cp {name}:{WORK} DIR` gets its files."
            ));
        }
        outcome.map_err(|error| {
            if is_late { exit::with(exit::OWN_FAILURE, "the time to live is over") } else { error }
        })
    }

    /// `is_spent` is false while the sandbox has changes that the user wants and has not got.
    async fn work(&self, remote: &mut Remote<'_>, is_spent: &mut bool) -> Result<()> {
        let sent =
            self.copy.as_deref().filter(|_| self.copy_back).map(transfer::survey).transpose()?;
        if let Some(folder) = &self.copy {
            remote.put(folder, WORK.as_ref())?;
            remote.workspace = Some(WORK.into());
        }
        *is_spent = !self.copy_back;
        let is_interactive = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let ssh = if is_interactive {
            remote.ssh(&["-t"], &self.command)?
        } else {
            remote.tied(&self.command)?
        };
        let left = Duration::from_millis(
            remote.cvm.expires.unwrap_or(0).saturating_sub(umbra_store::now()),
        );
        let limit = if self.copy_back {
            left.saturating_sub((self.ttl / 4).min(COPYING))
        } else {
            Duration::MAX
        };
        let status = tokio::time::timeout(
            limit,
            tokio::process::Command::from(ssh).kill_on_drop(true).status(),
        )
        .await;
        if let Some(folder) = self.copy.as_deref().filter(|_| self.copy_back) {
            let changed =
                remote.get(".".as_ref(), Path::new(folder), sent).context("cannot copy back")?;
            output::note(format_args!(
                "Brought back changes to {}.",
                output::counted(changed, "file")
            ));
        }
        *is_spent = true;
        let status = status.map_err(|_| {
            exit::with(
                exit::OWN_FAILURE,
                "the time to live is nearly over, so the command was ended",
            )
        })?;
        exit::like(status.context("cannot run ssh")?)
    }
}
