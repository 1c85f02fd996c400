//! The images that CVMs boot. Each role has a disk, built only from this binary and a lock file.

mod build;
mod firmware;
mod image;
mod lock;
mod measure;
mod metadata;

pub use build::CvmBuild;
pub use image::{CvmImage, running_binary_digest};
pub use lock::Lock;
