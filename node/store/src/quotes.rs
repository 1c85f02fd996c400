//! The quotes that a device has verified lately, by which its next command can resume a connection.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use umbra_ledger::{Evidence, PublicKey, Time, cbor};

use crate::files;

/// Older files are deleted, whatever the team's interval of re-attestation.
const MAX_AGE: Duration = Duration::from_secs(3600);

/// A node's quote, and the key that the node made in the same boot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VerifiedQuote {
    /// The quote and its event log.
    pub evidence: Evidence,
    /// The report data that the quote had to carry.
    #[serde(with = "serde_bytes")]
    pub report_data: [u8; 64],
    /// The key that the node named on the attested connection. It exists only in the node's memory.
    pub session_key: PublicKey,
    /// When the quote was made.
    pub time: Time,
}

/// A folder with one file for each node. It is only a cache, so every failure is ignored.
#[derive(Debug, Clone)]
pub struct QuoteCache(pub PathBuf);

impl QuoteCache {
    /// The last quote of `node`.
    pub fn get(&self, node: &PublicKey) -> Option<VerifiedQuote> {
        cbor::decode(&std::fs::read(self.0.join(node.to_string())).ok()?).ok()
    }

    /// Replaces the quote of `node`.
    pub fn set(&self, node: &PublicKey, quote: &VerifiedQuote) {
        for entry in self.0.read_dir().into_iter().flatten().flatten() {
            let modified = entry.metadata().and_then(|it| it.modified());
            if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_AGE)) {
                let _ = files::remove(&entry.path());
            }
        }
        let _ = files::create_folder(&self.0);
        let _ = files::write(&self.0.join(node.to_string()), &cbor::encode(quote));
    }

    /// Forgets the quote of `node`, so that the next connection gets a new one.
    pub fn remove(&self, node: &PublicKey) {
        let _ = files::remove(&self.0.join(node.to_string()));
    }
}
