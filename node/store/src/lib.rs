//! What a device or a node stores on disk: keys, the ledger, collateral and the audit log.
//!
//! Every call may block on the disk. Nothing here touches the network. Wall-clock time comes from
//! the [`Clock`] that the caller passes in.

mod audit;
mod clock;
mod collateral;
mod database;
pub mod files;
mod frames;
mod last_contact;
mod machine;
mod node_folder;
mod quotes;
mod replica;
#[cfg(test)]
mod testing;

use std::path::{Path, PathBuf};

pub use audit::{
    AuditLog, ChainCursor, History, Ingested, Listing, LogFilter, LogItem, Logged, LoggedPush,
    Page, Query,
};
pub use clock::Clock;
pub use collateral::CollateralFile;
pub use last_contact::LastContact;
pub use node_folder::{NodeFolder, NodeLock, Running};
pub use quotes::{QuoteCache, VerifiedQuote};
pub use replica::Replica;
// For the simulator. These may change in any release.
#[doc(hidden)]
pub use {machine::File, machine::Machine, replica::ReplicaOwner};

use umbra_ledger::LedgerError;

/// Why something could not be stored or read back.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum StoreError {
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("a file is damaged ({cause}), and has been set aside as {}", aside.display())]
    Damaged { aside: PathBuf, cause: String },
    #[error(transparent)]
    Ledger(#[from] LedgerError),
}

/// Adds a file's path to an error.
pub trait AtPath<T> {
    /// Wraps the error in [`StoreError::File`].
    fn at(self, path: &Path) -> Result<T, StoreError>;
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, StoreError> {
        self.map_err(|cause| StoreError::File { path: path.to_owned(), cause: cause.into() })
    }
}

/// Any failure inside a transaction: redb's, or a stored value that does not decode.
type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The version of the program.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
