//! Changing local files and refs in a way that can be undone.
//!
//! Before anything changes, a copy is recorded as a [`Journal`] and the files that it replaces are backed
//! up. Applying, undoing and redoing are all the same replay, forward or backward. Each step runs only if
//! it finds the state that it expects, so a replay spares the user's changes, and a killed replay can be
//! resumed or reversed.

mod files;
mod guard;
mod install;
mod replay;
mod repository;

use std::fs;
use std::path::{Path, PathBuf};

use bstr::BString;
pub(crate) use files::FileChange;
use files::FileReplay;
pub(crate) use guard::Guard;
pub(crate) use install::{create_folders, install};
pub(crate) use replay::Change;
pub use replay::{Direction, ReplayOutcome, SparedFile, SparedRef};
pub(crate) use repository::{
    IndexChange, NewRepository, RefChange, RepositoryChange, restore_owner,
};
use serde::{Deserialize, Serialize};

use crate::disk::create_private_folder;
use crate::error::IoContext;
use crate::paths::{from_path, to_path};
use crate::state_file::{load, save};
use crate::store::clear_cached_size;
use crate::{Error, Result, Store};

/// Everything that one copy changes. The copy's folder in the store holds:
///
/// ```text
/// summary, journal, size
/// before/N, after/N   the version of file N that is not currently in place
/// repositories/N      new repository N, while it is not in place
/// guarded/N           the backup of guard N
/// left/               the ignored and refused files, by their paths
/// ```
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Journal {
    /// A folder comes before its contents.
    pub(crate) files: Vec<FileChange>,
    pub(crate) repositories: Vec<RepositoryChange>,
    pub(crate) new_repositories: Vec<NewRepository>,
    pub(crate) guards: Vec<Guard>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Summary {
    /// The file or folder that was copied to.
    destination: BString,
    /// The folder in which the user ran the command.
    working_directory: BString,
    is_undone: bool,
}

/// A private file that a sandbox's commit would overwrite, and its backup.
#[derive(Debug)]
pub struct Backup {
    /// The file's absolute path.
    pub path: PathBuf,
    /// Its copy in the store.
    pub backup: PathBuf,
}

impl Journal {
    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty()
            && self.repositories.is_empty()
            && self.new_repositories.is_empty()
            && self.guards.is_empty()
    }

    /// Applies the whole copy, or rolls it back. `folder` is its new folder in the locked store.
    pub(crate) fn commit(&self, folder: &Path, destination: &Path) -> Result<()> {
        let discard = |_: &Error| drop(fs::remove_dir_all(folder));
        let files = self.record(folder, destination).inspect_err(discard)?;
        let applied = self.replay(folder, files, Direction::Redo).and_then(|outcome| {
            let files = outcome.spared_files.into_iter().map(|spared| spared.path);
            let refs = outcome.spared_refs.into_iter().map(|spared| spared.repository);
            files.chain(refs).next().map_or(Ok(()), |path| Err(Error::Changed(path)))
        });
        let Err(cause) = applied else { return Ok(()) };
        let rollback = FileReplay::for_rollback(&self.files, folder);
        match rollback.and_then(|files| self.replay(folder, files, Direction::Undo)) {
            Ok(outcome) if outcome.spared_files.is_empty() => Err(cause).inspect_err(discard),
            // Keep the folder: it may have the only copy of a file that could not be restored.
            _ => Err(Error::Partial { cause: Box::new(cause) }),
        }
    }

    /// The guarded files that have a backup in the copy's `folder`.
    pub(crate) fn guarded_files(&self, folder: &Path) -> Result<Vec<Backup>> {
        let paths = self.guards.iter().map(|guard| to_path(&guard.path).to_owned());
        let backups = paths.zip(numbered(folder, "guarded")?).filter(|(_, backup)| backup.exists());
        Ok(backups.map(|(path, backup)| Backup { path, backup }).collect())
    }

    /// Moves the staged files to the store, makes the backups, and then writes the journal.
    fn record<'a>(&'a self, folder: &'a Path, destination: &Path) -> Result<FileReplay<'a>> {
        let sources = self.files.iter().map(|it| &it.staged).zip(numbered(folder, "after")?);
        let repositories = self.new_repositories.iter().map(|it| &it.staged);
        for (source, backup) in sources.chain(repositories.zip(numbered(folder, "repositories")?)) {
            source.iter().try_for_each(|source| fs::rename(source, &backup).writing(&backup))?;
        }
        for (guard, backup) in self.guards.iter().zip(numbered(folder, "guarded")?) {
            guard.back_up(&backup)?;
        }
        let files = FileReplay::prepare(&self.files, folder, Direction::Redo)?;
        save(&folder.join("journal"), self)?;
        let summary = Summary {
            destination: from_path(destination),
            working_directory: from_path(std::env::current_dir().unwrap_or_default()),
            is_undone: false,
        };
        save(&folder.join("summary"), &summary).map(|()| files)
    }

    fn replay(
        &self,
        folder: &Path,
        files: FileReplay<'_>,
        direction: Direction,
    ) -> Result<ReplayOutcome> {
        let mut outcome = ReplayOutcome::default();
        let new_repositories = |outcome: &mut ReplayOutcome| {
            let mut all = self.new_repositories.iter().zip(numbered(folder, "repositories")?);
            all.try_for_each(|(repository, backup)| repository.replay(&backup, direction, outcome))
        };
        if direction == Direction::Undo {
            new_repositories(&mut outcome)?;
        }
        files.run(&mut outcome)?;
        for repository in &self.repositories {
            repository.replay(direction, &mut outcome)?;
        }
        if direction == Direction::Redo {
            new_repositories(&mut outcome)?;
        } else {
            for (guard, backup) in self.guards.iter().zip(numbered(folder, "guarded")?) {
                guard.restore(&backup, &mut outcome)?;
            }
        }
        Ok(outcome)
    }
}

/// Creates the folder `copy/name`, and yields the paths `0`, `1` and so on in it.
fn numbered(copy: &Path, name: &str) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    let folder = copy.join(name);
    create_private_folder(&folder)?;
    Ok((0_usize..).map(move |number| folder.join(number.to_string())))
}

impl Summary {
    /// Whether `umbra undo` in `folder` should find this copy.
    fn concerns(&self, folder: &Path) -> bool {
        let destination = to_path(&self.destination);
        let was_run_here = to_path(&self.working_directory) == folder;
        folder.starts_with(destination)
            || destination.parent() == Some(folder)
            || (was_run_here && destination.starts_with(folder))
    }
}

impl Store {
    /// Undoes the last copy into `folder` that is still applied, or redoes the one that was undone last.
    /// Returns `None` if there is no such copy.
    pub fn replay(&self, folder: &Path, direction: Direction) -> Result<Option<ReplayOutcome>> {
        let folder = crate::paths::resolved(folder)?;
        if self.copies().is_empty() {
            return Ok(None);
        }
        let _lock = self.lock()?;
        let mut found = None;
        for copy in self.copies().into_iter().rev() {
            let summary = load::<Summary>(&copy.join("summary"))?;
            let Some(summary) = summary.filter(|it| it.concerns(&folder)) else { continue };
            let is_undone = summary.is_undone;
            if is_undone == (direction == Direction::Redo) {
                found = Some((copy, summary));
            }
            if !is_undone {
                break;
            }
        }
        let Some((copy, mut summary)) = found else { return Ok(None) };
        let journal: Journal = load(&copy.join("journal"))?.unwrap_or_default();
        clear_cached_size(&copy);
        let files = FileReplay::prepare(&journal.files, &copy, direction)?;
        // Mark the copy as applied before a redo starts, so that a killed redo can be undone.
        if std::mem::take(&mut summary.is_undone) {
            save(&copy.join("summary"), &summary)?;
        }
        let outcome = journal.replay(&copy, files, direction)?;
        summary.is_undone = direction == Direction::Undo;
        save(&copy.join("summary"), &summary)?;
        Ok(Some(ReplayOutcome { destination: to_path(&summary.destination).to_owned(), ..outcome }))
    }
}
