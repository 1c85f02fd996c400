//! The protocols on a link, and the two that run without one: `hosts` and `unlock`.

pub(crate) mod audit;
pub(crate) mod handover;
pub(crate) mod history;
pub mod hosts;
mod inbox;
pub(crate) mod reattestation;
mod receipt;
pub(crate) mod relay;
mod snapshots;
pub(crate) mod sync;
pub mod unlock;
