//! Measuring a file system's free space, and how much of it a sandbox's disk uses.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Pid;

use crate::processes;

/// A file system's size and free space. Inodes are converted to bytes, so one limit covers both: on
/// a 100 GiB file system with 100 inodes, each inode counts as 1 GiB.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Space {
    pub(crate) size: u64,
    pub(crate) free_bytes: u64,
    /// The free inodes, converted to bytes.
    pub(crate) free_inodes: u64,
    /// Zero if the number of inodes is unlimited.
    pub(crate) bytes_per_inode: u64,
}

impl Space {
    pub(crate) fn at(path: &Path) -> std::io::Result<Self> {
        let found = rustix::fs::statvfs(path)?;
        let size = found.f_blocks * found.f_frsize;
        let bytes_per_inode = size.checked_div(found.f_files).unwrap_or(0);
        Ok(Self {
            size,
            free_bytes: found.f_bavail * found.f_frsize,
            free_inodes: match bytes_per_inode {
                0 => u64::MAX,
                _ => found.f_favail.saturating_mul(bytes_per_inode),
            },
            bytes_per_inode,
        })
    }

    /// The free bytes or the free inodes, whichever is scarcer.
    pub(crate) fn free(self) -> u64 {
        self.free_bytes.min(self.free_inodes)
    }

    /// The free space that has been consumed since `earlier`.
    pub(crate) fn consumed_since(self, earlier: Self) -> u64 {
        let bytes = earlier.free_bytes.saturating_sub(self.free_bytes);
        bytes.max(earlier.free_inodes.saturating_sub(self.free_inodes))
    }
}

/// A folder's usage in bytes or in inodes, whichever is higher. This is slow: it visits every file.
pub(crate) fn of_folder(folder: &Path, bytes_per_inode: u64) -> u64 {
    let inodes = if bytes_per_inode == 0 { 0 } else { du(folder, "--inodes") };
    (du(folder, "-k") << 10).max(inodes.saturating_mul(bytes_per_inode))
}

/// `du` handles folders of any depth, and counts a file with several hard links once.
fn du(folder: &Path, unit: &str) -> u64 {
    // Ignore the status: `du` fails if a file vanishes meanwhile, but still prints the total.
    let output = Command::new("du").args(["-sx", unit]).arg(folder).stderr(Stdio::null()).output();
    let printed = output.map(|it| it.stdout).unwrap_or_default();
    let sum = String::from_utf8_lossy(&printed).split('\t').next().map(str::parse::<u64>);
    sum.and_then(Result::ok).unwrap_or(0)
}

/// The bytes that are allocated to a sparse file.
pub(crate) fn of_image(image: &Path) -> u64 {
    image.metadata().map_or(0, |found| found.blocks() * 512)
}

/// The loop device through which an image is mounted, if it is.
pub(crate) fn loop_device(image: &Path) -> Option<PathBuf> {
    let mut losetup = Command::new(crate::program("losetup", "mount").ok()?);
    losetup.args(["--noheadings", "--output", "NAME", "--associated"]).arg(image);
    let devices = String::from_utf8(losetup.output().ok()?.stdout).ok()?;
    devices.split_whitespace().next().map(Into::into)
}

/// The file system in the image of a running sandbox.
#[derive(Debug, Clone)]
pub(crate) struct MountedImage {
    image: PathBuf,
    /// The sandbox's root. An overlay reports the space of its upper layer.
    root: PathBuf,
    /// The file system's folder in `/sys/fs/ext4`.
    counters: Option<PathBuf>,
}

impl MountedImage {
    pub(crate) fn find(image: &Path, init: Pid) -> Self {
        let device = loop_device(image);
        let counters = device.and_then(|it| Some(Path::new("/sys/fs/ext4").join(it.file_name()?)));
        let root = processes::path(init).join("root");
        Self { image: image.to_owned(), root, counters }
    }

    /// The image's usage once all of the sandbox's writes have been flushed.
    pub(crate) fn usage(&self) -> u64 {
        self.unwritten() + of_image(&self.image)
    }

    /// The bytes that are still in the page cache. They are flushed even if the sandbox is killed.
    pub(crate) fn unwritten(&self) -> u64 {
        let Ok(inner) = rustix::fs::statvfs(&self.root) else { return 0 };
        // Both estimates are too low, so take the larger. `delayed` misses blocks that are already
        // allocated, and the other is short by the size of the journal.
        let delayed = self.counter("delayed_allocation_blocks") * inner.f_frsize;
        let used = inner.f_blocks.saturating_sub(inner.f_bfree) * inner.f_frsize;
        delayed.max(used.saturating_sub(of_image(&self.image)))
    }

    /// The file system's error count. An error in the journal leaves the file system read-only.
    pub(crate) fn errors(&self) -> u64 {
        self.counter("errors_count")
    }

    fn counter(&self, name: &str) -> u64 {
        let text = self.counters.as_ref().and_then(|it| fs::read_to_string(it.join(name)).ok());
        text.and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_files_count_by_their_inodes() {
        let folder = tempfile::tempdir().unwrap();
        for name in 0..99 {
            fs::write(folder.path().join(name.to_string()), "").unwrap();
        }
        assert_eq!(of_folder(folder.path(), 1 << 20), 100 << 20);
        assert!(of_folder(folder.path(), 0) < 1 << 20);
    }
}
