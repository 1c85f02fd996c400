//! `cvm collect`, and the end of `run --copy-back`: bringing a retained CVM's work back.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use umbra_client::cvm::retained::{self, Claim};
use umbra_client::sandbox::Sandbox;
use umbra_transfer::Received;

use super::run::WORK;
use super::{IncludeArgs, copy_report};
use crate::context::Context;
use crate::exit;
use crate::output::{self, clock, counted};

/// Bring back the work of a `run --copy-back` that was cut short, and then delete its CVM
#[derive(Debug, clap::Args)]
pub(crate) struct Collect {
    /// The CVM: NAME, or OWNER/NAME for another member's
    cvm: String,
    /// Where the folder that was sent is now, if it has moved
    folder: Option<PathBuf>,
    #[command(flatten)]
    include: IncludeArgs,
}

impl Collect {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let name = &self.cvm;
        let cvm = client.dev_cvm(Some(name))?;
        let Some(mut baseline) = retained::baseline(client, &cvm)? else {
            bail!(
                "{name} is not from a `run --copy-back` on this device; `umbra cp {name}:PATH DIR` gets its files"
            );
        };
        if let Some(folder) = self.folder {
            baseline = baseline.moved_to(&folder)?;
        }
        ensure!(
            baseline.folder().is_dir(),
            "there is no folder {}; if it has moved, give its new place after the CVM's name",
            baseline.folder().display()
        );
        let include = self.include.compile(baseline.included())?;
        context.config.transfers().prune()?;
        let sandbox = Sandbox::new(client, cvm);
        let claim = Claim::revive(&sandbox).await?;
        let received = match sandbox.copy_back(baseline, include).await {
            Ok(received) => received,
            Err(error) => {
                keep(&sandbox, claim).await?;
                return Err(anyhow::Error::from(error).context("cannot copy back"));
            }
        };
        finish(&sandbox, claim, &received, false).await?;
        if context.json {
            output::json(&serde_json::Value::from_iter(copy_report::json_of_received(&received)));
        }
        Ok(())
    }
}

/// Stops a CVM whose work has not come back, and says how to get that work.
pub(super) async fn keep(sandbox: &Sandbox, claim: Claim) -> Result<()> {
    let stopped = claim.stop().await;
    let cvm = sandbox.cvm();
    let name = &cvm.name;
    let until = clock(cvm.deletion_time().unwrap_or(0));
    output::note(format_args!(
        "{name} is stopped, and kept until {until}. `umbra cvm collect {name}` brings its work back, and `umbra cvm terminate {name}` gives that up."
    ));
    Ok(stopped?)
}

/// Prints what was `received`, and deletes the CVM unless the user `keeps` it or it still has files that
/// they may want.
pub(super) async fn finish(
    sandbox: &Sandbox,
    claim: Claim,
    received: &Received,
    keeps: bool,
) -> Result<()> {
    let name = sandbox.cvm().name;
    let files = received.added.len()
        + received.replaced.len()
        + received.deleted.len()
        + received.conflicts.len();
    match files {
        0 => output::note("Brought back no changed file."),
        _ => output::note(format_args!("Brought back changes to {}.", counted(files, "file"))),
    }
    let fetch = format!("For 7 days, `umbra cp {name}:{WORK}/PATH DIR` fetches them.");
    copy_report::print_received(received, received.has_uncopied_ignored.then_some(&fetch));
    if keeps && !received.has_uncopied_work {
        claim.release().await
    } else {
        claim.finish(received).await
    }?;
    if received.has_uncopied_work {
        let why = format!(
            "not all of the work could be copied, so {name} is stopped and kept; `umbra cvm start {name}` lets you look"
        );
        return Err(exit::with(exit::FAILED, why));
    }
    Ok(())
}
