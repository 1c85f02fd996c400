//! A host as a provider. A host acts on signed records alone, so a device only sends it those and waits.

use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, timeout};
use umbra_fleet::{FleetError, MachineSpec, Provider};
use umbra_ledger::{CvmId, Host};
use umbra_mesh::hosts::{Report, watch_reports};
use umbra_mesh::{MeshError, Multiaddr};

use crate::{Client, Event};

/// How long a host has to start or stop a CVM.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A fault that is reported sooner than this may be left over from an earlier attempt.
const STALE_FAULT: Duration = Duration::from_secs(2);

pub(super) struct Hosted {
    pub(super) client: Client,
    pub(super) host: Box<Host>,
    pub(super) cvm: CvmId,
}

#[async_trait]
impl Provider for Hosted {
    async fn start(&self, order: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let address = |report: Option<&Report>| {
            report.filter(|it| it.revision == Some(order.revision))?.address.as_ref()?.parse().ok()
        };
        self.wait_for(true, address).await.map(|address| vec![address])
    }

    async fn stop(&self) -> Result<(), FleetError> {
        let is_off = |report: Option<&Report>| {
            report
                .is_none_or(|it| it.address.is_none() && it.fault.is_none() && !it.is_wanted)
                .then_some(())
        };
        match self.wait_for(false, is_off).await {
            Err(FleetError::Mesh(error)) => self.client.report(Event::HostUnreachable(error)),
            stopped => stopped?,
        }
        Ok(())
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
        let reports = self.client.device.update_host(&self.host).await?;
        Ok(reports.into_iter().find(|report| report.cvm == self.cvm))
    }

    async fn wait_for<T>(
        &self,
        is_starting: bool,
        outcome: impl Fn(Option<&Report>) -> Option<T>,
    ) -> Result<T, FleetError> {
        let started = Instant::now();
        while started.elapsed() < TIMEOUT {
            let device = &self.client.device;
            let (reports, changed) =
                watch_reports(&self.host, &device.key, &device.replica).await?;
            let report = reports.into_iter().find(|report| report.cvm == self.cvm);
            // A failure to start the CVM says nothing about stopping it.
            let relevant = report.as_ref().filter(|it| is_starting || !it.is_wanted);
            match (outcome(report.as_ref()), relevant.and_then(|it| it.fault.clone())) {
                (Some(outcome), _) => return Ok(outcome),
                (_, Some(fault)) if started.elapsed() > STALE_FAULT => {
                    return Err(FleetError::Host(self.host.name.clone(), fault));
                }
                _ => drop(timeout(STALE_FAULT, changed).await),
            }
        }
        Err(MeshError::Unreachable(format!("host {} has not done it after 120 s", self.host.name))
            .into())
    }
}
