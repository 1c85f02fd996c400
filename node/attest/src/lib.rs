//! Verifying TDX quotes, and getting them.
//!
//! dcap-qvl checks every quote, Intel's and the emulator's alike; only the root of trust differs.
//! Judging does no I/O and reads no clock. Only `platform` and `collateral::fetch` reach outside.

mod binding;
mod collateral;
mod emulator;
mod event_log;
mod http;
mod judge;
#[cfg(test)]
mod limits;
mod measurements;
mod platform;
mod queue;
mod rejection;
mod root;
#[cfg(feature = "second-check")]
mod second_check;
mod tcb;
mod verify;

pub use binding::{BOOT_MARK, ReportData, enrolment_report_data};
pub use collateral::{
    Collateral, CollateralError, Document, INTEL_PCS, Model, Stamp, Subject, fetch,
};
pub use emulator::{Emulator, Flaw, Issue};
pub use event_log::{EventLog, Replayed};
pub use judge::{Attested, Judge};
pub use measurements::{Expected, ImageRegisters, MeasurementsFile, Platform};
pub use platform::{Hardware, QuoteError, Quoter};
pub use queue::Quotes;
pub use rejection::Rejection;
pub use root::Root;
pub use tcb::Tcb;
pub use verify::{Claims, Report};

/// Whether this build has tdx-quote check signatures too.
pub const SECOND_CHECK: bool = cfg!(feature = "second-check");
