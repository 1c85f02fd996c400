//! Planning how the index follows `HEAD`. The sandbox's own index is never used, since it could hide a
//! changed file from `git status`.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};

use crate::Result;
use crate::git::{IndexEntry, Oid, Repository, fields};
use crate::paths::parents;
use crate::undo::{Change, IndexChange};

/// The index changes for moving `HEAD` from `before` to `after`. The user's staged changes at other paths
/// are kept. In a sparse checkout, a path for which `is_absent` is true gets the skip-worktree bit.
pub(super) fn follow(
    repository: &Repository,
    before: Option<&Oid>,
    after: Option<&Oid>,
    is_absent: impl Fn(&BStr) -> bool,
) -> Result<Vec<IndexChange>> {
    if before == after || repository.is_bare {
        return Ok(Vec::new());
    }
    let old = tree(repository, before)?;
    let new = tree(repository, after)?;
    let index = repository.index()?;
    let is_sparse = repository.is_enabled("core.sparsecheckout");
    let unmerged =
        index.iter().filter(|(_, entries)| entries.iter().any(|it| !it.fields.ends_with(" 0")));
    let differing = old.keys().chain(new.keys()).filter(|path| old.get(*path) != new.get(*path));
    // An index cannot have both `a` and `a/b`. git drops the old entry, so the journal must record that.
    let folders = BTreeSet::from_iter(new.keys().flat_map(|path| parents(path)));
    let is_in_the_way = |path: &&BString| {
        folders.contains(path.as_bstr()) || parents(path).any(|it| new.contains_key(it))
    };
    let displaced = index.keys().filter(|path| !new.contains_key(*path)).filter(is_in_the_way);
    let paths =
        BTreeSet::from_iter(differing.chain(unmerged.map(|(path, _)| path)).chain(displaced));
    let change = |path: &BString| {
        let is_skipped = is_sparse && is_absent(path.as_ref());
        let after = new.get(path).map(|fields| IndexEntry { fields: fields.clone(), is_skipped });
        let before = index.get(path).cloned().unwrap_or_default();
        IndexChange { path: path.clone(), entries: Change { before, after: Vec::from_iter(after) } }
    };
    Ok(paths.into_iter().map(change).collect())
}

/// Maps each path of a commit to its `IndexEntry::fields`.
fn tree(repository: &Repository, commit: Option<&Oid>) -> Result<BTreeMap<BString, String>> {
    let Some(commit) = commit else { return Ok(BTreeMap::new()) };
    let listed = repository.git.run(&["ls-tree", "-r", "-z", "--full-tree", commit])?;
    let entry = |line: &BStr| {
        let (header, path) = line.split_once_str("\t")?;
        let [mode, _, oid] = Vec::from_iter(header.to_str().ok()?.split(' '))[..] else {
            return None;
        };
        Some((path.into(), format!("{mode} {oid} 0")))
    };
    Ok(fields(&listed).filter_map(entry).collect())
}
