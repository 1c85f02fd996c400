//! What a sandbox needs of the machine that it runs on, and saying so when that fails it.

use std::io;
use std::path::Path;

use crate::ids::IdRange;
use crate::{SandboxError, program, userns};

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
        false => Err(forbidden(&io::Error::other(one_line(&output.stderr)))),
    }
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

/// Says what was being done when an error came.
pub(crate) trait Doing<T> {
    fn doing(self, doing: &'static str) -> Result<T, SandboxError>;
}

impl<T, E: std::fmt::Display> Doing<T> for Result<T, E> {
    fn doing(self, doing: &'static str) -> Result<T, SandboxError> {
        self.map_err(|cause| SandboxError::Failed { doing, cause: cause.to_string() })
    }
}

/// What a program printed, made fit for a log or a terminal.
pub(crate) fn one_line(said: &[u8]) -> String {
    String::from_utf8_lossy(said).trim().replace(char::is_control, " ")
}
