//! Verifying TDX quotes, and getting them.
//!
//! dcap-qvl gives every verdict, for Intel's quotes and the emulator's alike; only the root of
//! trust differs. This crate opens no connection and reads no clock.

mod binding;
mod emulator;
mod node;
mod verify;

pub use binding::{ReportData, enrolment_report_data};
pub use emulator::{Emulator, Flaw};
pub use node::{Attested, Judge};
pub use verify::{Rejection, Report, Verifier};

/// Where a node's quotes come from. A call may block for about a second.
pub trait Quoter: Send + Sync {
    /// A quote of this machine that carries `report_data`.
    fn quote(&self, report_data: &ReportData) -> std::io::Result<Vec<u8>>;
}
