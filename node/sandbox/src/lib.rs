//! The container in which an agent runs, with its disk, DNS, forwarder and sessions. Linux only.
//!
//! The container's network namespace has no interface to the outside. All traffic leaves through
//! the [`Egress`] that the caller supplies. This crate never sees a secret, and enforces no policy.

// `--cfg portable` builds the non-Linux variant on Linux, so that CI can check it.
cfg_select! {
    all(target_os = "linux", not(portable)) => {
        mod ca;
        mod cgroup;
        mod container;
        mod control;
        mod copy;
        mod delegation;
        mod disk;
        mod dns;
        mod exec;
        mod failure;
        mod forwarder;
        mod fuse;
        #[cfg(fuzzing)]
        pub mod fuzz;
        mod guests;
        mod ids;
        mod launch;
        mod oci;
        mod personal;
        mod preflight;
        mod processes;
        mod rescue;
        mod rootfs;
        mod runc;
        mod session;
        mod snapshot;
        mod spec;
        mod staging;
        mod sys;
        mod upgrade;
        mod userns;

        pub use ca::CertificateAuthority;
        pub use container::Sandbox;
        pub use delegation::unenforced_limits;
        pub use disk::{DiskWatch, Overrun, discard, erase};
        pub use forwarder::{Egress, forward};
        pub use guests::Guest;
        pub use preflight::{become_root, check_host};
        pub use rescue::Rescue;
        pub use runc::remove;
        pub use session::{Environment, running_sessions};
        pub use snapshot::{Snapshot, Snapshots};
        pub use spec::Spec;
        pub use upgrade::can_move_to;
        pub use userns::{as_owner_of_files, is_rootless};
    }
    _ => {
        mod unsupported;
        pub use unsupported::*;
    }
}

use std::path::PathBuf;

use umbra_store::StoreError;

/// Why a sandbox cannot run. Where a person can fix the cause, the message says how.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SandboxError {
    #[error(
        "sandboxes run only on Linux; launch one on a server, with `umbra host add`, or in a cloud"
    )]
    NotLinux,
    #[error("this CVM was started by another user; run the command as that user, or with sudo")]
    NotOurs,
    #[error("the program {name} is missing; install it with `sudo apt-get install {package}`")]
    MissingProgram { name: &'static str, package: &'static str },
    #[error(
        "without root a sandbox needs 65,536 subordinate ids, and {0} has none in /etc/subuid and \
         /etc/subgid; give them with `sudo usermod --add-subuids 1000000-1065535 --add-subgids \
         1000000-1065535 {0}`, or run the command with sudo"
    )]
    NoSubordinateIds(String),
    #[error("the kernel forbids user namespaces, which a sandbox needs: {cause}. {fix}")]
    UserNamespaces { cause: String, fix: String },
    #[error(
        "cannot mount the sandbox's disk: {0}. It needs Linux 5.19 or later, with UMBRA_HOME and \
         UMBRA_CACHE on a local file system such as ext4, XFS or Btrfs"
    )]
    Mount(std::io::Error),
    #[error("a former guest could enter under version 1, which did not mark what guests started")]
    UnmarkedGuest,
    #[error(
        "cannot {0}: the sandbox's disk, or the machine's, has no room; delete files or snapshots, or \
         raise the limit with `umbra cvm update --disk`"
    )]
    NoRoom(&'static str),
    #[error("cannot {action}: {cause}")]
    Failed { action: &'static str, cause: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Finds a program on the path or in `sbin`. If it is missing, the error names Debian's `package`.
pub fn program(name: &'static str, package: &'static str) -> Result<PathBuf, SandboxError> {
    let in_sbin = || which::which_in(name, Some("/usr/sbin:/sbin"), "/");
    which::which(name)
        .or_else(|_| in_sbin())
        .map_err(|_| SandboxError::MissingProgram { name, package })
}
