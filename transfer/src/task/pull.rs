//! Pointing local refs at a task's work.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};

use super::work::{RepositoryWork, Work};
use super::{TaskCheckout, Tracked};
use crate::git::{Oid, Repository};
use crate::receive::checkout::Checkout;
use crate::receive::history::refs_in_use;
use crate::receive::history::touched::{guard_private_files, touched};
use crate::receive::{Received, auto_run};
use crate::store::FileList;
use crate::undo::{Journal, restore_owner};
use crate::{Baseline, HistoryEvent, Result, Transfer};

/// The report of a pull.
#[derive(Debug, Default)]
pub struct Pulled {
    /// The checkout's own repository first, and then each submodule in which the task has worked.
    pub branches: Vec<PulledBranch>,
    /// What to know before merging: its `history`, `guarded` and `auto_run`.
    pub notes: Received,
    /// See [`Work::left_behind`].
    pub left_behind: Vec<BString>,
}

/// Where one repository's work has been put.
#[derive(Debug)]
pub struct PulledBranch {
    /// The repository's folder in the checkout.
    pub top: BString,
    /// The full name of the ref. It is the task's branch, unless there is an `obstacle`.
    pub name: BString,
    /// Why the task's branch could not be made or moved.
    pub obstacle: Option<Obstacle>,
    /// The last commit of an earlier pull, if the task has since rewritten or dropped it.
    pub replaced: Option<String>,
    /// Whether the task began with uncommitted changes of the user's, which are part of its work.
    pub has_users_changes: bool,
    /// The commit that it points to.
    pub commit: String,
    /// Whether that commit holds the task's uncommitted work.
    pub is_uncommitted: bool,
    /// Whether the ref pointed there already.
    pub is_unchanged: bool,
    /// The refs that hold the task's other branches, tags and stashes, by their names in the sandbox.
    pub others: BTreeMap<BString, BString>,
}

/// Why a pull cannot write a task's branch.
#[derive(Debug)]
pub enum Obstacle {
    /// It is checked out.
    CheckedOut,
    /// It has commits that did not come from this task.
    OtherCommits,
    /// git cannot have both it and this branch, because one's name would be a folder of the other's.
    Branch(BString),
}

impl Transfer<'_> {
    /// Makes or moves the task's branch in each local repository. The caller must store `checkout`.
    pub fn pull(&self, checkout: &mut TaskCheckout, work: Work) -> Result<Pulled> {
        let notes = self.guard(checkout, &work)?;
        let mut pulled = Pulled { branches: Vec::new(), notes, left_behind: work.left_behind };
        for work in work.repositories {
            let Some(tracked) = checkout.repositories.get_mut(&work.top) else { continue };
            let is_untouched = work.tip.as_ref() == Some(&work.base) && work.others.is_empty();
            if let Some(tip) = work.tip.as_ref().filter(|_| work.top.is_empty() || !is_untouched) {
                let written = write_refs(&checkout.name, &checkout.branch, tracked, &work, tip);
                // Some refs may have been written even if it has failed.
                restore_owner(&work.repository, b"refs");
                restore_owner(&work.repository, b"logs");
                pulled.branches.push(written?);
            }
        }
        Ok(pulled)
    }

    /// Finds the files that need care, and backs up the private ones that a merge would overwrite.
    fn guard(&self, task: &TaskCheckout, work: &Work) -> Result<Received> {
        let root = task.local();
        let scratch = self.store.scratch()?;
        let baseline = Baseline { keys: task.keys.clone(), ..Baseline::default() };
        let exposed = self.store.files(FileList::Exposed)?;
        let mut checkout = Checkout::open(root, &baseline, exposed, &scratch, false)?;
        let mut notes = Received { folder: root.to_owned(), ..Received::default() };
        let mut journal = Journal::default();
        let mut written = Vec::new();
        for work in &work.repositories {
            let tips = BTreeSet::from_iter(work.tip.iter().chain(work.others.values()).cloned());
            let top = work.top.as_bstr();
            let head = task.repositories[top].upstream.as_ref();
            let touched = touched(&work.repository, top, &tips, head)?;
            let private =
                guard_private_files(&mut checkout, &baseline, self.include, top, &touched)?;
            let events = private
                .events
                .into_iter()
                .chain(work.has_conflicts.then_some(HistoryEvent::Unmerged));
            notes.history.extend(events.map(|event| (work.top.clone(), event)));
            journal.guards.extend(private.guards);
            written.extend(touched.into_keys());
        }
        notes.auto_run = auto_run::find(&written, root, written.iter());
        if !journal.is_empty() {
            let _lock = self.store.lock()?;
            let mut guarded = self.store.files(FileList::Guarded)?;
            guarded.extend(journal.guards.iter().map(|guard| guard.path.clone()));
            self.store.set_files(FileList::Guarded, guarded)?;
            self.store.add_copy(self.now, |copy| {
                journal.commit(copy, root)?;
                journal.guarded_files(copy).map(|backups| notes.guarded = backups)
            })?;
        }
        Ok(notes)
    }
}

fn write_refs(
    task: &str,
    branch: &str,
    tracked: &mut Tracked,
    work: &RepositoryWork,
    tip: &Oid,
) -> Result<PulledBranch> {
    let repository = &work.repository;
    let refs = refs_in_use(repository)?;
    // Moving a ref loses nothing if its commits are the task's own, or are in the new tip.
    let is_replaceable = |name: &BString, old: &Oid| {
        let is_in = |commit: &Oid| {
            Ok::<_, crate::Error>(commit == old || repository.git.is_ancestor(old, commit)?)
        };
        Ok::<_, crate::Error>(tracked.written.get(name).map_or(Ok(false), is_in)? || is_in(tip)?)
    };
    let keep = |oid: &Oid| {
        let name = BString::from(format!("refs/umbra/task-{task}/{oid:.12}"));
        update_ref(repository, &name, oid, None).map(|()| name)
    };
    let branch = BString::from(format!("refs/heads/{branch}"));
    let is_folder_of = |folder: &[u8], name: &[u8]| {
        name.strip_prefix(folder).is_some_and(|rest| rest.starts_with(b"/"))
    };
    let obstacle = match refs.get(&branch) {
        Some(old) if old.oid == *tip => None,
        Some(old) if old.is_checked_out => Some(Obstacle::CheckedOut),
        Some(old) if old.target.is_none() && is_replaceable(&branch, &old.oid)? => None,
        Some(_) => Some(Obstacle::OtherCommits),
        None => (refs.keys())
            .find(|other| is_folder_of(other, &branch) || is_folder_of(&branch, other))
            .map(|other| Obstacle::Branch(other["refs/heads/".len()..].into())),
    };
    let can_move = obstacle.is_none();
    let name = if can_move { branch } else { format!("refs/umbra/{task}").into() };
    let old = refs.get(&name).map(|old| &old.oid);
    let mut replaced = None;
    match old.filter(|old| *old != tip) {
        // It is from an earlier task of the same name.
        Some(old) if !can_move && !is_replaceable(&name, old)? => drop(keep(old)?),
        Some(old) => replaced = last_commit_lost(repository, old, tip)?,
        None => {}
    }
    if old != Some(tip) {
        update_ref(repository, &name, tip, Some(old.unwrap_or(&repository.null_oid())))?;
    }
    let others = work.others.iter().map(|(name, oid)| Ok((name.clone(), keep(oid)?)));
    let others = others.collect::<Result<_>>()?;
    tracked.written.insert(name.clone(), tip.clone());
    tracked.safe.extend(work.others.values().chain([tip]).cloned());
    Ok(PulledBranch {
        top: work.top.clone(),
        name,
        obstacle,
        replaced,
        has_users_changes: tracked.start.is_some(),
        commit: tip.clone(),
        is_uncommitted: work.is_uncommitted,
        is_unchanged: old == Some(tip),
        others,
    })
}

/// The newest commit of `old` that `new` lacks, apart from a commit of uncommitted work.
fn last_commit_lost(repository: &Repository, old: &Oid, new: &Oid) -> Result<Option<Oid>> {
    let args = ["rev-list", "-1", "--invert-grep", "--grep=^Uncommitted work$", old, "--not", new];
    let found = repository.git.run(&args)?;
    Ok(found.lines().next().map(|oid| oid.to_str_lossy().into_owned()))
}

/// With `expected`, fails if the user has moved the ref in the meantime.
fn update_ref(
    repository: &Repository,
    name: &BString,
    new: &Oid,
    expected: Option<&Oid>,
) -> Result<()> {
    let name = name.to_str_lossy();
    let mut args =
        vec!["update-ref", "--no-deref", "--create-reflog", "-m", "umbra task pull", &name, new];
    args.extend(expected.map(String::as_str));
    repository.git.clone().uninterruptible().run(&args).map(drop)
}
