//! The system calls that `rustix` cannot make safely. No other module may use `unsafe`.
#![expect(unsafe_code, reason = "each use is one call, with its invariant beside it")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Gives the calling thread a mount namespace of its own, whose mounts the machine does not see.
pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: the call is unsafe only with the flag that unshares the table of descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Makes `command` start in a user namespace of its own.
pub(crate) fn in_new_user_namespace(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec the closure makes one system call, which neither allocates
    // nor locks, and does not unshare the table of descriptors.
    unsafe { command.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER)?)) }
}

/// Makes `command` start with this soft and hard limit.
pub(crate) fn with_limit(command: &mut Command, resource: Resource, limit: u64) -> &mut Command {
    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
    // SAFETY: between fork and exec the closure makes one system call, with no allocation or lock.
    unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) }
}

/// Opens the parent of a user or PID namespace.
pub(crate) fn parent_namespace(namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: this request takes no argument, and so touches none of our memory.
    match unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just opened this descriptor, so nothing else owns it.
        parent => Ok(unsafe { OwnedFd::from_raw_fd(parent) }),
    }
}

/// Makes a detached mount read-only, and shifts its owners by the mapping of `user_namespace`.
pub(crate) fn map_ids_read_only(
    mount: BorrowedFd<'_>,
    user_namespace: BorrowedFd<'_>,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: user_namespace.as_raw_fd() as u64,
    };
    // SAFETY: the path is a C string, and the size is that of the structure, which outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
