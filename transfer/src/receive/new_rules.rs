//! The `.gitignore` files that a sandbox has changed. They must neither hide its own files from
//! `git status`, nor uncover this machine's private ones.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use bstr::{BString, ByteSlice};

use super::checkout::{Checkout, NewRules};
use super::download::Downloads;
use super::listing::Listing;
use crate::disk::{Scratch, size_of_tree};
use crate::error::IoContext;
use crate::git::lines;
use crate::paths::{join, parent, without_slash};
use crate::{Error, Result};

const MAX_BYTES: u64 = 16 << 20;
/// After so many rounds of `hidden`, no new file's exceptions are believed.
const MAX_ROUNDS: usize = 4;

/// Fetches the `.gitignore` files at `paths`. One that is not listed as a file counts as deleted.
pub(super) fn fetch(
    paths: &[&BString],
    listing: &Listing,
    downloads: &mut Downloads<'_>,
) -> Result<NewRules> {
    let too_large = Error::InvalidResponse("more than 16 MiB of .gitignore files");
    if listing.size_of(paths) > MAX_BYTES {
        return Err(too_large);
    }
    downloads.fetch(paths.iter().copied())?;
    let files =
        Vec::from_iter(paths.iter().map(|path| downloads.files.get(*path).map(|it| &it.file)));
    // The listing may have lied.
    if files.iter().flatten().map(|file| size_of_tree(file)).sum::<u64>() > MAX_BYTES {
        return Err(too_large);
    }
    let mut rules = NewRules::new();
    for (path, file) in paths.iter().zip(files) {
        let text = file.map(|file| fs::read(file).reading(file)).transpose()?;
        rules.insert(parent(path).into(), text.map(Into::into));
    }
    Ok(rules)
}

/// Those of `paths` that git may ignore after the copy.
///
/// A `.gitignore` may not arrive, because it is ignored itself or `has_conflict`. Its exceptions, the
/// lines with `!`, then uncover nothing, so they are left out, which may hide yet another `.gitignore`.
pub(super) fn hidden(
    checkout: &Checkout<'_>,
    mut rules: NewRules,
    paths: &BTreeSet<BString>,
    has_conflict: impl Fn(&BString) -> bool,
) -> Result<HashSet<BString>> {
    let mut round = 0;
    loop {
        round += 1;
        let hidden = checkout.ignored_afterwards(&rules, paths)?;
        let mut is_stable = true;
        for (folder, text) in &mut rules {
            let Some(text) = text else { continue };
            let path = join(folder, b".gitignore");
            let is_negation =
                |line: &&[u8]| line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).starts_with(b"!");
            let is_untrusted = round >= MAX_ROUNDS || hidden.contains(&path) || has_conflict(&path);
            if is_untrusted && text.lines().any(|line| is_negation(&line)) {
                *text = lines(text.lines().filter(|line| !is_negation(line))).into();
                is_stable = false;
            }
        }
        if is_stable {
            return Ok(hidden);
        }
    }
}

/// Those of `paths`, which git used to ignore in `root`, that it no longer does.
pub(super) fn exposed(
    root: &Path,
    paths: &BTreeSet<BString>,
    scratch: &Scratch,
) -> Result<Vec<BString>> {
    let ignored = Checkout::without_baseline(root, scratch)?.ignored(paths)?;
    let exposed = paths.iter().filter(|path| !ignored.contains(*path));
    Ok(exposed.map(|path| without_slash(path).into()).collect())
}
