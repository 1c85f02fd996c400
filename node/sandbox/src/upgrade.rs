//! Whether a sandbox's files can be put on top of another image.

use std::fs;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::disk::Disk;
use crate::failure::Context;
use crate::{SandboxError, Spec};

const PACKAGE_DATABASE: &str = "upper/var/lib/dpkg/status";

/// Whether the sandbox of `spec` can move from its image to `new`. It cannot if it has installed
/// packages and `new` is another release of the system: their libraries would hide the new ones, and
/// could keep every program from starting.
pub fn can_move_to(spec: &Spec, new: &Path) -> Result<bool, SandboxError> {
    if release(&spec.image) == release(new) {
        return Ok(true);
    }
    let disk = Disk::prepare(spec)?.open().context("open the sandbox's disk")?;
    let resolve = ResolveFlags::NO_SYMLINKS;
    Ok(openat2(&disk, PACKAGE_DATABASE, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
        .is_err())
}

/// The lines that name the system in `image`, and its major version.
fn release(image: &Path) -> Vec<String> {
    let text = fs::read_to_string(image.join("usr/lib/os-release")).unwrap_or_default();
    let is_wanted = |line: &&str| line.starts_with("ID=") || line.starts_with("VERSION_ID=");
    text.lines().filter(is_wanted).map(Into::into).collect()
}
