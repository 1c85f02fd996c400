//! A host as a provider. It acts on the records alone, so all that a device does is tell it and wait.

use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};
use umbra_device::Device;
use umbra_fleet::{FleetError, Order, Provider};
use umbra_ledger::{CvmId, Host};
use umbra_mesh::hosts::Report;
use umbra_mesh::{MeshError, Multiaddr};

use crate::output;

const POLL: Duration = Duration::from_millis(50);
const OBEYING: Duration = Duration::from_secs(120);

pub(super) struct Hosted {
    pub(super) device: Device,
    pub(super) host: Host,
    pub(super) cvm: CvmId,
}

#[async_trait]
impl Provider for Hosted {
    async fn start(&self, order: &Order<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let is_started = |report: Option<&Report>| {
            report.filter(|it| it.revision == Some(order.revision))?.address.as_ref()?.parse().ok()
        };
        self.until(is_started).await.map(|address| vec![address])
    }

    async fn stop(&self) -> Result<(), FleetError> {
        let is_off = |report: Option<&Report>| {
            report.is_none_or(|it| it.address.is_none() && it.fault.is_none()).then_some(())
        };
        match self.until(is_off).await {
            Err(FleetError::Mesh(error)) => {
                output::warn(format_args!("{error}; a node tells it when it is back"));
                Ok(())
            }
            stopped => stopped,
        }
    }

    async fn delete(&self) -> Result<(), FleetError> {
        self.stop().await
    }

    async fn fault(&self) -> Option<String> {
        self.report().await.ok()??.fault
    }
}

impl Hosted {
    pub(super) async fn report(&self) -> Result<Option<Report>, MeshError> {
        Ok(self.device.tell(&self.host).await?.into_iter().find(|report| report.cvm == self.cvm))
    }

    async fn until<T>(
        &self,
        is_done: impl Fn(Option<&Report>) -> Option<T>,
    ) -> Result<T, FleetError> {
        let started = Instant::now();
        while started.elapsed() < OBEYING {
            let report = self.report().await?;
            match (is_done(report.as_ref()), report.and_then(|it| it.fault)) {
                (Some(done), _) => return Ok(done),
                // It may be an earlier try's, and the host be trying again.
                (_, Some(fault)) if started.elapsed() > 40 * POLL => {
                    return Err(FleetError::Host(self.host.name.clone(), fault));
                }
                _ => sleep(POLL).await,
            }
        }
        Err(MeshError::Unreachable(format!("host {} has not done it after 120 s", self.host.name))
            .into())
    }
}
