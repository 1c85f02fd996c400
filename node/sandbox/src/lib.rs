//! The container in which an agent lives, its DNS and forwarder, and sessions in it. Linux only.
//!
//! The container's network namespace has no interface to the outside. Whatever leaves it does so
//! through the [`Egress`] that the caller supplies. Nothing here sees a secret.

mod authority;
mod container;
mod dns;
mod forwarder;
mod host;
mod oci;
mod rootfs;
mod session;
mod sys;

pub use authority::Authority;
pub use container::{Sandbox, Spec, remove};
pub use forwarder::{Egress, forward};
pub use host::check_host;
use umbra_store::StoreError;

/// Why a sandbox cannot run. Each message says how to mend it, where a person can.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SandboxError {
    #[error("a sandbox needs root on this machine, to mount its disk; run the command with sudo")]
    NotRoot,
    #[error("the program runc is missing; install it with `sudo apt-get install runc`")]
    NoRunc,
    #[error("the kernel forbids user namespaces, which a sandbox needs: {cause}. {mend}")]
    UserNamespaces { cause: String, mend: &'static str },
    #[error(
        "cannot mount the sandbox's disk: {0}. It needs Linux 5.19 or later, with UMBRA_HOME and \
         UMBRA_CACHE on a local file system such as ext4, XFS or Btrfs"
    )]
    Mount(std::io::Error),
    #[error("cannot {doing}: {cause}")]
    Failed { doing: &'static str, cause: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Says what was being done when an error came.
trait Doing<T> {
    fn doing(self, doing: &'static str) -> Result<T, SandboxError>;
}

impl<T, E: std::fmt::Display> Doing<T> for Result<T, E> {
    fn doing(self, doing: &'static str) -> Result<T, SandboxError> {
        self.map_err(|cause| SandboxError::Failed { doing, cause: cause.to_string() })
    }
}
