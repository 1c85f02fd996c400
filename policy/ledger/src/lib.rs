//! What a team signs, and what follows from it: records, their DAG, the fold to team state,
//! tickets, sealed secrets and audit entries.
//!
//! No I/O, no clock and no runtime: callers pass the time in. Only making a key or a seal draws on
//! the system's randomness.

pub mod act;
mod attestation;
pub mod audit;
mod authority;
mod binding;
mod bytes;
pub mod cbor;
mod cvm;
mod dag;
mod disk;
mod escrow;
mod fold;
#[cfg(fuzzing)]
pub mod fuzz;
mod id;
mod key;
mod ledger;
mod place;
mod record;
mod recovery;
mod seal;
mod sign_on;
mod team;
#[cfg(test)]
mod tests;
mod ticket;

pub use act::Act;
pub use attestation::{
    BootRegisters, Evidence, Fmspc, Measurements, Register48, TcbPolicy, TcbStatus,
};
pub use authority::Denied;
pub use bytes::Hash;
pub use cvm::{Cvm, Enrolled, Host, Termination};
pub use dag::Summary;
pub use disk::{DiskKey, Release, SealedDiskKey};
pub use escrow::{Escrow, EscrowKey};
pub use fold::Retention;
pub use id::{CvmId, MemberId, ProfileId, TeamId};
pub use key::{Domain, PublicKey, Signature, SigningKey, random};
pub use ledger::{Ledger, LedgerError, RecordStatus, RedactedLedger};
pub use place::Place;
pub use record::{MAX_BODY, RawRecord, Record, RecordError};
pub use recovery::{Custody, RecoveryKey, RecoveryKeys};
pub use seal::{OpeningKey, Placement, Seal, SealError, SealingKey};
pub use sign_on::{Accounts, IdToken, Issuer, LoginError, MAX_ISSUER_KEYS, SignOn, SignOnSetting};
pub use team::{
    Device, Dispute, Image, Invitation, InviteState, Member, PolicyError, Proposal, Secret,
    SignedOn, Team, TeamProfile, Version,
};
pub use ticket::{Purpose, TeamLink, Ticket, TicketError};

/// Milliseconds since the Unix epoch. In a record it is its author's claim, and decides nothing.
pub type Time = u64;
