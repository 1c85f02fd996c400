//! Building the `.git` that is sent to a sandbox. It starts empty, so that it holds only what is chosen
//! here: history, branches, tags, remotes and the index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use umbra_rules::Scanner;
use walkdir::WalkDir;

use super::keys::is_secret;
use super::selection::Selection;
use crate::baseline::SentRepository;
use crate::disk::{Scratch, write};
use crate::error::IoContext;
use crate::git::{
    Git, Head, Oid, Repository, Settings, is_oid, lfs_object_path, lines, reachable_lfs_objects,
};
use crate::paths::{from_path, join, nul_terminated, relative_to, to_path};
use crate::{Baseline, Result};

/// The refs that a repository with a working tree shares.
const SHARED_REFS: [&str; 3] = ["refs/heads/", "refs/tags/", "refs/remotes/"];
/// The refs that even a bare repository or a mirror does not share.
const PRIVATE_REFS: [&str; 3] = ["refs/stash", "refs/umbra/", "refs/original/"];
/// The files that name the commits of a merge, cherry-pick, revert or rebase in progress.
const OPERATION_HEADS: [&str; 6] = [
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "rebase-merge/orig-head",
    "rebase-apply/orig-head",
];
/// The other files of such an operation, and the patterns of a sparse checkout.
const OTHER_STATE: [&str; 6] = [
    "MERGE_MSG",
    "MERGE_MODE",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "info/sparse-checkout",
];

/// A sanitized copy of a repository.
pub(crate) struct Export {
    pub(super) top: BString,
    /// Where its git folder goes: `top/.git`, or `top` for a bare repository.
    pub(super) git_path: BString,
    /// The local file to send for each path in the git folder. LFS objects are sent from where they are.
    pub(super) files: BTreeMap<PathBuf, PathBuf>,
    pub(crate) sent: SentRepository,
}

/// `seed` describes the commits that the sandbox has already.
pub(super) fn export_all(
    selection: &Selection,
    seed: Option<&Baseline>,
    scanner: &Scanner,
    scratch: &Scratch,
) -> Result<Vec<Export>> {
    let export_one = |(top, repository): (&BString, &Repository)| {
        let withheld = selection.withheld.iter().filter_map(|path| relative_to(path, top));
        let sent = seed.and_then(|seed| seed.repositories.get(top));
        let have = sent.iter().flat_map(|sent| sent.refs.values().chain(&sent.head.commit));
        export(repository, top, withheld.collect(), &have.cloned().collect(), scanner, scratch)
    };
    selection.repositories.iter().map(export_one).collect()
}

/// The objects that are reachable from `have` are left out.
pub(crate) fn export(
    repository: &Repository,
    top: &BString,
    withheld: Vec<&BStr>,
    have: &BTreeSet<Oid>,
    scanner: &Scanner,
    scratch: &Scratch,
) -> Result<Export> {
    let settings = Settings::shareable(repository, |text| is_secret(scanner, text));
    let git_dir = scratch.new_folder()?;
    let git = Git::create(&git_dir, &config(repository, &settings))?;
    let head = repository.head()?;
    let refs = write_refs(repository, &head, &git_dir)?;
    write_index(repository, withheld, &git_dir)?;
    let operation_heads = copy_state(repository, &git_dir)?;

    // The new repository borrows the original's objects only until it has packed the reachable ones.
    let alternates = git_dir.join("objects/info/alternates");
    write(&alternates, &lines([from_path(repository.common_dir.join("objects"))]))?;
    let boundary = repository.shallow_commits();
    if !boundary.is_empty() {
        write(&git_dir.join("shallow"), &lines(&boundary))?;
    }
    let missing = repository.missing_option();
    let args = ["rev-list", "--objects", "--all", "--indexed-objects", missing, "--stdin"];
    let have = if have.is_empty() { Vec::new() } else { git.existing(have)? };
    let excluded = have.iter().map(|oid| format!("^{oid}").into_bytes());
    // If `HEAD` is not new, git would not look at its tree, and would send every blob of the index.
    let head_tree = head
        .commit
        .iter()
        .filter(|oid| have.contains(oid))
        .map(|oid| format!("^{oid}^{{tree}}").into_bytes());
    let objects = git.run_with_input(
        &args,
        &lines(operation_heads.into_iter().chain(excluded).chain(head_tree)),
    )?;
    if !objects.is_empty() {
        // Reuse existing deltas. Searching for new ones would take longer than sending the bytes.
        let args = ["pack-objects", "-q", "--window=0", "--delta-base-offset", "--compression=1"];
        let packs = git.run_with_input(&[&args[..], &["objects/pack/pack"]].concat(), &objects)?;
        for name in packs.lines().filter(|_| repository.is_partial()) {
            write(&git_dir.join(format!("objects/pack/pack-{}.promisor", name.as_bstr())), b"")?;
        }
    }
    let mut files = BTreeMap::new();
    let lfs_dir = repository.lfs_dir();
    if lfs_dir.is_dir() {
        for path in reachable_lfs_objects(&git, &objects)?.iter().map(|oid| lfs_object_path(oid)) {
            files.insert(Path::new("lfs/objects").join(&path), lfs_dir.join(path));
        }
        files.retain(|_, file| file.is_file());
    }
    fs::remove_file(&alternates).writing(&alternates)?;

    for entry in WalkDir::new(&git_dir) {
        let path = entry.reading(&git_dir)?.into_path();
        files.insert(path.strip_prefix(&git_dir).unwrap_or(&path).to_owned(), path);
    }
    let git_path =
        if repository.top == repository.git_dir { top.clone() } else { join(top, b".git") };
    let is_whole = boundary.is_empty() && !repository.is_partial();
    let sent = SentRepository { is_bare: repository.is_bare, is_whole, head, refs, settings };
    Ok(Export { top: top.clone(), git_path, files, sent })
}

fn config(repository: &Repository, shared: &Settings) -> Vec<u8> {
    let mut own = Settings::default();
    let is_sha1 = repository.object_format == "sha1";
    own.add("core.repositoryformatversion", u8::from(!is_sha1));
    own.add("core.bare", repository.is_bare);
    if !is_sha1 {
        own.add("extensions.objectformat", &repository.object_format);
    }
    [own.to_text(), shared.to_text()].concat()
}

fn write_refs(
    repository: &Repository,
    head: &Head,
    git_dir: &Path,
) -> Result<BTreeMap<BString, Oid>> {
    let starts_with_any =
        |name: &BString, starts: &[&str]| starts.iter().any(|it| name.starts_with_str(it));
    let is_shared = |name: &BString| match repository.is_bare {
        true => !starts_with_any(name, &PRIVATE_REFS),
        false => starts_with_any(name, &SHARED_REFS),
    };
    let symbolic = |target: &[u8]| [b"ref: ", target, b"\n"].concat();
    let mut direct = BTreeMap::new();
    for (name, value) in repository.refs()?.into_iter().filter(|(name, _)| is_shared(name)) {
        match value.target {
            Some(target) => write(&git_dir.join(to_path(&name)), &symbolic(&target))?,
            None => drop(direct.insert(name, value.oid)),
        }
    }
    let packed = direct.iter().map(|(name, oid)| [oid.as_bytes(), b" ", name].concat());
    write(&git_dir.join("packed-refs"), &lines(packed))?;
    let text = head.branch.as_ref().map_or_else(|| lines(&head.commit), |it| symbolic(it));
    write(&git_dir.join("HEAD"), &text)?;
    Ok(direct)
}

/// Copies the index, without the extensions that name ignored files or depend on other files.
fn write_index(repository: &Repository, mut withheld: Vec<&BStr>, git_dir: &Path) -> Result<()> {
    let original = repository.git_dir.join("index");
    if repository.is_bare || !original.exists() {
        return Ok(());
    }
    if !withheld.is_empty() {
        let tracked = repository.index()?;
        withheld.retain(|path| tracked.contains_key(*path));
    }
    let index = git_dir.join("index");
    fs::copy(&original, &index).reading(&original)?;
    let settings = ["index.sparse", "index.skipHash", "core.splitIndex", "core.untrackedCache"];
    let git = repository.git.clone().env("GIT_INDEX_FILE", &index).config("core.fsync=none");
    let git = settings.iter().fold(git, |git, key| git.config(format!("{key}=false")));
    let plain = ["update-index", "--no-split-index", "--no-untracked-cache", "--force-write-index"];
    // Without skip-worktree, git in the sandbox would report the withheld files as deleted.
    let args = [&plain[..], &["--skip-worktree", "-z", "--stdin"]].concat();
    git.run_with_input(&args, &nul_terminated(withheld)).map(drop)
}

/// Copies the state of an operation in progress, and returns the commits that the operation needs.
fn copy_state(repository: &Repository, git_dir: &Path) -> Result<Vec<Vec<u8>>> {
    let mut commits = Vec::new();
    // `REBASE_HEAD` outlives a rebase, and then names a rewritten commit, which must not be sent.
    let is_rebasing =
        ["rebase-merge", "rebase-apply"].iter().any(|it| repository.git_dir.join(it).exists());
    let names = OPERATION_HEADS.iter().chain(&OTHER_STATE);
    for name in names.filter(|name| is_rebasing || **name != "REBASE_HEAD") {
        for entry in WalkDir::new(repository.git_dir.join(name)).into_iter().flatten() {
            let Ok(path) = entry.path().strip_prefix(&repository.git_dir) else { continue };
            if entry.file_type().is_file() && entry.file_name() != "autostash" {
                let text = fs::read(entry.path()).reading(entry.path())?;
                write(&git_dir.join(path), &text)?;
                let named = text.lines().filter(|it| OPERATION_HEADS.contains(name) && is_oid(it));
                commits.extend(named.map(Vec::from));
            }
        }
    }
    Ok(commits)
}
