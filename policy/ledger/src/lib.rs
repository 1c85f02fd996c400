//! The ledger: the records that a team signs, and the team state that follows from them. This crate
//! also has the formats of tickets, sealed secrets and audit entries.
//!
//! It does no I/O, reads no clock and needs no runtime: callers pass the time in. Only generating a
//! key or a seal uses the system's randomness.
//!
//! To follow a record, start at [`Ledger::sign`], which wraps an [`Act`] in a [`Record`].
//! [`Ledger::extend`] adds the record to the DAG (`dag/`), works out who may sign what
//! (`authority/`), and folds the records that have enough signatures into a [`Team`] (`fold/`).
//! `docs/specs/ledger.md` has the rules, with an example.

pub mod act;
mod attestation;
pub mod audit;
mod authority;

mod bytes;
pub mod cbor;
mod checkpoint;
mod cvm;
mod dag;
mod disk;
mod error;
mod escrow;
mod fold;
#[cfg(fuzzing)]
pub mod fuzz;
mod hold;
mod id;
mod key;
mod ledger;
mod measurements;
mod place;
mod record;
mod recovery;
mod seal;
mod sign_on;
mod team;
#[cfg(test)]
mod tests;
mod ticket;
mod token;

pub use act::Act;
pub use attestation::{Evidence, Fmspc, Pccs, TcbPolicy, TcbStatus};

pub use bytes::Hash;
use checkpoint::Effect;
pub use checkpoint::{Checkpoints, Kept};
pub use cvm::{Cvm, EnrolledNode, Host, Termination};
pub use dag::Summary;
pub use disk::{DiskKey, Release, SealedDiskKey};
pub use error::{Denied, LedgerError};
pub use escrow::{Escrow, EscrowKey};
pub use fold::Retention;
pub use hold::{HeldRequest, Verdict};
pub use id::{CvmId, MemberId, ProfileId, TeamId};
pub use key::{Domain, PublicKey, Signature, SigningKey, random};
pub use ledger::{
    Excerpt, Ledger, MAX_REDACTED, RecordStatus, RedactedLedger, Sweep, Tombstone, Tombstones,
    Usage,
};
pub use measurements::{
    BootRegisters, ImageRegisters, Measurements, Platform, Register48, RegistersByRole,
};
pub use place::Place;
pub use record::{MAX_BODY, RawRecord, Record, RecordError};
pub use recovery::{Custody, RecoveryKey, RecoveryKeys};
pub use seal::{OpeningKey, Placement, Seal, SealError, SealingKey};
pub use sign_on::{Accounts, IdToken, Issuer, LoginError, MAX_ISSUER_KEYS, SignOn, SignOnSetting};
pub use team::{
    Device, DeviceLogin, Dispute, Image, Invitation, InviteState, Member, PolicyError, Proposal,
    Secret, Team, TeamProfile, Version,
};
pub use ticket::{Purpose, TeamLink, Ticket, TicketError};
pub use token::{TokenError, TokenGrant, TokenRequest, TokenSource, app_jwt};

/// Milliseconds since the Unix epoch. A record's time is only its author's claim, so it never
/// decides a conflict.
pub type Time = u64;

/// By how much two honest clocks may differ.
pub const CLOCK_SKEW: Time = 300_000;
