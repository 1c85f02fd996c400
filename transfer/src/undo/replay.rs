//! The direction of a replay, and its outcome.

use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};

/// Which way a copy is replayed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Back to how things were before it.
    Undo,
    /// Forward to how it left them.
    Redo,
}

/// Something as it was before a copy, and after it.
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

/// What a replay has done.
#[derive(Debug, Default)]
pub struct ReplayOutcome {
    /// The file or folder that the copy went to.
    pub destination: PathBuf,
    /// How many files it has put back or taken away.
    pub files: usize,
    /// How many refs.
    pub refs: usize,
    /// The private files that git had overwritten, which are now as they were when the copy came.
    pub restored: Vec<PathBuf>,
    /// The files that have changed since, each with where the version that was not put back is kept.
    pub spared_files: Vec<SparedFile>,
    /// The refs that stay as they are.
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

/// A ref that the user has moved since a copy, or else has checked out.
#[derive(Debug)]
pub struct SparedRef {
    /// Its repository's folder.
    pub repository: PathBuf,
    /// Its full name, or `HEAD`.
    pub name: BString,
    /// Which of the two it is.
    pub has_moved: bool,
}
