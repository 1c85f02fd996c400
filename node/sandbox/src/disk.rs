//! A sandbox's disk. One with a size is a file system of its own, and one without is a folder.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use umbra_store::{AtPath, files};

use crate::{Doing, SandboxError, one_line, userns};

const IMAGE: &str = "disk.ext4";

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

/// Deletes the folder of a sandbox that is not running, with files that are not this user's own.
pub fn erase(folder: &Path) -> Result<(), SandboxError> {
    if folder.join("disk").exists() {
        let erase = |mut rm: Command| run(rm.args(["-rf", "--one-file-system", "--"]).arg(folder));
        userns::as_owner_of_files("rm", erase)??;
    }
    Ok(files::remove(folder)?)
}

/// Like [`erase`], but the disk's files are moved to `trash` and deleted in the background, which for
/// a checkout takes seconds. What an earlier call has left there goes too, and so does all by `erase(trash)`.
pub fn discard(folder: &Path, trash: &Path) -> Result<(), SandboxError> {
    let disks = trash.join("disk");
    let name = umbra_ledger::Hash(umbra_ledger::random()).short();
    let moved = folder.join("disk").exists()
        && files::create_folder(&disks).is_ok()
        && fs::rename(folder.join("disk"), disks.join(name)).is_ok();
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
