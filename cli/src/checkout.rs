//! What git says about the current folder.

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
