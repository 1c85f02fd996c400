//! `cp`: files to and from a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::Value;
use umbra_client::cvm::retained::Claim;
use umbra_client::sandbox::{Sandbox, from_home};
use umbra_transfer::Include;

use super::{IncludeArgs, copy_report};
use crate::context::Context;
use crate::{exit, output};

/// Copy a file or a folder to or from a sandbox
///
/// In a folder, files that git ignores are not copied, and untracked files that hold a key are not sent.
/// A repository's history and branches are copied, but not its credentials, hooks or stashes.
/// `umbra undo` takes back a copy from a sandbox.
#[derive(Debug, clap::Args)]
pub(crate) struct Cp {
    /// A path here, or CVM:PATH. With one dev CVM, :PATH will do
    #[arg(value_name = "SRC")]
    from: OsString,
    /// A path here, or CVM:PATH
    #[arg(value_name = "DST")]
    to: OsString,
    #[command(flatten)]
    include: IncludeArgs,
}

/// What `--json` adds to the source and the destination.
type Fields = Vec<(&'static str, Value)>;

impl Cp {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let include = self.include.compile(&[])?;
        context.config.transfers().prune()?;
        let fields = match (in_sandbox(&self.from), in_sandbox(&self.to)) {
            (None, Some((cvm, to))) => {
                self.send(&Sandbox::find(&context.config, cvm).await?, to, include).await?
            }
            (Some((cvm, from)), None) => self.receive(context, cvm, from, include).await?,
            _ => {
                return Err(exit::with(
                    exit::USAGE,
                    "exactly one of the two must be CVM:PATH; write a path here that has a colon as ./PATH",
                ));
            }
        };
        if context.json {
            let ends = [("from", &self.from), ("to", &self.to)]
                .map(|(key, it)| (key, it.to_string_lossy().into()));
            output::json(&Value::from_iter(ends.into_iter().chain(fields)));
        }
        Ok(())
    }

    async fn send(&self, sandbox: &Sandbox, to: &OsStr, include: Include) -> Result<Fields> {
        let sent = sandbox.send((&self.from).into(), from_home(to).into(), include).await?;
        let Some(sent) = sent else { return Ok(Fields::new()) };
        copy_report::print_sent(&sent);
        sandbox
            .client()
            .config()
            .transfers()
            .save_baseline(&sandbox.cvm().id.to_string(), &sent.baseline)?;
        Ok(copy_report::json_of_sent(&sent).into())
    }

    async fn receive(
        &self,
        context: &Context,
        cvm: Option<&str>,
        from: &OsStr,
        include: Include,
    ) -> Result<Fields> {
        let from = PathBuf::from(from_home(from));
        let to = PathBuf::from(&self.to);
        let received = match Sandbox::find(&context.config, cvm).await {
            Ok(sandbox) => sandbox.receive(from, to, include).await?,
            // The retained CVM of a finished `run` is started for as long as the copy takes.
            Err(error) => {
                let retained =
                    context.open().await?.dev_cvm(cvm).ok().filter(|cvm| cvm.retained.is_some());
                let retained = retained.ok_or(error)?;
                let sandbox = Sandbox::new(&context.connect().await?, retained);
                let claim = Claim::revive(&sandbox).await?;
                let received = sandbox.receive(from, to, include).await;
                claim.stop().await?;
                received?
            }
        };
        copy_report::print_received(
            &received,
            Some("--include PATTERN, or their own path, fetches them."),
        );
        ensure!(!received.has_uncopied_work, "not all of it could be copied");
        Ok(copy_report::json_of_received(&received).into())
    }
}

/// The CVM, if one is named, and the path in it.
fn in_sandbox(typed: &OsStr) -> Option<(Option<&str>, &OsStr)> {
    let at = typed.as_bytes().iter().position(|byte| *byte == b':')?;
    let cvm = str::from_utf8(&typed.as_bytes()[..at]).ok()?;
    let path = &typed.as_bytes()[at + 1..];
    let is_name = cvm.split('/').count() <= 2
        && cvm.split('/').all(|part| part.parse::<umbra_rules::Name>().is_ok());
    (is_name || cvm.is_empty()).then(|| (is_name.then_some(cvm), OsStr::from_bytes(path)))
}
