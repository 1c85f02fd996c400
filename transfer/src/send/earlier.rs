//! Sending a checkout to a folder that holds an earlier copy of it.

use std::collections::BTreeMap;
use std::path::Path;

use bstr::BString;

use super::selection::Selection;
use crate::baseline::SyncedEntry;
use crate::content::StatHash;
use crate::paths::{is_folder, join, lstat, nul_terminated, under};
use crate::sandbox::{Script, argument};
use crate::{Baseline, Result, Sandbox};

const CLEAR: &str = include_str!("../../inside/clear.sh");

/// What the destination of a copy holds already.
#[derive(Debug, Clone, Copy)]
pub enum Earlier<'a> {
    /// Anything. The copy is laid over it.
    Unknown,
    /// A checkout in which somebody has worked. Only the files that git ignores there are kept.
    Snapshot,
    /// Exactly what `sent` describes, so only differences are sent.
    Seed {
        /// The baseline of the earlier copy.
        sent: &'a Baseline,
        /// Where in the sandbox that copy is, if it is not at the destination yet.
        folder: Option<&'a Path>,
    },
}

/// What need not be sent again.
#[derive(Default)]
pub(super) struct Seed<'a> {
    pub(super) baseline: Option<&'a Baseline>,
    pub(super) unchanged: BTreeMap<BString, SyncedEntry>,
}

impl<'a> Earlier<'a> {
    /// Deletes from `to` what must not stay there, for a copy of the `selection` in `root`.
    pub(super) fn clear(
        self,
        sandbox: &dyn Sandbox,
        to: &Path,
        root: &Path,
        selection: &Selection,
    ) -> Result<Seed<'a>> {
        let run = |kind: &str, from: Option<&Path>, input: &[u8]| {
            let args = [&*argument(to), kind.as_ref(), &from.map(argument).unwrap_or_default()];
            Script { source: CLEAR, args: &args, as_root: false }.run_with_input(
                sandbox,
                input,
                |_| Ok(()),
            )
        };
        let (sent, folder) = match self {
            Self::Unknown => return Ok(Seed::default()),
            Self::Snapshot => return run("snapshot", None, b"").map(|()| Seed::default()),
            Self::Seed { sent, folder } => (sent, folder),
        };
        let mut unchanged = BTreeMap::new();
        let mut stale = Vec::new();
        for (path, synced) in &sent.files {
            let local = under(root, path);
            let selected = selection.entries.get(path);
            if synced.content.is_folder() {
                stale.extend((selected.is_none() || !is_folder(&local)).then(|| path.clone()));
            } else if let Some(selected) = selected
                && lstat(&local)?.map(|found| StatHash::of(&found)) == synced.local
            {
                unchanged.insert(
                    path.clone(),
                    SyncedEntry { is_shared: !selected.is_included, ..synced.clone() },
                );
            } else {
                stale.push(path.clone());
            }
        }
        let (kept, gone): (Vec<_>, Vec<_>) =
            sent.repositories.keys().partition(|top| selection.repositories.contains_key(*top));
        let git_path = |top: &BString| join(top, b".git");
        stale.extend(gone.into_iter().map(git_path));
        let input =
            stale.into_iter().chain([BString::default()]).chain(kept.into_iter().map(git_path));
        run("seed", folder, &nul_terminated(input))?;
        Ok(Seed { baseline: Some(sent), unchanged })
    }
}
