//! Recipes for images, embedded in the binary, and building them into a cache.
//!
//! Building runs mmdebstrap, which fetches packages from this machine's own apt sources, and npm;
//! or, for a team's own image, skopeo and umoci.

mod apt;
mod build;
mod sandbox;

use std::path::PathBuf;

pub use apt::{AptSource, host_sources};
pub use build::Progress;
pub use sandbox::{SandboxImage, is_package};

/// Why an image cannot be built. Each message says how to mend it, where a person can.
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
    Lacks(String),
    #[error(
        "this machine has no apt source for Debian or Ubuntu, from which the image is made; \
         add one, and run `sudo apt-get update`"
    )]
    NoSources,
    #[error(
        "cannot build the sandbox image; check that this machine can reach its sources. The build said:\n{0}"
    )]
    Build(String),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: std::io::Error },
}
