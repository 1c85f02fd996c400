//! `undo`: taking back a copy from a sandbox.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;
use umbra_transfer::{Direction, SparedFile, SparedRef, UNDO_RETENTION};

use crate::context::Context;
use crate::output::{self, counted};

/// Put files and branches back as they were before the last copy from a sandbox into this folder
///
/// What you have changed since stays as it is. Run it again to undo the copy before that one.
#[derive(Debug, clap::Args)]
pub(crate) struct Undo {
    /// The folder
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Redo the copy that was last undone
    #[arg(long)]
    redo: bool,
}

impl Undo {
    pub(crate) fn run(self, context: &Context) -> Result<()> {
        let store = context.config.transfers();
        store.prune()?;
        let direction = if self.redo { Direction::Redo } else { Direction::Undo };
        let Some(undone) = store.replay(&self.folder, direction)? else {
            bail!(
                "there is no copy into {} to {}; copies are kept for {} days",
                std::path::absolute(&self.folder)?.display(),
                if self.redo { "redo" } else { "undo" },
                UNDO_RETENTION.as_secs() / 86_400
            );
        };
        let mut spared = Vec::new();
        for SparedFile { path, backup } in &undone.spared_files {
            let kept = backup.as_ref().map(|it| format!("; the other version is {}", it.display()));
            output::warn(format_args!(
                "{} has changed since, and stays{}",
                path.display(),
                kept.unwrap_or_default()
            ));
            spared.push(path.to_string_lossy().into_owned());
        }
        for SparedRef { repository, name, has_moved } in &undone.spared_refs {
            let why = match (name == "HEAD", has_moved) {
                (true, _) => {
                    "has moved since, and stays, so git shows the files that were put back as uncommitted changes"
                }
                (false, true) => "has moved since, and stays",
                (false, false) => "is checked out, and stays",
            };
            let short = name.to_string().replace("refs/heads/", "");
            output::warn(format_args!("{short} in {} {why}", repository.display()));
            spared.push(name.to_string());
        }
        for path in &undone.restored {
            output::warn(format_args!(
                "git had overwritten {}, which is now as it was when the copy came; if git tracks it, take care not to commit it",
                path.display()
            ));
        }
        let destination = undone.destination.to_string_lossy();
        let counts =
            format!("{} and {}", counted(undone.files, "file"), counted(undone.refs, "ref"));
        let text = match direction {
            Direction::Undo => format!(
                "Undid the copy into {destination}: {counts}. `umbra undo --redo` makes it again."
            ),
            Direction::Redo => format!("Made the copy into {destination} again: {counts}."),
        };
        let value = json!({"destination": destination, "files": undone.files, "refs": undone.refs, "spared": spared});
        context.result(value, output::sanitize(&text));
        Ok(())
    }
}
