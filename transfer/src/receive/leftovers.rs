//! Saving ignored and refused files in the store, because their sandbox is about to be deleted.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use bstr::BString;

use super::download::Staged;
use super::listing::{Kind, Listing};
use crate::paths::{parent, parents, to_path, under, with_slash, without_slash};

/// Beyond these limits, as after `npm install`, ignored files would slow every run and stay in the sandbox.
const MAX_FILES: usize = 2000;
const MAX_BYTES: u64 = 64 << 20;

pub(super) fn fit_in_store(paths: &[&BString], listing: &Listing) -> bool {
    paths.len() <= MAX_FILES && listing.size_of(paths) <= MAX_BYTES
}

/// Moves the staged files among `paths` into `folder`, and recreates the links there.
pub(super) fn keep(
    paths: &[&BString],
    listing: &Listing,
    files: &BTreeMap<BString, Staged>,
    folder: &Path,
) -> io::Result<()> {
    // Links are created last, so that nothing is written through one.
    for path in paths {
        fs::create_dir_all(under(folder, parent(path)))?;
    }
    for path in paths {
        files.get(*path).map_or(Ok(()), |staged| fs::rename(&staged.file, under(folder, path)))?;
    }
    for path in paths {
        if let Some(Kind::Link { target }) = listing.entries.get(*path) {
            symlink(to_path(target), under(folder, path))?;
        }
    }
    Ok(())
}

/// Names the ignored `files` and repositories for the report. Everything in a folder that is `ignored` as a
/// whole is named by the outermost such folder, such as `node_modules/`.
pub(super) fn summarize(
    files: &[&BString],
    ignored: &HashSet<BString>,
    listing: &Listing,
) -> Vec<BString> {
    let tops = listing.repositories.keys().map(|top| with_slash(top));
    let paths = files.iter().copied().cloned().chain(tops.filter(|top| ignored.contains(top)));
    let outermost = |path: BString| {
        let folder =
            parents(without_slash(&path)).map(|it| with_slash(it)).find(|it| ignored.contains(it));
        folder.unwrap_or(path)
    };
    Vec::from_iter(BTreeSet::from_iter(paths.map(outermost)))
}
