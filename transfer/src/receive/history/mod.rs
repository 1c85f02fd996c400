//! Bringing back a sandbox's commits. None of its `.git` is copied: objects come as a pack, and the
//! refs, the index and a new repository's configuration are made here.

mod description;
mod fetch;
mod index;
mod refs;
mod touched;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;

use bstr::{BStr, BString, ByteSlice};
use description::{Description, Found, describe};
use fetch::Fetch;
use refs::RefPlanner;

use super::Mode;
use super::checkout::Checkout;
use super::listing::Listing;
use super::report::HistoryEvent;
use crate::content::Content;
use crate::error::IoContext;
use crate::git::{Git, IndexEntry, Ref, Repository, SUBMODULE, Settings, lines};
use crate::paths::{RealFolders, from_path, is_folder, join, lstat, under};
use crate::store::Scratch;
use crate::undo::{
    Direction, FileChange, Guard, IndexChange, NewRepository, RepositoryChange, Undone,
};
use crate::{Baseline, Error, Result, Transfer};

/// These say that a merge or the like is under way, which ends when the sandbox's commit concludes it.
const OPERATION_FILES: [&str; 5] =
    ["MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD"];

/// What is to be done to one repository.
#[derive(Debug, Default)]
pub(super) struct Import {
    pub(super) top: BString,
    pub(super) change: Option<RepositoryChange>,
    pub(super) new: Option<NewRepository>,
    /// Changes to files in its git folder.
    pub(super) files: Vec<FileChange>,
    pub(super) guards: Vec<Guard>,
    pub(super) events: Vec<HistoryEvent>,
    /// The paths of the copy that it will newly track.
    pub(super) tracked: Vec<BString>,
    /// Those that become submodules, and those that cease to be.
    pub(super) submodules: Vec<BString>,
    pub(super) former_submodules: BTreeSet<BString>,
    /// Those that its new commits write.
    pub(super) touched: Vec<BString>,
}

pub(super) struct Importer<'a, 'b> {
    pub(super) transfer: &'a Transfer<'a>,
    pub(super) mode: Mode,
    pub(super) baseline: &'a Baseline,
    pub(super) listing: &'a Listing,
    pub(super) scratch: &'a Scratch,
    pub(super) checkout: &'a mut Checkout<'b>,
    /// The refs of each repository, by its common folder, since worktrees share them.
    pub(super) refs: HashMap<PathBuf, BTreeMap<BString, Ref>>,
}

impl Importer<'_, '_> {
    /// Fetches the objects of the repositories at `tops`, and plans what is to be done with them.
    pub(super) fn import(mut self, tops: &[&BString]) -> Result<Vec<Import>> {
        let places = Vec::from_iter(tops.iter().map(|top| &self.listing.repositories[*top]));
        let described = describe(self.transfer.sandbox, &self.listing.folder, &places)?;
        let mut imports = Vec::new();
        for (top, theirs) in tops.iter().zip(described) {
            let import = match theirs {
                Found::Repository(theirs) => self.import_one(top, &theirs),
                Found::Damaged => {
                    Err(Error::Sandbox("git cannot read the repository there".into()))
                }
                Found::Nothing => continue,
            };
            let import = match import {
                // A repository that the agent has ruined must not keep its files from coming.
                Err(
                    error @ (Error::Git { .. } | Error::Sandbox(_) | Error::Destination { .. }),
                ) => Import {
                    events: vec![HistoryEvent::Failed { why: error.to_string() }],
                    ..Import::default()
                },
                import => import?,
            };
            imports.push(Import { top: (*top).clone(), ..import });
        }
        Ok(imports)
    }

    fn import_one(&mut self, top: &BString, theirs: &Description) -> Result<Import> {
        let local = under(self.checkout.root, top);
        let place = under(self.checkout.root, &self.listing.repositories[top]);
        let is_real = RealFolders::default().contains(&local);
        let repository = match self.checkout.repository_at(top.as_ref()) {
            None if is_real => Repository::at(&local)?,
            known => known.cloned(),
        };
        let refuse = |why| Err(Error::Destination { path: place.clone(), why });
        let is_taken = || match place == local {
            true => local.read_dir().is_ok_and(|mut inside| inside.next().is_some()),
            false => lstat(&place).is_ok_and(|found| found.is_some()),
        };
        let mut import = match repository {
            Some(it) if it.object_format != theirs.object_format => {
                refuse("has another object format")
            }
            Some(repository) => self.update(top, theirs, &repository),
            None if is_real && is_taken() => refuse("is not a repository"),
            None => self.create(top, theirs, place == local),
        }?;
        import.events.extend(theirs.has_conflicts.then_some(HistoryEvent::Unmerged));
        Ok(import)
    }

    fn fetch<'a>(
        &'a self,
        top: &BString,
        theirs: &'a Description,
        repository: &'a Repository,
    ) -> Fetch<'a> {
        let listing = self.listing;
        let place = &listing.repositories[top];
        Fetch {
            transfer: self.transfer,
            scratch: self.scratch,
            folder: &listing.folder,
            place,
            theirs,
            repository,
        }
    }

    fn is_absent(&self, top: &BStr, path: &BStr) -> bool {
        !self.listing.entries.contains_key(&join(top, path))
    }

    fn update(
        &mut self,
        top: &BString,
        theirs: &Description,
        repository: &Repository,
    ) -> Result<Import> {
        let head = repository.head()?;
        let mut refs = match self.refs.get(&repository.common_dir) {
            Some(planned) => planned.clone(),
            None => refs_in_use(repository)?,
        };
        let sent = self.baseline.repositories.get(top);
        let known = refs.values().map(|it| it.oid.clone());
        let known =
            Vec::from_iter(known.chain(sent.iter().flat_map(|sent| sent.refs.values().cloned())));
        let label = self.transfer.sandbox.name();
        let mut planner = RefPlanner {
            git: &repository.git,
            mode: self.mode,
            label: &label,
            theirs,
            sent,
            head: &head,
            refs: &mut refs,
            changes: Vec::new(),
            events: Vec::new(),
        };
        let wanted = planner.wanted();
        let was_shallow = !repository.shallow_commits().is_empty();
        if !wanted.is_empty() {
            self.fetch(top, theirs, repository).objects(&wanted, known.iter())?;
        }
        let new_head = planner.plan_update(repository.is_bare)?;
        let RefPlanner { changes, events, .. } = planner;
        let mut import = Import { events, ..Import::default() };
        if !was_shallow && !repository.shallow_commits().is_empty() {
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

    /// Plans for the index, and for this machine's private files that the new commits would overwrite.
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
        let tips = change
            .refs
            .iter()
            .filter_map(|it| it.oid.after.as_ref())
            .chain(after)
            .cloned()
            .collect();
        // A new folder has nothing to overwrite, and all of its history would have to be read.
        let touched = match is_folder(&under(self.checkout.root, top)) {
            true => touched::touched(repository, top, &tips, before)?,
            false => BTreeMap::new(),
        };
        let private = touched::guard_private(
            self.checkout,
            self.baseline,
            self.transfer.include,
            top,
            &touched,
            import,
        )?;
        change.index = index::follow(repository, before, after, |path| self.is_absent(top, path))?;
        // In the index, this machine's private file would count as a tracked one with changes. It would
        // then go into the next sandbox, and into the next `git commit -a`.
        change
            .index
            .retain(|it| !it.entries.before.is_empty() || !private.contains(&join(top, &it.path)));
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
    fn create(&mut self, top: &BString, theirs: &Description, is_bare: bool) -> Result<Import> {
        let mut events = vec![HistoryEvent::Created];
        let repository = self.init(top, theirs, is_bare, &mut events)?;
        let head = repository.head()?;
        let label = self.transfer.sandbox.name();
        let mut planner = RefPlanner {
            git: &repository.git,
            mode: self.mode,
            label: &label,
            theirs,
            sent: None,
            head: &head,
            refs: &mut BTreeMap::new(),
            changes: Vec::new(),
            events,
        };
        let mut wanted = planner.wanted();
        wanted.extend(theirs.refs.values().cloned());
        if !wanted.is_empty() {
            self.fetch(top, theirs, &repository).objects(&wanted, [].iter())?;
        }
        let new_head = planner.plan_clone(is_bare)?;
        let RefPlanner { changes, events, .. } = planner;
        let mut import = Import { events, ..Import::default() };
        let mut change = RepositoryChange::new(BString::default(), head, new_head, changes);
        self.plan_working_tree(top.as_ref(), &repository, &mut change, &mut import)?;
        change.replay_in(&repository, Direction::Redo, &mut Undone::default())?;
        let new = NewRepository {
            path: from_path(under(self.checkout.root, &self.listing.repositories[top])),
            state: NewRepository::state_of(&repository)?,
            staged: Some(repository.git_dir),
        };
        Ok(Import { new: Some(new), ..import })
    }

    fn init(
        &self,
        top: &BString,
        theirs: &Description,
        is_bare: bool,
        events: &mut Vec<HistoryEvent>,
    ) -> Result<Repository> {
        let folder = self.scratch.folder()?.join("new");
        fs::create_dir(&folder).writing(&folder)?;
        let format = format!("--object-format={}", theirs.object_format);
        let mut words = vec!["init", "--quiet", &format];
        words.extend(is_bare.then_some("--bare"));
        Git::at(&folder).run(&words)?;
        let git_dir = if is_bare { folder.clone() } else { folder.join(".git") };

        // Remotes come only from what this machine has sent: git would connect to a sandbox's.
        let mut settings =
            self.baseline.repositories.get(top).map(|it| it.settings.clone()).unwrap_or_default();
        settings
            .0
            .retain(|(key, _)| !key.starts_with(b"core.") || key == "core.sparsecheckoutcone");
        if theirs.is_partial && settings.0.iter().all(|(key, _)| !key.ends_with(b".promisor")) {
            settings.add("remote.origin.promisor", true);
            events.push(HistoryEvent::Partial);
        }
        if !theirs.sparse.is_empty() {
            settings.add("core.sparsecheckout", true);
            let info = git_dir.join("info");
            fs::create_dir_all(&info).writing(&info)?;
            fs::write(info.join("sparse-checkout"), lines(&theirs.sparse)).writing(&info)?;
        }
        append(git_dir.join("config"), &settings)?;
        Repository::at(&folder)?
            .ok_or_else(|| Git::at(&folder).failure("it made no repository".into()))
    }
}

fn append(config: PathBuf, settings: &Settings) -> Result<()> {
    let file = OpenOptions::new().append(true).open(&config);
    file.and_then(|mut file| file.write_all(&settings.to_text())).writing(&config)
}

/// A repository's refs. A branch that is being rebased counts as checked out.
fn refs_in_use(repository: &Repository) -> Result<BTreeMap<BString, Ref>> {
    let mut refs = repository.refs()?;
    for file in ["rebase-merge/head-name", "rebase-apply/head-name"] {
        let name = fs::read(repository.git_dir.join(file)).unwrap_or_default();
        if let Some(branch) = refs.get_mut(name.trim_ascii().as_bstr()) {
            branch.is_checked_out = true;
        }
    }
    Ok(refs)
}
