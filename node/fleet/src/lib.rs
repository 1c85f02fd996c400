//! Providers: what starts and stops the machines that CVM records ask for.
//!
//! A provider is given a boot ticket and nothing else. It is not trusted: a node that it starts is
//! admitted only on its own quote.

mod local;

pub use local::Local;

/// Why a CVM could not be started or stopped.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum FleetError {
    #[error("its node did not start: {0}")]
    Start(String),
    #[error("its node, process {0}, does not end")]
    Stuck(u32),
    #[error(transparent)]
    Sandbox(#[from] umbra_sandbox::SandboxError),
    #[error(transparent)]
    Store(#[from] umbra_store::StoreError),
}
