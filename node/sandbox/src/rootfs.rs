//! The sandbox's root: its own disk, as an overlay on the shared, read-only image.
//!
//! It is all mounted in a mount namespace that only the calling thread and runc see, so no mount
//! is ever visible on the host, and none can be left behind.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_bind,
    mount_change, mount_remount, move_mount, open_tree,
};

use crate::oci::IdRange;
use crate::{SandboxError, host, sys};

/// The sandbox's root cannot enter the home's private folders, so what it needs is put here.
const STAGE: &str = "/run/umbra";
pub(crate) const ROOT: &str = "/run/umbra/root";
pub(crate) const CONTROL: &str = "/run/umbra/control";
const IMAGE: &str = "/run/umbra/image";
const DISK: &str = "/run/umbra/disk";

/// Mounts the root at [`ROOT`] and `control` at [`CONTROL`]. It changes the calling thread for good.
pub(crate) fn assemble(
    image: &Path,
    disk: &Path,
    control: &Path,
    ids: IdRange,
) -> Result<(), SandboxError> {
    let user_namespace = host::user_namespace(ids)?;
    let assemble = || -> io::Result<()> {
        for part in
            ["upper", "work"].map(|part| disk.join(part)).iter().filter(|part| !part.exists())
        {
            let draft = part.with_extension("new");
            fs::create_dir_all(&draft)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
            chown(&draft, Some(ids.first), Some(ids.first))?;
            fs::rename(draft, part)?;
        }
        sys::unshare_mounts()?;
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        // `runc exec` changes to the root's path outside this namespace, so an empty folder is there.
        fs::create_dir_all(ROOT)?;
        mount("umbra", STAGE, "tmpfs", MountFlags::empty(), c"mode=755")?;
        [ROOT, CONTROL, IMAGE, DISK].into_iter().try_for_each(fs::create_dir)?;

        let lower = open_tree(
            CWD,
            image,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?;
        sys::map_ids_read_only(lower.as_fd(), user_namespace.as_fd())?;
        move_mount(&lower, "", CWD, IMAGE, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        mount_bind(disk, DISK)?;
        mount_bind(control, CONTROL)?;
        // Made read-only out here, the flag is locked against the sandbox's root.
        mount_remount(CONTROL, MountFlags::BIND | MountFlags::RDONLY, "")?;
        let layers = std::ffi::CString::new(format!(
            "lowerdir={IMAGE},upperdir={DISK}/upper,workdir={DISK}/work"
        ))?;
        Ok(mount("umbra", ROOT, "overlay", MountFlags::empty(), layers.as_c_str())?)
    };
    assemble().map_err(SandboxError::Mount)
}
