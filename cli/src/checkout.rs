//! What git says about the current folder.

use std::path::{Path, PathBuf};
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(arguments).output().ok().filter(|it| it.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// A setting, such as `user.name`.
pub(crate) fn setting(key: &str) -> Option<String> {
    git(&["config", "--get", key])
}

/// The id of the commit that `name` stands for, such as `HEAD` or a branch.
pub(crate) fn commit(name: &str) -> Option<String> {
    git(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
}

/// The URL of the remote `origin`, or else of the only remote.
pub(crate) fn remote() -> Option<String> {
    let only = || git(&["remote"]).filter(|names| names.lines().count() == 1);
    let url = |name: &str| git(&["remote", "get-url", "--", name]);
    url("origin").or_else(|| url(&only()?))
}

/// The top of the checkout that the current folder is in. A home folder that is a checkout holds dotfiles,
/// and is no project.
pub(crate) fn top() -> Option<PathBuf> {
    let here = std::env::current_dir().ok()?;
    let top = here.join(
        git(&["rev-parse", "--is-inside-work-tree", "--show-cdup"])?.strip_prefix("true")?.trim(),
    );
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    top.canonicalize().ok().filter(|top| Some(top) != home.as_ref())
}

/// Whether the checkout, or one of its remotes, has the branch `name`.
pub(crate) fn has_branch(name: &str) -> bool {
    git(&[
        "for-each-ref",
        "--count=1",
        &format!("refs/heads/{name}"),
        &format!("refs/remotes/*/{name}"),
    ])
    .is_some()
}

/// The names of the checkout's tracked files, and of the files at its `top`, that match any of `patterns`.
pub(crate) fn files_named(top: &Path, patterns: &[&str]) -> Vec<String> {
    let list = |options: &[&str], prefix: &str| {
        let patterns =
            Vec::from_iter(patterns.iter().map(|pattern| format!(":(glob){prefix}{pattern}")));
        let mut git = Command::new("git");
        git.current_dir(top).args(["ls-files", "-z"]).args(options).arg("--").args(patterns);
        git.output().map(|output| output.stdout).unwrap_or_default()
    };
    let listed = [list(&["--cached"], "**/"), list(&["--others", "--directory"], "")].concat();
    let paths = String::from_utf8_lossy(&listed).into_owned();
    paths.split('\0').filter_map(|path| path.rsplit('/').next()).map(Into::into).collect()
}
