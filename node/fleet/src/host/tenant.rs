//! Bringing one CVM on a host to the state that its record asks for, and keeping it there.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Power};
use umbra_ledger::{Cvm, CvmId, OpeningKey, PublicKey, Purpose, Team, Ticket};
use umbra_mesh::Multiaddr;
use umbra_mesh::hosts::{Report, key_at};

use super::Server;
use crate::{FleetError, Local, Order, Provider, Qemu, is_due_for_deletion, ports};

/// How soon a node that has ended is noticed. After each failure, the wait doubles.
const LOOK: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// One that has run for this long has not failed to start.
const STEADY: Duration = Duration::from_secs(120);
const MAX_PEERS: usize = 16;

pub(super) struct Tenant {
    server: Arc<Server>,
    id: CvmId,
    home: PathBuf,
    /// Whether it has been stopped since it was last started or this host was.
    is_stopped: bool,
    has_reported_end: bool,
    /// The key of its node, once that has been seen to listen here.
    node: Option<PublicKey>,
}

impl Tenant {
    pub(super) fn new(server: Arc<Server>, id: CvmId) -> Self {
        let home = server.folder.join("cvms").join(id.to_string());
        Self { server, id, home, is_stopped: false, has_reported_end: true, node: None }
    }

    /// Ends once the CVM has been deleted.
    pub(super) async fn keep(mut self) {
        let mut watch = self.server.team.subscribe();
        let mut backoff = LOOK;
        let mut failed = None::<Instant>;
        loop {
            let Some(team) = watch.borrow_and_update().clone() else { return };
            let cvm = team.cvms.get(&self.id);
            let is_over = cvm.is_some_and(|cvm| {
                is_due_for_deletion(cvm, &self.home, umbra_store::now())
                    || (cvm.power == Power::Terminated && !self.home.exists())
            });
            let is_removed = team.hosts.get(&self.server.id).is_none_or(|host| host.removed);
            let provider = self.provider(&team, cvm);
            let is_wanted = |cvm: &&Cvm| cvm.should_run() && !cvm.has_expired(umbra_store::now());
            let outcome = match cvm.filter(|cvm| is_wanted(cvm) && !is_removed) {
                _ if is_over && self.home.exists() => provider.delete().await.map(|()| None),
                Some(cvm) if !is_over => self.run(&*provider, &team, cvm).await,
                // Also one whose launch has become void, which keeps its disk: a dispute may yet be settled.
                None if self.home.exists() && !self.is_stopped => {
                    provider.stop().await.inspect(|()| self.is_stopped = true).map(|()| None)
                }
                _ => Ok(None),
            };
            if is_over && outcome.is_ok() {
                self.server.reports.lock().remove(&self.id);
                return;
            }
            let mut wait = LOOK;
            if outcome.is_err() {
                let is_again =
                    failed.replace(Instant::now()).is_some_and(|it| it.elapsed() < STEADY);
                backoff = if is_again { (2 * backoff).min(LONGEST_WAIT) } else { LOOK };
                wait = backoff;
            }
            self.report(cvm, outcome);
            let _ = timeout(wait, watch.changed()).await;
        }
    }

    /// A guest for a built image, and a process for a label of the emulator's.
    fn provider(&self, team: &Team, cvm: Option<&Cvm>) -> Box<dyn Provider> {
        let Server { cache, address, qemu, .. } = &*self.server;
        let is_built = cvm.is_some_and(|cvm| CvmImage::is_id(&cvm.image));
        let local = Local::at(self.home.clone());
        match Qemu::is_in(&self.home)
            || team.attestation == Attestation::Tdx
            || (is_built && !local.has_run())
        {
            true => Box::new(qemu.reached_at(address.clone()).machine(self.home.clone(), cache)),
            false => Box::new(local.process(cache, Some(address.clone()))),
        }
    }

    async fn run(
        &mut self,
        provider: &dyn Provider,
        team: &Team,
        cvm: &Cvm,
    ) -> Result<Option<Multiaddr>, FleetError> {
        self.is_stopped = false;
        // Whoever waits for it gets to hear why it has ended, before it is started again.
        if let Some(why) = provider.fault().await.filter(|_| !self.has_reported_end) {
            self.has_reported_end = true;
            return Err(FleetError::Start(why));
        }
        let opening = OpeningKey::from_seed(&self.server.key.seed());
        let key = (cvm.placement.as_ref())
            .and_then(|it| opening.open_boot_key(&team.id, it))
            .filter(|key| key.public() == cvm.ticket);
        let purpose = Purpose::Boot {
            cvm: cvm.id,
            role: cvm.role,
            image: cvm.image.clone(),
            attestation: team.attestation,
            pccs: team.pccs.clone(),
        };
        let key = key.ok_or(FleetError::BootKey)?;
        let peers = self.peers(team);
        let ticket = Ticket { team: team.id, purpose, key, peers, side: Vec::new() };
        let addresses = provider.start(&Order::of(team, cvm, &ticket)?).await?;
        self.has_reported_end = false;
        let needs_confirming =
            cvm.role == CvmRole::Gateway && team.attestation == Attestation::Emulated;
        if let Some(port) =
            ports::noted(&self.home).filter(|_| needs_confirming && self.node.is_none())
        {
            self.node = key_at(self.server.address.loopback(port), &self.server.key).await;
        }
        Ok(addresses.into_iter().next())
    }

    fn report(&self, cvm: Option<&Cvm>, outcome: Result<Option<Multiaddr>, FleetError>) {
        let address = outcome.as_ref().ok().and_then(|it| Some(it.as_ref()?.to_string()));
        let report = Report {
            cvm: self.id,
            revision: cvm.filter(|_| address.is_some()).map(|cvm| cvm.revision),
            address,
            node: self.node,
            fault: outcome.err().map(|error| error.to_string()),
        };
        if self.server.reports.lock().insert(self.id, report.clone()).as_ref() != Some(&report) {
            let state = report
                .address
                .map_or("not running".into(), |address| format!("running at {address}"));
            let name = cvm.map_or_else(|| self.id.short(), |it| it.name.to_string());
            tracing::info!("{name}: {}", report.fault.unwrap_or(state));
        }
    }

    /// Where its node looks for the team. A neighbour is also given by loopback, since not every
    /// network lets a machine dial its own public address.
    fn peers(&self, team: &Team) -> Vec<String> {
        let mut others: Vec<&Cvm> =
            team.live_cvms().filter(|it| it.should_run() && it.id != self.id).collect();
        others.sort_by_key(|cvm| cvm.role != CvmRole::Gateway);
        let loopback =
            if self.server.address.interface.is_ipv4() { "/ip4/127.0.0.1" } else { "/ip6/::1" };
        let addresses = others.into_iter().flat_map(|cvm| {
            let port = ports::noted(&self.home.with_file_name(cvm.id.to_string()));
            let listed = cvm.node().into_iter().flat_map(|node| node.addresses.clone());
            port.map(|port| format!("{loopback}/tcp/{port}")).into_iter().chain(listed)
        });
        addresses.take(MAX_PEERS).collect()
    }
}
