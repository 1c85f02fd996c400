//! Replaying a copy's changes to files, links and folders.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::install::{copy_tree, inherit_owner, install, install_link, remove, temp_beside};
use super::replay::{Change, Direction, ReplayOutcome};
use crate::Result;
use crate::content::{Content, StatHash};
use crate::disk::create_private_folder;
use crate::error::IoContext;
use crate::paths::{RealFolders, lstat, to_path};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FileChange {
    /// An absolute path with no link among its ancestors.
    pub(crate) path: BString,
    pub(crate) content: Change<Option<Content>>,
    /// The new file in the scratch folder, until `Journal::record` moves it to the store.
    #[serde(skip)]
    pub(crate) staged: Option<PathBuf>,
}

impl FileChange {
    pub(crate) fn new(path: BString, before: Option<Content>, after: Option<Content>) -> Self {
        Self { path, content: Change { before, after }, staged: None }
    }

    /// Whether the old entry cannot be replaced by a rename, as when a file becomes a folder or is deleted.
    fn needs_removal(&self) -> bool {
        let is_folder = |side: &Option<Content>| side.as_ref().map(Content::is_folder);
        is_folder(&self.content.before) != is_folder(&self.content.after)
    }

    fn involves_file(&self) -> bool {
        [&self.content.before, &self.content.after].into_iter().flatten().any(|it| !it.is_folder())
    }
}

/// The changes that still apply. Every file that they replace has been backed up in the store.
pub(super) struct FileReplay<'a> {
    changes: &'a [FileChange],
    copy: &'a Path,
    direction: Direction,
    steps: Vec<Step>,
    spared: BTreeSet<usize>,
}

struct Step {
    number: usize,
    /// The state of the path when it was scanned.
    found: Option<(Content, StatHash)>,
}

impl<'a> FileReplay<'a> {
    /// Scans the paths, and backs up the files to be replaced in `copy`, the copy's folder in the store.
    pub(super) fn prepare(
        changes: &'a [FileChange],
        copy: &'a Path,
        direction: Direction,
    ) -> Result<Self> {
        Self::scan(changes, copy, direction, true)
    }

    /// Prepares to roll back a failed copy. It makes no backups, since the disk may be full.
    pub(super) fn for_rollback(changes: &'a [FileChange], copy: &'a Path) -> Result<Self> {
        Self::scan(changes, copy, Direction::Undo, false)
    }

    fn scan(
        changes: &'a [FileChange],
        copy: &'a Path,
        direction: Direction,
        makes_backups: bool,
    ) -> Result<Self> {
        let mut replay =
            Self { changes, copy, direction, steps: Vec::new(), spared: BTreeSet::new() };
        let mut folders = RealFolders::default();
        let mut cleaned = BTreeSet::new();
        for side in ["before", "after"] {
            create_private_folder(&copy.join(side))?;
        }
        for (number, change) in changes.iter().enumerate() {
            let path = to_path(&change.path);
            let is_reachable = folders.is_reachable(path);
            if is_reachable && cleaned.insert(path.parent()) {
                remove(&temp_beside(path)).writing(path)?;
            }
            let content = if is_reachable { Content::of(path)? } else { None };
            let is_half_done = content.is_none() && change.needs_removal();
            if content == *change.content.to(direction) {
                continue;
            } else if content != *change.content.from(direction) && !is_half_done {
                replay.spared.insert(number);
                continue;
            }
            if makes_backups && matches!(content, Some(Content::File { .. })) {
                back_up(path, replay.backups(number).from(direction))?;
            }
            let stat = if is_reachable { lstat(path)?.as_ref().map(StatHash::of) } else { None };
            replay.steps.push(Step { number, found: content.zip(stat) });
        }
        Ok(replay)
    }

    fn backups(&self, number: usize) -> Change<PathBuf> {
        let side = |name: &str| self.copy.join(name).join(number.to_string());
        Change { before: side("before"), after: side("after") }
    }

    pub(super) fn run(mut self, outcome: &mut ReplayOutcome) -> Result<()> {
        let mut steps = std::mem::take(&mut self.steps);
        for step in steps.iter_mut().rev().filter(|step| step.found.is_some()) {
            let change = &self.changes[step.number];
            if change.needs_removal() && self.clear(step)? {
                step.found = None;
            }
        }
        let mut folders = RealFolders::default();
        for step in &steps {
            let change = &self.changes[step.number];
            let is_done = match change.content.to(self.direction) {
                None => step.found.is_none(),
                Some(_) if change.needs_removal() && step.found.is_some() => false,
                Some(content) => self.put(step, content, &mut folders)?,
            };
            match (is_done, change.involves_file()) {
                (true, true) => outcome.files += 1,
                (false, true) => drop(self.spared.insert(step.number)),
                // A folder is kept, and not reported, if it has new contents.
                (_, false) => {}
            }
        }
        for number in &self.spared {
            let path = to_path(&self.changes[*number].path);
            outcome.spare_file(path, Some(self.backups(*number).to(self.direction)));
        }
        Ok(())
    }

    /// Whether the path is unchanged since the scan, so that the backup is still current.
    fn is_as_found(&self, step: &Step) -> Result<bool> {
        let path = to_path(&self.changes[step.number].path);
        Ok(match (lstat(path)?, &step.found) {
            (None, None) => true,
            (Some(now), Some((content, stat))) => {
                StatHash::of(&now) == *stat || Content::of(path)?.as_ref() == Some(content)
            }
            _ => false,
        })
    }

    fn clear(&self, step: &Step) -> Result<bool> {
        let path = to_path(&self.changes[step.number].path);
        let removed = match &step.found {
            _ if !self.is_as_found(step)? => return Ok(false),
            Some((Content::Folder { .. }, _)) => fs::remove_dir(path),
            _ => fs::remove_file(path),
        };
        match removed {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
            removed => removed.context("delete", path).map(|()| true),
        }
    }

    fn put(&self, step: &Step, content: &Content, folders: &mut RealFolders) -> Result<bool> {
        let path = to_path(&self.changes[step.number].path);
        if !folders.create_parents(path)? || !self.is_as_found(step)? {
            return Ok(false);
        }
        match content {
            Content::Folder { mode } => {
                fs::create_dir(path).writing(path)?;
                inherit_owner(path, path);
                if self.direction == Direction::Undo {
                    fs::set_permissions(path, Permissions::from_mode(*mode)).writing(path)?;
                }
            }
            Content::Link { target } => install_link(to_path(target), path)?,
            Content::File { .. } => {
                let backup = self.backups(step.number).to(self.direction).clone();
                // The file is missing if an earlier replay installed it and the user has deleted it since.
                let Ok(file) = File::open(&backup) else { return Ok(false) };
                // Build tools detect changes by the mtime.
                let _ = file.set_modified(SystemTime::now());
                install(&backup, path)?;
            }
            Content::Special => return Ok(false),
        }
        Ok(true)
    }
}

/// Uses a hard link, which costs no space, unless the file has other links through which it could change.
fn back_up(path: &Path, backup: &Path) -> Result<()> {
    remove(backup).writing(backup)?;
    let is_only_link = path.symlink_metadata().reading(path)?.nlink() == 1;
    if is_only_link && fs::hard_link(path, backup).is_ok() {
        return Ok(());
    }
    copy_tree(path, backup).context("keep a copy of", path)
}
