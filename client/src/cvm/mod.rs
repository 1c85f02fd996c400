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
pub mod provider_test;
pub mod retained;
pub mod snapshot;
mod status;

pub(crate) use boot::{back_off, boot};
pub use launch::{Launched, Spec, attachable, default_image, free_name, launch, profiles_of};
pub use lifecycle::{
    check_update, discard, ensure_running, start, stop, terminate, update, while_running,
};
pub use location::Location;
pub(crate) use location::provider;
pub use status::{
    Crash, Restorable, Status, addresses, crashes, is_local, is_up, local_pid, paused, restorable,
    status,
};
