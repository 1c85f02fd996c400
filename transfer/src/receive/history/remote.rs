//! Parsing what `inside/refs.sh` reports about a sandbox's repositories.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::BufRead;

use bstr::{BString, ByteSlice};

use crate::git::{Head, Oid, is_oid};
use crate::paths::{join, nul_terminated, to_path};
use crate::sandbox::{Script, read_field, unexpected_eof};
use crate::{Error, Result, Sandbox};

const REFS: &str = include_str!("../../../inside/refs.sh");
const MAX_BRANCHES: usize = 10_000;
const MAX_BYTES: usize = 128 << 20;

/// A repository in the sandbox. Parsing ensures that every id is hex and every name starts with `refs/`.
#[derive(Debug, Default)]
pub(crate) struct RemoteRepository {
    pub(crate) object_format: String,
    pub(crate) head: Head,
    pub(crate) refs: BTreeMap<BString, Oid>,
    pub(crate) stashes: Vec<Oid>,
    /// The commits that `HEAD` or a branch has pointed to.
    pub(crate) reflog: BTreeSet<Oid>,
    pub(crate) shallow: BTreeSet<Oid>,
    pub(crate) is_partial: bool,
    pub(crate) has_conflicts: bool,
    /// The patterns of a sparse checkout.
    pub(crate) sparse: Vec<BString>,
    pub(crate) lfs_dir: BString,
    pub(crate) lfs_objects: BTreeSet<String>,
    /// The paths that a task's `capture.sh` could not commit, in any of its repositories.
    pub(crate) left_behind: Vec<BString>,
}

pub(crate) enum Probe {
    Repository(Box<RemoteRepository>),
    /// git cannot read the repository, so it may have commits that cannot be copied.
    Damaged,
    /// The path is named `.git` but is no repository, as in some projects' test fixtures.
    Absent,
}

/// Describes the repository at each of `git_paths`, which are relative to the sandbox's `folder`.
pub(crate) fn describe(
    sandbox: &dyn Sandbox,
    folder: &[u8],
    git_paths: &[&BString],
) -> Result<Vec<Probe>> {
    if git_paths.is_empty() {
        return Ok(Vec::new());
    }
    let script = Script { source: REFS, args: &[OsStr::new(to_path(folder))], as_root: false };
    describe_with(&script, sandbox, git_paths)
}

/// Like [`describe`], with a script that does other work first and ends with `refs.sh`.
pub(crate) fn describe_with(
    script: &Script<'_>,
    sandbox: &dyn Sandbox,
    git_paths: &[&BString],
) -> Result<Vec<Probe>> {
    let input = nul_terminated(git_paths.iter().map(|git_path| join(b".", git_path)));
    script.run_with_input(sandbox, &input, |from| {
        let mut bytes = 0;
        git_paths.iter().map(|_| read(from, &mut bytes)).collect()
    })
}

fn read(from: &mut dyn BufRead, bytes: &mut usize) -> Result<Probe> {
    let mut state = RemoteRepository::default();
    let mut branches = 0;
    loop {
        let line = read_field(from, b'\n')?.ok_or_else(unexpected_eof)?;
        // Even a short line has a fixed cost in memory.
        *bytes += line.len().max(64);
        if *bytes > MAX_BYTES {
            return Err(Error::InvalidResponse("more than 128 MiB of refs"));
        }
        let (keyword, rest) = line.split_once_str(" ").unwrap_or((&line, b""));
        match keyword {
            b"format" if rest == b"sha1" || rest == b"sha256" => state.object_format = text(rest),
            b"branch" => {
                state.head.branch = Some(name(rest)?).filter(|it| it.starts_with(b"refs/heads/"))
            }
            b"commit" => state.head.commit = Some(oid(rest)?),
            b"ref" => {
                let (target, full_name) = rest.split_once_str(" ").unwrap_or_default();
                branches += usize::from(full_name.starts_with(b"refs/heads/"));
                if branches > MAX_BRANCHES {
                    return Err(Error::InvalidResponse(
                        "a repository with more than 10,000 branches",
                    ));
                }
                state.refs.insert(name(full_name)?, oid(target)?);
            }
            b"stash" => state.stashes.push(oid(rest)?),
            b"reflog" if is_oid(rest) => drop(state.reflog.insert(text(rest))),
            b"shallow" => drop(state.shallow.insert(oid(rest)?)),
            b"unmerged" => state.has_conflicts = true,
            b"left" => state.left_behind.push(rest.into()),
            b"partial" => state.is_partial = true,
            b"sparse" => state.sparse.push(rest.into()),
            b"lfs-dir" => state.lfs_dir = rest.into(),
            b"lfs" if is_oid(rest) => drop(state.lfs_objects.insert(text(rest))),
            b"end" if rest == b"0" && !state.object_format.is_empty() => {
                return Ok(Probe::Repository(state.into()));
            }
            b"end" => return Ok(Probe::Damaged),
            b"absent" => return Ok(Probe::Absent),
            _ => {}
        }
    }
}

fn text(bytes: &[u8]) -> String {
    bytes.to_str_lossy().into_owned()
}

fn oid(bytes: &[u8]) -> Result<Oid> {
    is_oid(bytes).then(|| text(bytes)).ok_or(Error::InvalidResponse("an invalid object id"))
}

/// A partial check of a ref name. git checks the rest when it creates the ref.
fn name(bytes: &[u8]) -> Result<BString> {
    let is_plain = bytes.starts_with(b"refs/") && bytes.iter().all(|byte| *byte > b' ');
    is_plain.then(|| bytes.into()).ok_or(Error::InvalidResponse("an invalid ref name"))
}
