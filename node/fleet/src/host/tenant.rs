//! Bringing one CVM on a host to the state that its record asks for, and keeping it there.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use umbra_ledger::act::{Attestation, CvmRole, Power};
use umbra_ledger::{Cvm, CvmId, OpeningKey, Purpose, Team, Ticket};
use umbra_mesh::Multiaddr;
use umbra_mesh::hosts::Report;
use umbra_store::files;

use super::Server;
use crate::{FleetError, Local};

/// How soon a node that has ended is noticed. After each failure to start it, the wait doubles.
const LOOK: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How many ports above the host's own its nodes may take.
const PORTS: u16 = 1000;
const PORT: &str = "host-port";
const REVISION: &str = "host-revision";
const MAX_PEERS: usize = 16;

pub(super) struct Tenant {
    server: Arc<Server>,
    id: CvmId,
    home: PathBuf,
    local: Local,
}

impl Tenant {
    pub(super) fn new(server: Arc<Server>, id: CvmId) -> Self {
        let home = server.folder.join("cvms").join(id.to_string());
        Self { server, id, local: Local::at(home.clone()), home }
    }

    /// Ends once the CVM has been deleted.
    pub(super) async fn keep(self) {
        let (mut watch, mut wait) = (self.server.team.subscribe(), LOOK);
        loop {
            let Some(team) = watch.borrow_and_update().clone() else { return };
            let cvm = team.cvms.get(&self.id);
            let is_over = cvm.is_some_and(|cvm| {
                cvm.power == Power::Terminated || cvm.has_expired(umbra_store::now())
            });
            let is_removed = team.hosts.get(&self.server.id).is_none_or(|host| host.removed);
            let outcome = match cvm.filter(|cvm| cvm.should_run() && !is_removed) {
                _ if !self.home.exists() && is_over => Ok(()),
                _ if is_over => self.local.delete().await,
                Some(cvm) => self.run(&team, cvm).await,
                // Also one whose launch has become void, which keeps its disk: a dispute may yet be settled.
                None if self.local.running().is_some() || self.local.has_crashed() => {
                    self.local.stop().await
                }
                None => Ok(()),
            };
            let fault = outcome.err().map(|error| error.to_string());
            if is_over && fault.is_none() {
                self.server.reports.lock().remove(&self.id);
                return;
            }
            wait = fault.as_ref().map_or(LOOK, |_| (2 * wait).min(LONGEST_WAIT));
            let port = self.local.running().and_then(|_| noted(&self.home, PORT));
            let address = port.map(|port| self.server.address.with_port(port).to_string());
            let report =
                Report { cvm: self.id, revision: noted(&self.home, REVISION), address, fault };
            if self.server.reports.lock().insert(self.id, report.clone()).as_ref() != Some(&report)
            {
                let state = report
                    .address
                    .map_or("not running".into(), |address| format!("running at {address}"));
                tracing::info!(
                    "{}: {}",
                    cvm.map_or_else(|| self.id.short(), |it| it.name.to_string()),
                    report.fault.unwrap_or(state)
                );
            }
            let _ = timeout(wait, watch.changed()).await;
        }
    }

    async fn run(&self, team: &Team, cvm: &Cvm) -> Result<(), FleetError> {
        match noted(&self.home, REVISION) {
            Some(revision) if cvm.revision != revision => self.local.stop().await?,
            Some(_) if self.local.running().is_some() => return Ok(()),
            _ => {}
        }
        if team.attestation == Attestation::Tdx {
            return Err(FleetError::NoTdx);
        }
        let opening = OpeningKey::from_seed(&self.server.key.seed());
        let key = cvm
            .placement
            .as_ref()
            .and_then(|it| opening.open_boot_key(&team.id, it))
            .filter(|key| key.public() == cvm.ticket);
        let purpose = Purpose::Boot {
            cvm: cvm.id,
            role: cvm.role,
            image: cvm.image.clone(),
            attestation: team.attestation,
            pccs: None,
        };
        let ticket = Ticket {
            team: team.id,
            purpose,
            key: key.ok_or(FleetError::BootKey)?,
            peers: self.peers(team),
            side: Vec::new(),
        };
        let (address, port) = (&self.server.address, self.port()?);
        let listen = format!("{}/tcp/{port}", Multiaddr::from(address.interface));
        let options = ["--listen", &listen, "--announce", &address.with_port(port).to_string()];
        self.local.start(&ticket, &self.server.cache, &options).await?;
        Ok(files::write(&self.home.join(REVISION), cvm.revision.to_string().as_bytes())?)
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
            let port: Option<u16> = noted(&self.home.with_file_name(cvm.id.to_string()), PORT);
            let listed = cvm.node().into_iter().flat_map(|node| node.addresses.clone());
            port.map(|port| format!("{loopback}/tcp/{port}")).into_iter().chain(listed)
        });
        addresses.take(MAX_PEERS).collect()
    }

    /// The port that it has had, or the lowest that is free and no other tenant's.
    fn port(&self) -> Result<u16, FleetError> {
        let (_alone, address) = (self.server.choosing.lock(), &self.server.address);
        if let Some(port) = noted(&self.home, PORT) {
            return Ok(port);
        }
        files::create_folder(&self.home)?;
        let homes = self.home.with_file_name("").read_dir().into_iter().flatten().flatten();
        let taken: Vec<u16> = homes.filter_map(|home| noted(&home.path(), PORT)).collect();
        let is_free = |port: &u16| {
            !taken.contains(port) && std::net::TcpListener::bind((address.interface, *port)).is_ok()
        };
        let port = (address.port..=address.port.saturating_add(PORTS))
            .find(is_free)
            .ok_or(FleetError::NoPort)?;
        files::write(&self.home.join(PORT), port.to_string().as_bytes())?;
        Ok(port)
    }
}

fn noted<T: std::str::FromStr>(home: &Path, file: &str) -> Option<T> {
    std::fs::read_to_string(home.join(file)).ok()?.parse().ok()
}
