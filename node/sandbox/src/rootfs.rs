//! The sandbox's root file system: its own disk, as an overlay on the shared, read-only image.
//!
//! Everything is mounted in a mount namespace that only the calling thread and runc see, so the
//! rest of the machine sees no mount, and none can be left behind.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{CWD, StatVfsMountFlags};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, mount, mount_bind, mount_remount, move_mount,
    open_tree,
};

use crate::ids::IdRange;
use crate::staging::Staging;
use crate::{SandboxError, fuse, snapshot, sys, userns};

/// Mounts the root under `staging`. This moves the calling thread into a new mount namespace.
pub(crate) fn assemble(
    staging: &Staging,
    image: &Path,
    mount_disk: impl FnOnce(&Path) -> io::Result<()>,
    control: &Path,
    ids: IdRange,
) -> Result<(), SandboxError> {
    // Root's image needs an id-mapped mount. A rootless build already has the sandbox's ids.
    let id_map = (!userns::is_rootless()).then(|| userns::mapping(ids)).transpose()?;
    let lower = staging.0.join("image");
    let upper = staging.0.join("disk");
    let assemble = || -> io::Result<()> {
        sys::unshare_mounts()?;
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        mount("umbra", &staging.0, "tmpfs", MountFlags::empty(), c"mode=755")?;
        [&staging.root(), &staging.control(), &lower, &upper]
            .into_iter()
            .try_for_each(fs::create_dir)?;
        fuse::create_device(staging)?;

        let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = open_tree(CWD, image, clone)?;
        id_map.iter().try_for_each(|map| sys::map_ids_read_only(tree.as_fd(), map.as_fd()))?;
        move_mount(&tree, "", CWD, &lower, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        mount_disk(&upper)?;
        snapshot::finish_restore(&upper)?;
        fs::set_permissions(&upper, Permissions::from_mode(0o711))?;
        for part in ["upper", "work", "docker"].map(|part| upper.join(part)) {
            if !part.exists() {
                fs::create_dir(&part)?;
                chown(&part, Some(ids.first), Some(ids.first))?;
            }
            ids.adopt(&part)?;
        }
        mount_bind(control, staging.control())?;
        // A flag that is set outside the sandbox's user namespace cannot be cleared inside it.
        let read_only = MountFlags::BIND | MountFlags::RDONLY | locked_flags(control)?;
        mount_remount(staging.control(), read_only, "")?;
        let lower = lower.display();
        let upper = upper.display();
        let unprivileged = if id_map.is_some() { "" } else { ",userxattr" };
        let layers = CString::new(format!(
            "lowerdir={lower},upperdir={upper}/upper,workdir={upper}/work{unprivileged}"
        ))?;
        // `nodev`, because a team's own image could hold a device file for the machine's disk.
        Ok(mount("umbra", staging.root(), "overlay", MountFlags::NODEV, layers.as_c_str())?)
    };
    assemble().map_err(SandboxError::Mount)
}

/// The flags of the mount under `path` that a user namespace may not drop.
fn locked_flags(path: &Path) -> io::Result<MountFlags> {
    let lockable = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    Ok(MountFlags::from_bits_truncate((rustix::fs::statvfs(path)?.f_flag & lockable).bits() as u32))
}
