//! Importing a sandbox's commits. Its `.git` is never copied: objects arrive as a pack, and the refs, the
//! index and a new repository's configuration are built locally.

pub(crate) mod fetch;
mod index;
mod refs;
pub(crate) mod remote;
pub(crate) mod touched;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::PathBuf;

use bstr::{BStr, BString, ByteSlice};
use fetch::Fetch;
use refs::RefPlanner;
use remote::{Probe, RemoteRepository, describe};

use super::checkout::Checkout;
use super::listing::Listing;
use super::mode::Mode;
use super::report::HistoryEvent;
use crate::content::Content;
use crate::disk::{Scratch, write};
use crate::error::IoContext;
use crate::git::{Git, IndexEntry, Ref, Repository, SUBMODULE, lines};
use crate::paths::{RealFolders, from_path, is_folder, join, lstat, under};
use crate::undo::{
    Direction, FileChange, Guard, IndexChange, NewRepository, ReplayOutcome, RepositoryChange,
};
use crate::{Baseline, Error, Result, Transfer};

/// The state files of an unfinished merge, cherry-pick or revert. They are deleted when `HEAD` moves.
const OPERATION_FILES: [&str; 5] =
    ["MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD"];

/// The planned changes to one repository. Its lists of paths are relative to the copy's root.
#[derive(Debug, Default)]
pub(super) struct Import {
    pub(super) top: BString,
    pub(super) change: Option<RepositoryChange>,
    pub(super) new: Option<NewRepository>,
    /// Changes to files in the git folder.
    pub(super) files: Vec<FileChange>,
    pub(super) guards: Vec<Guard>,
    pub(super) events: Vec<HistoryEvent>,
    /// The paths that get a new index entry.
    pub(super) tracked: Vec<BString>,
    /// The paths that become submodules.
    pub(super) submodules: Vec<BString>,
    pub(super) former_submodules: BTreeSet<BString>,
    /// The paths that the new commits write.
    pub(super) touched: Vec<BString>,
}

pub(super) struct Importer<'a, 'b> {
    pub(super) transfer: &'a Transfer<'a>,
    pub(super) mode: Mode,
    pub(super) baseline: &'a Baseline,
    pub(super) listing: &'a Listing,
    pub(super) scratch: &'a Scratch,
    pub(super) checkout: &'a mut Checkout<'b>,
    /// The planned refs of each repository, keyed by its common folder because worktrees share their refs.
    pub(super) refs: HashMap<PathBuf, BTreeMap<BString, Ref>>,
}

impl Importer<'_, '_> {
    /// Fetches the objects of the repositories at `tops`, and plans the changes to each.
    pub(super) fn import(mut self, tops: &[&BString]) -> Result<Vec<Import>> {
        let git_paths = Vec::from_iter(tops.iter().map(|top| &self.listing.repositories[*top]));
        let described = describe(self.transfer.sandbox, &self.listing.folder, &git_paths)?;
        let mut imports = Vec::new();
        for (top, theirs) in tops.iter().zip(described) {
            let import = match theirs {
                Probe::Repository(theirs) => self.import_one(top, &theirs),
                Probe::Damaged => Err(Error::Sandbox("git cannot read the repository".into())),
                Probe::Absent => continue,
            };
            let import = import.or_else(|error| match error {
                // A corrupt repository must not stop the files from being copied.
                Error::Git { .. } | Error::Sandbox(_) | Error::Destination { .. } => {
                    let events = vec![HistoryEvent::Failed { why: error.to_string() }];
                    Ok(Import { events, ..Import::default() })
                }
                _ => Err(error),
            })?;
            imports.push(Import { top: (*top).clone(), ..import });
        }
        Ok(imports)
    }

    fn import_one(&mut self, top: &BString, theirs: &RemoteRepository) -> Result<Import> {
        let local = under(self.checkout.root, top);
        let git_path = under(self.checkout.root, &self.listing.repositories[top]);
        let is_real = RealFolders::default().contains(&local);
        let repository = match self.checkout.repository_at(top.as_ref()) {
            None if is_real => Repository::at(&local)?,
            known => known.cloned(),
        };
        let refuse = |why| Err(Error::destination(&git_path, why));
        let is_taken = || match git_path == local {
            true => local.read_dir().is_ok_and(|mut inside| inside.next().is_some()),
            false => lstat(&git_path).is_ok_and(|found| found.is_some()),
        };
        let mut import = match repository {
            Some(it) if it.object_format != theirs.object_format => {
                refuse("uses a different object format")
            }
            Some(repository) => self.plan(top, theirs, &repository, false),
            None if is_real && is_taken() => refuse("is not a repository"),
            None => self.create(top, theirs),
        }?;
        import.events.extend(theirs.has_conflicts.then_some(HistoryEvent::Unmerged));
        Ok(import)
    }

    /// Fetches objects into `repository`, and plans the changes to its refs, `HEAD` and index. `is_new` means
    /// that the repository is being built in the scratch folder.
    fn plan(
        &mut self,
        top: &BString,
        theirs: &RemoteRepository,
        repository: &Repository,
        is_new: bool,
    ) -> Result<Import> {
        let head = repository.head()?;
        let refs = match self.refs.get(&repository.common_dir) {
            Some(planned) => planned.clone(),
            None => refs_in_use(repository)?,
        };
        let sent = self.baseline.repositories.get(top).filter(|_| !is_new);
        let mut known = BTreeSet::from_iter(refs.values().map(|it| it.oid.clone()));
        known.extend(sent.iter().flat_map(|sent| sent.refs.values().cloned()));
        let mut planner = RefPlanner {
            git: &repository.git,
            mode: self.mode,
            sandbox_name: &self.transfer.sandbox.name(),
            theirs,
            sent,
            head: &head,
            refs,
            changes: Vec::new(),
            events: Vec::new(),
        };
        let mut wanted = planner.wanted();
        if is_new {
            wanted.extend(theirs.refs.values().cloned());
        }
        let was_shallow = !repository.shallow_commits().is_empty();
        if !wanted.is_empty() {
            let Self { transfer, scratch, listing, .. } = *self;
            let git_path = &listing.repositories[top];
            let fetch =
                Fetch { transfer, scratch, folder: &listing.folder, git_path, theirs, repository };
            fetch.objects(&wanted, &known)?;
        }
        let is_bare = repository.is_bare;
        let new_head =
            if is_new { planner.plan_clone(is_bare)? } else { planner.plan_update(is_bare)? };
        let RefPlanner { refs, changes, events, .. } = planner;
        let mut import = Import { events, ..Import::default() };
        if !is_new && !was_shallow && !repository.shallow_commits().is_empty() {
            import.events.push(HistoryEvent::Shallow);
        }
        if changes.is_empty() && new_head == head {
            return Ok(import);
        }
        let mut change = RepositoryChange::new(from_path(&repository.top), head, new_head, changes);
        self.plan_working_tree(top.as_ref(), repository, &mut change, &mut import)?;
        if change.head.before.commit != change.head.after.commit {
            let git_dir = repository.git_dir.canonicalize().reading(&repository.git_dir)?;
            for file in OPERATION_FILES.map(|name| git_dir.join(name)) {
                let deletion = |content| FileChange::new(from_path(&file), Some(content), None);
                import.files.extend(Content::of(&file)?.map(deletion));
            }
        }
        self.refs.insert(repository.common_dir.clone(), refs);
        Ok(Import { change: Some(change), ..import })
    }

    /// Plans the index, and guards the private local files that the new commits would overwrite.
    fn plan_working_tree(
        &mut self,
        top: &BStr,
        repository: &Repository,
        change: &mut RepositoryChange,
        import: &mut Import,
    ) -> Result<()> {
        if repository.is_bare {
            return Ok(());
        }
        let before = change.head.before.commit.as_ref();
        let after = change.head.after.commit.as_ref();
        let tips = change.refs.iter().filter_map(|it| it.oid.after.as_ref());
        let tips = tips.chain(after).cloned().collect();
        // A new folder has nothing to overwrite, so its whole history need not be read.
        let touched = match is_folder(&under(self.checkout.root, top)) {
            true => touched::touched(repository, top, &tips, before)?,
            false => BTreeMap::new(),
        };
        let include = self.transfer.include;
        let private =
            touched::guard_private_files(self.checkout, self.baseline, include, top, &touched)?;
        import.events.extend(private.events);
        import.guards = private.guards;
        let is_absent = |path: &BStr| !self.listing.entries.contains_key(&join(top, path));
        change.index = index::follow(repository, before, after, is_absent)?;
        // A private file stays out of the index. There it would count as tracked and modified, and so be
        // sent to the next sandbox and included in the next `git commit -a`.
        let is_private = |path: &BString| private.paths.contains(&join(top, path));
        change.index.retain(|it| !it.entries.before.is_empty() || !is_private(&it.path));
        for IndexChange { path, entries } in &change.index {
            let path = join(top, path);
            let is_submodule =
                |entries: &[IndexEntry]| entries.iter().any(|it| it.fields.starts_with(SUBMODULE));
            if is_submodule(&entries.after) {
                import.submodules.push(path.clone());
            } else if is_submodule(&entries.before) {
                import.former_submodules.insert(path.clone());
            }
            import.tracked.extend((!entries.after.is_empty()).then_some(path));
        }
        import.touched = touched.into_keys().collect();
        Ok(())
    }

    /// Builds a new repository in the scratch folder.
    fn create(&mut self, top: &BString, theirs: &RemoteRepository) -> Result<Import> {
        let git_path = &self.listing.repositories[top];
        let mut events = vec![HistoryEvent::Created];
        let repository = self.init(top, theirs, git_path == top, &mut events)?;
        let mut import = self.plan(top, theirs, &repository, true)?;
        import.events.splice(..0, events);
        // The journal moves the finished repository as a whole, so its refs and index are written now.
        if let Some(change) = import.change.take() {
            change.replay_in(&repository, Direction::Redo, &mut ReplayOutcome::default())?;
        }
        let new = NewRepository {
            path: from_path(under(self.checkout.root, git_path)),
            state: NewRepository::state_of(&repository)?,
            staged: Some(repository.git_dir),
        };
        Ok(Import { new: Some(new), ..import })
    }

    fn init(
        &self,
        top: &BString,
        theirs: &RemoteRepository,
        is_bare: bool,
        events: &mut Vec<HistoryEvent>,
    ) -> Result<Repository> {
        let folder = self.scratch.new_folder()?.join("new");
        fs::create_dir(&folder).writing(&folder)?;
        let format = format!("--object-format={}", theirs.object_format);
        let mut args = vec!["init", "--quiet", &format];
        args.extend(is_bare.then_some("--bare"));
        let git = Git::at(&folder);
        git.run(&args)?;
        let git_dir = if is_bare { folder.clone() } else { folder.join(".git") };

        // Only remotes that this device sent are configured, since git would later connect to them.
        let sent = self.baseline.repositories.get(top);
        let mut settings = sent.map(|sent| sent.settings.clone()).unwrap_or_default();
        let is_core = |key: &[u8]| key.starts_with(b"core.") && key != b"core.sparsecheckoutcone";
        settings.0.retain(|(key, _)| !is_core(key));
        if theirs.is_partial && settings.0.iter().all(|(key, _)| !key.ends_with(b".promisor")) {
            settings.add("remote.origin.promisor", true);
            events.push(HistoryEvent::Partial);
        }
        if !theirs.sparse.is_empty() {
            settings.add("core.sparsecheckout", true);
            write(&git_dir.join("info/sparse-checkout"), &lines(&theirs.sparse))?;
        }
        let config = git_dir.join("config");
        write(&config, &[fs::read(&config).reading(&config)?, settings.to_text()].concat())?;
        Repository::at(&folder)?.ok_or_else(|| git.failure("git init made no repository".into()))
    }
}

/// A repository's refs, with a branch that is being rebased marked as checked out.
pub(crate) fn refs_in_use(repository: &Repository) -> Result<BTreeMap<BString, Ref>> {
    let mut refs = repository.refs()?;
    for file in ["rebase-merge/head-name", "rebase-apply/head-name"] {
        let name = fs::read(repository.git_dir.join(file)).unwrap_or_default();
        if let Some(branch) = refs.get_mut(name.trim_ascii().as_bstr()) {
            branch.is_checked_out = true;
        }
    }
    Ok(refs)
}
