//! Bringing a CVM into service, on this machine or on its host.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use tokio::time::{Instant, sleep};
use umbra_fleet::Local;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, CvmId, Host};
use umbra_mesh::wire::{Health, Request};
use umbra_mesh::{Link, MeshError};

use super::reseal::Holding;
use crate::context::Session;
use crate::{exit, output};

const POLL: Duration = Duration::from_millis(15);
const READY: Duration = Duration::from_secs(60);
/// On a host, the first sandbox of an image has to wait for that to be built.
const BUILT: Duration = Duration::from_secs(30 * 60);
/// How long a new dev node is given to find a gateway, or a new gateway to get the secrets, before
/// it is called ready without.
const GRACE: Duration = Duration::from_secs(3);

impl Session<'_> {
    /// Checks that this machine can run `cvm`, if it is a local one that is yet to be started.
    pub(super) fn check_startable(&self, cvm: &Cvm) -> Result<()> {
        let is_down =
            self.device.local_home(cvm).is_some_and(|home| Local::at(home).running().is_none());
        if is_down && cvm.role == CvmRole::Dev {
            super::image::prepare_sandbox(self.context, &self.team().sandbox)
        } else {
            Ok(())
        }
    }

    /// Starts a CVM and waits until it is attested and usable. Says `false`, and does nothing, if it is
    /// neither this home's nor a host's, or the ledger does not want it running.
    pub(super) async fn start(&mut self, id: &CvmId) -> Result<bool> {
        let team = self.team();
        let Some(cvm) = team.cvms.get(id).filter(|cvm| cvm.should_run()) else { return Ok(false) };
        self.check_startable(cvm)?;
        if let Some(link) = &self.link {
            // The nodes that it will dial must know of it. If this fails, it tells them itself.
            let _ = self.device.sync(link).await;
        }
        let link = match (self.device.local_home(cvm), team.host_of(cvm)) {
            (Some(home), _) => {
                let local = Local::at(home.clone());
                let start = async {
                    let running = local
                        .start(&self.device.local_ticket(cvm, &home)?, &self.context.cache, &[])
                        .await?;
                    let link = self.device.connect(cvm, READY).await?.link;
                    self.await_usable(cvm, &link, &running.addresses, READY).await.map(|()| link)
                };
                start.await.with_context(|| {
                    format!("cannot start {} (its log is {})", cvm.name, local.log().display())
                })?
            }
            (None, Some(host)) if !self.context.offline => self
                .start_hosted(cvm, host)
                .await
                .with_context(|| format!("cannot start {} on {}", cvm.name, host.name))?,
            _ => return Ok(false),
        };
        match &self.link {
            Some(other) => drop(self.device.sync(other).await),
            None => self.link = Some(link),
        }
        Ok(true)
    }

    async fn start_hosted(&self, cvm: &Cvm, host: &Host) -> Result<Link> {
        let address =
            self.started_by(host, cvm).await.map_err(|error| match error.downcast_ref() {
                Some(MeshError::Unreachable(_)) if self.link.is_some() => {
                    error.context("it is signed for, and it starts when the host is back")
                }
                _ => error,
            })?;
        let link = self.device.connect_at(vec![address.clone()], READY).await?.link;
        if link.peer().node() != Some((cvm.id, cvm.role)) {
            bail!("the host has given the address of another node");
        }
        self.await_usable(cvm, &link, &[address.to_string()], BUILT).await.map(|()| link)
    }

    async fn await_usable(
        &self,
        cvm: &Cvm,
        link: &Link,
        addresses: &[String],
        patience: Duration,
    ) -> Result<()> {
        let (started, mut is_slow) = (Instant::now(), false);
        while started.elapsed() < patience {
            self.device.sync(link).await?;
            let ((health, _), team) = (link.ask::<Health>(&Request::Health).await?, self.team());
            let listed = team
                .cvms
                .get(&cvm.id)
                .and_then(Cvm::node)
                .is_some_and(|it| it.addresses == addresses);
            let has_way_out = cvm.role == CvmRole::Gateway || health.gateways > 0;
            let is_usable = has_way_out
                && !team.secrets.iter().any(|it| Holding::of(&team, it).is_coming_to(&cvm.id));
            let hopeless = started.elapsed() > GRACE || !team.gateways().any(Cvm::should_run);
            match health.fault {
                Some(fault) => bail!("{fault}"),
                None if health.ready && listed && (is_usable || hopeless) => {
                    if !has_way_out {
                        output::warn(format_args!(
                            "{} has no gateway, so its sandbox is closed",
                            cvm.name
                        ));
                    }
                    return Ok(());
                }
                None if patience == BUILT
                    && started.elapsed() > 3 * GRACE
                    && !std::mem::replace(&mut is_slow, true) =>
                {
                    output::note(
                        "The host may be building the sandbox image. That is done once, and takes a few minutes.",
                    );
                }
                None => sleep(if is_slow { GRACE } else { POLL }).await,
            }
        }
        Err(exit::with(exit::TIMED_OUT, format!("it is not ready after {} s", patience.as_secs())))
    }
}
