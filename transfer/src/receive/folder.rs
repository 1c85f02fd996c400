//! The steps of copying a folder from a sandbox. `FolderCopy::run` has their order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::path::Path;

use bstr::{BStr, BString};

use super::checkout::{Checkout, NewRules};
use super::download::Downloads;
use super::history::{Import, Importer};
use super::listing::{Kind, Listing};
use super::mode::Mode;
use super::plan::{Outcome, Planner};
use super::protected::ProtectedPaths;
use super::report::{HistoryEvent, Received, Refusal};
use super::{auto_run, leftovers, new_rules};
use crate::baseline::SyncedEntry;
use crate::content::{Content, StatHash};
use crate::disk::{Scratch, check_free_space, size_of_tree};
use crate::error::IoContext;
use crate::git::{Repository, is_git_dir};
use crate::paths::{
    file_name, from_path, is_folder, lstat, parent, parents, under, with_slash, without_slash,
};
use crate::store::FileList;
use crate::undo::Journal;
use crate::{Baseline, Error, Result, Transfer};

/// Above this many files, one `sync` of all disks is faster than an `fsync` of each file.
const MAX_FSYNCS: usize = 200;

/// Copies the listed folder into the local folder of `baseline`. In `Mode::Replace`, updates `baseline`.
pub(super) fn receive(
    transfer: &Transfer<'_>,
    mode: Mode,
    mut listing: Listing,
    baseline: &mut Baseline,
    scratch: &Scratch,
) -> Result<Received> {
    let root = baseline.folder().to_owned();
    if lstat(&root)?.is_some() && !is_folder(&root) {
        return Err(Error::destination(&root, "is not a folder"));
    }
    if mode == Mode::Merge && !is_folder(&root) {
        return Err(Error::destination(&root, "has been moved or deleted since it was sent"));
    }
    find_bare_repositories(&mut listing, baseline, mode);
    let private_files = transfer.store.files(FileList::Exposed)?;
    let checkout = Checkout::open(&root, baseline, private_files, scratch, mode == Mode::Merge)?;
    let case_collisions =
        if checkout.ignores_case() { listing.fold_case(baseline) } else { BTreeSet::new() };
    let mut copy = FolderCopy {
        transfer,
        mode,
        root: &root,
        baseline,
        listing: &listing,
        scratch,
        checkout,
        downloads: Downloads::new(transfer, &listing, scratch.new_folder()?),
        case_collisions,
        synced: BTreeMap::new(),
        report: Received { folder: root.clone(), ..Received::default() },
    };
    copy.run()?;
    let rules = copy.checkout.rules();
    let FolderCopy { synced, report, .. } = copy;
    if mode == Mode::Replace {
        update_baseline(baseline, synced, &listing)?;
        if baseline.ignore_rules.is_empty() {
            baseline.ignore_rules = rules;
        }
    }
    Ok(report)
}

/// A sandbox must not turn an ordinary folder into a repository. So a bare repository is accepted only if
/// it was sent as one, or if `cp` names it and the destination is missing, empty or a bare repository.
fn find_bare_repositories(listing: &mut Listing, baseline: &Baseline, mode: Mode) {
    let root = baseline.folder();
    let is_eligible =
        is_git_dir(root) || root.read_dir().map_or(true, |mut it| it.next().is_none());
    if mode == Mode::Replace && is_eligible {
        listing.find_bare_repository(&BString::default());
    }
    for (top, _) in baseline.repositories.iter().filter(|(_, sent)| sent.is_bare) {
        listing.find_bare_repository(top);
    }
}

struct FolderCopy<'a> {
    transfer: &'a Transfer<'a>,
    mode: Mode,
    root: &'a Path,
    baseline: &'a Baseline,
    listing: &'a Listing,
    scratch: &'a Scratch,
    checkout: Checkout<'a>,
    downloads: Downloads<'a>,
    /// Incoming files whose names differ from another's only in case, on a case-insensitive file system.
    case_collisions: BTreeSet<BString>,
    /// The entries that are the same on both sides after the copy.
    synced: BTreeMap<BString, Content>,
    report: Received,
}

impl<'a> FolderCopy<'a> {
    fn run(&mut self) -> Result<()> {
        // Find the changed paths that git ignores, by the old rules or by the incoming ones.
        let changed = self.changed();
        let repositories = self.listing.repositories.keys().filter(|top| !top.is_empty());
        let mut candidates = BTreeSet::from_iter(repositories.map(|top| with_slash(top)));
        candidates.extend(changed.iter().map(|path| self.slashed(path)));
        self.checkout.discover(candidates.iter())?;
        let include = self.transfer.include;
        candidates.retain(|path| !include.matches(without_slash(path), path.ends_with(b"/")));
        let mut ignored = self.checkout.ignored(&candidates)?;
        let new_rules = self.new_rules(&changed, &ignored)?;
        let has_conflict = |path: &BString| self.has_conflict(path);
        let mut hidden =
            new_rules::hidden(&self.checkout, new_rules.clone(), &candidates, has_conflict)?;

        // Fetch the commits, which can make hidden paths tracked, and then the files.
        let imports = self.import(|top| !ignored.contains(top) && !hidden.contains(top))?;
        for path in imports.iter().flat_map(|import| &import.tracked) {
            hidden.remove(path);
        }
        ignored.extend(hidden);
        ignored.extend(self.in_absent_submodules(&candidates, &imports));
        let (mut leftovers, incoming): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|it| ignored.contains(&self.slashed(it)));
        leftovers.retain(|path| self.listing.entries[*path] != Kind::Folder);
        self.report.ignored = leftovers::summarize(&leftovers, &ignored, self.listing);
        if self.mode == Mode::Replace || !leftovers::fit_in_store(&leftovers, self.listing) {
            self.report.has_uncopied_ignored |= !std::mem::take(&mut leftovers).is_empty();
        }
        self.downloads.fetch(incoming.iter().chain(&leftovers).copied())?;

        // Plan under the lock, so that no other copy changes the folder in between.
        let _lock = self.transfer.store.lock()?;
        let new_repositories =
            imports.iter().filter(|it| it.new.is_some()).map(|it| it.top.clone());
        let at_risk = self.checkout.at_risk(&new_rules, &Vec::from_iter(new_repositories))?;
        let journal = self.plan(&incoming, imports)?;
        self.tracking_exposed(&at_risk, |copy| copy.apply(&journal, &leftovers))
    }

    /// Runs `apply`, and adds to `FileList::Exposed` the `at_risk` files that git then no longer ignores.
    /// All of them are listed beforehand, so that none can be sent if this process is killed.
    fn tracking_exposed(
        &mut self,
        at_risk: &BTreeSet<BString>,
        apply: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if at_risk.is_empty() {
            return apply(self);
        }
        let store = self.transfer.store;
        let root = self.root;
        let absolute = |path: &BString| from_path(under(root, without_slash(path)));
        let mut exposed = store.files(FileList::Exposed)?;
        store.set_files(FileList::Exposed, &exposed | &at_risk.iter().map(absolute).collect())?;
        let applied = apply(self);
        self.report.exposed = new_rules::exposed(root, at_risk, self.scratch)?;
        exposed.extend(self.report.exposed.iter().map(absolute));
        store.set_files(FileList::Exposed, exposed)?;
        applied
    }

    /// Whether the sandbox's file at `path` will be written beside the local one instead of replacing it.
    fn has_conflict(&self, path: &BString) -> bool {
        let sent = self.baseline.files.get(path).map(|copied| &copied.content);
        Content::of(&under(self.root, path)).ok().flatten().is_some_and(|here| match self.mode {
            Mode::Merge => Some(&here) != sent,
            Mode::Replace => here.is_folder() || self.baseline.has_withheld(path.as_ref()),
        })
    }

    /// Filters `paths` to those inside an uninitialized submodule, where `git status` would not show them.
    fn in_absent_submodules(&self, paths: &BTreeSet<BString>, imports: &[Import]) -> Vec<BString> {
        let mut absent = self.checkout.submodules.clone();
        for import in imports {
            absent.retain(|path| !import.former_submodules.contains(path));
            absent.extend(import.submodules.iter().cloned());
        }
        for import in imports.iter().filter(|it| it.new.is_some()) {
            absent.remove(&import.top);
        }
        absent.retain(|top| self.checkout.repository_at(top.as_ref()).is_none());
        let is_inside =
            |path: &&BString| parents(without_slash(path)).any(|folder| absent.contains(folder));
        paths.iter().filter(is_inside).cloned().collect()
    }

    /// A listed path as ignore rules match it: with a trailing `/` if it is a folder.
    fn slashed(&self, path: &BString) -> BString {
        if self.listing.entries[path] == Kind::Folder { with_slash(path) } else { path.clone() }
    }

    /// The listed paths that may differ from the local ones, judged by their stat hashes.
    fn changed(&self) -> Vec<&'a BString> {
        let mut changed = Vec::new();
        for (path, kind) in &self.listing.entries {
            let copied = self.baseline.files.get(path);
            let is_same_remotely = copied.is_some_and(|copied| match (kind, &copied.content) {
                (Kind::Folder, Content::Folder { .. }) => true,
                (Kind::Link { target }, Content::Link { target: sent }) => target == sent,
                (Kind::File { stat, .. }, Content::File { .. }) => copied.remote == Some(*stat),
                _ => false,
            });
            let is_same_locally = || {
                let found = under(self.root, path).symlink_metadata().ok();
                found.is_some_and(|it| match kind {
                    Kind::Folder => it.is_dir(),
                    _ => copied.and_then(|copied| copied.local) == Some(StatHash::of(&it)),
                })
            };
            if !is_same_remotely || (self.mode == Mode::Replace && !is_same_locally()) {
                changed.push(path);
            }
        }
        changed
    }

    /// Downloads the incoming `.gitignore` files, and finds those that will be deleted.
    fn new_rules(&mut self, changed: &[&BString], ignored: &HashSet<BString>) -> Result<NewRules> {
        let is_gitignore = |path: &&BString| file_name(path) == ".gitignore";
        let mut paths = Vec::from_iter(changed.iter().copied().filter(is_gitignore));
        paths.retain(|path| !ignored.contains(*path));
        if self.mode == Mode::Merge {
            let sent = self.baseline.files.keys().filter(is_gitignore);
            let gone = sent.filter(|path| !self.listing.entries.contains_key(*path));
            self.checkout.discover(gone.clone())?;
            paths.extend(gone);
        }
        new_rules::fetch(&paths, self.listing, &mut self.downloads)
    }

    /// Imports each repository for whose folder, given with a trailing `/`, `is_wanted` is true.
    fn import(&mut self, is_wanted: impl Fn(&BString) -> bool) -> Result<Vec<Import>> {
        let (tops, ignored): (Vec<_>, Vec<_>) =
            self.listing.repositories.keys().partition(|top| is_wanted(&with_slash(top)));
        self.report.has_uncopied_ignored = !ignored.is_empty();
        let importer = Importer {
            transfer: self.transfer,
            mode: self.mode,
            baseline: self.baseline,
            listing: self.listing,
            scratch: self.scratch,
            checkout: &mut self.checkout,
            refs: HashMap::new(),
        };
        importer.import(&tops)
    }

    fn protected_paths(&mut self) -> Result<ProtectedPaths> {
        let sent = Vec::from_iter(self.baseline.repositories.keys().map(|top| with_slash(top)));
        self.checkout.discover(sent.iter())?;
        let inner = self.checkout.repositories().next().map_or(self.root, |it| &it.top);
        let outer =
            inner.ancestors().skip(1).filter_map(|it| Repository::checked_out_at(it).transpose());
        let outer = outer.collect::<Result<Vec<_>>>()?;
        let own = self.transfer.store.own_folders_in(self.root);
        let own = own.iter().map(|folder| under(self.root, folder));
        ProtectedPaths::of(self.checkout.repositories().chain(&outer), own)
    }

    fn plan(&mut self, incoming: &[&BString], imports: Vec<Import>) -> Result<Journal> {
        let protected = self.protected_paths()?;
        let mut history = Vec::new();
        let mut touched = Vec::new();
        let mut journal = Journal::default();
        let mut planner =
            Planner::new(self.mode, self.baseline, self.listing, protected, &mut self.report);
        if self.mode == Mode::Merge {
            planner.plan_deletions()?;
        }
        let is_bare = |path: &BString| self.listing.repositories.get(path) == Some(path);
        if !is_bare(&BString::default()) && planner.make_folder(BStr::new(""))?.is_some() {
            let why = "holds git's hooks or configuration; copy single files there instead";
            return Err(Error::destination(self.root, why));
        }
        for path in incoming.iter().filter(|path| !is_bare(path)) {
            let outcome = match self.case_collisions.contains(*path) {
                true => Outcome::Refused(Refusal::NoFreeName),
                false => planner.plan_entry(path.as_ref(), self.downloads.files.get(*path))?,
            };
            match outcome {
                Outcome::Synced(content) => drop(self.synced.insert((*path).clone(), content)),
                Outcome::Differs => {}
                Outcome::Refused(refusal) => planner.refuse(path.as_ref(), refusal),
            }
        }
        for mut import in imports {
            let folder =
                if is_bare(&import.top) { parent(&import.top) } else { import.top.as_ref() };
            let needs_folder = import.new.is_some() && !import.top.is_empty();
            if needs_folder && let Some(refusal) = planner.make_folder(folder)? {
                import.new = None;
                import.events = vec![HistoryEvent::Failed { why: refusal.to_string() }];
            }
            journal.files.extend(import.files);
            journal.repositories.extend(import.change);
            journal.new_repositories.extend(import.new);
            journal.guards.extend(import.guards);
            touched.extend(import.touched);
            history.extend(import.events.into_iter().map(|event| (import.top.clone(), event)));
        }
        journal.files.extend(planner.finish());
        self.report.history = history;
        self.complete_report(touched)?;
        Ok(journal)
    }

    /// Adds the warnings to the report. `touched` lists the paths that new commits write.
    fn complete_report(&mut self, touched: Vec<BString>) -> Result<()> {
        let report = &mut self.report;
        let lost = [&report.replaced[..], &report.deleted].concat();
        self.checkout.discover(lost.iter())?;
        report.uncommitted = Vec::from_iter(self.checkout.uncommitted(&lost)?);
        let refused = HashSet::<_>::from_iter(report.refused.iter().map(|(path, _)| path));
        let touched = touched.into_iter().filter(|path| !refused.contains(path));
        let written = report.added.iter().chain(&report.replaced).cloned().chain(touched);
        let written = Vec::from_iter(BTreeSet::from_iter(written));
        report.auto_run = auto_run::find(&written, self.root, self.checkout.tracked());
        let has_unreadable = report.refused.iter().any(|(_, why)| *why == Refusal::Unreadable);
        let has_failed = |(_, event): &(_, _)| matches!(event, HistoryEvent::Failed { .. });
        report.has_uncopied_work = has_unreadable || report.history.iter().any(has_failed);
        Ok(())
    }

    /// Commits the journal. After a copy back, the `ignored` and the refused files are kept in the store.
    fn apply(&mut self, journal: &Journal, ignored: &[&BString]) -> Result<()> {
        let store = self.transfer.store;
        let mut leftovers = ignored.to_vec();
        if self.mode == Mode::Merge {
            leftovers.extend(self.report.refused.iter().map(|(path, _)| path));
        }
        leftovers.retain(|path| {
            matches!(self.listing.entries.get(*path), Some(Kind::File { .. } | Kind::Link { .. }))
        });
        if journal.is_empty() && leftovers.is_empty() {
            return Ok(());
        }
        let staged =
            Vec::from_iter(journal.files.iter().filter_map(|change| change.staged.as_ref()));
        let repositories = journal.new_repositories.iter().filter_map(|it| it.staged.as_ref());
        let size = staged.iter().copied().chain(repositories).map(|it| size_of_tree(it)).sum();
        check_free_space(self.root, size)?;
        // The sandbox is deleted next, so its work must survive a local power failure.
        if self.mode == Mode::Merge && staged.len() > MAX_FSYNCS {
            rustix::fs::sync();
        } else if self.mode == Mode::Merge {
            for file in staged {
                File::open(file).and_then(|it| it.sync_data()).writing(file)?;
            }
        }
        if !journal.guards.is_empty() {
            let mut guarded = store.files(FileList::Guarded)?;
            guarded.extend(journal.guards.iter().map(|guard| guard.path.clone()));
            store.set_files(FileList::Guarded, guarded)?;
        }
        store.add_copy(self.transfer.now, |copy| {
            if !journal.is_empty() {
                journal.commit(copy, self.root)?;
                self.report.is_undoable = true;
                self.report.guarded = journal.guarded_files(copy)?;
            }
            if !leftovers.is_empty() {
                let folder = copy.join("left");
                match leftovers::keep(&leftovers, self.listing, &self.downloads.files, &folder) {
                    Ok(()) => self.report.kept_in = Some(folder),
                    Err(_) => self.report.has_uncopied_ignored = true,
                }
            }
            Ok(())
        })
    }
}

/// Adds the `synced` entries to the baseline, so that the next copy can skip them.
fn update_baseline(
    baseline: &mut Baseline,
    synced: BTreeMap<BString, Content>,
    listing: &Listing,
) -> Result<()> {
    for (path, content) in synced {
        let local = lstat(&under(baseline.folder(), &path))?.as_ref().map(StatHash::of);
        let remote = match listing.entries.get(&path) {
            Some(Kind::File { stat, .. }) => Some(*stat),
            _ => None,
        };
        let is_shared = baseline.files.get(&path).is_some_and(|copied| copied.is_shared);
        baseline.files.insert(path, SyncedEntry { content, local, remote, is_shared });
    }
    Ok(())
}
