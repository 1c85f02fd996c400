//! Incoming `.gitignore` files, which must neither hide the sandbox's files from `git status` nor expose
//! private local ones.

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
/// After this many rounds of `hidden`, the negations of every incoming file are dropped.
const MAX_ROUNDS: usize = 4;

/// Downloads the `.gitignore` files at `paths`. A path that is not listed as a file counts as deleted.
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
    // The sizes in the listing are untrusted, so check again.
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

/// Filters `paths` to those that git may ignore after the copy.
///
/// An incoming `.gitignore` is not written if it is ignored itself or `has_conflict`. Its negations, such
/// as `!payload`, then have no effect and are dropped. That can hide another `.gitignore`, so the check
/// repeats.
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

/// Filters `paths`, which git used to ignore in `root`, to those that it no longer ignores.
pub(super) fn exposed(
    root: &Path,
    paths: &BTreeSet<BString>,
    scratch: &Scratch,
) -> Result<Vec<BString>> {
    let ignored = Checkout::without_baseline(root, scratch)?.ignored(paths)?;
    let exposed = paths.iter().filter(|path| !ignored.contains(*path));
    Ok(exposed.map(|path| without_slash(path).into()).collect())
}
