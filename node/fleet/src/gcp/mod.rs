//! The `gcp` provider: a CVM is a TDX instance on Compute Engine, with a disk that outlives it.

mod bucket;
mod client;
mod compute;
mod error;
mod image;
mod instance;
mod machine;
mod project;
mod settings;
mod shared;
#[cfg(test)]
mod tests;
mod token;

use std::path::PathBuf;

use async_trait::async_trait;
use umbra_ledger::TeamId;
use umbra_mesh::Multiaddr;

use self::machine::{Gcp, Machine};
use self::project::Project;
pub use self::settings::GcpSettings;
use crate::api::Cause;
use crate::{FleetError, GUEST_PORT, ListedMachine, MachineName, MachineSpec, Provider};

impl GcpSettings {
    /// The provider for the machine `name`. `disk` is the boot disk of the image that the machine
    /// will run. It is read only if the project does not have that image yet.
    pub fn machine(
        &self,
        name: MachineName,
        disk: Option<PathBuf>,
    ) -> Result<Box<dyn Provider>, FleetError> {
        let project = Project::new(self).map_err(|why| failed(format!("reach {name}"), why))?;
        Ok(Box::new(Gcp { settings: self.clone(), project, name, disk }))
    }

    /// Lists the team's machines in all zones, including those that have only a disk or an upload.
    pub async fn machines(&self, team: &TeamId) -> Result<Vec<ListedMachine>, FleetError> {
        let listed = async { Project::new(self)?.machines(team).await };
        listed.await.map_err(|why| failed("list the team's machines".into(), why))
    }
}

#[async_trait]
impl Provider for Gcp {
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let started = async {
            let ip = Machine::find(self).await?.start(spec).await?;
            let address = format!("/ip4/{ip}/tcp/{GUEST_PORT}").parse();
            Ok(vec![address.map_err(|why| format!("{ip} is not an address: {why}"))?])
        };
        started.await.map_err(|why| failed(format!("start {}", self.name), why))
    }

    async fn stop(&self) -> Result<(), FleetError> {
        let stopped = async { Machine::find(self).await?.stop().await };
        stopped.await.map_err(|why| failed(format!("stop {}", self.name), why))
    }

    async fn delete(&self) -> Result<(), FleetError> {
        let deleted = async { Machine::find(self).await?.delete().await };
        deleted.await.map_err(|why| failed(format!("delete {}", self.name), why))
    }

    /// An unreachable API is not reported, because the machine may be running well.
    async fn fault(&self) -> Option<String> {
        Machine::find(self).await.ok()?.fault().await.ok()?
    }
}

fn failed(action: String, cause: Cause) -> FleetError {
    FleetError::Provider { provider: "gcp", action, cause }
}
