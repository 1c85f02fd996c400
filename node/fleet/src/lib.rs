//! Providers: what starts and stops the machines that CVM records ask for.
//!
//! A provider is given a boot ticket and nothing else. It is not trusted: a node that it starts is
//! admitted only on its own quote.

mod api;
mod dstack;
mod gcp;
mod host;
mod local;
mod provider;
#[cfg(test)]
mod stand_in;

pub use dstack::DstackSettings;
pub use gcp::GcpSettings;
pub use host::run_host;
pub use local::Local;
pub use provider::{GUEST_PORT, Listed, MachineName, Order, Provider};

/// Why a CVM could not be started or stopped.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum FleetError {
    #[error("its node did not start: {0}")]
    Start(String),
    #[error("its node, process {0}, does not end")]
    Stuck(u32),
    #[error("this is not a host's ticket; `umbra host add` prints one")]
    NotAHostTicket,
    #[error("cannot listen on {0}: {1}")]
    Listen(std::net::SocketAddr, std::io::Error),
    #[error("this host runs CVMs as processes, whose emulated quotes a TDX team never accepts")]
    NoTdx,
    #[error("{provider} cannot {doing}: {cause}")]
    Provider { provider: &'static str, doing: String, cause: String },
    #[error("its boot key is not sealed to this host")]
    BootKey,
    #[error("the 1,000 ports above the host's own are all taken")]
    NoPort,
    #[error(transparent)]
    Mesh(#[from] umbra_mesh::MeshError),
    #[error(transparent)]
    Sandbox(#[from] umbra_sandbox::SandboxError),
    #[error(transparent)]
    Store(#[from] umbra_store::StoreError),
}
