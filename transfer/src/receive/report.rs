//! The report of a copy from a sandbox.

use std::path::PathBuf;

use bstr::BString;

use crate::undo::Backup;

/// What a copy from a sandbox has done.
#[derive(Debug, Default)]
pub struct Received {
    /// The local folder that the paths are relative to.
    pub folder: PathBuf,
    /// New files and links.
    pub added: Vec<BString>,
    /// Local files and links that were replaced.
    pub replaced: Vec<BString>,
    /// Local files and links that were deleted because the sandbox deleted them.
    pub deleted: Vec<BString>,
    /// Those of `replaced` and `deleted` whose old content was not committed.
    pub uncommitted: Vec<BString>,
    /// Files of which both versions were kept.
    pub conflicts: Vec<Conflict>,
    /// Files that the sandbox deleted, but that were kept because they changed locally.
    pub spared: Vec<BString>,
    /// Paths that were not copied because git ignores them. A folder ends with `/`.
    pub ignored: Vec<BString>,
    /// Paths that were not copied for another reason.
    pub refused: Vec<(BString, Refusal)>,
    /// The folder in the store that has the ignored and refused files, after a copy back.
    pub kept_in: Option<PathBuf>,
    /// Private local files that a new commit would overwrite.
    pub guarded: Vec<Backup>,
    /// New or changed files that tools run automatically, grouped by kind.
    pub auto_run: Vec<Vec<BString>>,
    /// Local files that git ignored until this copy. They are still not sent to sandboxes.
    pub exposed: Vec<BString>,
    /// What happened to each repository, which is named by its top-level folder.
    pub history: Vec<(BString, HistoryEvent)>,
    /// Whether the sandbox has ignored files or repositories that are not in `kept_in`.
    pub has_uncopied_ignored: bool,
    /// Whether the sandbox has files or commits that could not be copied.
    pub has_uncopied_work: bool,
    /// Whether the copy recorded a change that `undo` can revert.
    pub is_undoable: bool,
}

/// A local file that was kept, with the sandbox's version written beside it.
#[derive(Debug)]
pub struct Conflict {
    /// The local file.
    pub path: BString,
    /// The sandbox's version, such as `README.sandbox`.
    pub aside: BString,
}

/// Why a file was not copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("it could change git's hooks or configuration, or umbra's own files")]
    Protected,
    #[error("it is a link that leads out of the folder")]
    LinkEscapes,
    #[error("a file or a link here is in the place of its folder")]
    Obstructed,
    #[error("it is not a file, a folder or a symbolic link")]
    Special,
    #[error("the sandbox could not read it")]
    Unreadable,
    #[error("there is no free name for it here")]
    NoFreeName,
}

/// Something that a copy did to a repository, or found in its commits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants' comments say it")]
pub enum HistoryEvent {
    /// The repository was created.
    Created,
    /// A branch was created or fast-forwarded.
    Branch { name: BString },
    /// A branch could not be fast-forwarded, so the sandbox's commits are on the ref `aside`.
    Diverged { name: BString, aside: BString },
    /// A stash, a tag or commits without a branch were saved under this ref.
    Saved { name: BString },
    /// `HEAD` followed the sandbox's to this branch or commit.
    Switched { to: BString },
    /// `HEAD` did not move, although the sandbox's is on this branch or commit.
    Stayed { theirs: BString },
    /// A commit writes a path that is private locally. If `exists`, git would overwrite the file at `path`.
    IgnoredFile { commit: String, path: BString, exists: bool },
    /// The sandbox left a merge unfinished, so its files may have conflict markers.
    Unmerged,
    /// The repository became shallow, because the sandbox's lacks some history.
    Shallow,
    /// The new repository is a partial clone, and has no remote to fetch the missing objects from.
    Partial,
    /// No commit was copied, for this reason.
    Failed { why: String },
}
