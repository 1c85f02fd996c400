//! Providers, which start and stop the machines that CVM records ask for, and the host daemon.
//!
//! A provider gets a boot ticket, and no other key or secret of the team. It is not trusted: a node
//! that it starts is admitted only on the node's own quote.

mod api;
mod deletion;
mod dstack;
mod event;
mod gcp;
mod home;
mod host;
mod local;
mod manual;
#[cfg(test)]
mod mock;
mod phala;
mod ports;
mod provider;
mod qemu;
mod settings;
mod supervisor;

pub use deletion::is_due_for_deletion;
pub use dstack::DstackSettings;
pub use gcp::GcpSettings;
pub use home::last_output;
pub use host::run_host;
pub use local::Local;
pub use manual::Manual;
pub use phala::PhalaSettings;
pub use provider::{GUEST_PORT, ListedMachine, MachineName, MachineSpec, Provider, Resources};
pub use qemu::{HOST_FROM_GUEST, Qemu, QemuSettings};
pub use settings::Settings;
use umbra_rules::Name;

/// Why a CVM could not be started or stopped.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum FleetError {
    #[error("its node did not start: {0}")]
    Start(String),
    #[error("its node, process {0}, does not exit")]
    Stuck(u32),
    #[error("its node is paused; `kill -CONT {0}` resumes it")]
    Paused(u32),
    #[error("this is not a host's ticket; `umbra host add` prints one")]
    NotAHostTicket,
    #[error("cannot listen on {0}: {1}")]
    Listen(std::net::SocketAddr, std::io::Error),
    #[error("host {0} says: {1}")]
    Host(Name, String),
    #[error("the settings for {0} are not valid: {1}. `umbra provider configure {0}` shows them")]
    Settings(&'static str, String),
    #[error(
        "the team does not trust its image {0}; move it to another with `umbra cvm update --image`"
    )]
    Untrusted(Name),
    #[error(
        "this machine cannot run TDX guests, and a TDX team accepts no others; that needs Linux 6.16 \
         with kvm_intel.tdx=1, access to /dev/kvm, and QEMU 10.1"
    )]
    NoTdx,
    #[error("{provider} cannot {action}: {cause}")]
    Provider { provider: &'static str, action: String, cause: String },
    #[error("its boot key is not sealed to this host")]
    BootKey,
    #[error("the 1,000 ports that CVMs may take on this machine are all in use")]
    NoPort,
    #[error(transparent)]
    Image(#[from] umbra_images::ImageError),
    #[error(transparent)]
    Mesh(#[from] umbra_mesh::MeshError),
    #[error(transparent)]
    Sandbox(#[from] umbra_sandbox::SandboxError),
    #[error(transparent)]
    Store(#[from] umbra_store::StoreError),
}
