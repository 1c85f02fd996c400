//! The `manual` provider: a person starts the machine, with a ticket that Umbra prints.

use async_trait::async_trait;
use umbra_mesh::Multiaddr;

use crate::{FleetError, MachineSpec, Provider};

/// A machine at these addresses, which Umbra can neither start nor stop.
#[derive(Debug)]
pub struct Manual(pub Vec<Multiaddr>);

#[async_trait]
impl Provider for Manual {
    async fn start(&self, _: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        Ok(self.0.clone())
    }

    async fn stop(&self) -> Result<(), FleetError> {
        Ok(())
    }

    async fn delete(&self) -> Result<(), FleetError> {
        Ok(())
    }

    async fn fault(&self) -> Option<String> {
        None
    }
}
