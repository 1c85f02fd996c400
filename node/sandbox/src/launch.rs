//! Launching a new container: its ids, disk, cgroups, configuration and mounts.

use rustix::process::Pid;
use umbra_store::files;

use crate::delegation::Delegated;
use crate::disk::Disk;
use crate::failure::Context;
use crate::ids::IdRange;
use crate::oci::{self, CgroupAccess};
use crate::runc::{self, Runc};
use crate::spec::Spec;
use crate::staging::Staging;
use crate::{SandboxError, control, rootfs, userns};

/// The file in a sandbox's folder that lists the guests who may have processes without a mark.
/// Version 1 of Umbra marked none; see `guests.rs`. A new container has no such processes.
pub(crate) const UNMARKED: &str = "unmarked-guests";

/// Replaces any old container, and returns the first process of the new one. This moves the
/// calling thread into a new mount namespace.
pub(crate) fn launch(runc: &Runc, spec: &Spec) -> Result<Pid, SandboxError> {
    runc::remove(&spec.folder)?;
    let ids = IdRange::of(&spec.folder)?;
    let disk = Disk::prepare(spec)?;
    run(runc, spec, ids, disk.folder_limit(), |staging| {
        rootfs::assemble(
            staging,
            &spec.image,
            |at| disk.mount(at),
            &control::folder(&spec.folder),
            ids,
        )
    })
}

/// Runs a container on the root that `mount_root` mounts.
pub(crate) fn run(
    runc: &Runc,
    spec: &Spec,
    ids: IdRange,
    folder_limit: Option<u64>,
    mount_root: impl FnOnce(&Staging) -> Result<(), SandboxError>,
) -> Result<Pid, SandboxError> {
    let is_rootless = userns::is_rootless();
    let staging = Staging::create().map_err(SandboxError::Mount)?;
    if !is_rootless {
        Delegated::prepare_container().context("move the node into a cgroup of its own")?;
    }
    let delegated = is_rootless.then(Delegated::prepare).flatten();
    let cgroups = match &delegated {
        _ if !is_rootless => CgroupAccess::All,
        Some(delegated) => CgroupAccess::Within(delegated),
        None => CgroupAccess::None,
    };
    let config = oci::config(spec, ids, &staging, cgroups, folder_limit).to_string();
    files::write(&spec.folder.join("config.json"), config.as_bytes())?;
    files::write(&spec.folder.join(UNMARKED), b"")?;
    mount_root(&staging)?;
    let container = spec.container_name();
    let pid = runc.run(&container)?;
    if !is_rootless || delegated.is_some() {
        runc.cgroups(&container).delegate(ids).context("give the sandbox its cgroups")?;
    }
    Ok(pid)
}
