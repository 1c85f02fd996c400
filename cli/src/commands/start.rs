//! Bringing a CVM into service, through whatever provider it has.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use tokio::time::{Instant, sleep};
use umbra_device::DeviceError;
use umbra_fleet::{FleetError, Local, Manual, Order, Provider};
use umbra_images::CvmImage;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, CvmId, SigningKey};
use umbra_mesh::{Link, MeshError, Multiaddr};

use super::fleet::Fleet;
use super::reseal::Holding;
use crate::context::{PROMPTLY, Session};
use crate::{exit, output};

const POLL: Duration = Duration::from_millis(15);
const READY: Duration = Duration::from_secs(60);
/// A machine has to boot, and on a host the first sandbox of an image has to wait for that to be built.
const BOOTED: Duration = Duration::from_secs(30 * 60);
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

    /// Starts a CVM, unlocks it, and waits until it is attested and usable. Says `false`, and does
    /// nothing, if the ledger does not want it running or this device can do neither.
    pub(super) async fn start(&mut self, id: &CvmId) -> Result<bool> {
        self.start_at(id, Vec::new()).await
    }

    /// The same, for one that someone else has started at `addresses`.
    pub(super) async fn start_at(&mut self, id: &CvmId, addresses: Vec<Multiaddr>) -> Result<bool> {
        let team = self.team();
        let Some(cvm) = team.cvms.get(id).filter(|cvm| cvm.should_run()) else { return Ok(false) };
        self.check_startable(cvm)?;
        if let Some(link) = &self.link {
            // The nodes that it will dial must know of it. If this fails, it tells them itself.
            let _ = self.device.sync(link).await;
        }
        let provider = match self.provider(cvm).await? {
            _ if !addresses.is_empty() => Box::new(Manual(addresses)),
            Some(provider) => provider,
            None if !self.context.offline && self.device.is_locked(cvm).await => {
                Box::new(Manual(self.device.addresses(cvm)))
            }
            None => return Ok(false),
        };
        let link = self.bring_into_service(&*provider, cvm).await.with_context(|| {
            match (self.device.local_home(cvm), team.host_of(cvm)) {
                (Some(home), _) => format!("cannot start {} (its log is {})", cvm.name, Local::at(home).log().display()),
                (_, Some(host)) => format!("cannot start {} on {}", cvm.name, host.name),
                _ => format!(
                    "cannot start {0}, whose machine may be billing (`umbra cvm start {0}` tries again, and `umbra cvm terminate {0}` deletes it)",
                    self.cvm_name(cvm)
                ),
            }
        })?;
        match &self.link {
            Some(other) => drop(self.device.sync(other).await),
            None => self.link = Some(link),
        }
        Ok(true)
    }

    async fn bring_into_service(&self, provider: &dyn Provider, cvm: &Cvm) -> Result<Link> {
        let key = match self.device.boot_key(cvm)? {
            Some(key) => key,
            None if Fleet::of(cvm).is_some() => return Err(DeviceError::NotAKeeper.into()),
            // A host or a person has the true ticket already, and is given no other.
            None => SigningKey::generate(),
        };
        let team = self.team();
        let ticket = self.device.boot_ticket(cvm.id, cvm.role, cvm.image.clone(), key);
        if Fleet::of(cvm).is_some() {
            output::note(format_args!("Starting the machine of {} at {}.", cvm.name, cvm.provider));
        }
        let addresses = match provider.start(&Order::of(&team, cvm, &ticket)?).await {
            Err(error @ FleetError::Mesh(MeshError::Unreachable(_))) if self.link.is_some() => {
                return Err(error).context("it is signed for, and it starts when the host is back");
            }
            started => started?,
        };
        if self.device.local_home(cvm).is_some() {
            let link = self.device.connect(cvm, READY).await?.link;
            return self.await_usable(cvm, &link, &addresses, READY).await.map(|()| link);
        }
        let link = self.await_boot(provider, cvm, &addresses).await?;
        self.await_usable(cvm, &link, &addresses, BOOTED).await.map(|()| link)
    }

    async fn await_boot(
        &self,
        provider: &dyn Provider,
        cvm: &Cvm,
        addresses: &[Multiaddr],
    ) -> Result<Link> {
        let started = Instant::now();
        let patience = if cvm.provider.as_str() == "manual" { READY } else { BOOTED / 3 };
        loop {
            self.device.unlock(cvm, addresses).await?;
            match self.device.connect_at(addresses.to_vec(), 5 * PROMPTLY).await {
                Ok(it) if it.link.leads_to(cvm) => return Ok(it.link),
                Ok(_) => bail!("another node answers at its address"),
                Err(error) if error.is_refusal() || started.elapsed() > patience => {
                    return Err(error.into());
                }
                Err(_) => sleep((started.elapsed() / 10).clamp(POLL, GRACE)).await,
            }
            if let Some(fault) = provider.fault().await {
                bail!("{fault}");
            }
        }
    }

    async fn await_usable(
        &self,
        cvm: &Cvm,
        link: &Link,
        addresses: &[Multiaddr],
        patience: Duration,
    ) -> Result<()> {
        let started = Instant::now();
        let mut is_slow = false;
        while started.elapsed() < patience {
            self.device.sync(link).await?;
            let health = link.health().await?;
            let team = self.team();
            // Behind a cloud's own proxy, a node does not know the address at which it is reached.
            let listed = team.cvms.get(&cvm.id).and_then(Cvm::node).is_some_and(|it| {
                it.addresses.iter().cloned().eq(addresses.iter().map(Multiaddr::to_string))
                    || (started.elapsed() > GRACE && !it.addresses.is_empty())
            });
            let has_way_out = cvm.role == CvmRole::Gateway || health.gateways > 0;
            let is_usable = has_way_out
                && !team.secrets.iter().any(|it| Holding::of(&team, it).is_coming_to(&cvm.id));
            let hopeless = started.elapsed() > GRACE || !team.gateways().any(Cvm::should_run);
            let may_be_building = cvm.placement.is_some() && !CvmImage::is_id(&cvm.image);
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
                None if may_be_building
                    && started.elapsed() > 3 * GRACE
                    && !std::mem::replace(&mut is_slow, true) =>
                {
                    output::note(
                        "The host may be building the sandbox image. That is done once, and takes a few minutes.",
                    );
                }
                None => sleep((started.elapsed() / 10).clamp(POLL, GRACE)).await,
            }
        }
        Err(exit::with(exit::TIMED_OUT, format!("it is not ready after {} s", patience.as_secs())))
    }
}
