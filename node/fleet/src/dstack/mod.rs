//! The `dstack` provider: a CVM is an app on a server that runs dstack-vmm.

mod app;
mod machine;
mod settings;
#[cfg(test)]
mod tests;
mod vmm;

use std::collections::BTreeMap;

use async_trait::async_trait;
use umbra_ledger::TeamId;
use umbra_mesh::Multiaddr;

use self::machine::Machine;
pub use self::settings::DstackSettings;
use self::vmm::Vmm;
use crate::api::Cause;
use crate::{FleetError, ListedMachine, MachineName, MachineSpec, Provider};

impl DstackSettings {
    /// The provider for the machine `name`.
    pub fn machine(&self, name: MachineName) -> Result<Box<dyn Provider>, FleetError> {
        let vmm = Vmm::new(self).map_err(|why| failed(format!("reach {name}"), why))?;
        Ok(Box::new(Machine { settings: self.clone(), vmm, name }))
    }

    /// Lists the team's machines. A disk belongs to its VM, so nothing else needs listing.
    pub async fn machines(&self, team: &TeamId) -> Result<Vec<ListedMachine>, FleetError> {
        let vms = async { Vmm::new(self)?.list(&MachineName::prefix(team)).await };
        let mut found = BTreeMap::new();
        for vm in vms.await.map_err(|why| failed("list the team's machines".into(), why))? {
            if let Some(name) = MachineName::in_team(team, &vm.name) {
                *found.entry(name).or_default() |= vm.is_running();
            }
        }
        Ok(found.into_iter().map(|(name, is_running)| ListedMachine { name, is_running }).collect())
    }
}

#[async_trait]
impl Provider for Machine {
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let address = self.turn_on(spec).await.and_then(|address| {
            address.parse().map_err(|_| format!("{address} cannot be dialled; check `address`"))
        });
        Ok(vec![address.map_err(|why| failed(format!("start {}", self.name), why))?])
    }

    async fn stop(&self) -> Result<(), FleetError> {
        self.turn_off().await.map_err(|why| failed(format!("stop {}", self.name), why))
    }

    async fn delete(&self) -> Result<(), FleetError> {
        self.erase().await.map_err(|why| failed(format!("delete {}", self.name), why))
    }

    /// An unreachable server is not reported, because the machine may be running well.
    async fn fault(&self) -> Option<String> {
        self.why_ended().await.ok()?
    }

    async fn prerequisite(&self, spec: &MachineSpec<'_>) -> Option<String> {
        self.registration(spec).await.ok()?
    }
}

fn failed(action: String, cause: Cause) -> FleetError {
    FleetError::Provider { provider: "dstack", action, cause }
}
