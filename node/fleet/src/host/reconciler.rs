//! The reconciler, which keeps one CVM on a host in the state that its record asks for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Power};
use umbra_ledger::{Cvm, CvmId, OpeningKey, PublicKey, Purpose, Team, Ticket, Time};
use umbra_mesh::Multiaddr;
use umbra_mesh::hosts::{Report, key_at};

use super::server::Server;
use crate::deletion::has_waited;
use crate::{FleetError, Local, MachineSpec, Provider, Qemu, is_due_for_deletion, ports};

/// Besides after each change of the ledger, the CVM is checked this often, for crashes and expiry.
const INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A failure within this time of the previous one doubles the backoff. A later one resets it.
const BACKOFF_RESET: Duration = Duration::from_secs(120);
const MAX_PEERS: usize = 16;
/// The folder of the CVMs' homes.
pub(super) const HOMES: &str = "cvms";
/// In a CVM's home, the time since which the ledger has lacked the CVM.
const DROPPED: &str = "dropped";

pub(super) struct Reconciler {
    server: Arc<Server>,
    id: CvmId,
    home: PathBuf,
    /// The CVM as the ledger last had it.
    last_seen: Option<Cvm>,
    /// Whether this reconciler has stopped the CVM, and has not started it since.
    is_stopped: bool,
    /// False from each start until the end of that run has been reported.
    has_reported_end: bool,
    /// The key that the CVM's node has proved on its port. Only known for an emulated gateway.
    node: Option<PublicKey>,
}

impl Reconciler {
    pub(super) fn new(server: Arc<Server>, id: CvmId, last_seen: Option<Cvm>) -> Self {
        let home = server.folder.join(HOMES).join(id.to_string());
        Self { server, id, home, last_seen, is_stopped: false, has_reported_end: true, node: None }
    }

    /// Runs until the CVM has been deleted, and returns its id.
    pub(super) async fn run(mut self) -> CvmId {
        let mut watch = self.server.team.subscribe();
        let mut backoff = INTERVAL;
        let mut last_failure = None::<Instant>;
        loop {
            let Some(team) = watch.borrow_and_update().clone() else { return self.id };
            let now = self.server.clock.now();
            let cvm = team.cvms.get(&self.id);
            self.last_seen = cvm.cloned().or(self.last_seen.take());
            let is_over = match cvm {
                Some(cvm) => {
                    let _ = std::fs::remove_file(self.home.join(DROPPED));
                    is_due_for_deletion(cvm, &self.home, now)
                        || (cvm.power == Power::Terminated && !self.home.exists())
                }
                None => self.is_gone(now),
            };
            let is_removed = team.hosts.get(&self.server.id).is_none_or(|host| host.removed);
            let provider = self.provider(&team, cvm);
            let is_wanted = |cvm: &&Cvm| cvm.should_run() && !cvm.has_expired(now);
            let outcome = match cvm.filter(|cvm| is_wanted(cvm) && !is_removed) {
                _ if is_over && self.home.exists() => provider.delete().await.map(|()| None),
                Some(cvm) if !is_over => self.start(&*provider, &team, cvm).await,
                // This includes a CVM whose launch has become void. Its disk is kept, because the
                // launch may count again once a dispute is resolved.
                None if self.home.exists() && !self.is_stopped => {
                    provider.stop().await.inspect(|()| self.is_stopped = true).map(|()| None)
                }
                _ => Ok(None),
            };
            if is_over && outcome.is_ok() {
                self.server.reports.send_modify(|reports| drop(reports.remove(&self.id)));
                return self.id;
            }
            if outcome.is_err() {
                let is_repeated = last_failure
                    .replace(Instant::now())
                    .is_some_and(|it| it.elapsed() < BACKOFF_RESET);
                backoff = if is_repeated { (2 * backoff).min(MAX_BACKOFF) } else { INTERVAL };
            }
            let wait = if outcome.is_err() { backoff } else { INTERVAL };
            let is_starting = !is_over && !is_removed && cvm.as_ref().is_some_and(is_wanted);
            self.report(cvm, is_starting, outcome);
            let _ = timeout(wait, watch.changed()).await;
        }
    }

    /// Whether to delete a CVM that the team no longer lists. One whose launch is only void stays. One
    /// that was dropped without this host seeing why keeps its disk for a week.
    fn is_gone(&self, now: Time) -> bool {
        let server = self.server.ledger.lock();
        let ledger = server.ledger();
        let has_ended = ledger.tombstones().contains_key(&self.id)
            || self.last_seen.as_ref().is_some_and(|cvm| cvm.is_deletable(now));
        let is_dropped = ledger.get(&self.id.record()).is_none();
        has_ended
            || (is_dropped && (!self.home.exists() || has_waited(&self.home.join(DROPPED), now)))
    }

    /// A built image runs as a QEMU guest, and an emulated team's label as a process. A CVM that
    /// has already run keeps its kind.
    fn provider(&self, team: &Team, cvm: Option<&Cvm>) -> Box<dyn Provider> {
        let Server { program, cache, address, qemu, .. } = &*self.server;
        let is_built = cvm.is_some_and(|cvm| CvmImage::is_id(&cvm.image));
        let local = Local::at(self.home.clone());
        match Qemu::is_in(&self.home)
            || team.attestation == Attestation::Tdx
            || (is_built && !local.has_run())
        {
            true => Box::new(qemu.reached_at(address.clone()).machine(self.home.clone(), cache)),
            false => Box::new(local.process(program, cache, Some(address.clone()))),
        }
    }

    /// Starts the CVM unless it is running, and returns its address.
    async fn start(
        &mut self,
        provider: &dyn Provider,
        team: &Team,
        cvm: &Cvm,
    ) -> Result<Option<Multiaddr>, FleetError> {
        self.is_stopped = false;
        // Report a crash before restarting the CVM, so that a waiting device learns the cause.
        if let Some(why) = provider.fault().await.filter(|_| !self.has_reported_end) {
            self.has_reported_end = true;
            return Err(FleetError::Start(why));
        }
        // A node ends by itself when it learns of its termination, which may be before this host does.
        let local = Local::at(self.home.clone());
        if !self.has_reported_end && local.has_run() && local.running().is_none() {
            self.has_reported_end = true;
            return Ok(None);
        }
        let opening = OpeningKey::from_seed(&self.server.key.seed());
        let key = (cvm.placement.as_ref())
            .and_then(|it| opening.open_boot_key(&team.id, it))
            .filter(|key| key.public() == cvm.ticket);
        let purpose = Purpose::boot(team, cvm.id, cvm.role, cvm.image.clone());
        let key = key.ok_or(FleetError::BootKey)?;
        let peers = self.peers(team);
        let ticket = Ticket { team: team.id, purpose, key, peers, side: Vec::new() };
        let addresses = provider.start(&MachineSpec::of(team, cvm, &ticket)?).await?;
        self.has_reported_end = false;
        let needs_confirming =
            cvm.role == CvmRole::Gateway && team.attestation == Attestation::Emulated;
        if let Some(port) =
            ports::assigned(&self.home).filter(|_| needs_confirming && self.node.is_none())
        {
            self.node = key_at(self.server.address.loopback(port), &self.server.key).await;
        }
        Ok(addresses.into_iter().next())
    }

    fn report(
        &self,
        cvm: Option<&Cvm>,
        is_wanted: bool,
        outcome: Result<Option<Multiaddr>, FleetError>,
    ) {
        let address = outcome.as_ref().ok().and_then(|it| Some(it.as_ref()?.to_string()));
        let report = Report {
            cvm: self.id,
            revision: cvm.filter(|_| address.is_some()).map(|cvm| cvm.revision),
            address,
            is_wanted,
            node: self.node,
            fault: outcome.err().map(|error| error.to_string()),
        };
        let replace = |all: &mut BTreeMap<_, _>| {
            all.insert(self.id, report.clone()).as_ref() != Some(&report)
        };
        if self.server.reports.send_if_modified(replace) {
            let running = report.address.map(|address| format!("running at {address}"));
            let state = running.unwrap_or("not running".into());
            let name = cvm.map_or_else(|| self.id.short(), |it| it.name.to_string());
            tracing::info!("{name}: {}", report.fault.unwrap_or(state));
        }
    }

    /// The addresses at which the node looks for the team, gateways first. A CVM on this host is
    /// also listed by its loopback address, because some networks do not support hairpin NAT.
    fn peers(&self, team: &Team) -> Vec<String> {
        let mut others: Vec<&Cvm> =
            team.live_cvms().filter(|it| it.should_run() && it.id != self.id).collect();
        others.sort_by_key(|cvm| cvm.role != CvmRole::Gateway);
        let loopback =
            if self.server.address.interface.is_ipv4() { "/ip4/127.0.0.1" } else { "/ip6/::1" };
        let addresses = others.into_iter().flat_map(|cvm| {
            let port = ports::assigned(&self.home.with_file_name(cvm.id.to_string()));
            let listed = cvm.node().into_iter().flat_map(|node| node.addresses.clone());
            port.map(|port| format!("{loopback}/tcp/{port}")).into_iter().chain(listed)
        });
        addresses.take(MAX_PEERS).collect()
    }
}
