//! The storage behind a sandbox's disk: an ext4 image if the node can mount one, or else a folder.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use umbra_store::{AtPath, files};

use super::registry::{Allocation, Registry};
use super::usage::{self, Space};
use crate::failure::{Context, check_exit};
use crate::spec::Spec;
use crate::staging::Staging;
use crate::{SandboxError, sys, userns};

const IMAGE: &str = "disk.ext4";
const FOLDER: &str = "disk";
/// The file that holds a folder's default limit, in bytes.
const DEFAULT_LIMIT: &str = "disk-limit";
/// How much of the machine's disk a snapshot leaves free: twice the margin at which a sandbox is restarted.
const KEPT_FREE: u64 = 512 << 20;

#[derive(Debug, Clone)]
pub(crate) enum Disk {
    /// The node enforces the limit. Only a sandbox that owns its machine can have none.
    Folder { path: PathBuf, limit: Option<u64> },
    /// A sparse file, whose size is the limit.
    Image(PathBuf),
}

impl Disk {
    /// Creates the sandbox's disk if it is missing, and grows it if it is smaller than `spec` says.
    /// An existing folder is never converted to an image.
    pub(crate) fn prepare(spec: &Spec) -> Result<Self, SandboxError> {
        let image = spec.folder.join(IMAGE);
        let folder = spec.folder.join(FOLDER);
        let registry = Registry::of(spec)?;
        let is_image = image.exists()
            || (!folder.exists()
                && (spec.size.disk.is_some() || !spec.owns_machine)
                && can_mount_images());
        if !is_image {
            files::create_folder(&folder)?;
            if spec.size.disk.is_none() && !spec.owns_machine {
                set_default_limit(&spec.folder, &registry)?;
            }
            return Self::find(spec);
        }
        let size = image_size(spec, &registry)?;
        match image.metadata() {
            Ok(found) if found.len() >= size => {}
            // Work on a snapshot keeps the image mounted while the sandbox restarts.
            Ok(_) if spec.size.disk.is_none() && usage::loop_device(&image).is_some() => {}
            Ok(_) => match grow(&image, size) {
                Err(error) if spec.size.disk.is_none() => tracing::warn!("{error}"),
                grown => grown?,
            },
            Err(_) => format(&image, size)?,
        }
        Self::find(spec)
    }

    /// Finds the disk that [`Self::prepare`] has created.
    pub(crate) fn find(spec: &Spec) -> Result<Self, SandboxError> {
        let image = spec.folder.join(IMAGE);
        if image.exists() {
            return Ok(Self::Image(image));
        }
        let path = spec.folder.join(FOLDER);
        let limit = match spec.size.disk.max(stored_limit(&spec.folder)) {
            // Version 1 of Umbra started this sandbox, and set no default limit.
            None if !spec.owns_machine => {
                Some(set_default_limit(&spec.folder, &Registry::of(spec)?)?)
            }
            limit => limit,
        };
        Ok(Self::Folder { path, limit })
    }

    pub(crate) fn folder_limit(&self) -> Option<u64> {
        if let Self::Folder { limit, .. } = self { *limit } else { None }
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        match self {
            Self::Folder { limit, .. } => *limit,
            Self::Image(image) => image.metadata().ok().map(|found| found.len()),
        }
    }

    pub(crate) fn mount(&self, at: &Path) -> io::Result<()> {
        let image = match self {
            Self::Folder { path, .. } => return Ok(rustix::mount::mount_bind(path, at)?),
            Self::Image(image) => image,
        };
        // No `nodev`: a user namespace locks that flag, and BuildKit could then not mount a
        // layer read-only. This is safe, as the sandbox cannot create devices.
        let mut mount = Command::new("mount");
        mount.args(["-t", "ext4", "-o", "loop,discard,noinit_itable"]).arg(image).arg(at);
        run(&mut mount).map_err(io::Error::other)
    }

    /// Opens the top folder of the disk, whether or not a sandbox has it mounted.
    pub(crate) fn open(&self) -> io::Result<File> {
        // The mount outlives this thread's namespace for as long as the folder is open. `mount` reuses
        // the loop device of an image that is mounted already, so both mounts are one file system.
        let mount = || {
            let at = Staging::create()?.root();
            sys::unshare_mounts()?;
            self.mount(&at).and_then(|()| File::open(at))
        };
        std::thread::scope(|scope| scope.spawn(mount).join()).expect("mounting does not panic")
    }

    /// How many bytes the node may add to the disk, whose top folder is `top`, without causing a restart.
    pub(crate) fn room(&self, top: &Path) -> io::Result<u64> {
        let space = Space::at(top)?;
        let (machine, own) = match self {
            Self::Image(image) => (Space::at(image)?, space.free_bytes),
            Self::Folder { limit: None, .. } => (space, u64::MAX),
            Self::Folder { path, limit: Some(limit) } => {
                (space, limit.saturating_sub(usage::of_folder(path, space.bytes_per_inode)))
            }
        };
        let kept_free = (machine.size / 4).min(KEPT_FREE);
        Ok(own.min(machine.free_bytes.saturating_sub(kept_free)))
    }
}

/// The size that the sandbox's image should have.
fn image_size(spec: &Spec, registry: &Registry) -> Result<u64, SandboxError> {
    let image = spec.folder.join(IMAGE);
    let used = usage::of_image(&image);
    let current = image.metadata().map_or(0, |found| found.len());
    let _lock = registry.lock();
    let free = Space::at(&spec.folder).at(&spec.folder)?.free_bytes;
    let limit = match spec.size.disk {
        Some(size) => size,
        None if spec.owns_machine => current,
        None => registry.revised_default(Allocation { used, limit: current }, free),
    };
    registry.publish(Allocation { used, limit });
    Ok(limit)
}

/// Sets or revises a folder's default limit. A folder from version 1 of Umbra already holds files,
/// so it gets the default on top of its current usage.
fn set_default_limit(folder: &Path, registry: &Registry) -> Result<u64, SandboxError> {
    let space = Space::at(folder).at(folder)?;
    let stored = stored_limit(folder);
    let used = match stored {
        Some(_) => registry.own().used,
        None => usage::of_folder(&folder.join(FOLDER), space.bytes_per_inode),
    };
    let _lock = registry.lock();
    let limit = match stored {
        Some(limit) => registry.revised_default(Allocation { used, limit }, space.free()),
        None => used + registry.default_size(space.free()),
    };
    registry.publish(Allocation { used, limit });
    if stored != Some(limit) {
        files::write(&folder.join(DEFAULT_LIMIT), limit.to_string().as_bytes())?;
    }
    Ok(limit)
}

fn stored_limit(folder: &Path) -> Option<u64> {
    fs::read_to_string(folder.join(DEFAULT_LIMIT)).ok()?.parse().ok()
}

/// Mounting an image needs root, e2fsprogs and a loop device, which a container may lack.
fn can_mount_images() -> bool {
    let free_device = || {
        let found =
            Command::new(crate::program("losetup", "mount").ok()?).arg("-f").output().ok()?;
        Some(PathBuf::from(String::from_utf8(found.stdout).ok()?.trim()))
    };
    !userns::is_rootless()
        && tool("mkfs.ext4").is_ok()
        && free_device().is_some_and(|it| it.exists())
}

fn format(image: &Path, size: u64) -> Result<(), SandboxError> {
    let draft = image.with_extension("new");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft);
    file.and_then(|file| file.set_len(size)).at(&draft)?;
    let lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard";
    run(tool("mkfs.ext4")?.args(["-qF", "-m0", "-E", lazily]).arg(&draft))?;
    Ok(fs::rename(&draft, image).at(image)?)
}

fn grow(image: &Path, size: u64) -> Result<(), SandboxError> {
    // Ignore e2fsck's status, which is 1 after a repair. resize2fs refuses a damaged file system.
    let _ = run(tool("e2fsck")?.args(["-f", "-p"]).arg(image));
    run(tool("resize2fs")?.arg(image).arg(format!("{}K", size >> 10)))
}

fn tool(name: &'static str) -> Result<Command, SandboxError> {
    crate::program(name, "e2fsprogs").map(Command::new)
}

fn run(command: &mut Command) -> Result<(), SandboxError> {
    command.output().and_then(check_exit).context("prepare the sandbox's disk")
}

/// Deletes a stopped sandbox's folder, including the files that subordinate ids own.
pub fn erase(folder: &Path) -> Result<(), SandboxError> {
    if folder.join(FOLDER).exists() {
        let erase = |mut rm: Command| run(rm.args(["-rf", "--one-file-system", "--"]).arg(folder));
        userns::as_owner_of_files("rm", erase)??;
    }
    Ok(files::remove(folder)?)
}

/// Like [`erase`], but moves the disk's files to `trash` and deletes them in the background,
/// because deleting a checkout takes seconds. Leftovers of earlier calls are deleted too. Call
/// `erase(trash)` to finish the deletion in the foreground.
pub fn discard(folder: &Path, trash: &Path) -> Result<(), SandboxError> {
    let disks = trash.join(FOLDER);
    let name = umbra_ledger::Hash(umbra_ledger::random()).short();
    let moved = folder.join(FOLDER).exists()
        && files::create_folder(&disks).is_ok()
        && fs::rename(folder.join(FOLDER), disks.join(name)).is_ok();
    if moved {
        let remove = |mut shell: Command| {
            shell.args(["-c", r#"echo; exec nice rm -rf --one-file-system -- "$0"/*"#]).arg(&disks);
            shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
            let mut child = shell.process_group(0).current_dir("/").spawn()?;
            // Wait for the `echo`, which shows that the child has entered the user namespace.
            let _ = child.stdout.take().map(|mut line| line.read(&mut [0]));
            std::thread::Builder::new().spawn(move || child.wait()).map(drop)
        };
        userns::as_owner_of_files("sh", remove)?.context("delete the sandbox's disk")?;
    }
    erase(folder)
}
