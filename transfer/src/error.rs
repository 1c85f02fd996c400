//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::Result;

/// Why a copy failed. Text from git or from the sandbox is not sanitized for a terminal.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot run git, which decides what is copied: {0}")]
    NoGit(io::Error),
    #[error("git failed in {}: {message}", folder.display())]
    Git { folder: PathBuf, message: String },
    #[error("the copy failed in the sandbox: {0}")]
    Sandbox(String),
    #[error("the connection to the sandbox ended early: {0}")]
    Connection(#[source] io::Error),
    #[error("the sandbox sent {0}")]
    InvalidResponse(&'static str),
    #[error("git cannot read the task's repository any more")]
    NoRepository,
    #[error("the copy would fill this machine's disk at {}", .0.display())]
    DiskFull(PathBuf),
    #[error("{} was changed during the copy; try again", .0.display())]
    Changed(PathBuf),
    #[error("{} {why}", path.display())]
    Destination { path: PathBuf, why: &'static str },
    #[error("invalid --include pattern: {0}")]
    Pattern(String),
    #[error("{cause}. The copy was partly applied; `umbra undo` reverts it")]
    Partial { cause: Box<Error> },
}

impl Error {
    pub(crate) fn destination(path: &Path, why: &'static str) -> Self {
        Self::Destination { path: path.to_owned(), why }
    }
}

/// Adds the action and the path to an I/O error.
pub(crate) trait IoContext<T>: Sized {
    fn context(self, action: &'static str, path: &Path) -> Result<T>;

    fn reading(self, path: &Path) -> Result<T> {
        self.context("read", path)
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.context("write", path)
    }
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.to_owned(), source: source.into() })
    }
}
