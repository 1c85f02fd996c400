//! What a device does: it signs changes and waits until they are enforced, launches and stops CVMs,
//! seals secrets, rolls out images, reads the logs, and opens sessions and transfers in sandboxes.
//!
//! Open a [`Client`] from a [`Config`], and pass it to the functions of [`cvm`], [`sandbox`] and the
//! other modules. `examples/run.rs` launches a sandbox and runs a command in it.
//!
//! This crate never prints or prompts. It returns a typed [`Error`], and reports everything else as
//! an [`Event`] to the caller's [`Progress`] sink. Many processes may use one home at the same time,
//! so its database is locked only briefly, and never while waiting on the network.

#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod catalog;
mod client;
mod config;
pub mod cvm;
mod defaults;
mod device;
pub mod editor;
mod error;
pub mod history;
pub mod image;
pub mod logs;
pub mod node;
pub mod policy;
mod progress;
pub mod sandbox;
pub mod secret;
pub mod task;
pub mod team;
#[cfg(test)]
mod tests;

pub use client::{Change, Client, Enforcement, State, lookup};
pub use config::Config;
pub use defaults::{CheckoutDefaults, Clipboard, Defaults};
pub use device::Home;
pub use error::{Error, ErrorKind, Result};
pub use progress::{Event, Progress};
