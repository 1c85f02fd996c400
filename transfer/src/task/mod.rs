//! A task's copy of a checkout. Unlike with other copies, only commits come back, and only to refs: the
//! local working tree, index and `HEAD` are never touched.

mod diff;
mod pull;
mod update;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::Path;

use bstr::{BString, ByteSlice};
pub use pull::{Obstacle, Pulled, PulledBranch};
use serde::{Deserialize, Serialize};
pub use work::Work;

use crate::git::{Oid, Repository, is_oid};
use crate::paths::{from_path, nul_terminated, relative_to, resolved, to_path, under};
use crate::sandbox::{Script, argument, read_field};
use crate::{Baseline, Error, Result, Transfer};

const BEGIN: &str =
    concat!(include_str!("../../inside/work.sh"), include_str!("../../inside/begin.sh"));
const FORK: &str =
    concat!(include_str!("../../inside/work.sh"), include_str!("../../inside/fork.sh"));

/// What the device knows of a task's checkout.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskCheckout {
    name: String,
    branch: String,
    local: BString,
    /// Relative to the sandbox's home.
    remote: BString,
    /// See `Baseline::keys`.
    keys: BTreeSet<BString>,
    /// The checkout's own repository and its submodules, keyed by their top-level folders.
    repositories: BTreeMap<BString, Tracked>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Tracked {
    /// The local `HEAD` when the task began.
    base: Option<Oid>,
    base_branch: Option<BString>,
    /// A commit of the uncommitted changes that the task began with.
    start: Option<Oid>,
    /// The newest commit of `base_branch` that the task has been given.
    upstream: Option<Oid>,
    /// Commits that came from the device or have been pulled, so dropping the task cannot lose them.
    safe: BTreeSet<Oid>,
    /// What the last pull has written to each ref.
    written: BTreeMap<BString, Oid>,
}

impl TaskCheckout {
    /// The local checkout.
    pub fn local(&self) -> &Path {
        to_path(&self.local)
    }

    /// The checkout in the sandbox, relative to its home.
    pub fn remote(&self) -> &Path {
        to_path(&self.remote)
    }

    /// If the local checkout is gone, uses the one at `folder`, provided that it has the task's first commit.
    pub fn follow_move(&mut self, folder: &Path) -> Result<()> {
        let base = self.repositories.values().next().and_then(|tracked| tracked.base.clone());
        if let (false, Some(base)) = (self.local().join(".git").exists(), base)
            && let Some(repository) = Repository::checked_out_at(folder)?
            && !repository.git.existing(&[base].into())?.is_empty()
        {
            self.local = from_path(resolved(folder)?);
        }
        Ok(())
    }

    fn open(&self, top: &BString) -> Result<Repository> {
        let folder = under(self.local(), top);
        let gone = "is no longer a checkout; if it has moved, run this command there";
        Repository::checked_out_at(&folder)?.ok_or_else(|| Error::destination(&folder, gone))
    }
}

impl Transfer<'_> {
    /// Starts the task `name` on `branch`, in a checkout that has just been sent to `remote`.
    pub fn begin_task(
        &self,
        sent: &Baseline,
        remote: &Path,
        name: &str,
        branch: &str,
    ) -> Result<TaskCheckout> {
        let mut checkout = TaskCheckout {
            name: name.into(),
            branch: branch.into(),
            local: sent.local.clone(),
            remote: from_path(remote),
            keys: sent.keys.clone(),
            repositories: BTreeMap::new(),
        };
        let mut args = vec![argument(remote), branch.into()];
        let mut private = Vec::new();
        for (top, repository) in sent.repositories.iter().filter(|(_, it)| !it.is_bare) {
            let git = checkout.open(top)?.git.env("GIT_OPTIONAL_LOCKS", "0");
            let status =
                ["status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=dirty"];
            args.extend([
                argument(to_path(top)),
                (!git.run(&status)?.is_empty()).to_string().into(),
            ]);
            // A file that only `--include` has sent must not end up on a branch that the user may push.
            let included =
                sent.files.iter().filter(|(_, it)| !it.is_shared && !it.content.is_folder());
            let included = included.filter_map(|(path, _)| relative_to(path, top));
            private.extend(nul_terminated(included.chain([b"".as_bstr()])));
            let base = repository.head.commit.clone();
            let tracked = Tracked {
                safe: repository.refs.values().cloned().chain(base.clone()).collect(),
                base_branch: repository.head.branch.clone(),
                upstream: base.clone(),
                base,
                start: None,
                written: BTreeMap::new(),
            };
            checkout.repositories.insert(top.clone(), tracked);
        }
        let args = Vec::from_iter(args.iter().map(OsString::as_os_str));
        Script { source: BEGIN, args: &args, as_root: false }.run_with_input(
            self.sandbox,
            &private,
            |from| {
                for tracked in checkout.repositories.values_mut() {
                    let line = read_field(from, b'\n')?.filter(|line| is_oid(line));
                    tracked.start = line.map(|oid| oid.to_str_lossy().into_owned());
                    tracked.safe.extend(tracked.start.clone());
                }
                Ok(())
            },
        )?;
        Ok(checkout)
    }

    /// Starts the task `name` on `branch`, from the files of `original`. With `copy_to`, those are first
    /// copied there. Otherwise this sandbox is a copy of the original's.
    pub fn fork_task(
        &self,
        original: &TaskCheckout,
        copy_to: Option<&Path>,
        name: &str,
        branch: &str,
    ) -> Result<TaskCheckout> {
        let remote = copy_to.unwrap_or(original.remote());
        let to = argument(remote);
        let from = copy_to.map(|_| argument(original.remote())).unwrap_or_default();
        let args = [&*to, OsStr::new(&original.branch), OsStr::new(branch), &from];
        Script { source: FORK, args: &args, as_root: false }.run_with_input(
            self.sandbox,
            b"",
            |_| Ok(()),
        )?;
        let mut fork = original.clone();
        fork.repositories.values_mut().for_each(|tracked| tracked.written.clear());
        Ok(TaskCheckout {
            name: name.into(),
            branch: branch.into(),
            remote: from_path(remote),
            ..fork
        })
    }
}
