//! Copying files and git history into a sandbox and back, and undoing a copy that came back.
//!
//! Two rules hold. What git would not share does not go in, and nothing that a sandbox sends can
//! destroy or silently change what is on this machine. All that a sandbox says is taken to be hostile.
//!
//! This crate never prints or prompts, and knows nothing of teams or networks: a [`Sandbox`] is
//! anything that can run a command. Start at [`Transfer`].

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
#[cfg(test)]
mod tests;
mod undo;

use std::time::SystemTime;

pub use baseline::Baseline;
pub use error::Error;
pub use include::Include;
pub use receive::{Conflict, HistoryEvent, Received, Refusal};
pub use sandbox::Sandbox;
pub use send::Sent;
pub use store::{Store, UNDO_RETENTION};
pub use undo::{Backup, Direction, ReplayOutcome, SparedFile, SparedRef};

/// The result of a copy, or of a step of one.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Is told how far a copy has come, in bytes.
pub trait Progress: Sync {
    /// So many more bytes are to be copied.
    fn expect(&self, _bytes: u64) {}

    /// So many more bytes have been copied.
    fn advance(&self, _bytes: u64) {}
}

impl Progress for () {}

/// Copies between this machine and one sandbox, with [`send`](Self::send), [`receive`](Self::receive)
/// and [`copy_back`](Self::copy_back).
pub struct Transfer<'a> {
    /// The other side.
    pub sandbox: &'a dyn Sandbox,
    /// Where this machine keeps what a copy replaces.
    pub store: &'a Store,
    /// What is copied although it would stay.
    pub include: &'a Include,
    /// Who is told how far the copy has come.
    pub progress: &'a dyn Progress,
    /// The current time, after which a received copy's folder in the store is named.
    pub now: SystemTime,
}
