//! How near the ledger is to each of its limits.

use super::Ledger;
use crate::MAX_BODY;
use crate::dag::{MAX_BYTES_PER_KEY, MAX_RECORDS_PER_KEY};

/// The most bytes of redacted ledger that a peer may send at once.
pub const MAX_REDACTED: usize = 128 << 20;
/// What one kept record usually adds to a checkpoint.
const BYTES_PER_KEPT: usize = 64;

/// Something that grows, and its limit.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// Its name in metrics.
    pub name: &'static str,
    /// What is counted.
    pub what: &'static str,
    /// The present amount.
    pub used: usize,
    /// The most that there can be.
    pub limit: usize,
}

impl Ledger {
    /// The amount of each thing that has a limit.
    pub fn usage(&self) -> [Usage; 4] {
        let (records, bytes) = self.dag.most_used();
        let redacted = self.records().map(|record| record.redacted_size()).sum();
        let kept = self.bases().iter().map(|base| base.kept().count()).max().unwrap_or(0);
        [
            (
                "ledger_key_records",
                "Records of the key that has most",
                records,
                MAX_RECORDS_PER_KEY,
            ),
            ("ledger_key_bytes", "Bytes of the key that has most", bytes, MAX_BYTES_PER_KEY),
            ("ledger_handshake_bytes", "Bytes that a newcomer is shown", redacted, MAX_REDACTED),
            (
                "ledger_kept_records",
                "Records that the checkpoint keeps",
                kept,
                MAX_BODY / BYTES_PER_KEPT,
            ),
        ]
        .map(|(name, what, used, limit)| Usage { name, what, used, limit })
    }
}
