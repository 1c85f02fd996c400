//! A sandbox's disk, and keeping it from filling the machine's.
//!
//! A disk with a size is a file system of its own. One without is a folder; for that case the node
//! sets some space aside, and gives it up when the machine's disk is full.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use umbra_store::{AtPath, files};

use crate::{Doing, SandboxError, one_line, userns};

const IMAGE: &str = "disk.ext4";
const RESERVE: u64 = 4 * STEP;
/// How much is given up each time, so that some is left if the disk is filled again.
const STEP: u64 = 32 << 20;
/// With less than this free, the machine's disk counts as full.
const NEARLY_NOTHING: u64 = 8 << 20;
const WATCH: Duration = Duration::from_millis(250);

pub(crate) enum Disk {
    Folder(PathBuf),
    Image(PathBuf),
}

impl Disk {
    /// The disk in `folder`, made if it is missing and grown if it is smaller than `size`. A folder
    /// stays one.
    pub(crate) fn prepare(folder: &Path, size: Option<u64>) -> Result<Self, SandboxError> {
        let (image, plain) = (folder.join(IMAGE), folder.join("disk"));
        match (image.metadata(), size.filter(|_| !userns::is_rootless() && !plain.exists())) {
            (Ok(found), Some(size)) if found.len() < size => {
                // e2fsck exits with 1 when it has mended something, and resize2fs checks its work.
                let _ = run(tool("e2fsck")?.args(["-f", "-p"]).arg(&image));
                run(tool("resize2fs")?.arg(&image).arg(format!("{}K", size >> 10)))?;
            }
            (Ok(_), _) => {}
            (Err(_), Some(size)) => {
                let draft = image.with_extension("new");
                File::create(&draft).and_then(|file| file.set_len(size)).at(&draft)?;
                let lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard";
                run(tool("mkfs.ext4")?.args(["-qF", "-m0", "-E", lazily]).arg(&draft))?;
                fs::rename(&draft, &image).at(&image)?;
            }
            (Err(_), None) => {
                return Ok(files::create_folder(&plain).map(|()| Self::Folder(plain))?);
            }
        }
        Ok(Self::Image(image))
    }

    pub(crate) fn mount(&self, at: &Path) -> std::io::Result<()> {
        match self {
            Self::Folder(folder) => Ok(rustix::mount::mount_bind(folder, at)?),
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

fn tool(name: &'static str) -> Result<Command, SandboxError> {
    crate::program(name, "e2fsprogs").map(Command::new)
}

fn run(command: &mut Command) -> Result<(), SandboxError> {
    let output = command.output().doing("prepare the sandbox's disk")?;
    let outcome = output.status.success().then_some(()).ok_or_else(|| one_line(&output.stderr));
    outcome.doing("prepare the sandbox's disk")
}

/// Space that is set aside on the machine's disk.
#[derive(Debug)]
pub struct Reserve(PathBuf);

impl Reserve {
    /// The reserve of the sandbox in `folder`.
    pub fn of(folder: &Path) -> Self {
        Self(folder.join("reserve"))
    }

    /// Sets the space aside whenever there is room, and resolves when the disk has become full.
    pub async fn needed(&self) {
        let mut had_room = false;
        loop {
            let folder = self.0.parent().unwrap_or(&self.0);
            let free = statvfs(folder).map_or(STEP, |disk| disk.f_bavail * disk.f_frsize);
            let held = self.held();
            if free < NEARLY_NOTHING && (held > 0 || had_room) {
                return;
            } else if held < RESERVE && free > RESERVE - held + 2 * STEP {
                let file = File::options().create(true).append(true).open(&self.0);
                let _ = file.map(|it| fallocate(it, FallocateFlags::empty(), 0, RESERVE));
            }
            had_room = free >= NEARLY_NOTHING;
            tokio::time::sleep(WATCH).await;
        }
    }

    /// Gives some of the space up. The sandbox's processes must have been ended, or they would take it.
    pub fn release(&self) -> Result<(), SandboxError> {
        match self.held().checked_sub(STEP) {
            Some(rest) => Ok(File::options()
                .write(true)
                .open(&self.0)
                .and_then(|it| it.set_len(rest))
                .at(&self.0)?),
            None => Ok(files::remove(&self.0)?),
        }
    }

    fn held(&self) -> u64 {
        self.0.metadata().map_or(0, |found| found.len())
    }
}

/// Deletes the folder of a sandbox that is not running, with files that are not this user's own.
pub fn erase(folder: &Path) -> Result<(), SandboxError> {
    if folder.join("disk").exists() {
        let erase = |mut rm: Command| run(rm.args(["-rf", "--one-file-system", "--"]).arg(folder));
        userns::as_owner_of_files("rm", erase)??;
    }
    Ok(files::remove(folder)?)
}
