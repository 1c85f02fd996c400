//! The paths that a sandbox's commits write, and the private local files that git would overwrite for them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::{BStr, BString, ByteSlice};
use walkdir::WalkDir;

use crate::content::Content;
use crate::git::{Oid, Repository, fields, lines};
use crate::paths::{from_path, is_folder, join, parents, under};
use crate::receive::checkout::Checkout;
use crate::receive::report::HistoryEvent;
use crate::undo::Guard;
use crate::{Baseline, Include, Result};

/// A path that new commits write.
#[derive(Debug, Default)]
pub(crate) struct Touched {
    /// The first commit that writes the path.
    commit: Oid,
    blobs: BTreeSet<Oid>,
}

/// The paths that the new commits of `tips` write, each prefixed with the repository's folder `top`.
pub(crate) fn touched(
    repository: &Repository,
    top: &BStr,
    tips: &BTreeSet<Oid>,
    head: Option<&Oid>,
) -> Result<BTreeMap<BString, Touched>> {
    let git = &repository.git;
    let args = ["rev-list", "--reverse", "--ignore-missing", "--stdin", "--not", "--all"];
    let mut input = git.run_with_input(&args, &lines(tips))?;
    // Also diff each tip against `head`: it may have a file from an old commit that `head` has deleted.
    let args = ["rev-list", "--no-walk", "--ignore-missing", "--stdin"];
    let commits = git.run_with_input(&args, &lines(tips))?;
    for (tip, head) in commits.lines().flat_map(|tip| head.map(|head| (tip, head))) {
        input.extend([tip, b" ", head.as_bytes(), b"\n"].concat());
    }
    let command = ["diff-tree", "--stdin", "-r", "-z", "--root", "--no-renames"];
    let filters = ["--diff-merges=first-parent", "--diff-filter=d"];
    let listed = git.run_with_input(&[&command[..], &filters].concat(), &input)?;
    let mut touched = BTreeMap::<BString, Touched>::new();
    let mut commit = String::new();
    let mut listed = fields(&listed);
    while let Some(field) = listed.next() {
        if !field.starts_with(b":") {
            commit = field.to_str_lossy().into_owned();
        } else if let Some((blob, path)) = field.split_str(" ").nth(3).zip(listed.next()) {
            let new = || Touched { commit: commit.clone(), blobs: BTreeSet::new() };
            let entry = touched.entry(join(top, path)).or_insert_with(new);
            entry.blobs.insert(blob.to_str_lossy().into_owned());
        }
    }
    // A malicious tree can contain `..`, which git never checks out.
    touched.retain(|path, _| path.split_str("/").all(|part| !matches!(part, b"" | b"." | b"..")));
    Ok(touched)
}

#[derive(Default)]
pub(crate) struct PrivateFiles {
    /// The touched paths that are ignored locally, or at which a private file would be overwritten.
    pub(crate) paths: BTreeSet<BString>,
    pub(crate) events: Vec<HistoryEvent>,
    pub(crate) guards: Vec<Guard>,
}

/// Finds the `touched` paths that are private locally: ignored by git, or containing a key. Each private
/// file in a commit's way is guarded, even if `--include` covers it.
pub(crate) fn guard_private_files(
    checkout: &mut Checkout<'_>,
    baseline: &Baseline,
    include: &Include,
    top: &BStr,
    touched: &BTreeMap<BString, Touched>,
) -> Result<PrivateFiles> {
    let obstacles = BTreeMap::from_iter(
        touched.keys().map(|path| (path, obstacles_at(checkout.root, path.as_ref()))),
    );
    let candidates = touched.keys().chain(obstacles.values().flatten()).cloned().collect();
    let ignored = checkout.ignored(&candidates)?;
    let is_private = |file: &&BString| ignored.contains(*file) || baseline.keys.contains(*file);
    let mut guarded = BTreeSet::new();
    let mut private = PrivateFiles::default();
    for (path, Touched { commit, blobs }) in touched {
        let overwritten = Vec::from_iter(obstacles[path].iter().filter(is_private));
        let exists = !overwritten.is_empty();
        if !exists && (!ignored.contains(path) || include.matches(path, false)) {
            continue;
        }
        private.paths.insert(path.clone());
        let path = overwritten.first().copied().unwrap_or(path).clone();
        private.events.push(HistoryEvent::IgnoredFile { commit: commit.clone(), path, exists });
        for file in overwritten.into_iter().filter(|file| guarded.insert(*file)) {
            let file = under(checkout.root, file);
            let Some(content) = Content::of(&file)?.filter(|it| *it != Content::Special) else {
                continue;
            };
            let top = from_path(under(checkout.root, top));
            let blobs = blobs.iter().cloned().collect();
            private.guards.push(Guard { top, path: from_path(file), content, blobs });
        }
    }
    Ok(private)
}

/// The files that git would remove in order to write `path`: the file itself, an ancestor, or its contents.
fn obstacles_at(root: &Path, path: &BStr) -> Vec<BString> {
    if let Some(first) = parents(path).chain([path]).find(|it| !is_folder(&under(root, it))) {
        return Vec::from_iter(under(root, first).symlink_metadata().ok().map(|_| first.into()));
    }
    // git does not overwrite the files of a nested repository.
    let inside = WalkDir::new(under(root, path)).into_iter();
    let inside = inside.filter_entry(|entry| !entry.path().join(".git").exists()).flatten();
    let files = inside.filter(|entry| !entry.file_type().is_dir());
    files.filter_map(|entry| entry.path().strip_prefix(root).ok().map(from_path)).collect()
}
