//! The `manual` provider: a person starts the machine, with a ticket that was printed for them.

use async_trait::async_trait;
use umbra_mesh::Multiaddr;

use crate::{FleetError, Order, Provider};

/// A machine that is at these addresses, and that nothing here can start or stop.
#[derive(Debug)]
pub struct Manual(pub Vec<Multiaddr>);

#[async_trait]
impl Provider for Manual {
    async fn start(&self, _: &Order<'_>) -> Result<Vec<Multiaddr>, FleetError> {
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
