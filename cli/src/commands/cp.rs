//! `cp`: files to and from a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

use crate::context::Context;
use crate::exit;
use crate::remote::Remote;

/// Copy a file or a folder to or from a sandbox
///
/// When a folder comes from a sandbox, nothing is written outside it or through a link. Of a
/// repository come its commits, and not its hooks or configuration.
#[derive(Debug, clap::Args)]
pub(crate) struct Cp {
    /// A path here, or CVM:PATH. With one dev CVM, :PATH will do
    #[arg(value_name = "SRC")]
    from: OsString,
    /// Likewise
    #[arg(value_name = "DST")]
    to: OsString,
}

impl Cp {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        match (in_sandbox(&self.from), in_sandbox(&self.to)) {
            (None, Some((cvm, to))) => {
                Remote::find(context, cvm).await?.put(Path::new(&self.from), to)?
            }
            (Some((cvm, from)), None) => {
                Remote::find(context, cvm).await?.get(from, Path::new(&self.to), None)?;
            }
            _ => {
                return Err(exit::with(
                    exit::USAGE,
                    "exactly one of the two must be CVM:PATH; write a path here that has a colon as ./PATH",
                ));
            }
        }
        if context.json {
            crate::output::json(
                &serde_json::json!({"from": self.from.to_string_lossy(), "to": self.to.to_string_lossy()}),
            );
        }
        Ok(())
    }
}

/// The CVM, if one is named, and the path in it.
fn in_sandbox(typed: &OsStr) -> Option<(Option<&str>, &OsStr)> {
    let at = typed.as_bytes().iter().position(|byte| *byte == b':')?;
    let (cvm, path) = (str::from_utf8(&typed.as_bytes()[..at]).ok()?, &typed.as_bytes()[at + 1..]);
    let is_name = cvm.split('/').count() <= 2
        && cvm.split('/').all(|part| part.parse::<umbra_rules::Name>().is_ok());
    (is_name || cvm.is_empty()).then(|| (is_name.then_some(cvm), OsStr::from_bytes(path)))
}
