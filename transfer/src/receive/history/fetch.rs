//! Fetching a sandbox's objects into a local repository. As with `git fetch`, they have no effect until a
//! ref points to them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;

use bstr::{BString, ByteSlice};
use data_encoding::HEXLOWER;

use super::remote::RemoteRepository;
use crate::content::Content;
use crate::disk::{Scratch, check_free_space, size_of_tree};
use crate::error::IoContext;
use crate::git::{Git, Oid, Repository, lfs_object_path, lines, reachable_lfs_objects};
use crate::paths::{join, to_path};
use crate::receive::download::{fetch_files, stage};
use crate::sandbox::{ProgressReader, Script};
use crate::undo::{create_folders, install};
use crate::{Result, Transfer};

const PACK: &str = include_str!("../../../inside/pack.sh");
/// The newest local commits are excluded from the pack too, in case the sandbox has none of the ref tips.
const RECENT: &str = "--max-count=1000";

pub(crate) struct Fetch<'a> {
    pub(crate) transfer: &'a Transfer<'a>,
    pub(crate) scratch: &'a Scratch,
    /// The copied folder in the sandbox. `git_path` is relative to it.
    pub(crate) folder: &'a BString,
    pub(crate) git_path: &'a BString,
    pub(crate) theirs: &'a RemoteRepository,
    pub(crate) repository: &'a Repository,
}

impl Fetch<'_> {
    /// Fetches everything reachable from `wanted`. `known` lists commits that both sides may have.
    pub(crate) fn objects(&self, wanted: &BTreeSet<Oid>, known: &BTreeSet<Oid>) -> Result<()> {
        let git = &self.repository.git;
        if !self.is_complete(wanted) {
            let boundary_before = git.existing(&self.theirs.shallow)?;
            let mut have = BTreeSet::from_iter(git.existing(known)?);
            let recent = git.run(&["rev-list", "--all", RECENT])?;
            have.extend(recent.lines().map(|oid| oid.to_str_lossy().into_owned()));
            self.download(wanted, &have)?;
            // Only new commits may become shallow, so that a sandbox cannot truncate local history.
            let mut boundary = git.existing(&self.theirs.shallow)?;
            boundary.retain(|oid| !boundary_before.contains(oid));
            if !boundary.is_empty() && !self.is_complete(wanted) {
                self.extend_boundary(boundary, wanted)?;
            }
        }
        self.lfs_objects(&self.new_objects(git, wanted)?)
    }

    fn is_complete(&self, wanted: &BTreeSet<Oid>) -> bool {
        let git = &self.repository.git;
        let has_tips = git.existing(wanted).is_ok_and(|it| it.len() == wanted.len());
        has_tips && self.new_objects(git, wanted).is_ok()
    }

    /// Lists the objects that are reachable from `wanted` but from no ref. Fails if any of them is missing.
    fn new_objects(&self, git: &Git, wanted: &BTreeSet<Oid>) -> Result<Vec<u8>> {
        let missing = self.repository.missing_option();
        let args =
            ["rev-list", "--objects", "--no-object-names", missing, "--stdin", "--not", "--all"];
        git.run_with_input(&args, &lines(wanted))
    }

    fn download(&self, wanted: &BTreeSet<Oid>, have: &BTreeSet<Oid>) -> Result<()> {
        let mut boundary = self.repository.shallow_commits();
        if !boundary.is_empty() {
            boundary.extend(self.theirs.shallow.iter().cloned());
        }
        let excluded = have.iter().map(|oid| format!("^{oid}"));
        let input =
            lines([boundary.join(" ")].into_iter().chain(wanted.iter().cloned()).chain(excluded));
        let git_path = join(b".", self.git_path);
        let args = [OsStr::new(to_path(self.folder)), OsStr::new(to_path(&git_path))];
        let script = Script { source: PACK, args: &args, as_root: false };
        let folder = self.scratch.new_folder()?;
        let pack = folder.join("new.pack");
        script.run_with_input(self.transfer.sandbox, &input, |from| {
            stage(ProgressReader(from, self.transfer.progress), 0o444, pack.clone())
        })?;
        let name = self.repository.git.run(&["index-pack".as_ref(), pack.as_os_str()])?;
        let mut parts = vec!["pack"];
        if self.repository.is_partial() {
            fs::write(pack.with_extension("promisor"), "").writing(&folder)?;
            parts.push("promisor");
        }
        let packs = self.repository.common_dir.join("objects/pack");
        check_free_space(&packs, size_of_tree(&folder))?;
        create_folders(&packs)?;
        // The index goes last, because git starts to use a pack as soon as its index exists.
        for part in parts.into_iter().chain(["idx"]) {
            let to = packs.join(format!("pack-{}.{part}", name.trim_ascii().as_bstr()));
            install(&pack.with_extension(part), &to)?;
        }
        Ok(())
    }

    fn extend_boundary(&self, commits: Vec<Oid>, wanted: &BTreeSet<Oid>) -> Result<()> {
        let temp = self.scratch.new_folder()?.join("shallow");
        let all = BTreeSet::from_iter(self.repository.shallow_commits().into_iter().chain(commits));
        fs::write(&temp, lines(all)).writing(&temp)?;
        // Try the new boundary first, and install it only if it makes the history complete.
        self.new_objects(&self.repository.git.clone().env("GIT_SHALLOW_FILE", &temp), wanted)?;
        install(&temp, &self.repository.common_dir.join("shallow"))
    }

    /// Downloads the LFS files that `objects` point to, if the sandbox has them and the device does not.
    fn lfs_objects(&self, objects: &[u8]) -> Result<()> {
        let store = self.repository.lfs_dir();
        let is_missing = |oid: &&String| !store.join(lfs_object_path(oid)).exists();
        let offered =
            BTreeSet::from_iter(self.theirs.lfs_objects.iter().filter(is_missing).cloned());
        if offered.is_empty() {
            return Ok(());
        }
        let needed = reachable_lfs_objects(&self.repository.git, objects)?;
        let wanted = offered.intersection(&needed).map(|oid| (lfs_object_path(oid).into(), oid));
        let from = to_path(self.folder).join(to_path(&self.theirs.lfs_dir));
        for (oid, staged) in
            fetch_files(self.transfer, &from, wanted.collect(), self.scratch.path())?
        {
            if matches!(&staged.content, Content::File { hash, .. } if HEXLOWER.encode(hash) == *oid)
            {
                let to = store.join(lfs_object_path(oid));
                check_free_space(&store, size_of_tree(&staged.file))?;
                to.parent().map_or(Ok(()), create_folders)?;
                install(&staged.file, &to)?;
            }
        }
        Ok(())
    }
}
