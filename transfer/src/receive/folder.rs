//! Copying a folder from a sandbox, step by step.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::path::Path;

use bstr::{BStr, BString};

use super::checkout::{Checkout, NewRules};
use super::download::{Downloads, Staged};
use super::history::{Import, Importer};
use super::listing::{Kind, Listing};
use super::off_limits::OffLimits;
use super::plan::Planner;
use super::report::{HistoryEvent, Received, Refusal};
use super::{Mode, auto_run, leftovers};
use crate::baseline::Copied;
use crate::content::{Content, Stamp};
use crate::error::IoContext;
use crate::git::{Repository, is_git_dir};
use crate::paths::{file_name, is_folder, lstat, marked, parent, parents, under, unmarked};
use crate::store::{Scratch, check_room, size_of_tree};
use crate::undo::Journal;
use crate::{Baseline, Error, Result, Transfer};

const MAX_GITIGNORE: u64 = 16 << 20;
/// For more files than this, it is quicker to write out all disks than each file.
const MAX_SYNCED: usize = 200;

/// Copies the listed folder into that of `baseline`, which then has what both sides hold.
pub(super) fn receive(
    transfer: &Transfer<'_>,
    mode: Mode,
    mut listing: Listing,
    baseline: &mut Baseline,
    scratch: &Scratch,
) -> Result<Received> {
    let root = baseline.folder().to_owned();
    if lstat(&root)?.is_some() && !is_folder(&root) {
        return Err(Error::Destination { path: root, why: "is not a folder" });
    }
    find_bare_repositories(&mut listing, baseline, mode);
    let private_files = transfer.store.private_files()?;
    let checkout = Checkout::open(
        &root,
        baseline,
        transfer.include,
        private_files,
        scratch,
        mode == Mode::Merge,
    )?;
    let twins = if checkout.ignores_case() { listing.fold_case(baseline) } else { BTreeSet::new() };
    let mut copy = FolderCopy {
        transfer,
        mode,
        root: &root,
        baseline,
        listing: &listing,
        scratch,
        checkout,
        downloads: Downloads::new(transfer, &listing, scratch.folder()?),
        twins,
        report: Received { folder: root.clone(), ..Received::default() },
    };
    let arrived = copy.run()?;
    let rules = copy.checkout.rules();
    let report = copy.report;
    if mode == Mode::Replace {
        record(baseline, arrived, &listing)?;
        if baseline.ignore_rules.is_empty() {
            baseline.ignore_rules = rules;
        }
    }
    Ok(report)
}

/// A sandbox must not turn an ordinary folder into a repository, so only these count: one that was
/// sent as a bare repository, and one that the user has named and that has a place here.
fn find_bare_repositories(listing: &mut Listing, baseline: &Baseline, mode: Mode) {
    let root = baseline.folder();
    let has_place = is_git_dir(root) || root.read_dir().map_or(true, |mut it| it.next().is_none());
    if mode == Mode::Replace && has_place {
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
    /// Files whose names differ from another's only in case, where that makes no difference.
    twins: BTreeSet<BString>,
    report: Received,
}

impl<'a> FolderCopy<'a> {
    /// Gives the files that are now the same on both sides.
    fn run(&mut self) -> Result<BTreeMap<BString, Content>> {
        let changed = self.changed()?;
        let repositories = self.listing.repositories.keys().filter(|top| !top.is_empty());
        let mut questions = BTreeSet::from_iter(repositories.map(|top| marked(top, true)));
        questions.extend(changed.iter().map(|path| self.marked(path)));
        let mut ignored = self.checkout.ignored(&questions)?;
        let new_rules = self.new_rules(&changed, &ignored)?;
        let mut hidden = self.checkout.ignored_afterwards(&new_rules, &questions)?;

        let imports = self.import(|top| !ignored.contains(top) && !hidden.contains(top))?;
        for path in imports.iter().flat_map(|import| &import.tracked) {
            hidden.remove(path);
        }
        ignored.extend(hidden);
        let (left, incoming): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|it| ignored.contains(&self.marked(it)));
        let left = Vec::from_iter(
            left.into_iter().filter(|path| self.listing.entries[*path] != Kind::Folder),
        );
        self.report.ignored = outermost(&left, &ignored, self.listing);
        let keeps_left = self.mode == Mode::Merge && leftovers::are_few(&left, self.listing);
        self.report.has_left_ignored_files |= !keeps_left && !left.is_empty();
        let left = if keeps_left { left } else { Vec::new() };
        self.downloads.fetch(incoming.iter().chain(&left).copied())?;
        self.report.exposed = self.checkout.exposed(&new_rules)?;

        let _alone = self.transfer.store.lock()?;
        let (journal, arrived) = self.plan(&incoming, imports)?;
        self.apply(&journal, left)?;
        Ok(arrived)
    }

    fn marked(&self, path: &BString) -> BString {
        marked(path, self.listing.entries[path] == Kind::Folder)
    }

    /// The listed paths that may differ from this machine's.
    fn changed(&self) -> Result<Vec<&'a BString>> {
        let mut changed = Vec::new();
        for (path, kind) in &self.listing.entries {
            let copied = self.baseline.files.get(path);
            let is_same_there = copied.is_some_and(|copied| match (kind, &copied.content) {
                (Kind::Folder, Content::Folder { .. }) => true,
                (Kind::Link { target }, Content::Link { target: sent }) => target == sent,
                (Kind::File { stamp, .. }, Content::File { .. }) => copied.remote == Some(*stamp),
                _ => false,
            });
            let is_same_here = || {
                let found = under(self.root, path).symlink_metadata().ok();
                found.is_some_and(|it| match kind {
                    Kind::Folder => it.is_dir(),
                    _ => copied.and_then(|copied| copied.local) == Some(Stamp::of(&it)),
                })
            };
            if !is_same_there || (self.mode == Mode::Replace && !is_same_here()) {
                changed.push(path);
            }
        }
        Ok(changed)
    }

    /// Fetches the `.gitignore` files that will come, and finds those that will be deleted.
    fn new_rules(&mut self, changed: &[&BString], ignored: &HashSet<BString>) -> Result<NewRules> {
        let is_gitignore = |path: &&BString| file_name(path) == ".gitignore";
        let coming =
            changed.iter().copied().filter(is_gitignore).filter(|it| !ignored.contains(*it));
        let coming = Vec::from_iter(coming);
        self.downloads.fetch(coming.iter().copied())?;
        let sent =
            self.baseline.files.keys().filter(is_gitignore).filter(|_| self.mode == Mode::Merge);
        let gone = Vec::from_iter(sent.filter(|path| !self.listing.entries.contains_key(*path)));
        self.checkout.explore(gone.iter().copied())?;
        let mut rules = NewRules::new();
        let mut total = 0;
        for path in coming.into_iter().chain(gone) {
            let file = self.downloads.files.get(path).map(|staged| &staged.file);
            total += file.map_or(0, |file| size_of_tree(file));
            if total > MAX_GITIGNORE {
                return Err(Error::Unacceptable("more than 16 MiB of .gitignore files"));
            }
            let text = file.map(|file| fs::read(file).reading(file)).transpose()?;
            rules.insert(parent(path).into(), text.map(Into::into));
        }
        Ok(rules)
    }

    /// `is_wanted` is asked about each repository's folder, which ends with `/`.
    fn import(&mut self, is_wanted: impl Fn(&BString) -> bool) -> Result<Vec<Import>> {
        let (tops, ignored): (Vec<_>, Vec<_>) =
            self.listing.repositories.keys().partition(|top| is_wanted(&marked(top, true)));
        self.report.has_left_ignored_files = !ignored.is_empty();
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

    fn off_limits(&mut self) -> Result<OffLimits> {
        let sent = Vec::from_iter(self.baseline.repositories.keys().map(|top| marked(top, true)));
        self.checkout.explore(sent.iter())?;
        let inner = self.checkout.repositories().next().map_or(self.root, |it| &it.top);
        let outer =
            inner.ancestors().skip(1).filter_map(|it| Repository::checked_out_at(it).transpose());
        let outer = outer.collect::<Result<Vec<_>>>()?;
        let own = self.transfer.store.own_folders_in(self.root);
        let own = own.iter().map(|folder| under(self.root, folder));
        Ok(OffLimits::of(self.checkout.repositories().chain(&outer))?.and(own))
    }

    fn plan(
        &mut self,
        incoming: &[&BString],
        imports: Vec<Import>,
    ) -> Result<(Journal, BTreeMap<BString, Content>)> {
        let off_limits = self.off_limits()?;
        let mut history = Vec::new();
        let mut touched = Vec::new();
        let mut journal = Journal::default();
        let mut arrived = BTreeMap::new();
        let mut planner = Planner::new(
            self.root,
            self.mode,
            self.baseline,
            self.listing,
            off_limits,
            &mut self.report,
        );
        if self.mode == Mode::Merge {
            planner.delete_what_is_gone()?;
        }
        let is_bare = |path: &BString| self.listing.repositories.get(path) == Some(path);
        if !is_bare(&BString::default()) && planner.make_folder(BStr::new(""))?.is_err() {
            let why =
                "is a place from which git takes hooks or configuration; copy single files there";
            return Err(Error::Destination { path: self.root.to_owned(), why });
        }
        for path in incoming.iter().filter(|path| !is_bare(path)) {
            let staged = self.downloads.files.get(*path);
            let new = match (&self.listing.entries[*path], staged) {
                _ if self.twins.contains(*path) => Err(Refusal::NoName),
                // If a folder cannot be made, each file in it says so.
                (Kind::Folder, _) => {
                    planner.make_folder(path.as_ref())?.map(|()| Content::Folder { mode: 0o755 })
                }
                (Kind::Link { target }, _) => Ok(Content::Link { target: target.clone() }),
                (Kind::File { .. }, Some(Staged { content, .. })) => Ok(content.clone()),
                (Kind::File { .. }, None) => Err(Refusal::Unreadable),
                (Kind::Special, _) => Err(Refusal::Special),
            };
            let outcome = match &new {
                Ok(Content::Folder { .. }) => Ok(true),
                Ok(new) => planner.write(path.as_ref(), new, staged.map(|it| it.file.as_path()))?,
                Err(_) if self.listing.entries[*path] == Kind::Folder => Ok(false),
                Err(refusal) => Err(*refusal),
            };
            match (outcome, new) {
                (Ok(true), Ok(new)) => drop(arrived.insert((*path).clone(), new)),
                (Err(refusal), _) => planner.refuse(path.as_ref(), refusal),
                _ => {}
            }
        }
        for mut import in imports {
            let folder =
                if is_bare(&import.top) { parent(&import.top) } else { import.top.as_ref() };
            let needs_folder = import.new.is_some() && !import.top.is_empty();
            if needs_folder && let Err(refusal) = planner.make_folder(folder)? {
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
        Ok((journal, arrived))
    }

    /// `touched` are the paths that new commits write.
    fn complete_report(&mut self, touched: Vec<BString>) -> Result<()> {
        let report = &mut self.report;
        let lost = [&report.replaced[..], &report.deleted].concat();
        self.checkout.explore(lost.iter())?;
        report.uncommitted = Vec::from_iter(self.checkout.uncommitted(&lost)?);
        let written = report.added.iter().chain(&report.replaced).cloned().chain(touched);
        let written = Vec::from_iter(BTreeSet::from_iter(written));
        report.auto_run = auto_run::among(&written, self.root, self.checkout.tracked());
        report.has_left_work = report.refused.iter().any(|(_, why)| *why == Refusal::Unreadable)
            || report.history.iter().any(|(_, event)| matches!(event, HistoryEvent::Failed { .. }));
        Ok(())
    }

    /// Changes the folder. What is refused, and what is `left` as ignored, is kept after a copy back.
    fn apply(&mut self, journal: &Journal, left: Vec<&BString>) -> Result<()> {
        let store = self.transfer.store;
        let refused =
            self.report.refused.iter().map(|(path, _)| path).filter(|_| self.mode == Mode::Merge);
        let is_keepable = |path: &&BString| {
            matches!(self.listing.entries.get(*path), Some(Kind::File { .. } | Kind::Link { .. }))
        };
        let left = Vec::from_iter(left.into_iter().chain(refused).filter(is_keepable));
        if journal.is_empty() && left.is_empty() {
            return Ok(());
        }
        let staged =
            Vec::from_iter(journal.files.iter().filter_map(|change| change.staged.as_ref()));
        let repositories = journal.new_repositories.iter().filter_map(|it| it.staged.as_ref());
        check_room(
            self.root,
            staged.iter().copied().chain(repositories).map(|it| size_of_tree(it)).sum(),
        )?;
        // The sandbox is deleted next, so its work must survive a loss of power here.
        if self.mode == Mode::Merge && staged.len() > MAX_SYNCED {
            rustix::fs::sync();
        } else if self.mode == Mode::Merge {
            staged.iter().try_for_each(|file| {
                File::open(file).and_then(|it| it.sync_data()).writing(file)
            })?;
        }
        if !self.report.exposed.is_empty() {
            store
                .add_private_files(self.report.exposed.iter().map(|path| under(self.root, path)))?;
        }
        let copy = store.new_copy()?;
        if !journal.is_empty() {
            journal.commit(&copy, self.root)?;
            self.report.is_undoable = true;
        }
        if !left.is_empty() {
            let folder = copy.join("left");
            match leftovers::keep(&left, self.listing, &self.downloads.files, &folder) {
                Ok(()) => self.report.kept_in = Some(folder),
                Err(_) => self.report.has_left_ignored_files = true,
            }
        }
        Ok(())
    }
}

/// Names the `left` files, and the repositories, by the outermost folders that are `ignored` whole.
fn outermost(left: &[&BString], ignored: &HashSet<BString>, listing: &Listing) -> Vec<BString> {
    let repositories =
        listing.repositories.keys().map(|top| marked(top, true)).filter(|it| ignored.contains(it));
    let name = |path: BString| {
        let folder =
            parents(unmarked(&path)).map(|it| marked(it, true)).find(|it| ignored.contains(it));
        folder.unwrap_or(path)
    };
    let names = left.iter().map(|path| (*path).clone()).chain(repositories).map(name);
    Vec::from_iter(BTreeSet::from_iter(names))
}

/// Notes the files that have `arrived`, so that the next copy can pass over them.
fn record(
    baseline: &mut Baseline,
    arrived: BTreeMap<BString, Content>,
    listing: &Listing,
) -> Result<()> {
    for (path, content) in arrived {
        let local = lstat(&under(baseline.folder(), &path))?.as_ref().map(Stamp::of);
        let remote = match listing.entries.get(&path) {
            Some(Kind::File { stamp, .. }) => Some(*stamp),
            _ => None,
        };
        let is_shared = baseline.files.get(&path).is_some_and(|copied| copied.is_shared);
        baseline.files.insert(path, Copied { content, local, remote, is_shared });
    }
    Ok(())
}
