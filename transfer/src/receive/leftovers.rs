//! Keeping, in the store, what did not come back from a sandbox that is about to be deleted.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use bstr::BString;

use super::download::Staged;
use super::listing::{Kind, Listing};
use crate::paths::{parent, to_path, under};

/// More than this, as after `npm install`, would slow every run down, and stays in the sandbox.
const MAX_FILES: usize = 2000;
const MAX_BYTES: u64 = 64 << 20;

pub(super) fn are_few(paths: &[&BString], listing: &Listing) -> bool {
    paths.len() <= MAX_FILES && listing.size_of(paths) <= MAX_BYTES
}

/// Puts the files and links among `paths` into `folder`.
pub(super) fn keep(
    paths: &[&BString],
    listing: &Listing,
    files: &BTreeMap<BString, Staged>,
    folder: &Path,
) -> io::Result<()> {
    // Links come last, so that nothing is written through one.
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
