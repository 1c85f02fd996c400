//! What a copy from a sandbox has done. Paths are relative to the folder that it went into.

use std::path::PathBuf;

use bstr::BString;

use crate::undo::Backup;

/// What a copy from a sandbox has done.
#[derive(Debug, Default)]
pub struct Received {
    /// The folder that the paths are relative to.
    pub folder: PathBuf,
    /// New files and links.
    pub added: Vec<BString>,
    /// Those that took the place of this machine's.
    pub replaced: Vec<BString>,
    /// Those that the sandbox deleted.
    pub deleted: Vec<BString>,
    /// Those of `replaced` and `deleted` whose old content is in no commit.
    pub uncommitted: Vec<BString>,
    /// Each file that this machine keeps, and the name under which the sandbox's went beside it.
    pub conflicts: Vec<Conflict>,
    /// Files that the sandbox deleted, and that stay because they have changed here.
    pub spared: Vec<BString>,
    /// What did not come because git ignores it. A folder ends with `/`.
    pub ignored: Vec<BString>,
    /// What did not come for another reason.
    pub refused: Vec<(BString, Refusal)>,
    /// Where this machine keeps what did not come, after a copy back.
    pub kept_in: Option<PathBuf>,
    /// Each file here that a commit would overwrite, and where a copy of it is kept.
    pub guarded: Vec<Backup>,
    /// New or changed files that tools run unasked, in one group for each kind.
    pub auto_run: Vec<Vec<BString>>,
    /// Files here that git ignored until this copy. They still do not go into sandboxes.
    pub exposed: Vec<BString>,
    /// What has happened to each repository, by its folder.
    pub history: Vec<(BString, HistoryEvent)>,
    /// Whether the sandbox has ignored files that were too many for `kept_in`.
    pub has_uncopied_ignored: bool,
    /// Whether it has files or commits that could not be copied.
    pub has_uncopied_work: bool,
    /// Whether anything has changed here, which can then be undone.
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

/// Why a file did not come.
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

/// Something that a copy has done to a repository, or has found in its commits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants' comments say it")]
pub enum HistoryEvent {
    /// The repository is new.
    Created,
    /// A branch is new, or has moved forward.
    Branch { name: BString },
    /// A branch could not move forward, so the sandbox's commits are under another ref.
    Diverged { name: BString, aside: BString },
    /// A stash, a tag or commits with no branch are under this ref.
    Saved { name: BString },
    /// `HEAD` has followed the sandbox's to this branch or commit.
    Switched { to: BString },
    /// `HEAD` has stayed, although the sandbox's is on this branch or commit.
    Stayed { theirs: BString },
    /// A commit has a path that git ignores here. If this machine's private file `exists` there, or in
    /// its way, git would overwrite that.
    IgnoredFile { commit: String, path: BString, exists: bool },
    /// The sandbox's files have conflicts from a merge that was not finished.
    Unmerged,
    /// The repository now lacks some history, as the sandbox's does.
    Shallow,
    /// The new repository lacks some objects, and has no remote to get them from.
    Partial,
    /// No commit has come, for this reason.
    Failed { why: String },
}
