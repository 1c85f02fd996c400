//! A sandbox's disk: creating it, keeping it within its limit, and deleting it.

mod accounting;
mod registry;
mod reserve;
mod usage;
mod volume;
mod watch;

pub use accounting::Overrun;
pub(crate) use volume::Disk;
pub use volume::{discard, erase};
pub use watch::DiskWatch;
