//! A sandbox's disk: a file system of its own where the node can mount one, and otherwise a folder.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use umbra_store::{AtPath, files};

use crate::{Doing, SandboxError, Spec, one_line, userns};

const IMAGE: &str = "disk.ext4";
const FOLDER: &str = "disk";
/// Holds the limit that a folder was given by default.
const DEFAULT_LIMIT: &str = "disk-limit";
const SMALLEST_DEFAULT: u64 = 64 << 20;
const LARGEST_DEFAULT: u64 = 256 << 30;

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
        match (image.metadata(), spec.size.disk) {
            (Ok(found), Some(size)) if found.len() < size => {
                // e2fsck exits with 1 when it has mended something, and resize2fs checks its work.
                let _ = run(tool("e2fsck")?.args(["-f", "-p"]).arg(&image));
                run(tool("resize2fs")?.arg(&image).arg(format!("{}K", size >> 10)))?;
            }
            (Ok(_), _) => {}
            (Err(_), _) if folder.exists() => {}
            (Err(_), Some(size)) if can_mount_images() => format(&image, size)?,
            (Err(_), None) if !spec.is_alone && can_mount_images() => {
                format(&image, default_size(&spec.folder)?)?
            }
            (Err(_), _) => files::create_folder(&folder)?,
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
        let limit = match spec.size.disk {
            None if !spec.is_alone => Some(default_limit(&spec.folder)?),
            size => size.max(noted_limit(&spec.folder)),
        };
        Ok(Self::Folder { path, limit })
    }

    pub(crate) fn folder_limit(&self) -> Option<u64> {
        if let Self::Folder { limit, .. } = self { *limit } else { None }
    }

    /// How many bytes of the machine's disk it takes. For a folder, this reads every file's size.
    pub(crate) fn usage(&self) -> u64 {
        match self {
            Self::Folder { path, .. } => usage_of(path),
            Self::Image(image) => image.metadata().map_or(0, |found| found.blocks() * 512),
        }
    }

    pub(crate) fn mount(&self, at: &Path) -> std::io::Result<()> {
        match self {
            Self::Folder { path, .. } => Ok(rustix::mount::mount_bind(path, at)?),
            Self::Image(image) => {
                let mut mount = Command::new("mount");
                mount
                    .args(["-t", "ext4", "-o", "loop,nodev,discard,noinit_itable"])
                    .arg(image)
                    .arg(at);
                run(&mut mount).map_err(std::io::Error::other)
            }
        }
    }
}

/// Half of what is free, so that filling it leaves the other half to its neighbours.
fn default_size(folder: &Path) -> Result<u64, SandboxError> {
    let disk = rustix::fs::statvfs(folder).at(folder)?;
    let half = disk.f_bavail * disk.f_frsize / 2;
    Ok(half.clamp(SMALLEST_DEFAULT, LARGEST_DEFAULT) >> 20 << 20)
}

/// It is set once, or each start would give a full sandbox half of what it has left to the others.
fn default_limit(folder: &Path) -> Result<u64, SandboxError> {
    if let Some(noted) = noted_limit(folder) {
        return Ok(noted);
    }
    let limit = usage_of(&folder.join(FOLDER)) + default_size(folder)?;
    files::write(&folder.join(DEFAULT_LIMIT), limit.to_string().as_bytes())?;
    Ok(limit)
}

fn noted_limit(folder: &Path) -> Option<u64> {
    fs::read_to_string(folder.join(DEFAULT_LIMIT)).ok()?.parse().ok()
}

/// `du` takes any depth, and counts a file once however many names it has.
fn usage_of(folder: &Path) -> u64 {
    // It fails if a file goes while it reads, and prints the sum all the same.
    let output = Command::new("du").arg("-skx").arg(folder).stderr(Stdio::null()).output();
    let printed = output.map(|it| it.stdout).unwrap_or_default();
    let kibibytes = String::from_utf8_lossy(&printed).split('\t').next().map(str::parse::<u64>);
    kibibytes.and_then(Result::ok).unwrap_or(0) << 10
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
