//! Builds sandbox images and CVM images into a cache, from recipes that are embedded in the binary.
//!
//! A sandbox image is Debian, built with mmdebstrap, and the tools that the lock pins. Or it is
//! a team's OCI image, fetched with skopeo and umoci. A CVM image uses only what its lock pins.
//! This crate holds no key, and contacts no node.

mod apt;
mod build;
mod cvm;
mod sandbox;

pub use apt::{AptSource, host_sources};
pub use build::Progress;
pub use cvm::{CvmBuild, CvmImage, Lock, running_binary_digest};
pub use sandbox::{SandboxImage, is_package};

/// Why an image cannot be built. Where a person can fix the cause, the message says how.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ImageError {
    #[error(transparent)]
    Host(#[from] umbra_sandbox::SandboxError),
    #[error("{0:?} is not the name of a package")]
    NotAPackage(String),
    #[error(
        "the image lacks programs that a sandbox needs; add `RUN apt-get install -y {0}` to it"
    )]
    MissingPrograms(String),
    #[error("the lock does not pin {0}; `umbra image lock` prints one that does")]
    NotPinned(String),
    #[error(
        "cannot build the image; check that this machine can reach its sources. The build said:\n{0}"
    )]
    Build(String),
    #[error("this machine has no apt source for Debian; name a mirror of it with --mirror")]
    NoMirror,
    #[error("a CVM image is built as root, on x86-64; run this with sudo")]
    CannotBuildCvm,
    #[error(
        "{0} is not a CVM image that was built here; `umbra image build cvm` builds one and prints its id"
    )]
    NotBuilt(umbra_rules::Name),
    #[error("line {0} of the lock: {1}; `umbra image lock` prints one")]
    Lock(usize, &'static str),
    #[error(transparent)]
    Store(#[from] umbra_store::StoreError),
}
