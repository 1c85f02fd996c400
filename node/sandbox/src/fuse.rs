//! FUSE in a sandbox: its device, and ending file systems that would keep its processes alive.
//!
//! Linux confines a FUSE mount to the user namespace that made it: no process outside can enter it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::MountFlags;
use serde_json::{Value, json};

use crate::ids::IdRange;
use crate::staging::Staging;
use crate::{sys, userns};

const DEVICE: &str = "/dev/fuse";
const MAJOR: u32 = 10;
const MINOR: u32 = 229;
const CONNECTIONS: &str = "/sys/fs/fuse/connections";

/// The device file that the sandbox gets. Without root, only the machine's own will do.
fn source(staging: &Staging) -> PathBuf {
    if userns::is_rootless() { DEVICE.into() } else { staging.0.join("fuse") }
}

/// Makes root's device file, because the machine's may be missing or be for root alone.
pub(crate) fn create_device(staging: &Staging) -> io::Result<()> {
    if userns::is_rootless() {
        return Ok(());
    }
    let path = source(staging);
    match mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(MAJOR, MINOR)) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(0o666)),
        // The node is in a container that may make no devices. The sandbox then has no FUSE.
        Err(_) => fs::write(path, ""),
    }
}

/// The OCI mount of the device, if there is one.
pub(crate) fn mount(staging: &Staging) -> Option<Value> {
    let source = source(staging);
    (!userns::is_rootless() || source.exists()).then(
        || json!({"destination": DEVICE, "type": "bind", "source": source, "options": ["bind"]}),
    )
}

/// The rule for the `devices` cgroup.
pub(crate) fn device_rule() -> Value {
    json!({"allow": true, "type": "c", "major": MAJOR, "minor": MINOR, "access": "rw"})
}

/// Fails every request to the file systems that `ids` have mounted. A process that waits for its
/// own FUSE server cannot be killed until then.
pub(crate) fn abort_connections(ids: IdRange) {
    let is_theirs = |path: &Path| path.metadata().is_ok_and(|it| ids.contains(it.uid()));
    let abort = || {
        // Not every machine has this mounted. Only root can mount it, here for this thread alone.
        if sys::unshare_mounts().is_ok() {
            let _ =
                rustix::mount::mount("fusectl", CONNECTIONS, "fusectl", MountFlags::empty(), None);
        }
        let connections = fs::read_dir(CONNECTIONS).into_iter().flatten().flatten();
        for connection in connections.map(|it| it.path()).filter(|path| is_theirs(path)) {
            // A connection may end by itself meanwhile.
            let _ = fs::write(connection.join("abort"), "1");
        }
    };
    std::thread::scope(|scope| drop(scope.spawn(abort)));
}
