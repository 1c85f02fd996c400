//! A sandbox's disk: a file system of its own where the node can mount one, and otherwise a folder.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use umbra_store::{AtPath, files};

use crate::disk_usage::{self, Space};
use crate::neighbours::{Allotment, Neighbours};
use crate::{Doing, SandboxError, Spec, one_line, userns};

const IMAGE: &str = "disk.ext4";
const FOLDER: &str = "disk";
/// Holds the limit that a folder was given by default.
const DEFAULT_LIMIT: &str = "disk-limit";

#[derive(Debug, Clone)]
pub(crate) enum Disk {
    /// The node keeps it to its limit, which it lacks only where it has the machine to itself.
    Folder {
        path: PathBuf,
        limit: Option<u64>,
    },
    Image(PathBuf),
}

impl Disk {
    /// The sandbox's disk, made if it is missing and grown if it is smaller than its size. A folder
    /// stays one.
    pub(crate) fn prepare(spec: &Spec) -> Result<Self, SandboxError> {
        let image = spec.folder.join(IMAGE);
        let folder = spec.folder.join(FOLDER);
        let neighbours = Neighbours::of(spec)?;
        let is_image = image.exists()
            || (!folder.exists()
                && (spec.size.disk.is_some() || !spec.is_alone)
                && can_mount_images());
        if !is_image {
            files::create_folder(&folder)?;
            if spec.size.disk.is_none() && !spec.is_alone {
                set_default_limit(&spec.folder, &neighbours)?;
            }
            return Self::find(spec);
        }
        let size = image_size(spec, &neighbours)?;
        match image.metadata() {
            Ok(found) if found.len() >= size => {}
            Ok(_) => match grow(&image, size) {
                Err(error) if spec.size.disk.is_none() => tracing::warn!("{error}"),
                grown => grown?,
            },
            Err(_) => format(&image, size)?,
        }
        Self::find(spec)
    }

    /// The disk that has been prepared.
    pub(crate) fn find(spec: &Spec) -> Result<Self, SandboxError> {
        let image = spec.folder.join(IMAGE);
        if image.exists() {
            return Ok(Self::Image(image));
        }
        let path = spec.folder.join(FOLDER);
        let limit = match spec.size.disk.max(noted_limit(&spec.folder)) {
            // Version 1 has started it.
            None if !spec.is_alone => {
                Some(set_default_limit(&spec.folder, &Neighbours::of(spec)?)?)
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

    pub(crate) fn mount(&self, at: &Path) -> std::io::Result<()> {
        match self {
            Self::Folder { path, .. } => Ok(rustix::mount::mount_bind(path, at)?),
            Self::Image(image) => {
                // With `nodev`, which a user namespace locks, BuildKit could not mount a layer read-only.
                // Nothing in the sandbox can make a device.
                let mut mount = Command::new("mount");
                mount.args(["-t", "ext4", "-o", "loop,discard,noinit_itable"]).arg(image).arg(at);
                run(&mut mount).map_err(std::io::Error::other)
            }
        }
    }
}

/// The size that the sandbox's image should have.
fn image_size(spec: &Spec, neighbours: &Neighbours) -> Result<u64, SandboxError> {
    let image = spec.folder.join(IMAGE);
    let used = disk_usage::of_image(&image);
    let current = image.metadata().map_or(0, |found| found.len());
    let _alone = neighbours.lock();
    let free = Space::at(&spec.folder).at(&spec.folder)?.free_bytes;
    let limit = match spec.size.disk {
        Some(size) => size,
        None if spec.is_alone => current,
        None => neighbours.revised_default(Allotment { used, limit: current }, free),
    };
    neighbours.publish(Allotment { used, limit });
    Ok(limit)
}

/// Gives a folder its default limit, or revises it. One from version 1 gets it on top of what it has.
fn set_default_limit(folder: &Path, neighbours: &Neighbours) -> Result<u64, SandboxError> {
    let space = Space::at(folder).at(folder)?;
    let noted = noted_limit(folder);
    let used = match noted {
        Some(_) => neighbours.own().used,
        None => disk_usage::of_folder(&folder.join(FOLDER), space.bytes_per_inode),
    };
    let _alone = neighbours.lock();
    let limit = match noted {
        Some(limit) => neighbours.revised_default(Allotment { used, limit }, space.free()),
        None => used + neighbours.default_size(space.free()),
    };
    neighbours.publish(Allotment { used, limit });
    if noted != Some(limit) {
        files::write(&folder.join(DEFAULT_LIMIT), limit.to_string().as_bytes())?;
    }
    Ok(limit)
}

fn noted_limit(folder: &Path) -> Option<u64> {
    fs::read_to_string(folder.join(DEFAULT_LIMIT)).ok()?.parse().ok()
}

/// It takes root, e2fsprogs and a loop device, which a container may lack.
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
    // e2fsck exits with 1 when it has fixed something, and resize2fs checks its work.
    let _ = run(tool("e2fsck")?.args(["-f", "-p"]).arg(image));
    run(tool("resize2fs")?.arg(image).arg(format!("{}K", size >> 10)))
}

fn tool(name: &'static str) -> Result<Command, SandboxError> {
    crate::program(name, "e2fsprogs").map(Command::new)
}

fn run(command: &mut Command) -> Result<(), SandboxError> {
    let output = command.output().doing("prepare the sandbox's disk")?;
    let outcome = output.status.success().then_some(()).ok_or_else(|| one_line(&output.stderr));
    outcome.doing("prepare the sandbox's disk")
}

/// Deletes the folder of a sandbox that is not running, with files that are not this user's own.
pub fn erase(folder: &Path) -> Result<(), SandboxError> {
    if folder.join(FOLDER).exists() {
        let erase = |mut rm: Command| run(rm.args(["-rf", "--one-file-system", "--"]).arg(folder));
        userns::as_owner_of_files("rm", erase)??;
    }
    Ok(files::remove(folder)?)
}

/// Like [`erase`], but the disk's files are moved to `trash` and deleted in the background, which for
/// a checkout takes seconds. What an earlier call has left there goes too, and so does all by `erase(trash)`.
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
            // Until it has printed its line, it may need this process's namespace.
            let _ = child.stdout.take().map(|mut line| line.read(&mut [0]));
            std::thread::Builder::new().spawn(move || child.wait()).map(drop)
        };
        userns::as_owner_of_files("sh", remove)?.doing("delete the sandbox's disk")?;
    }
    erase(folder)
}
