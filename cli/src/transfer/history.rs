//! Bringing a sandbox's commits into a repository here, as a fetch that moves branches only forward.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::git::Git;
use crate::output;

const MAX_BRANCHES: usize = 10_000;
const MAX_LINE: u64 = 4096;

/// Takes the commits in `bundle` into the repository at `folder`, which is made if it is missing.
/// `head` is the sandbox's branch, or `HEAD` if it is on none. No file in `folder` is touched.
pub(super) fn take(folder: &Path, bundle: &Path, head: &str) -> Result<()> {
    check_header(bundle)?;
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
    let is_wanted =
        |name: &str| name.starts_with("refs/heads/") || (name == "HEAD" && head == "HEAD");
    let heads: Vec<(&str, &str)> = heads
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(_, name)| is_wanted(name))
        .collect();
    // No branch may lead to an object that has not come. Each check reads every branch, so they are few.
    for some in heads.chunks(1000) {
        let commits: Vec<&str> = some.iter().map(|(commit, _)| *commit).collect();
        git.run(
            &[&["rev-list", "--objects", "--quiet"], &commits[..], &["--not", "--all"]].concat(),
        )?;
    }
    let in_use = git.run(&[
        "for-each-ref",
        "--format=%(if)%(worktreepath)%(then)%(refname)%(end)",
        "refs/heads",
    ])?;
    let in_use = in_use.to_string_lossy();
    let in_use: HashSet<&str> = in_use.lines().collect();
    for (commit, name) in heads {
        let here = resolve(name);
        let is_elsewhere = own.as_deref() != Some(name.as_ref()) && in_use.contains(name);
        let moves = match &here {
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

/// git holds a bundle's header in memory: a line or three on its format, `HEAD`, and the branches.
fn check_header(bundle: &Path) -> Result<()> {
    let (mut bundle, mut line) = (BufReader::new(File::open(bundle)?), Vec::new());
    for _ in 0..MAX_BRANCHES + 5 {
        line.clear();
        let length = (&mut bundle).take(MAX_LINE + 1).read_until(b'\n', &mut line)?;
        ensure!(length as u64 <= MAX_LINE, "a branch's name is longer than 4 KiB");
        if length <= 1 {
            return Ok(());
        }
    }
    bail!("the sandbox has more than 10,000 branches")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundles_header_is_taken_up_to_the_limit_on_its_lines() {
        let bundle = tempfile::NamedTempFile::new().unwrap();
        for (length, is_taken) in [(4096, true), (4097, false), (40 << 20, false)] {
            let header = format!("# v2 git bundle\n{}\n\nPACK", "x".repeat(length - 1));
            std::fs::write(&bundle, header).unwrap();
            assert_eq!(check_header(bundle.path()).is_ok(), is_taken, "{length}");
        }
    }
}
