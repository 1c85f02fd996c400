//! Private files that a sandbox's commit would overwrite.
//!
//! git silently overwrites an ignored file, such as `.env`, when it merges or checks out a commit with that
//! path. A copy leaves such a file alone but backs it up, so that `undo` can restore it.

use std::path::Path;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::install::{copy_tree, install_copy, install_link};
use super::replay::ReplayOutcome;
use crate::Result;
use crate::content::Content;
use crate::error::IoContext;
use crate::git::{Oid, Repository};
use crate::paths::{RealFolders, to_path};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Guard {
    /// The absolute path of the working tree. `path` is absolute too.
    pub(crate) top: BString,
    pub(crate) path: BString,
    pub(crate) content: Content,
    /// The blobs that the sandbox's commits have at `path`. Any other content is the user's, and is spared.
    pub(crate) blobs: Vec<Oid>,
}

impl Guard {
    pub(super) fn back_up(&self, backup: &Path) -> Result<()> {
        let path = to_path(&self.path);
        match self.content {
            Content::File { .. } => copy_tree(path, backup).context("keep a copy of", path),
            _ => Ok(()),
        }
    }

    pub(super) fn restore(&self, backup: &Path, outcome: &mut ReplayOutcome) -> Result<()> {
        let path = to_path(&self.path);
        if RealFolders::default().create_parents(path)? {
            let found = Content::of(path)?;
            if found.as_ref() == Some(&self.content) {
                return Ok(());
            } else if found.map_or(Ok(true), |found| self.is_from_a_commit(&found))? {
                outcome.files += 1;
                outcome.restored.push(path.to_owned());
                return match &self.content {
                    Content::Link { target } => install_link(to_path(target), path),
                    _ => install_copy(backup, path),
                };
            }
        }
        outcome.spare_file(path, Some(backup));
        Ok(())
    }

    fn is_from_a_commit(&self, found: &Content) -> Result<bool> {
        let Some(Repository { git, .. }) = Repository::at(to_path(&self.top))? else {
            return Ok(false);
        };
        let oid = match found {
            Content::Link { target } => git.run_with_input(&["hash-object", "--stdin"], target)?,
            Content::File { .. } => git.run(&["hash-object".as_ref(), to_path(&self.path)])?,
            _ => return Ok(false),
        };
        Ok(self.blobs.iter().any(|blob| blob.as_bytes() == oid.trim_ascii()))
    }
}
