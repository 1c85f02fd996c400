//! The steps before a dev node starts: checking the machine, and gaining root in a user namespace.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::failure::{Context, check_exit};
use crate::ids::IdRange;
use crate::runc::Runc;
use crate::{SandboxError, delegation, processes, program, sys, userns};

/// Checks that this machine can run a sandbox for this user, and changes nothing.
pub fn check_host() -> Result<(), SandboxError> {
    // The probe starts processes, and one launch asks several times.
    static HAS_PASSED: AtomicBool = AtomicBool::new(false);
    if !HAS_PASSED.load(Relaxed) {
        probe()?;
        HAS_PASSED.store(true, Relaxed);
    }
    Ok(())
}

fn probe() -> Result<(), SandboxError> {
    program("runc", "runc")?;
    if !userns::is_rootless() {
        return userns::mapping(IdRange::PROBE).map(drop);
    }
    let output = userns::as_owner_of_files("unshare", |mut unshare| {
        unshare.args(["--mount", "mount", "-t", "tmpfs", "probe", "/tmp"]).output()
    })?;
    check_exit(output.context("run nsenter")?).map_err(|error| userns::forbidden(&error))
}

/// Executes this program again as the root of a user namespace, unless it is root already. If the
/// sandbox in `folder` has outlived its node, this joins that node's namespace to regain control.
pub fn become_root(folder: &Path) -> Result<(), SandboxError> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    delegation::enter_scope();
    let surviving = Runc::at(folder)?.init_pid().and_then(|pid| {
        let inner = File::open(processes::path(pid).join("ns/user")).ok()?;
        sys::parent_namespace(inner.as_fd()).ok()
    });
    let namespace = surviving.map_or_else(|| userns::with_own_ids(0, 1), |it| Ok(it.into()))?;
    let program = std::env::current_exe().context("find this program")?;
    let mut nsenter = userns::nsenter(&namespace)?;
    nsenter.arg("--preserve-credentials").arg(program).args(std::env::args_os().skip(1));
    Err(nsenter.exec()).context("run nsenter")
}
