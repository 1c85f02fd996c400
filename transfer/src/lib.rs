//! Copying files and git history into a sandbox and back, and undoing a copy that came back.
//!
//! Two rules hold. Nothing that git would not share is sent, and nothing that a sandbox returns can destroy
//! or silently change local files. All output of a sandbox is untrusted. "Local" means the user's device,
//! and "remote" or "theirs" the sandbox.
//!
//! This crate never prints or prompts, and knows nothing of teams or networks: a [`Sandbox`] is anything
//! that can run a command. Start at [`Transfer`].

mod baseline;
mod content;
mod disk;
mod error;
mod git;
mod include;
mod paths;
mod process;
mod receive;
mod sandbox;
mod send;
mod state_file;
mod store;
mod task;
#[cfg(test)]
mod tests;
mod undo;

use std::time::SystemTime;

pub use baseline::Baseline;
pub use error::Error;
pub use include::Include;
pub use receive::{Conflict, HistoryEvent, Received, Refusal};
pub use sandbox::Sandbox;
pub use send::{Earlier, Sent, assigns_key, may_hold_key};
pub use store::{Store, UNDO_RETENTION};
pub use task::{Obstacle, Pulled, PulledBranch, TaskCheckout, Work};
pub use undo::{Backup, Direction, ReplayOutcome, SparedFile, SparedRef};

/// The result of a copy, or of one of its steps.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Receives a copy's progress, in bytes.
pub trait Progress: Sync {
    /// Adds to the total that will be copied.
    fn expect(&self, _bytes: u64) {}

    /// Adds to the amount that has been copied.
    fn advance(&self, _bytes: u64) {}
}

impl Progress for () {}

/// Copies between the device and one sandbox: see [`send`](Self::send), [`receive`](Self::receive) and
/// [`copy_back`](Self::copy_back).
pub struct Transfer<'a> {
    /// The sandbox to copy to or from.
    pub sandbox: &'a dyn Sandbox,
    /// Holds baselines, and backups of the files that a copy replaces.
    pub store: &'a Store,
    /// Paths to copy even if they are ignored or contain a key.
    pub include: &'a Include,
    /// Where progress is reported.
    pub progress: &'a dyn Progress,
    /// The current time, which names the folder of a received copy in the store.
    pub now: SystemTime,
}
