//! The `phala` provider: a CVM is a dstack app on Phala Cloud, reached through Phala's ingress.

mod app;
mod cloud;
mod machine;
mod settings;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
use umbra_ledger::TeamId;
use umbra_mesh::Multiaddr;

use self::cloud::Cloud;
use self::machine::Machine;
pub use self::settings::PhalaSettings;
use crate::api::Cause;
use crate::{FleetError, ListedMachine, MachineName, MachineSpec, Provider};

impl PhalaSettings {
    /// The provider for the machine `name`.
    pub fn machine(&self, name: MachineName) -> Result<Box<dyn Provider>, FleetError> {
        let cloud = Cloud::new(self).map_err(|why| failed(format!("reach {name}"), why))?;
        Ok(Box::new(Machine { settings: self.clone(), cloud, name }))
    }

    /// Lists the team's machines. A disk belongs to its machine, so nothing else needs listing.
    pub async fn machines(&self, team: &TeamId) -> Result<Vec<ListedMachine>, FleetError> {
        let vms = async { Cloud::new(self)?.list().await };
        let vms = vms.await.map_err(|why| failed("list the team's machines".into(), why))?;
        let listed = vms.iter().filter_map(|vm| {
            let name = MachineName::in_team(team, &vm.name)?;
            Some(ListedMachine { name, is_running: vm.status != "stopped" })
        });
        Ok(listed.collect())
    }
}

#[async_trait]
impl Provider for Machine {
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let address = self.turn_on(spec).await;
        Ok(vec![address.map_err(|why| failed(format!("start {}", self.name), why))?])
    }

    async fn stop(&self) -> Result<(), FleetError> {
        self.turn_off().await.map_err(|why| failed(format!("stop {}", self.name), why))
    }

    async fn delete(&self) -> Result<(), FleetError> {
        self.erase().await.map_err(|why| failed(format!("delete {}", self.name), why))
    }

    /// An unreachable API is not reported, because the machine may be running well.
    async fn fault(&self) -> Option<String> {
        self.why_ended().await.ok()?
    }
}

fn failed(action: String, cause: Cause) -> FleetError {
    FleetError::Provider { provider: "phala", action, cause }
}
