//! Fetching a task's work, committed or not, into the local repositories. No ref is changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use bstr::{BString, ByteSlice};

use super::{TaskCheckout, Tracked};
use crate::disk::Scratch;
use crate::git::{Oid, Repository, SUBMODULE, fields, lines};
use crate::paths::{from_path, join, to_path};
use crate::receive::history::fetch::Fetch;
use crate::receive::history::remote::{Probe, RemoteRepository, describe_with};
use crate::sandbox::{Script, argument};
use crate::{Error, Result, Transfer};

const CAPTURE: &str = concat!(
    include_str!("../../inside/work.sh"),
    include_str!("../../inside/capture.sh"),
    include_str!("../../inside/refs.sh")
);
/// The commit of the working tree, those of linked worktrees, and a ref that exists if git could not read all of it. See `work.sh`.
const WORK: &[u8] = b"refs/umbra/work";
const WORKTREES: &[u8] = b"refs/umbra/worktrees/";
const INCOMPLETE: &[u8] = b"refs/umbra/incomplete";

/// A task's work. The local repositories have its objects.
#[derive(Debug)]
pub struct Work {
    pub(super) repositories: Vec<RepositoryWork>,
    /// What git cannot bring: repositories that the agent has made or removed, those with a file that it
    /// could not read, and edited files that are kept out of commits. The checkout itself is `.`.
    pub left_behind: Vec<BString>,
}

#[derive(Debug)]
pub(super) struct RepositoryWork {
    pub(super) top: BString,
    pub(super) repository: Repository,
    /// What the task's branch should be.
    pub(super) tip: Option<Oid>,
    /// Whether `tip` is a commit of uncommitted work.
    pub(super) is_uncommitted: bool,
    /// Branches, tags, stashes and worktrees with commits that neither `tip` nor the device has.
    pub(super) others: BTreeMap<BString, Oid>,
    /// The tree or commit against which the task's changes are shown.
    pub(super) base: Oid,
    pub(super) has_conflicts: bool,
    /// The sandbox's remote-tracking branches.
    pushed: Vec<Oid>,
}

impl Transfer<'_> {
    /// Fetches a task's work.
    pub fn fetch_work(&self, checkout: &TaskCheckout) -> Result<Work> {
        let scratch = self.store.scratch()?;
        let tops = checkout.repositories.keys();
        let args = Vec::from_iter(
            [checkout.remote()].into_iter().chain(tops.clone().map(|it| to_path(it))).map(argument),
        );
        let args = Vec::from_iter(args.iter().map(OsString::as_os_str));
        let git_paths = Vec::from_iter(tops.map(|top| join(top, b".git")));
        let script = Script { source: CAPTURE, args: &args, as_root: false };
        let probes = describe_with(&script, self.sandbox, &Vec::from_iter(&git_paths))?;

        let mut work = Work { repositories: Vec::new(), left_behind: Vec::new() };
        for ((top, tracked), probe) in checkout.repositories.iter().zip(probes) {
            let theirs = match probe {
                Probe::Repository(theirs) => theirs,
                _ if top.is_empty() => return Err(Error::NoRepository),
                _ => {
                    work.left_behind.push(top.clone());
                    continue;
                }
            };
            let fetched = self.fetch_one(checkout, top, tracked, &theirs, &scratch)?;
            if theirs.refs.contains_key(INCOMPLETE.as_bstr()) {
                work.left_behind.push(if top.is_empty() { ".".into() } else { top.clone() });
            }
            work.left_behind.extend(theirs.left_behind);
            let nested = fetched.changed_submodules()?.into_iter();
            work.left_behind
                .extend(nested.filter(|path| !checkout.repositories.contains_key(path)));
            work.repositories.push(fetched);
        }
        Ok(work)
    }

    fn fetch_one(
        &self,
        checkout: &TaskCheckout,
        top: &BString,
        tracked: &Tracked,
        theirs: &RemoteRepository,
        scratch: &Scratch,
    ) -> Result<RepositoryWork> {
        let repository = checkout.open(top)?;
        let git = &repository.git;
        let branch = BString::from(format!("refs/heads/{}", checkout.branch));
        let work = theirs.refs.get(WORK.as_bstr());
        let on_branch = theirs.refs.get(&branch).filter(|_| top.is_empty());
        let is_shared =
            |name: &BString| name.starts_with(b"refs/heads/") || name.starts_with(b"refs/tags/");
        let named = theirs
            .refs
            .iter()
            .filter(|(name, _)| is_shared(name))
            .map(|(name, oid)| (name.clone(), oid));
        let stashes = theirs
            .stashes
            .iter()
            .enumerate()
            .map(|(at, oid)| (format!("stash@{{{at}}}").into(), oid));
        let worktrees = theirs.refs.iter().filter_map(|(name, oid)| {
            Some(([b"worktree ", name.strip_prefix(WORKTREES)?].concat().into(), oid))
        });
        let others =
            named.chain(stashes).chain(worktrees).chain(work.map(|oid| ("HEAD".into(), oid)));
        let others = others.filter(|(_, oid)| !tracked.safe.contains(*oid));
        let mut others = BTreeMap::from_iter(others.map(|(name, oid)| (name, oid.clone())));

        let start = tracked.start.as_ref().filter(|oid| theirs.refs.values().any(|it| it == *oid));
        let wanted = others.values().chain(work).chain(on_branch).chain(start).cloned().collect();
        let folder = &from_path(argument(checkout.remote()));
        let git_path = &join(top, b".git");
        Fetch { transfer: self, scratch, folder, git_path, theirs, repository: &repository }
            .objects(&wanted, &tracked.safe)?;

        // The agent may have left its branch, to look at another or in the middle of a rebase.
        let tip = match on_branch.zip(work) {
            Some((branch, work)) if branch != work && !git.is_ancestor(branch, work)? => {
                Some(branch)
            }
            _ => work.or(on_branch),
        };
        others.retain(|_, oid| Some(&*oid) != tip && Some(&*oid) != on_branch);
        if !others.is_empty() {
            let peeled = git.run_with_input(
                &["cat-file", "--batch-check=%(objectname)"],
                &lines(others.values().map(|oid| format!("{oid}^{{commit}}"))),
            )?;
            let new =
                unreachable(&repository, others.values(), tip.into_iter().chain(&tracked.safe))?;
            let mut commits = peeled.lines();
            others.retain(|_, _| commits.next().is_some_and(|oid| new.contains(oid.as_bstr())));
        }
        let pushed = theirs.refs.iter().filter(|(name, _)| name.starts_with(b"refs/remotes/"));
        Ok(RepositoryWork {
            top: top.clone(),
            base: base_of(&repository, tracked, start, tip)?,
            tip: tip.cloned(),
            is_uncommitted: tip == work && work != theirs.head.commit.as_ref(),
            others,
            has_conflicts: theirs.has_conflicts,
            pushed: pushed.map(|(_, oid)| oid.clone()).collect(),
            repository,
        })
    }
}

/// The newest state that the task has from the device: where its history meets the user's, with the
/// uncommitted changes that it began with if that is still its first commit.
fn base_of(
    repository: &Repository,
    tracked: &Tracked,
    start: Option<&Oid>,
    tip: Option<&Oid>,
) -> Result<Oid> {
    let git = &repository.git;
    let text = |output: Vec<u8>| output.trim_ascii().to_str_lossy().into_owned();
    let common = match tracked.upstream.as_ref().zip(tip) {
        Some((upstream, tip)) => git.query(&["merge-base", upstream, tip], b"")?.map(text),
        None => None,
    };
    match start.filter(|_| common == tracked.base).cloned().or(common) {
        Some(base) => Ok(base),
        None => git.run(&["hash-object", "-t", "tree", "--stdin"]).map(text),
    }
}

/// The commits of `tips` that are reachable neither from `excluded` nor from any local branch or tag.
fn unreachable<'a>(
    repository: &Repository,
    tips: impl IntoIterator<Item = &'a Oid>,
    excluded: impl IntoIterator<Item = &'a Oid>,
) -> Result<BTreeSet<BString>> {
    let revisions =
        tips.into_iter().cloned().chain(excluded.into_iter().map(|oid| format!("^{oid}")));
    let args =
        ["rev-list", "--ignore-missing", "--stdin", "--not", "--branches", "--tags", "--remotes"];
    Ok(repository.git.run_with_input(&args, &lines(revisions))?.lines().map(Into::into).collect())
}

impl RepositoryWork {
    fn changed_submodules(&self) -> Result<Vec<BString>> {
        let Some(tip) = &self.tip else { return Ok(Vec::new()) };
        let args =
            ["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", &self.base, tip];
        let changes = self.repository.git.run(&args)?;
        let changes = Vec::from_iter(fields(&changes));
        let is_submodule =
            |change: &[u8]| change.split_str(" ").nth(1) == Some(SUBMODULE.as_bytes());
        let submodules = changes.as_chunks().0.iter().filter(|[change, _]| is_submodule(change));
        Ok(submodules.map(|[_, path]| join(&self.top, path)).collect())
    }
}

impl Work {
    /// Whether any of it has been neither pulled nor pushed.
    pub fn is_unsaved(&self, checkout: &TaskCheckout) -> Result<bool> {
        for work in &self.repositories {
            let saved = checkout.repositories[&work.top].safe.iter().chain(&work.pushed);
            if !unreachable(&work.repository, work.tip.iter().chain(work.others.values()), saved)?
                .is_empty()
            {
                return Ok(true);
            }
        }
        Ok(!self.left_behind.is_empty())
    }
}
