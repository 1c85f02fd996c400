//! The direction of a replay, and its outcome.

use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};

/// The direction in which a copy is replayed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Back to the state before the copy.
    Undo,
    /// Forward to the state after the copy.
    Redo,
}

/// A value before and after a copy.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Change<T> {
    pub(crate) before: T,
    pub(crate) after: T,
}

impl<T> Change<T> {
    pub(super) fn from(&self, direction: Direction) -> &T {
        if direction == Direction::Undo { &self.after } else { &self.before }
    }

    pub(super) fn to(&self, direction: Direction) -> &T {
        if direction == Direction::Undo { &self.before } else { &self.after }
    }
}

/// The report of an undo or a redo.
#[derive(Debug, Default)]
pub struct ReplayOutcome {
    /// The file or folder that the copy went to.
    pub destination: PathBuf,
    /// How many files were written or removed.
    pub files: usize,
    /// How many refs were changed.
    pub refs: usize,
    /// Private files that git had overwritten, and that were restored from their backups.
    pub restored: Vec<PathBuf>,
    /// Files that were left alone.
    pub spared_files: Vec<SparedFile>,
    /// Refs that were left alone.
    pub spared_refs: Vec<SparedRef>,
}

impl ReplayOutcome {
    pub(super) fn spare_file(&mut self, path: &Path, backup: Option<&Path>) {
        let backup = backup.filter(|backup| backup.exists()).map(Path::to_owned);
        self.spared_files.push(SparedFile { path: path.to_owned(), backup });
    }
}

/// A file or a new repository that a replay left alone because it has changed since the copy.
#[derive(Debug)]
pub struct SparedFile {
    /// Its absolute path.
    pub path: PathBuf,
    /// Where the store keeps the version that was not put in place, if there is one.
    pub backup: Option<PathBuf>,
}

/// A ref that a replay left alone because the user has moved it or checked it out since the copy.
#[derive(Debug)]
pub struct SparedRef {
    /// The top-level folder of its repository.
    pub repository: PathBuf,
    /// Its full name, or `HEAD`.
    pub name: BString,
    /// True if the ref has moved, false if it is only checked out.
    pub has_moved: bool,
}
