//! Recipes for images, embedded in the binary, and building them into a cache.
//!
//! Building runs mmdebstrap, which fetches packages from this machine's own apt sources.

mod apt;
mod sandbox;

use std::path::PathBuf;

pub use apt::{AptSource, host_sources};
pub use sandbox::{Progress, SandboxImage};

/// Why an image cannot be built. Each message says how to mend it, where a person can.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ImageError {
    #[error("the program {program} is missing; install it with `sudo apt-get install {package}`")]
    MissingProgram { program: &'static str, package: &'static str },
    #[error("building an image needs root; run the command with sudo")]
    NotRoot,
    #[error(
        "this machine has no apt source for Debian or Ubuntu, from which the image is made; \
         add one, and run `sudo apt-get update`"
    )]
    NoSources,
    #[error(
        "mmdebstrap could not build the image. Check that `sudo apt-get update` works here. It said:\n{0}"
    )]
    Build(String),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: std::io::Error },
}

fn program(program: &'static str, package: &'static str) -> Result<PathBuf, ImageError> {
    which::which(program).map_err(|_| ImageError::MissingProgram { program, package })
}
