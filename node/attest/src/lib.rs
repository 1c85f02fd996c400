//! Verifies Intel TDX quotes, and obtains them from hardware or from an emulator.
//!
//! dcap-qvl verifies every quote, including the emulator's: only the root of trust differs.
//! Verification may not do I/O or read a clock. Only `platform` and the functions named `fetch` do I/O.

mod binding;
mod collateral;
mod compose;
mod emulator;
mod event_log;
mod firmware;
mod http;
#[cfg(test)]
mod limit_tests;
mod measurements;
mod platform;
mod queue;
mod quote;
mod rejection;
mod root;
#[cfg(feature = "second-check")]
mod second_check;
mod tcb;
mod verifier;

pub use binding::{BOOT_MARK, ReportData, enrolment_report_data};
pub use collateral::{
    Collateral, CollateralError, Document, INTEL_PCS, Model, Stamp, Subject, fetch, source,
};
pub use compose::check_compose;
pub use emulator::{Defect, Edition, Emulator};
pub use event_log::{EventLog, Replayed};
pub use firmware::Firmware;
pub use measurements::{Expected, MeasurementsFile};
pub use platform::{Hardware, QuoteError, Quoter};
pub use queue::QuoteQueue;
pub use quote::{Claims, Report};
pub use rejection::Rejection;
pub use root::Root;
pub use tcb::Tcb;
pub use verifier::{Attested, EvidenceVerifier};

/// Whether this build also verifies signatures with tdx-quote.
pub const SECOND_CHECK: bool = cfg!(feature = "second-check");
