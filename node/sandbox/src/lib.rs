//! The container in which an agent lives, its DNS and forwarder, and sessions in it. Linux only.
//!
//! The container's network namespace has no interface to the outside. Whatever leaves it does so
//! through the [`Egress`] that the caller supplies. Nothing here sees a secret.

// `--cfg portable` has a Linux machine build what any other would.
cfg_select! {
    all(target_os = "linux", not(portable)) => {
        mod authority;
        mod carry;
        mod cgroup;
        mod container;
        mod control;
        mod delegation;
        mod disk;
        mod disk_account;
        mod disk_usage;
        mod disk_watch;
        mod dns;
        mod forwarder;
        #[cfg(fuzzing)]
        pub mod fuzz;
        mod guests;
        mod host;
        mod ids;
        mod neighbours;
        mod oci;
        mod processes;
        mod reserve;
        mod rootfs;
        mod runc;
        mod session;
        mod sys;
        mod userns;

        pub use authority::Authority;
        pub use container::{Sandbox, Spec};
        pub use delegation::unenforced_limits;
        pub use disk::{discard, erase};
        pub use disk_account::Overrun;
        pub use disk_watch::DiskWatch;
        pub use forwarder::{Egress, forward};
        pub use guests::Guest;
        pub use host::check_host;
        use host::{Doing, one_line};
        pub use processes::running_sessions;
        pub use runc::remove;
        pub use session::Environment;
        pub use userns::{as_owner_of_files, become_root, is_rootless};
    }
    _ => {
        mod elsewhere;
        pub use elsewhere::{as_owner_of_files, check_host, discard, erase, is_rootless, remove, running_sessions, unenforced_limits};
    }
}

use std::path::PathBuf;

use umbra_store::StoreError;

/// Why a sandbox cannot run. Each message says how to mend it, where a person can.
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
    #[error("the kernel forbids user namespaces, which a sandbox needs: {cause}. {mend}")]
    UserNamespaces { cause: String, mend: String },
    #[error(
        "cannot mount the sandbox's disk: {0}. It needs Linux 5.19 or later, with UMBRA_HOME and \
         UMBRA_CACHE on a local file system such as ext4, XFS or Btrfs"
    )]
    Mount(std::io::Error),
    #[error("a former guest could enter under version 1, which did not mark what guests started")]
    UnmarkedGuest,
    #[error("cannot {doing}: {cause}")]
    Failed { doing: &'static str, cause: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Finds a program, also in the `sbin` folders that are not on an ordinary user's path.
pub fn program(name: &'static str, package: &'static str) -> Result<PathBuf, SandboxError> {
    let in_sbin = || which::which_in(name, Some("/usr/sbin:/sbin"), "/");
    which::which(name)
        .or_else(|_| in_sbin())
        .map_err(|_| SandboxError::MissingProgram { name, package })
}
