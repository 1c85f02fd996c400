//! The sandbox's root: its own disk, as an overlay on the shared, read-only image.
//!
//! It is all mounted in a mount namespace that only the calling thread and runc see, so no mount
//! is ever visible on the host, and none can be left behind.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, StatVfsMountFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_bind,
    mount_change, mount_remount, move_mount, open_tree,
};

use crate::disk::Disk;
use crate::ids::IdRange;
use crate::{SandboxError, sys, userns};

/// Where the parts of a sandbox are mounted, since its root cannot enter the home's folders.
#[derive(Debug, Clone)]
pub(crate) struct Stage(PathBuf);

impl Stage {
    /// `runc exec` changes to the root's path outside the namespace, so an empty folder is made
    /// there. Something may clean it away, so this is called each time.
    pub(crate) fn make() -> io::Result<Self> {
        let map = fs::read_to_string("/proc/self/uid_map")?;
        let stage = Self(match map.split_whitespace().nth(1) {
            Some(user) if userns::is_rootless() => format!("/tmp/umbra-stage-{user}").into(),
            _ => "/run/umbra".into(),
        });
        for folder in [&stage.0, &stage.root()] {
            if fs::create_dir(folder).is_ok() {
                fs::set_permissions(folder, Permissions::from_mode(0o755))?;
            }
            if !folder.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == 0) {
                return Err(io::Error::other(format!(
                    "{} is not a folder of this user's",
                    folder.display()
                )));
            }
        }
        Ok(stage)
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.0.join("root")
    }

    pub(crate) fn control(&self) -> PathBuf {
        self.0.join("control")
    }

    /// Where nodes publish what their sandboxes' disks take. It is seen only outside the namespace.
    pub(crate) fn disks(&self) -> PathBuf {
        self.0.join("disks")
    }

    /// Docker cannot keep its layers on an overlay, so they go straight on the disk.
    pub(crate) fn docker(&self) -> PathBuf {
        self.0.join("disk/docker")
    }

    /// Mounts the parts. It changes the calling thread for good.
    pub(crate) fn assemble(
        &self,
        image: &Path,
        disk: &Disk,
        control: &Path,
        ids: IdRange,
    ) -> Result<(), SandboxError> {
        // An image that was built without root has the sandbox's ids already.
        let shift = (!userns::is_rootless()).then(|| userns::mapping(ids)).transpose()?;
        let [lower, upper] = ["image", "disk"].map(|part| self.0.join(part));
        let assemble = || -> io::Result<()> {
            sys::unshare_mounts()?;
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount("umbra", &self.0, "tmpfs", MountFlags::empty(), c"mode=755")?;
            [&self.root(), &self.control(), &lower, &upper]
                .into_iter()
                .try_for_each(fs::create_dir)?;

            let tree = open_tree(
                CWD,
                image,
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
            )?;
            shift
                .iter()
                .try_for_each(|shift| sys::map_ids_read_only(tree.as_fd(), shift.as_fd()))?;
            move_mount(&tree, "", CWD, &lower, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            disk.mount(&upper)?;
            fs::set_permissions(&upper, Permissions::from_mode(0o711))?;
            for part in ["upper", "work", "docker"].map(|part| upper.join(part)) {
                if !part.exists() {
                    fs::create_dir(&part)?;
                    chown(&part, Some(ids.first), Some(ids.first))?;
                }
                ids.adopt(&part)?;
            }
            mount_bind(control, self.control())?;
            // Made read-only out here, the flag is locked against the sandbox's root.
            mount_remount(
                self.control(),
                MountFlags::BIND | MountFlags::RDONLY | locked_flags(control)?,
                "",
            )?;
            let lower = lower.display();
            let upper = upper.display();
            let unprivileged = if shift.is_some() { "" } else { ",userxattr" };
            let layers = CString::new(format!(
                "lowerdir={lower},upperdir={upper}/upper,workdir={upper}/work{unprivileged}"
            ))?;
            // A team's own image could hold a node for the host's disk.
            Ok(mount("umbra", self.root(), "overlay", MountFlags::NODEV, layers.as_c_str())?)
        };
        assemble().map_err(SandboxError::Mount)
    }
}

/// The flags of the mount under `path` that a user namespace may not drop.
fn locked_flags(path: &Path) -> io::Result<MountFlags> {
    let lockable = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    Ok(MountFlags::from_bits_truncate((rustix::fs::statvfs(path)?.f_flag & lockable).bits() as u32))
}
