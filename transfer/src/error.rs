//! Why a copy fails.

use std::io;
use std::path::{Path, PathBuf};

use crate::Result;

/// Why a copy has failed. The text of git and of the sandbox is not sanitized for a terminal.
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
    #[error("the sandbox has sent {0}")]
    InvalidResponse(&'static str),
    #[error("the copy would fill this machine's disk at {}", .0.display())]
    DiskFull(PathBuf),
    #[error("{} was changed during the copy; try again", .0.display())]
    Changed(PathBuf),
    #[error("{} {why}", path.display())]
    Destination { path: PathBuf, why: &'static str },
    #[error("cannot include {0}")]
    Pattern(String),
    #[error("{cause}. Part of the copy was made, and `umbra undo` takes it back")]
    Partial { cause: Box<Error> },
}

impl Error {
    pub(crate) fn destination(path: &Path, why: &'static str) -> Self {
        Self::Destination { path: path.to_owned(), why }
    }
}

/// Says which file an I/O error is about.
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
