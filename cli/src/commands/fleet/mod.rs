//! The team's machines: CVMs, the hosts and providers that run them, and their images.

pub(super) mod cvm;
pub(super) mod down;
pub(super) mod host;
pub(super) mod image;
pub(super) mod launch;
#[cfg(all(target_os = "linux", not(portable)))]
pub(super) mod node;
pub(super) mod provider;
mod snapshot;
pub(super) mod up;
