//! The protocols on a link, and the two that run without one: `hosts` and `unlock`.

pub(crate) mod audit;
pub(crate) mod handover;
pub mod hosts;
pub(crate) mod reattestation;
pub(crate) mod relay;
pub(crate) mod sync;
pub mod unlock;
