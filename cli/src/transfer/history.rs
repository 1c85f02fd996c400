//! Bringing a sandbox's commits into a repository here, as a fetch that moves branches only forward.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, ensure};

use super::git::Git;
use crate::output;

const MAX_BRANCHES: usize = 10_000;

/// Takes the commits in `bundle` into the repository at `folder`, which is made if it is missing.
/// `head` is the sandbox's branch, or `HEAD` if it is on none. No file in `folder` is touched.
pub(super) fn take(folder: &Path, bundle: &Path, head: &str) -> Result<()> {
    let git = Git(folder);
    if folder.join(".git").symlink_metadata().is_err() {
        git.run(&["init", "--quiet"])?;
    }
    let resolve = |name: &str| {
        git.run(&["rev-parse", "--verify", "--quiet", name])
            .ok()
            .and_then(|it| it.into_string().ok())
    };
    let is_behind = |old: &str, new: &str| git.holds(&["merge-base", "--is-ancestor", old, new]);
    let (before, own) = (resolve("HEAD"), git.run(&["symbolic-ref", "--quiet", "HEAD"]).ok());
    let heads =
        git.run(&["bundle".as_ref(), "unbundle".as_ref(), bundle.as_os_str()] as &[&OsStr])?;
    let heads = heads.to_string_lossy();
    ensure!(heads.lines().count() <= MAX_BRANCHES, "the sandbox has more than 10,000 branches");
    let in_use = git.run(&[
        "for-each-ref",
        "--format=%(if)%(worktreepath)%(then)%(refname)%(end)",
        "refs/heads",
    ])?;
    for (commit, name) in heads.lines().filter_map(|line| line.split_once(' ')) {
        let is_wanted = name.starts_with("refs/heads/") || (name == "HEAD" && head == "HEAD");
        let here = resolve(name).filter(|_| is_wanted);
        let is_elsewhere = own.as_deref() != Some(name.as_ref())
            && in_use.to_string_lossy().lines().any(|it| it == name);
        let moves = match &here {
            _ if !is_wanted => continue,
            Some(here) if here == commit => false,
            Some(here) if is_behind(commit, here) => continue,
            Some(here)
                if is_elsewhere
                    || !is_behind(here, commit)
                    || (name == "HEAD" && own.is_some()) =>
            {
                let aside =
                    format!("{}.sandbox", name.strip_prefix("refs/heads/").unwrap_or("detached"));
                git.run(&["update-ref", "-m", "umbra", &format!("refs/heads/{aside}"), commit])?;
                output::warn(format_args!(
                    "{name} in {} cannot simply move forward; the sandbox's commits are on the branch {aside}",
                    folder.display()
                ));
                continue;
            }
            _ => true,
        };
        if moves {
            git.run(&["rev-list", "--objects", "--quiet", commit, "--not", "--all"])?;
            git.run(&["update-ref", "--no-deref", "-m", "umbra", name, commit])?;
        }
        // Commits that no branch has stay where HEAD is.
        if name == head
            && name != "HEAD"
            && !is_elsewhere
            && (own.is_some() || before.as_ref().is_none_or(|it| is_behind(it, commit)))
        {
            git.run(&["symbolic-ref", "HEAD", name])?;
        }
    }
    // The index is made here, since the sandbox's could hide a changed file from `git status`.
    if resolve("HEAD") != before {
        git.run(&["read-tree", "HEAD"])?;
    }
    Ok(())
}
