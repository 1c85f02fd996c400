//! Why a ledger refuses a record, or gives it no effect.

use crate::{Hash, RecordError};

/// Why a record was not added to the ledger.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum LedgerError {
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("the record belongs to another team")]
    OtherTeam,
    #[error("the record's parent {0:?} is missing")]
    MissingParent(Hash),
    #[error("the record is signed by a key that the team has never known")]
    Stranger,
    #[error("the record's author has used up their budget of 250,000 records or 256 MiB")]
    OverBudget,
    #[error("the checkpoint does not describe the ledger")]
    Checkpoint,
    #[error(
        "the peer starts from a checkpoint that records known here void. If its signers were honest, \
         accept it with `umbra team choose {0}`"
    )]
    VoidCheckpoint(Hash),
}

/// Why a record can have no effect, however many admins approve it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Denied {
    #[error("this device is not, or is no longer, a member's")]
    NotAMember,
    #[error("only an admin can do that")]
    NotAnAdmin,
    #[error("an auditor has no CVMs or secrets")]
    Auditor,
    #[error("only its owner can do that")]
    NotTheOwner,
    #[error("the change refers to something that the team does not have")]
    NoSuchThing,
    #[error(
        "the change would leave the team with fewer admins than its threshold, and so lock it out"
    )]
    LockOut,
    #[error("the change would remove the member's last device; remove the member instead")]
    LastDevice,
    #[error("the proposal is closed")]
    Closed,
    #[error("the ticket is used, expired or void")]
    Ticket,
    #[error("the charter does not accept this login")]
    Login,
    #[error("a member who logs in adds a device by running `umbra auth login` on it")]
    LoginCannotInvite,
    #[error("these recovery keys are retired, or too few for the threshold")]
    RecoveryKeys,
}
