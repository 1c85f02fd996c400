//! The staging folder, under which the parts of a sandbox's root are mounted.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use crate::userns;

/// A world-readable folder for mount points. The sandbox's root user cannot enter Umbra's home.
#[derive(Debug, Clone)]
pub(crate) struct Staging(pub(crate) PathBuf);

impl Staging {
    /// Creates the folder if it is missing. `runc exec` changes to the root's path outside the
    /// mount namespace, so that path must exist there. Call this each time, as `/tmp` is cleaned.
    pub(crate) fn create() -> io::Result<Self> {
        let map = fs::read_to_string("/proc/self/uid_map")?;
        let staging = Self(match map.split_whitespace().nth(1) {
            Some(user) if userns::is_rootless() => format!("/tmp/umbra-stage-{user}").into(),
            _ => "/run/umbra".into(),
        });
        for folder in [&staging.0, &staging.root()] {
            if fs::create_dir(folder).is_ok() {
                fs::set_permissions(folder, Permissions::from_mode(0o755))?;
            }
            if !folder.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == 0) {
                let message = format!("{} is not a folder of this user's", folder.display());
                return Err(io::Error::other(message));
            }
        }
        Ok(staging)
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.0.join("root")
    }

    pub(crate) fn control(&self) -> PathBuf {
        self.0.join("control")
    }

    /// The registry of disk usage, which is visible only outside the mount namespace.
    pub(crate) fn disks(&self) -> PathBuf {
        self.0.join("disks")
    }

    /// Docker cannot keep its layers on an overlay, so they are stored directly on the disk.
    pub(crate) fn docker(&self) -> PathBuf {
        self.0.join("disk/docker")
    }
}
