//! CVMs: launching, starting, stopping, updating and terminating them, wherever they run.
//!
//! Each operation first signs a record that says what the team wants, and then has a provider make
//! the machine match it. To follow a launch, read `launch.rs`, then `boot.rs`, then `location.rs`.

mod boot;
mod hosted;
mod launch;
mod lifecycle;
pub mod local;
mod location;
pub mod machines;
pub mod retained;
mod status;

pub(crate) use boot::{back_off, boot};
pub use launch::{Launched, Spec, attachable, free_name, launch};
pub use lifecycle::{check_update, discard, start, stop, terminate, update};
pub use location::Location;
pub(crate) use location::provider;
pub use status::{Restorable, Status, addresses, is_local, local_pid, restorable, status};
