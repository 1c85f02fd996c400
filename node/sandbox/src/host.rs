//! What a sandbox needs of the machine that it runs on.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::oci::IdRange;
use crate::{SandboxError, sys};

/// Checks that this machine can run a sandbox, and changes nothing.
pub fn check_host() -> Result<(), SandboxError> {
    runc()?;
    if !rustix::process::geteuid().is_root() {
        return Err(SandboxError::NotRoot);
    }
    user_namespace(IdRange::for_sandbox("probe")).map(drop)
}

pub(crate) fn runc() -> Result<PathBuf, SandboxError> {
    which::which("runc").map_err(|_| SandboxError::NoRunc)
}

/// A user namespace with nothing in it, whose root is the first of `ids`.
pub(crate) fn user_namespace(ids: IdRange) -> Result<File, SandboxError> {
    let create = || -> io::Result<File> {
        // It waits for input, and so lives until it is waited for.
        let mut command = Command::new("/bin/sh");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).env_clear();
        let mut holder = sys::in_new_user_namespace(&mut command).spawn()?;
        let of_holder = |file| format!("/proc/{}/{file}", holder.id());
        let mapping = format!("0 {} {}", ids.first, IdRange::COUNT);
        let mapped = ["uid_map", "gid_map"]
            .into_iter()
            .try_for_each(|map| std::fs::write(of_holder(map), &mapping));
        let namespace = mapped.and_then(|()| File::open(of_holder("ns/user")));
        holder.wait()?;
        namespace
    };
    create().map_err(|error| {
        let (cause, mend) = match error.kind() {
            io::ErrorKind::StorageFull => (
                "user.max_user_namespaces is 0 or used up".to_owned(),
                "Allow them with `sudo sysctl -w user.max_user_namespaces=15000`",
            ),
            _ => (
                error.to_string(),
                "If this is a container, make it a privileged one, or run umbra on its host",
            ),
        };
        SandboxError::UserNamespaces { cause, mend }
    })
}
