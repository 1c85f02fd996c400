//! What a sandbox needs of the machine that it runs on.

use std::io;
use std::path::{Path, PathBuf};

use crate::ids::IdRange;
use crate::{Doing, SandboxError, userns};

/// Settings by which hosts forbid user namespaces: the value that does, and one that does not.
const RESTRICTIONS: [(&str, &str, &str); 3] = [
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    // Ubuntu 24.04 lets the namespace be made, and then gives it no capabilities.
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

/// Checks that this machine can run a sandbox for this user, and changes nothing.
pub fn check_host() -> Result<(), SandboxError> {
    program("runc", "runc")?;
    if !userns::is_rootless() {
        return userns::mapping(IdRange::PROBE).map(drop);
    }
    let mount = |mut unshare: std::process::Command| {
        unshare.args(["--mount", "mount", "-t", "tmpfs", "probe", "/tmp"]).output()
    };
    let output = userns::as_owner_of_files("unshare", mount)?.doing("run nsenter")?;
    match output.status.success() {
        true => Ok(()),
        false => Err(forbidden(&io::Error::other(crate::one_line(&output.stderr)))),
    }
}

/// Finds a program, also in the `sbin` folders that are not on an ordinary user's path.
pub fn program(name: &'static str, package: &'static str) -> Result<PathBuf, SandboxError> {
    let in_sbin = || which::which_in(name, Some("/usr/sbin:/sbin"), "/");
    which::which(name)
        .or_else(|_| in_sbin())
        .map_err(|_| SandboxError::MissingProgram { name, package })
}

/// Names the setting that keeps user namespaces from working, if one does.
pub(crate) fn forbidden(error: &io::Error) -> SandboxError {
    let is_set = |(setting, forbidding, _): &&(&str, &str, &str)| {
        let value = std::fs::read_to_string(Path::new("/proc/sys").join(setting.replace('.', "/")));
        value.is_ok_and(|value| value.trim() == *forbidding)
    };
    let (cause, mend) = match RESTRICTIONS.iter().find(is_set) {
        Some((setting, forbidding, allowing)) => (
            format!("{setting} is {forbidding}"),
            format!("Allow them with `sudo sysctl -w {setting}={allowing}`"),
        ),
        None => (
            error.to_string(),
            "Try it with sudo. If this is a container, make it a privileged one, or run umbra on its host".into(),
        ),
    };
    SandboxError::UserNamespaces { cause, mend }
}
