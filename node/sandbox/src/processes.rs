//! A sandbox's processes as the kernel shows them from outside. This needs no node, and nothing in the
//! sandbox can hold it up.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use crate::runc::Runc;
use crate::sys;

/// Enough of a command line to name its session.
const START_OF_COMMAND: u64 = 200;

/// A PID namespace, by its inode.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Namespace(u64);

impl Namespace {
    pub(crate) fn of(pid: Pid) -> io::Result<Self> {
        Ok(Self(fs::metadata(path(pid).join("ns/pid"))?.ino()))
    }

    /// Whether a process is in it, or in one that is nested in it, as a container's are.
    pub(crate) fn contains(self, pid: Pid) -> bool {
        let own = File::open(path(pid).join("ns/pid")).ok();
        let parent =
            |namespace: &File| sys::parent_namespace(namespace.as_fd()).ok().map(File::from);
        std::iter::successors(own, parent)
            .any(|it| it.metadata().is_ok_and(|it| it.ino() == self.0))
    }

    fn processes(self) -> impl Iterator<Item = Pid> {
        all().filter(move |pid| self.contains(*pid))
    }

    /// The bytes of disk that its processes hold in files which have been deleted.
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

/// Whether it has ended, and only waits for its parent to notice.
pub(crate) fn is_zombie(pid: Pid) -> bool {
    let status = fs::read(path(pid).join("status")).unwrap_or_default();
    String::from_utf8_lossy(&status).contains("\nState:\tZ")
}

/// The names of the lasting sessions that are running in the sandbox in `folder`.
pub fn running_sessions(folder: &Path) -> Vec<String> {
    let init = Runc::at(folder).ok().and_then(|runc| runc.running());
    let inside =
        init.and_then(|pid| Namespace::of(pid).ok()).into_iter().flat_map(Namespace::processes);
    Vec::from_iter(BTreeSet::from_iter(inside.filter_map(session_of)))
}

/// `sessions.sh` starts each session as `dtach -c /run/umbra-sessions/NAME/socket ...`.
fn session_of(pid: Pid) -> Option<String> {
    let mut command = Vec::new();
    let file = File::open(path(pid).join("cmdline")).ok()?;
    file.take(START_OF_COMMAND).read_to_end(&mut command).ok()?;
    let rest = command.strip_prefix(b"dtach\0-c\0/run/umbra-sessions/")?;
    Some(String::from_utf8_lossy(rest.split(|byte| *byte == b'/').next()?).into_owned())
}
