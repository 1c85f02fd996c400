//! `run`: one command in a CVM that is thrown away afterwards.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use umbra_client::cvm::retained::Claim;
use umbra_client::cvm::{self, Location, Spec, local};
use umbra_client::sandbox::Sandbox;
use umbra_ledger::act::{CvmRole, Size};
use umbra_rules::Name;
use umbra_transfer::{Include, Received};

use super::{IncludeArgs, collect, copy_report};
use crate::commands::fleet::launch::{SizeArgs, managed_provider, profiles_or_default};
use crate::context::Context;
use crate::terminal::{self, Shown, until_signal};
use crate::{exit, input};

/// Where the copy of the folder goes, in the sandbox's home.
pub(crate) const WORK: &str = "work";
/// The command is ended this long before the CVM's time to live is over, to leave time for the copy back.
const COPY_BACK_TIME: Duration = Duration::from_secs(120);

/// Run a command in a new CVM, and terminate the CVM afterwards
#[derive(Debug, clap::Args)]
#[command(mut_arg("patterns", |include| include.requires("copy")))]
pub(crate) struct Run {
    /// Attach this profile
    #[arg(long = "profile", value_name = "PROFILE")]
    profiles: Vec<Name>,
    /// Run in a copy of this folder, without what git ignores and without untracked files that hold a key
    #[arg(long, value_name = "DIR")]
    copy: Option<PathBuf>,
    /// Bring the changes and commits back, except for what git ignores. `umbra undo` reverts that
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
    #[arg(long, ignore_case = true, conflicts_with = "on", value_parser = managed_provider())]
    provider: Option<Location>,
    #[command(flatten)]
    size: SizeArgs,
    /// The command. Its arguments are passed exactly, and no shell reads them
    #[arg(trailing_var_arg = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Run {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        if let Some(folder) = &self.copy {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        }
        let include = self.include.compile(&[])?;
        let client = &local::open_or_found(&context.config, input::identity(None)).await?;
        local::up(client, &[CvmRole::Gateway]).await?;
        let location = self
            .provider
            .clone()
            .map_or_else(|| Location::host_or_default(&client.team(), self.on.as_ref()), Ok)?;
        if location == Location::Local {
            // Building the image may take minutes, which must not count against the time to live.
            umbra_client::image::prepare_sandbox(&context.config, &client.team().sandbox)?;
        }
        let name: Name =
            format!("run-{:.6}", umbra_ledger::Hash(umbra_ledger::random()).short()).parse()?;
        let spec = Spec {
            size: self.size.over(Size::default()),
            profiles: profiles_or_default(client, self.profiles.clone())?,
            expires: Some(client.time_in(self.ttl)),
            ..Spec::new(name.clone(), CvmRole::Dev, location)
        };

        // From here on, a signal must not leave the CVM behind.
        let signalled = until_signal()?;
        let launched = cvm::launch(client, spec).await;
        let Ok(cvm) = client.cvm(name.as_str()) else { return Ok(launched.map(drop)?) };
        let mut sandbox = Sandbox::new(client, cvm);
        let mut claim = None;
        let outcome = tokio::select! {
            biased;
            interrupted = signalled => Err(interrupted),
            outcome = async { launched?; self.work(&mut sandbox, include, &mut claim).await } => outcome,
        };
        let is_late = claim.is_none() && sandbox.cvm().has_expired(client.now());
        match (claim, &outcome) {
            (None, _) => cvm::discard(client, &sandbox.cvm()).await?,
            (Some(claim), Ok(Outcome { received: Some(received), .. })) => {
                collect::finish(&sandbox, claim, received).await?
            }
            (Some(claim), _) => collect::keep(&sandbox, claim).await?,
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
        sandbox: &mut Sandbox,
        include: Include,
        claim: &mut Option<Claim>,
    ) -> Result<Outcome> {
        let mut baseline = None;
        if let Some(folder) = &self.copy {
            let sent = sandbox.send(folder.join("."), WORK.into(), include.clone()).await?;
            sent.iter().for_each(copy_report::print_sent);
            baseline = sent.filter(|_| self.copy_back).map(|sent| sent.baseline);
            sandbox.workspace = Some(WORK.into());
        }
        let Some(baseline) = baseline else {
            return Ok(Outcome { status: Some(self.command(sandbox).await?), received: None });
        };
        let claim = claim.insert(Claim::retain(sandbox, &baseline).await?);
        let client = sandbox.client();
        let cvm = sandbox.cvm();
        let left = Duration::from_millis(cvm.expires.unwrap_or(0).saturating_sub(client.now()));
        let limit = left.saturating_sub((self.ttl / 4).min(COPY_BACK_TIME));
        let status = tokio::time::timeout(limit, self.command(sandbox)).await.ok().transpose()?;
        // A timer stands still while a laptop sleeps, so the CVM may have ended during the command.
        let status = status.filter(|_| !cvm.has_expired(client.now()));
        if cvm.has_expired(client.time_in(COPY_BACK_TIME)) {
            claim.resume().await?;
        }
        let received = sandbox.copy_back(baseline, include).await.context("cannot copy back")?;
        Ok(Outcome { status, received: Some(received) })
    }

    async fn command(&self, sandbox: &Sandbox) -> Result<ExitStatus> {
        let (ssh, shown) = match std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
            true => (sandbox.ssh(&["-t"], &self.command)?, Shown::Interactive),
            false => (sandbox.command(&self.command)?, Shown::All),
        };
        crate::notify::ring_during(sandbox, terminal::run(sandbox.client(), ssh, shown)).await
    }
}

struct Outcome {
    /// `None` if the command was ended because its time was up.
    status: Option<ExitStatus>,
    received: Option<Received>,
}
