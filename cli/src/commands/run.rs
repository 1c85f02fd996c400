//! `run`: one command in a CVM that is thrown away afterwards.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, ensure};
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;
use umbra_transfer::{Include, Received};

use super::fleet::Fleet;
use super::launch::{Plan, SizeArgs, Where};
use super::retained::Claim;
use crate::context::Context;
use crate::copy::{self, IncludeArgs};
use crate::defaults::Defaults;
use crate::remote::{Remote, Shown, until_signal};
use crate::{exit, input};

/// Where the copy of the folder goes, in the sandbox's home.
pub(super) const WORK: &str = "work";
/// How long before the time to live is over the command is ended, to bring its changes back.
const COPYING: Duration = Duration::from_secs(120);

/// Run a command in a new CVM, and terminate that afterwards
#[derive(Debug, clap::Args)]
#[command(mut_arg("patterns", |include| include.requires("copy")))]
pub(crate) struct Run {
    /// Attach this profile
    #[arg(long = "profile", value_name = "PROFILE")]
    profiles: Vec<Name>,
    /// Run in a copy of this folder, without what git ignores and without untracked files that hold a key
    #[arg(long, value_name = "DIR")]
    copy: Option<PathBuf>,
    /// Bring the changes and commits back, but for what git ignores. `umbra undo` takes them back again
    #[arg(long, requires = "copy")]
    copy_back: bool,
    #[command(flatten)]
    include: IncludeArgs,
    /// End the CVM after this long, even if this command is killed. Work that has not come back is kept for 7 days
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
        let include = self.include.compile()?;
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
        let signalled = until_signal()?;
        let launched = session.launch(plan, place).await;
        let Ok(cvm) = session.cvm(name.as_str()) else { return launched.map(drop) };
        let mut remote = Remote { session, cvm, workspace: None };
        let mut claim = None;
        let outcome = tokio::select! {
            biased;
            interrupted = signalled => Err(interrupted),
            outcome = async { launched?; self.work(&mut remote, include, &mut claim).await } => outcome,
        };
        let is_late = claim.is_none() && remote.cvm.has_expired(umbra_store::now());
        match (claim, &outcome) {
            (None, _) => remote.session.terminate(&remote.cvm).await?,
            (Some(claim), Ok(Outcome { received: Some(received), .. })) => {
                remote.conclude(claim, received).await?
            }
            (Some(claim), _) => remote.keep_uncollected(claim).await?,
        }
        let late = |why: &str| Err(exit::with(exit::OWN_FAILURE, why));
        match outcome.map(|outcome| outcome.status) {
            Ok(Some(status)) if status.success() || !is_late => exit::like(status),
            Err(error) if !is_late => Err(error),
            Ok(None) => late("the time to live ran out, so the command was ended"),
            _ => late("the time to live is over"),
        }
    }

    /// `claim` is set once the sandbox may have work that the user wants back.
    async fn work(
        &self,
        remote: &mut Remote<'_>,
        include: Include,
        claim: &mut Option<Claim>,
    ) -> Result<Outcome> {
        let mut baseline = None;
        if let Some(folder) = &self.copy {
            let sent = remote.send(folder.join("."), WORK.into(), include.clone()).await?;
            sent.iter().for_each(copy::tell_of_sent);
            baseline = sent.filter(|_| self.copy_back).map(|sent| sent.baseline);
            remote.workspace = Some(WORK.into());
        }
        let Some(baseline) = baseline else {
            return Ok(Outcome { status: Some(self.command(remote).await?), received: None });
        };
        *claim = Some(remote.retain_work(&baseline).await?);
        let left = remote.cvm.expires.unwrap_or(0).saturating_sub(umbra_store::now());
        let limit = Duration::from_millis(left).saturating_sub((self.ttl / 4).min(COPYING));
        let status = tokio::time::timeout(limit, self.command(remote)).await.ok().transpose()?;
        // A timer stands still while a laptop sleeps, so the CVM may have ended under the command.
        let status = status.filter(|_| !remote.cvm.has_expired(umbra_store::now()));
        if remote.cvm.has_expired(input::from_now(COPYING)) {
            remote.resume().await?;
        }
        Ok(Outcome { status, received: Some(remote.copy_back(baseline, include).await?) })
    }

    async fn command(&self, remote: &Remote<'_>) -> Result<ExitStatus> {
        if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
            remote.run_shown(remote.ssh(&["-t"], &self.command)?, Shown::Interactive).await
        } else {
            remote.run_shown(remote.tied(&self.command)?, Shown::All).await
        }
    }
}

struct Outcome {
    /// `None` if the command was ended because its time was up.
    status: Option<ExitStatus>,
    received: Option<Received>,
}
