//! Receipts. A receipt is an in-toto statement, in a DSSE envelope, of which sandbox pushed a commit.
//!
//! A gateway makes one from its audit log and signs it ([`issue`]). It carries an excerpt of the
//! ledger and the collateral for its quotes, so [`verify`] needs only the team's id. This crate may
//! not touch the network, and `verify` reads nothing but its arguments.

mod envelope;
mod issue;
mod statement;
mod verify;

pub use issue::issue;
pub use statement::{Machine, Predicate, Statement};
pub use verify::{Verified, is_receipt, verify};

/// The largest receipt. Nearly all of a large one is the headers of the ledger's records.
pub const MAX_RECEIPT: usize = 256 << 20;

/// Why a receipt cannot be made, or does not verify.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ReceiptError {
    #[error("a commit is given by 7 to 64 hex digits")]
    NotACommit,
    #[error("more than one pushed commit starts with those digits")]
    Ambiguous,
    #[error("this gateway's ledger lacks the records from the time of the push")]
    Behind,
    #[error("it is not a receipt that this version of umbra can read: {0}")]
    Malformed(String),
    #[error("it is altered: its signature does not match")]
    Signature,
    #[error("it is for another team, whose id is {0}")]
    OtherTeam(umbra_ledger::TeamId),
    #[error("its records do not verify: {0}")]
    Ledger(#[from] umbra_ledger::LedgerError),
    #[error("its records do not show that {0} belongs to the team")]
    Stranger(&'static str),
    #[error("the quote of {0} does not verify: {1}")]
    Quote(&'static str, umbra_attest::Rejection),
    #[error("it says something other than its gateway's signed entry and its records do")]
    Inconsistent,
    #[error(transparent)]
    Collateral(#[from] umbra_attest::CollateralError),
    #[error(transparent)]
    Store(#[from] umbra_store::StoreError),
}

impl ReceiptError {
    fn malformed(why: impl ToString) -> Self {
        Self::Malformed(why.to_string().chars().take(200).collect())
    }
}
