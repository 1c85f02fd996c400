//! `cp`: files to and from a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::Value;
use umbra_transfer::Include;

use crate::context::Context;
use crate::copy::{self, IncludeArgs};
use crate::remote::{Remote, from_home};
use crate::{exit, output};

/// Copy a file or a folder to or from a sandbox
///
/// Of a folder, what git ignores is not copied, and no untracked file that holds a key goes in. Of a
/// repository go its history and branches, and not its credentials, hooks or stashes. `umbra undo`
/// takes back a copy from a sandbox.
#[derive(Debug, clap::Args)]
pub(crate) struct Cp {
    /// A path here, or CVM:PATH. With one dev CVM, :PATH will do
    #[arg(value_name = "SRC")]
    from: OsString,
    /// Likewise
    #[arg(value_name = "DST")]
    to: OsString,
    #[command(flatten)]
    include: IncludeArgs,
}

/// What `--json` adds to the source and the destination.
type Fields = Vec<(&'static str, Value)>;

impl Cp {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let include = self.include.compile()?;
        let fields = match (in_sandbox(&self.from), in_sandbox(&self.to)) {
            (None, Some((cvm, to))) => {
                self.send(&Remote::find(context, cvm).await?, to, include).await?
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

    async fn send(&self, remote: &Remote<'_>, to: &OsStr, include: Include) -> Result<Fields> {
        let sent = remote.send((&self.from).into(), from_home(to).into(), include).await?;
        let Some(sent) = sent else { return Ok(Fields::new()) };
        copy::tell_of_sent(&sent);
        remote.session.context.transfers().remember(&remote.cvm.id.to_string(), &sent.baseline)?;
        Ok(copy::json_of_sent(&sent).into())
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
        let received = match Remote::find(context, cvm).await {
            Ok(remote) => remote.receive(from, to, include).await?,
            // The CVM of a `run` that has ended is started for as long as the copy takes.
            Err(error) => {
                let session = context.unsynced().await?;
                let retained = session.dev_cvm(cvm).ok().filter(|cvm| cvm.retained.is_some());
                let retained = retained.ok_or(error)?;
                let (mut remote, claim) =
                    Remote::revive(context.session().await?, retained).await?;
                let received = remote.receive(from, to, include).await;
                remote.put_away(claim).await?;
                received?
            }
        };
        copy::tell_of_received(
            &received,
            Some("--include PATTERN, or their own path, fetches them."),
        );
        ensure!(!received.has_left_work, "not all of it could be copied");
        Ok(copy::json_of_received(&received).into())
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
