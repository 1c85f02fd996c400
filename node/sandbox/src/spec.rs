//! The description from which a sandbox is started.

use std::path::PathBuf;

use umbra_ledger::act::Size;

/// Everything that is needed to start a sandbox.
#[derive(Debug, Clone)]
pub struct Spec {
    /// The folder for the sandbox's disk and state.
    pub folder: PathBuf,
    /// Names the container and its cgroups. It is unique on the machine and stable across starts.
    pub id: String,
    /// The host name inside the sandbox.
    pub hostname: String,
    /// The read-only root file system on which the sandbox's disk is overlaid.
    pub image: PathBuf,
    /// The limits on CPU, memory and disk.
    pub size: Size,
    /// Whether the CVM has the machine to itself, so that the sandbox may use the whole disk.
    pub owns_machine: bool,
}

impl Spec {
    pub(crate) fn container_name(&self) -> String {
        format!("umbra-{}", self.id)
    }
}
