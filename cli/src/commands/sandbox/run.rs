//! `run`: one command in a CVM that is thrown away afterwards.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use tokio::time::timeout;
use umbra_client::catalog::Entry;
use umbra_client::cvm::retained::Claim;
use umbra_client::cvm::{self, Location, Spec, local};
use umbra_client::sandbox::{Devcontainer, Sandbox};
use umbra_ledger::act::{CvmRole, Size};
use umbra_rules::Name;
use umbra_transfer::{Include, Received};

use super::devcontainer;
use super::run_result::RunResult;
use super::{IncludeArgs, collect, copy_report};
use crate::commands::fleet::launch::{SizeArgs, managed_provider, profiles_or_default};
use crate::context::Context;
use crate::terminal::{self, Shown, until_signal};
use crate::{exit, input, output};

/// Where the copy of the folder goes, in the sandbox's home.
pub(crate) const WORK: &str = "work";
/// The command is ended this long before the CVM's time to live is over, to leave time for the copy back.
const COPY_BACK_TIME: Duration = Duration::from_secs(120);
/// How long after `--timeout` the device ends a command that the sandbox has not.
const KILL_TIME: Duration = Duration::from_secs(10);

/// Run a command in a new CVM, and terminate the CVM afterwards
///
/// With --timeout, the command is ended after that long. `run` then exits with 124, and still copies back.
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
    /// Run in the sandbox itself, although the folder has a dev container
    #[arg(long, requires = "copy")]
    no_devcontainer: bool,
    #[command(flatten)]
    include: IncludeArgs,
    /// Set this variable for the command
    #[arg(long = "env", value_name = "K=V", value_parser = OsStringValueParser::new().try_map(assignment))]
    environment: Vec<OsString>,
    /// The CVM's name [default: run-, and six random digits]
    #[arg(long)]
    name: Option<Name>,
    /// Leave the CVM running afterwards, until its --ttl
    #[arg(long)]
    keep: bool,
    /// Write {cvm, exit_code, seconds, changed, blocked} to this file, as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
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
        let file = self.result.as_deref().map(RunResult::create_file).transpose()?;
        let mut result = RunResult::default();
        let outcome = self.run_in_new_cvm(context, &mut result).await;
        file.map(|file| result.write(file, &outcome)).transpose()?;
        outcome
    }

    async fn run_in_new_cvm(&self, context: &Context, result: &mut RunResult) -> Result<()> {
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
        let random =
            || format!("run-{:.6}", umbra_ledger::Hash(umbra_ledger::random()).short()).parse();
        let name: Name = self.name.clone().map_or_else(random, Ok)?;
        let spec = Spec {
            size: self.size.over(Size::default()),
            profiles: profiles_or_default(client, self.profiles.clone())?,
            expires: Some(client.time_in(self.ttl)),
            is_attended: !self.keep,
            ..Spec::new(name.clone(), CvmRole::Dev, location)
        };

        // From here on, a signal must not leave the CVM behind.
        let signalled = until_signal()?;
        let launched = cvm::launch(client, spec).await;
        let is_anothers = matches!(launched, Err(umbra_client::Error::Exists(..)));
        let Some(cvm) = client.cvm(name.as_str()).ok().filter(|_| !is_anothers) else {
            return Ok(launched.map(drop)?);
        };
        let keeps = self.keep && launched.is_ok();
        result.cvm = Some(name.clone());
        let mut sandbox = Sandbox::new(client, cvm);
        let mut claim = None;
        let outcome = tokio::select! {
            biased;
            interrupted = signalled => Err(interrupted),
            outcome = async { launched?; self.work(&mut sandbox, include, context.timeout, &mut claim, result).await } => outcome,
        };
        let is_late = claim.is_none() && sandbox.cvm().has_expired(client.now());
        if self.result.is_some() {
            result.add_blocked(&sandbox).await;
        }
        match (claim, &outcome) {
            (None, _) if keeps => {}
            (None, _) => cvm::discard(client, &sandbox.cvm()).await?,
            (Some(claim), Ok(Outcome { received: Some(received), .. })) => {
                result.add_changed(received);
                collect::finish(&sandbox, claim, received, keeps).await?
            }
            (Some(claim), _) => collect::keep(&sandbox, claim).await?,
        }
        if keeps && sandbox.cvm().should_be_reachable(client.now()) {
            let until = output::clock(sandbox.cvm().expires.unwrap_or(0));
            output::note(format_args!(
                "{name} runs until {until}. Enter it with `umbra ssh --cvm {name}`, or end it with `umbra cvm terminate {name}`."
            ));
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
        limit: Option<Duration>,
        claim: &mut Option<Claim>,
        result: &mut RunResult,
    ) -> Result<Outcome> {
        let mut baseline = None;
        if let Some(folder) = &self.copy {
            let sent = sandbox.send(folder.join("."), WORK.into(), include.clone()).await?;
            sent.iter().for_each(copy_report::print_sent);
            baseline = sent.filter(|_| self.copy_back).map(|sent| sent.baseline);
            sandbox.workspace = Some(WORK.into());
        }
        if let Some(container) = self.devcontainer() {
            devcontainer::build(&container, sandbox, true, &self.include).await?;
        }
        let program = self.command.first().and_then(|it| Path::new(it).file_name());
        let name = program
            .and_then(|it| it.to_str()?.parse::<Name>().ok().filter(|name| it == name.as_str()));
        let agent =
            name.and_then(|name| Entry::load(sandbox.client().config(), &name).ok()??.agent);
        sandbox.install_agent_settings(agent.as_slice()).await;
        let Some(baseline) = baseline else {
            return Ok(Outcome {
                status: Some(self.command(sandbox, limit, result).await?),
                received: None,
            });
        };
        let claim = claim.insert(Claim::retain(sandbox, &baseline).await?);
        let client = sandbox.client();
        let cvm = sandbox.cvm();
        let left = Duration::from_millis(cvm.expires.unwrap_or(0).saturating_sub(client.now()));
        let left = left.saturating_sub((self.ttl / 4).min(COPY_BACK_TIME));
        let status = timeout(left, self.command(sandbox, limit, result)).await.ok().transpose()?;
        // A timer stands still while a laptop sleeps, so the CVM may have ended during the command.
        let status = status.filter(|_| !cvm.has_expired(client.now()));
        if cvm.has_expired(client.time_in(COPY_BACK_TIME)) {
            claim.resume().await?;
        }
        let received = sandbox.copy_back(baseline, include).await.context("cannot copy back")?;
        Ok(Outcome { status, received: Some(received) })
    }

    fn devcontainer(&self) -> Option<Devcontainer> {
        Devcontainer::of(self.copy.as_ref()?).filter(|_| !self.no_devcontainer)
    }

    async fn command(
        &self,
        sandbox: &Sandbox,
        limit: Option<Duration>,
        result: &mut RunResult,
    ) -> Result<ExitStatus> {
        let mut sandbox = sandbox.clone();
        sandbox.environment.clone_from(&self.environment);
        // The sandbox ends the command itself, so that it has stopped writing before the copy back.
        let seconds = limit.map(|limit| limit.as_secs_f64().max(0.001).to_string());
        let timer = seconds.iter().flat_map(|seconds| ["timeout", "--kill-after=2", seconds]);
        let container = self.devcontainer();
        let enter = container.iter().flat_map(|_| Devcontainer::script("run"));
        let command =
            Vec::from_iter(timer.map(OsString::from).chain(enter).chain(self.command.clone()));
        let _ports = container.and_then(|it| devcontainer::forward_ports(&it, &sandbox));
        let (ssh, shown) = match terminal::is_interactive() {
            true => (sandbox.ssh(&["-t"], &command)?, Shown::Interactive),
            false => (sandbox.command(&command)?, Shown::All),
        };
        let started = Instant::now();
        let running =
            crate::notify::ring_during(&sandbox, terminal::run(sandbox.client(), ssh, shown));
        let status = timeout(limit.map_or(Duration::MAX, |limit| limit + KILL_TIME), running).await;
        result.seconds = started.elapsed().as_secs_f64();
        let status = status.ok().transpose()?;
        // `timeout` exits with 124, or is itself killed together with a command that ignores it.
        let was_ended = status.is_none_or(|status| matches!(status.code(), Some(124 | 137 | 255)));
        match status.filter(|_| !was_ended || limit.is_none_or(|limit| started.elapsed() < limit)) {
            Some(status) => Ok(status),
            None => {
                output::note("The command was ended, because its --timeout ran out.");
                Ok(ExitStatus::from_raw(i32::from(exit::COMMAND_TIMED_OUT) << 8))
            }
        }
    }
}

fn assignment(text: OsString) -> Result<OsString, &'static str> {
    let name =
        text.to_string_lossy().split_once('=').map(|(name, _)| name.to_owned()).unwrap_or_default();
    let is_valid = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_valid.then_some(text).ok_or("give NAME=VALUE, with a name of letters, digits and _")
}

struct Outcome {
    /// `None` if the command was ended because its time was up.
    status: Option<ExitStatus>,
    received: Option<Received>,
}
