//! Planning what happens to each file that a sandbox has changed. The destination is only read.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bstr::{BStr, BString, ByteSlice};

use super::download::Staged;
use super::links;
use super::listing::{Kind, Listing};
use super::mode::Mode;
use super::protected::{ProtectedPaths, is_head};
use super::report::{Conflict, Received, Refusal};
use crate::content::{Content, StatHash, is_executable};
use crate::error::IoContext;
use crate::paths::{
    RealFolders, children, file_name, from_path, lstat, parent, parents, to_path, under,
};
use crate::undo::FileChange;
use crate::{Baseline, Result};

const MAX_NAME: usize = 255;
const NEW_FOLDER: Content = Content::Folder { mode: 0o755 };

pub(super) enum Outcome {
    /// The path will be the same on both sides.
    Synced(Content),
    /// The local state is kept, possibly with the sandbox's version beside it.
    Differs,
    Refused(Refusal),
}

pub(super) struct Planner<'a> {
    root: &'a Path,
    mode: Mode,
    baseline: &'a Baseline,
    listing: &'a Listing,
    protected: ProtectedPaths,
    real_folders: RealFolders,
    /// The folders that are known to exist once the plan is applied.
    planned_folders: HashSet<BString>,
    changes: BTreeMap<BString, FileChange>,
    report: &'a mut Received,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        mode: Mode,
        baseline: &'a Baseline,
        listing: &'a Listing,
        protected: ProtectedPaths,
        report: &'a mut Received,
    ) -> Self {
        Self {
            root: baseline.folder(),
            mode,
            baseline,
            listing,
            protected,
            real_folders: RealFolders::default(),
            planned_folders: HashSet::new(),
            changes: BTreeMap::new(),
            report,
        }
    }

    /// The content of `path` after the changes that are planned so far.
    fn state(&mut self, path: &BStr) -> Result<Option<Content>> {
        if let Some(change) = self.changes.get(path) {
            return Ok(change.content.after.clone());
        }
        let local = under(self.root, path);
        let found = if self.real_folders.is_reachable(&local) { lstat(&local)? } else { None };
        match (found, self.baseline.files.get(path)) {
            (None, _) => Ok(None),
            (Some(found), Some(copied)) if copied.local == Some(StatHash::of(&found)) => {
                Ok(Some(copied.content.clone()))
            }
            _ => Content::of(&local),
        }
    }

    fn change(
        &mut self,
        path: &BStr,
        now: Option<Content>,
        after: Option<Content>,
    ) -> &mut FileChange {
        let absolute = from_path(under(self.root, path));
        let change = self.changes.entry(path.into());
        let change = change.or_insert_with(|| FileChange::new(absolute, now, None));
        change.content.after = after;
        change
    }

    /// Plans to delete the sent entries that are gone from the sandbox and unchanged locally.
    pub(super) fn plan_deletions(&mut self) -> Result<()> {
        for (path, copied) in self.baseline.files.iter().rev() {
            let is_folder = copied.content.is_folder();
            let kind = self.listing.entries.get(path);
            if kind.is_some_and(|kind| (*kind == Kind::Folder) == is_folder) {
                continue;
            }
            let local = under(self.root, path);
            let Some(now) = self.state(path.as_ref())? else { continue };
            if self.protected.contains(&local, is_folder) {
                if !is_folder {
                    self.refuse(path.as_ref(), Refusal::Protected);
                }
            } else if now != copied.content {
                self.report.spared.extend((!now.is_folder()).then(|| path.clone()));
            } else if !is_folder || self.will_be_empty(path.as_ref())? {
                self.change(path.as_ref(), Some(now), None);
            }
        }
        Ok(())
    }

    fn will_be_empty(&self, folder: &BStr) -> Result<bool> {
        let is_deleted = |path| self.changes.get(path).is_some_and(|it| it.content.after.is_none());
        Ok(children(self.root, folder)?.iter().all(is_deleted))
    }

    /// Plans to create `folder` and its ancestors. Returns the reason if that is refused.
    pub(super) fn make_folder(&mut self, folder: &BStr) -> Result<Option<Refusal>> {
        if self.planned_folders.contains(folder) {
            return Ok(None);
        }
        for step in [BStr::new("")].into_iter().chain(parents(folder)).chain([folder]) {
            if self.planned_folders.contains(step) {
                continue;
            } else if self.protected.contains(&under(self.root, step), true) {
                return Ok(Some(Refusal::Protected));
            }
            match self.state(step)? {
                None => drop(self.change(step, None, Some(NEW_FOLDER))),
                Some(Content::Folder { .. }) => {}
                Some(_) => return Ok(Some(Refusal::Obstructed)),
            }
            self.planned_folders.insert(step.into());
        }
        Ok(None)
    }

    /// Plans for one listed path. For a file, `staged` is `None` if the sandbox could not read it.
    pub(super) fn plan_entry(&mut self, path: &BStr, staged: Option<&Staged>) -> Result<Outcome> {
        match (&self.listing.entries[path], staged) {
            // A refused folder is reported through each of the files in it.
            (Kind::Folder, _) if self.make_folder(path)?.is_some() => Ok(Outcome::Differs),
            (Kind::Folder, _) => Ok(Outcome::Synced(NEW_FOLDER)),
            (Kind::Link { target }, _) => {
                self.plan_write(path, &Content::Link { target: target.clone() }, None)
            }
            (Kind::File { .. }, Some(Staged { content, file })) => {
                self.plan_write(path, content, Some(file))
            }
            (Kind::File { .. }, None) => Ok(Outcome::Refused(Refusal::Unreadable)),
            (Kind::Special, _) => Ok(Outcome::Refused(Refusal::Special)),
        }
    }

    fn plan_write(&mut self, path: &BStr, new: &Content, staged: Option<&Path>) -> Result<Outcome> {
        let sent = self.baseline.files.get(path).map(|copied| &copied.content);
        if self.mode == Mode::Merge && sent == Some(new) {
            return Ok(Outcome::Differs);
        }
        let now = self.state(path)?;
        if now.as_ref() == Some(new) {
            return Ok(Outcome::Synced(new.clone()));
        } else if self.protected.contains(&under(self.root, path), false) || is_head(path, staged) {
            return Ok(Outcome::Refused(Refusal::Protected));
        } else if matches!(new, Content::Link { target } if !self.stays_inside(path, target)) {
            return Ok(Outcome::Refused(Refusal::LinkEscapes));
        } else if let Some(refusal) = self.make_folder(parent(path))? {
            return Ok(Outcome::Refused(refusal));
        }
        let may_replace = match (&now, self.mode) {
            (None, _) => true,
            (Some(Content::Folder { .. } | Content::Special), _) => false,
            (Some(now), Mode::Merge) => sent == Some(now),
            (Some(_), Mode::Replace) => !self.baseline.has_withheld(path),
        };
        if !may_replace {
            return self.plan_conflict(path, new, staged);
        }
        let new = match (&now, staged) {
            (Some(Content::File { mode, .. }), Some(file)) => with_mode_of(*mode, new, file)?,
            _ => new.clone(),
        };
        self.change(path, now, Some(new.clone())).staged = staged.map(Path::to_owned);
        Ok(Outcome::Synced(new))
    }

    /// Puts the sandbox's version under the first free name of `NAME.sandbox`, `NAME.sandbox-2`, etc.
    fn plan_conflict(
        &mut self,
        path: &BStr,
        new: &Content,
        staged: Option<&Path>,
    ) -> Result<Outcome> {
        for number in 1.. {
            let suffix = if number == 1 { ".sandbox".into() } else { format!(".sandbox-{number}") };
            let aside = BString::from([path.as_bytes(), suffix.as_bytes()].concat());
            if file_name(&aside).len() > MAX_NAME
                || self.protected.contains(&under(self.root, &aside), false)
            {
                break;
            }
            let is_claimed =
                self.listing.entries.contains_key(&aside) || self.changes.contains_key(&aside);
            match self.state(aside.as_ref())? {
                _ if is_claimed => continue,
                Some(other) if other != *new => continue,
                Some(_) => {}
                None => {
                    self.change(aside.as_ref(), None, Some(new.clone())).staged =
                        staged.map(Path::to_owned)
                }
            }
            self.report.conflicts.push(Conflict { path: path.into(), aside });
            return Ok(Outcome::Differs);
        }
        Ok(Outcome::Refused(Refusal::NoFreeName))
    }

    /// The link must stay inside both with and without the other incoming links, which may be refused.
    fn stays_inside(&self, link: &BStr, target: &[u8]) -> bool {
        let planned = |path: &BStr| match self.changes.get(path).map(|change| &change.content.after)
        {
            Some(Some(Content::Link { target })) => Some(target.clone()),
            Some(_) => None,
            None => fs::read_link(under(self.root, path)).ok().map(from_path),
        };
        let incoming = |path: &BStr| match self.listing.entries.get(path) {
            Some(Kind::Link { target }) => Some(target.clone()),
            _ => planned(path),
        };
        links::stays_inside(link, target, planned) && links::stays_inside(link, target, incoming)
    }

    pub(super) fn refuse(&mut self, path: &BStr, refusal: Refusal) {
        self.report.refused.push((path.into(), refusal));
    }

    /// Fills in the report, and returns the changes with each folder before its contents.
    pub(super) fn finish(self) -> Vec<FileChange> {
        let asides =
            HashSet::<_>::from_iter(self.report.conflicts.iter().map(|it| it.aside.clone()));
        for (path, change) in self.changes.iter().filter(|(path, _)| !asides.contains(*path)) {
            let is_file = |side: &Option<Content>| side.as_ref().is_some_and(|it| !it.is_folder());
            match (is_file(&change.content.before), is_file(&change.content.after)) {
                (false, true) => self.report.added.push(path.clone()),
                (true, true) => self.report.replaced.push(path.clone()),
                (true, false) => self.report.deleted.push(path.clone()),
                (false, false) => {}
            }
        }
        let mut changes = Vec::from_iter(self.changes.into_values());
        if changes.first().is_some_and(|first| to_path(&first.path) == self.root) {
            changes.splice(..0, missing_parents(self.root));
        }
        changes.retain(|change| change.content.before != change.content.after);
        changes
    }
}

fn missing_parents(root: &Path) -> Vec<FileChange> {
    let missing = Vec::from_iter(root.ancestors().skip(1).take_while(|it| !it.exists()));
    let create = |folder| FileChange::new(from_path(folder), None, Some(NEW_FOLDER));
    missing.into_iter().rev().map(create).collect()
}

/// Gives the staged `file` the permissions of the file that it replaces, except for the execute bits.
pub(super) fn with_mode_of(old_mode: u32, new: &Content, file: &Path) -> Result<Content> {
    let Content::File { hash, mode } = new else { return Ok(new.clone()) };
    let old_mode = old_mode & 0o777;
    let mode = match (is_executable(old_mode), is_executable(*mode)) {
        (false, true) => old_mode | 0o100 | (old_mode & 0o044) >> 2,
        (true, false) => old_mode & !0o111,
        _ => old_mode,
    };
    fs::set_permissions(file, Permissions::from_mode(mode)).writing(file)?;
    Ok(Content::File { hash: hash.clone(), mode })
}
