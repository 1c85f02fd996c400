//! Replaying a copy's changes to a repository: its refs, `HEAD` and index.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::install::{inherit_owner, install, move_tree, remove, temp_beside};
use super::replay::{Change, Direction, ReplayOutcome, SparedRef};
use crate::error::IoContext;
use crate::git::{Head, IndexEntry, Oid, Repository};
use crate::paths::{RealFolders, lstat, nul_terminated, to_path};
use crate::{Error, Result};

/// An editor's `git status` holds git's lock files briefly, and git cannot wait for the index's lock.
const MAX_TRIES: u32 = 20;
const RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RepositoryChange {
    /// The absolute path of the repository's top-level folder.
    pub(crate) top: BString,
    pub(crate) refs: Vec<RefChange>,
    pub(crate) head: Change<Head>,
    pub(crate) index: Vec<IndexChange>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RefChange {
    pub(crate) name: BString,
    pub(crate) oid: Change<Option<Oid>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct IndexChange {
    pub(crate) path: BString,
    pub(crate) entries: Change<Vec<IndexEntry>>,
}

impl RepositoryChange {
    pub(crate) fn new(top: BString, before: Head, after: Head, refs: Vec<RefChange>) -> Self {
        Self { top, refs, head: Change { before, after }, index: Vec::new() }
    }

    pub(super) fn replay(&self, direction: Direction, outcome: &mut ReplayOutcome) -> Result<()> {
        match Repository::at(to_path(&self.top))? {
            Some(repository) => self.replay_in(&repository, direction, outcome),
            None => {
                self.refs.iter().for_each(|change| self.spare(&change.name, true, outcome));
                Ok(())
            }
        }
    }

    pub(crate) fn replay_in(
        &self,
        repository: &Repository,
        direction: Direction,
        outcome: &mut ReplayOutcome,
    ) -> Result<()> {
        let head = repository.head()?;
        let from = self.head.from(direction);
        let to = self.head.to(direction);
        let is_at_side = |side: &Head| head.branch == side.branch && self.is_at(&head, side);
        let was_moved_by_user = !is_at_side(from) && !is_at_side(to);
        let refs = repository.refs()?;
        let mut commands = Vec::new();
        let mut is_head_ready = !was_moved_by_user;
        for change in &self.refs {
            let now = refs.get(&change.name);
            let oid = now.map(|it| it.oid.clone());
            let is_ours = !was_moved_by_user && head.branch.as_ref() == Some(&change.name);
            let is_in_use = now.is_some_and(|it| it.is_checked_out) && !is_ours;
            if oid == *change.oid.to(direction) {
                continue;
            } else if oid == *change.oid.from(direction) && !is_in_use {
                commands.push(change);
            } else {
                is_head_ready &= to.branch.as_ref() != Some(&change.name);
                self.spare(&change.name, oid != *change.oid.from(direction), outcome);
            }
        }
        // The user may also have moved or deleted the target branch of `HEAD` when the copy left it alone.
        let is_untouched = |name: &&BString| self.refs.iter().all(|change| change.name != **name);
        if let Some(branch) = to.branch.as_ref().filter(is_untouched) {
            is_head_ready &= refs.get(branch).map(|it| &it.oid) == to.commit.as_ref();
        }
        if !is_head_ready && from != to {
            self.spare(&"HEAD".into(), true, outcome);
            commands.retain(|change| head.branch.as_ref() != Some(&change.name));
        }
        outcome.refs += commands.len();
        let moves_head = is_head_ready && from != to;
        // The index is updated first. If the process is killed, a later copy still finds the refs unmoved.
        if moves_head {
            self.update_index(repository, direction)?;
        }
        update_refs(repository, &commands, direction)?;
        if moves_head {
            move_head(repository, &head, to)?;
        }
        Ok(())
    }

    /// Whether `head` is at the commit of `side`. Either value that the journal has for its branch counts
    /// too, since a replay may have been killed between updating the refs and `HEAD`.
    fn is_at(&self, head: &Head, side: &Head) -> bool {
        let is_known = |change: &RefChange| {
            head.branch.as_ref() == Some(&change.name)
                && [&change.oid.before, &change.oid.after].contains(&&head.commit)
        };
        head.commit == side.commit || self.refs.iter().any(is_known)
    }

    fn spare(&self, name: &BString, has_moved: bool, outcome: &mut ReplayOutcome) {
        let repository = to_path(&self.top).to_owned();
        outcome.spared_refs.push(SparedRef { repository, name: name.clone(), has_moved });
    }

    fn update_index(&self, repository: &Repository, direction: Direction) -> Result<()> {
        if self.index.is_empty() {
            return Ok(());
        }
        let index = repository.index()?;
        let null_oid = repository.null_oid();
        let mut removals = Vec::new();
        let mut additions = Vec::new();
        let mut skipped = Vec::new();
        for IndexChange { path, entries } in &self.index {
            let fields =
                |entries: &[IndexEntry]| Vec::from_iter(entries.iter().map(|it| it.fields.clone()));
            let now = index.get(path).map(|it| fields(it)).unwrap_or_default();
            if now != fields(entries.from(direction)) && now != fields(entries.to(direction)) {
                continue;
            }
            removals.extend([b"0 ", null_oid.as_bytes(), b"\t", path, b"\0"].concat());
            for entry in entries.to(direction) {
                additions.extend([entry.fields.as_bytes(), b"\t", path, b"\0"].concat());
                skipped.extend(entry.is_skipped.then_some(path));
            }
        }
        let entries = [removals, additions].concat();
        run_locking(repository, &["update-index", "-z", "--index-info"], &entries)?;
        if !skipped.is_empty() {
            let args = ["update-index", "--skip-worktree", "-z", "--stdin"];
            run_locking(repository, &args, &nul_terminated(skipped))?;
        }
        restore_owner(repository, b"index");
        Ok(())
    }
}

fn update_refs(
    repository: &Repository,
    changes: &[&RefChange],
    direction: Direction,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    // One transaction: if this process is killed before it sends `commit`, git changes nothing.
    let mut input = b"start\0".to_vec();
    let null_oid = repository.null_oid();
    for RefChange { name, oid } in changes {
        let old = oid.from(direction).as_ref().unwrap_or(&null_oid);
        let new = oid.to(direction).as_ref().unwrap_or(&null_oid);
        input.extend(b"update ");
        input.extend(nul_terminated([name.as_slice(), new.as_bytes(), old.as_bytes()]));
    }
    input.extend(b"commit\0");
    let args = ["update-ref", "-m", "umbra", "--no-deref", "-z", "--stdin"];
    run_locking(repository, &args, &input)?;
    restore_owner(repository, b"refs");
    restore_owner(repository, b"logs");
    Ok(())
}

fn move_head(repository: &Repository, now: &Head, to: &Head) -> Result<()> {
    let args: Vec<&Path> = match (&to.branch, &to.commit) {
        (Some(_), _) if now.branch == to.branch => return Ok(()),
        (Some(branch), _) => vec!["symbolic-ref".as_ref(), "HEAD".as_ref(), to_path(branch)],
        (None, Some(commit)) => ["update-ref", "--no-deref", "HEAD", commit].map(Path::new).into(),
        (None, None) => return Ok(()),
    };
    let args = [&args[..1], &["-m", "umbra"].map(Path::new), &args[1..]].concat();
    run_locking(repository, &args, b"")?;
    restore_owner(repository, b"HEAD");
    Ok(())
}

/// Gives the file or folder `name` of a repository back to its owner, after git has written it under sudo.
pub(crate) fn restore_owner(repository: &Repository, name: &[u8]) {
    for folder in [&repository.git_dir, &repository.common_dir] {
        let path = folder.join(to_path(name));
        inherit_owner(&path, &path);
    }
}

/// Runs a git command that takes git's locks, retrying while another process holds one.
fn run_locking(repository: &Repository, args: &[impl AsRef<OsStr>], input: &[u8]) -> Result<()> {
    let git = repository.git.clone().uninterruptible();
    for _ in 1..MAX_TRIES {
        match git.run_with_input(args, input) {
            Err(Error::Git { message, .. }) if message.contains(".lock': File exists") => {}
            outcome => return outcome.map(drop),
        }
        std::thread::sleep(RETRY_DELAY);
    }
    git.run_with_input(args, input).map(drop)
}

/// A repository that a copy creates.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NewRepository {
    /// The absolute path of its `.git`, or of its folder if it is bare.
    pub(crate) path: BString,
    /// Its `HEAD` and refs. If they change, the repository has the user's work, and `undo` spares it.
    pub(crate) state: (Head, Vec<(BString, Oid)>),
    /// Where it was built, until `Journal::record` moves it to the store.
    #[serde(skip)]
    pub(crate) staged: Option<PathBuf>,
}

impl NewRepository {
    pub(crate) fn state_of(repository: &Repository) -> Result<(Head, Vec<(BString, Oid)>)> {
        let refs = repository.refs()?.into_iter().map(|(name, value)| (name, value.oid));
        Ok((repository.head()?, refs.collect()))
    }

    pub(super) fn replay(
        &self,
        backup: &Path,
        direction: Direction,
        outcome: &mut ReplayOutcome,
    ) -> Result<()> {
        let path = to_path(&self.path);
        let mut folders = RealFolders::default();
        if folders.is_reachable(path) {
            remove(&temp_beside(path)).writing(path)?;
        }
        let found = if folders.contains(path) { Repository::at(path)? } else { None };
        let is_ours = found.map(|it| Self::state_of(&it)).transpose()?.map(|it| it == self.state);
        let is_vacant = || {
            lstat(path).is_ok_and(|it| it.is_none())
                || path.read_dir().is_ok_and(|mut inside| inside.next().is_none())
        };
        match (direction, is_ours) {
            (Direction::Undo, None) | (Direction::Redo, Some(true)) => return Ok(()),
            (Direction::Undo, Some(true)) => {
                remove(backup).and_then(|()| move_tree(path, backup)).context("delete", path)?
            }
            (Direction::Redo, None)
                if backup.exists() && folders.create_parents(path)? && is_vacant() =>
            {
                install(backup, path)?
            }
            _ => {
                outcome.spare_file(path, None);
                return Ok(());
            }
        }
        outcome.refs += self.state.1.len();
        Ok(())
    }
}
