//! A sandbox's processes as seen from outside, through `/proc` and pidfds. This works without a
//! running node, and nothing in the sandbox can block it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe;

use crate::sys;

/// A handle on one process. Unlike a process id, it never comes to refer to another process.
#[derive(Debug)]
pub(crate) struct Process {
    pub(crate) pid: Pid,
    /// Like a pipe, a pidfd can be polled. It becomes readable when the process exits.
    pidfd: pipe::Receiver,
}

impl Process {
    pub(crate) fn open(pid: Pid) -> io::Result<Self> {
        let pidfd = pidfd_open(pid, PidfdFlags::NONBLOCK)?;
        Ok(Self { pid, pidfd: pipe::Receiver::from_owned_fd_unchecked(pidfd)? })
    }

    pub(crate) fn kill(&self) -> rustix::io::Result<()> {
        pidfd_send_signal(&self.pidfd, Signal::KILL)
    }

    pub(crate) async fn exited(&self) {
        let _ = self.pidfd.readable().await;
    }
}

/// A PID namespace, identified by its inode.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Namespace(u64);

impl Namespace {
    pub(crate) fn of(pid: Pid) -> io::Result<Self> {
        Ok(Self(fs::metadata(path(pid).join("ns/pid"))?.ino()))
    }

    /// Whether a process is in this namespace or in a nested one, such as a Docker container's.
    pub(crate) fn contains(self, pid: Pid) -> bool {
        let own = File::open(path(pid).join("ns/pid")).ok();
        let parent =
            |namespace: &File| sys::parent_namespace(namespace.as_fd()).ok().map(File::from);
        std::iter::successors(own, parent)
            .any(|it| it.metadata().is_ok_and(|it| it.ino() == self.0))
    }

    pub(crate) fn processes(self) -> impl Iterator<Item = Pid> {
        all().filter(move |pid| self.contains(*pid))
    }

    /// The disk space of deleted files that the namespace's processes still hold open.
    pub(crate) fn deleted_bytes(self) -> u64 {
        let descriptors = self.processes().flat_map(|pid| fs::read_dir(path(pid).join("fd")));
        let size = |descriptor: fs::DirEntry| {
            let path = descriptor.path();
            let file = fs::metadata(&path).ok().filter(|it| it.is_file() && it.nlink() == 0)?;
            let is_in_memory = rustix::fs::statfs(&path).ok()?.f_type == libc::TMPFS_MAGIC;
            (!is_in_memory).then(|| (file.ino(), file.blocks() * 512))
        };
        BTreeMap::from_iter(descriptors.flatten().flatten().filter_map(size)).values().sum()
    }
}

/// Every process of the machine.
pub(crate) fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

pub(crate) fn path(pid: Pid) -> PathBuf {
    Path::new("/proc").join(pid.as_raw_nonzero().to_string())
}

/// Whether a process has exited and has not been reaped yet.
pub(crate) fn is_zombie(pid: Pid) -> bool {
    status(pid).contains("\nState:\tZ")
}

pub(crate) fn parent(pid: Pid) -> Option<Pid> {
    Pid::from_raw(status(pid).split_once("\nPPid:\t")?.1.lines().next()?.parse().ok()?)
}

/// The text of a process's `status` file, which is empty if the process is gone.
fn status(pid: Pid) -> String {
    String::from_utf8_lossy(&fs::read(path(pid).join("status")).unwrap_or_default()).into_owned()
}
