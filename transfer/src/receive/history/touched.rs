//! Which paths a sandbox's commits write, and which ignored files here git would overwrite for them.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};
use walkdir::WalkDir;

use crate::Result;
use crate::content::Content;
use crate::git::{Oid, Repository, fields, lines};
use crate::paths::{from_path, is_folder, join, lstat, parents, under};
use crate::receive::checkout::Checkout;
use crate::receive::report::HistoryEvent;
use crate::undo::Guard;

/// A path that new commits write.
#[derive(Debug, Default)]
pub(super) struct Touched {
    /// The first commit that writes it.
    commit: Oid,
    blobs: BTreeSet<Oid>,
}

/// What the commits that `tips` bring would write, by paths of the copy. `top` is the repository's.
pub(super) fn touched(
    repository: &Repository,
    top: &BStr,
    tips: &BTreeSet<Oid>,
    head: Option<&Oid>,
) -> Result<BTreeMap<BString, Touched>> {
    let git = &repository.git;
    let words = ["rev-list", "--reverse", "--ignore-missing", "--stdin", "--not", "--all"];
    let mut input = git.feed(&words, &lines(tips))?;
    // A tip may also have a file from an old commit, which is no longer in `head`.
    let commits =
        git.feed(&["rev-list", "--no-walk", "--ignore-missing", "--stdin"], &lines(tips))?;
    for (tip, head) in commits.lines().flat_map(|tip| head.map(|head| (tip, head))) {
        input.extend([tip, b" ", head.as_bytes(), b"\n"].concat());
    }
    let words =
        ["diff-tree", "--stdin", "-r", "-z", "-m", "--root", "--no-renames", "--diff-filter=d"];
    let listed = git.feed(&words, &input)?;
    let mut touched = BTreeMap::<BString, Touched>::new();
    let mut commit = String::new();
    let mut listed = fields(&listed);
    while let Some(field) = listed.next() {
        if !field.starts_with(b":") {
            commit = field.to_str_lossy().into_owned();
        } else if let Some((blob, path)) = field.split_str(" ").nth(3).zip(listed.next()) {
            let new = || Touched { commit: commit.clone(), blobs: BTreeSet::new() };
            touched
                .entry(join(top, path))
                .or_insert_with(new)
                .blobs
                .insert(blob.to_str_lossy().into_owned());
        }
    }
    // A tree can name `..`, which git never checks out.
    touched.retain(|path, _| path.split_str("/").all(|part| !matches!(part, b"" | b"." | b"..")));
    Ok(touched)
}

/// Finds the `touched` paths that git ignores here, and guards the ignored files that are in their way.
pub(super) fn guard_ignored(
    checkout: &mut Checkout<'_>,
    repository: &Repository,
    touched: &BTreeMap<BString, Touched>,
    guards: &mut Vec<Guard>,
    events: &mut Vec<HistoryEvent>,
) -> Result<BTreeSet<BString>> {
    let mut in_the_way = BTreeMap::new();
    for path in touched.keys() {
        in_the_way.insert(path, files_in_the_way(checkout, path.as_ref())?);
    }
    let questions = touched.keys().chain(in_the_way.values().flatten()).cloned().collect();
    let ignored = checkout.ignored(&questions)?;
    let mut guarded = BTreeSet::new();
    let mut concerned = BTreeSet::new();
    for (path, Touched { commit, blobs }) in touched {
        let victims =
            Vec::from_iter(in_the_way[path].iter().filter(|file| ignored.contains(*file)));
        if victims.is_empty() && !ignored.contains(path) {
            continue;
        }
        concerned.insert(path.clone());
        let exists = !victims.is_empty();
        events.push(HistoryEvent::IgnoredFile {
            commit: commit.clone(),
            path: path.clone(),
            exists,
        });
        for file in victims.into_iter().filter(|file| guarded.insert(*file)) {
            let file = under(checkout.root, file);
            guards.extend(Content::of(&file)?.filter(|it| *it != Content::Special).map(
                |content| Guard {
                    top: from_path(&repository.top),
                    path: from_path(&file),
                    content,
                    blobs: blobs.iter().cloned().collect(),
                },
            ));
        }
    }
    Ok(concerned)
}

/// The files that git would have to remove to write `path`: itself, one above it, or those below it.
fn files_in_the_way(checkout: &Checkout<'_>, path: &BStr) -> Result<Vec<BString>> {
    let root = checkout.root;
    let Some(first) = parents(path).chain([path]).find(|it| !is_folder(&under(root, it))) else {
        let local = under(root, path);
        // A submodule's files are its own business.
        let inside =
            WalkDir::new(&local).into_iter().filter_entry(|it| !it.path().join(".git").exists());
        let files = inside.flatten().filter(|entry| !entry.file_type().is_dir());
        return Ok(files
            .filter_map(|it| it.path().strip_prefix(root).ok().map(from_path))
            .collect());
    };
    Ok(Vec::from_iter(lstat(&under(root, first)).ok().flatten().map(|_| first.into())))
}
