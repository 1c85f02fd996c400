//! Getting a replica back after damage has emptied it.

use std::time::Duration;

use umbra_ledger::{RawRecord, TeamId};
use umbra_mesh::Multiaddr;
use umbra_store::{NodeFolder, Replica, files};

use crate::{Device, DeviceError, Home};

/// Some nodes' addresses, a line each, since the ledger's would be lost with it.
const PEERS: &str = "peers";
/// A whole ledger may have to be checked.
const PATIENCE: Duration = Duration::from_secs(30);

impl Home {
    /// Refills a replica from `records` and from the copies of this home's own nodes. Without those
    /// it asks `peers` and the nodes that it last knew, unless `peers` is `None`.
    pub async fn refill(
        &self,
        team: TeamId,
        records: Vec<RawRecord>,
        peers: Option<&[Multiaddr]>,
    ) -> Result<(), DeviceError> {
        let device = self.device(team)?;
        for home in self.local_cvms().iter().filter(|home| home.starts_with(device.folder())) {
            // One that does not open is no worse than one that is not there.
            let copy = Replica::open_checked(
                NodeFolder::in_home(home).path(),
                team,
                umbra_store::Clock::system(),
            );
            let held = copy.and_then(|copy| copy.beyond(&[])).unwrap_or_default();
            device.replica.absorb(held.iter().map(|record| record.raw().clone()).collect())?;
        }
        device.replica.import(records)?;
        if let Some(peers) = peers.filter(|_| device.replica.team().is_none()) {
            let known = device.known_peers();
            let known =
                known.lines().filter_map(|line| line.parse().ok()).map(umbra_mesh::without_peer_id);
            match device.connect_at(peers.iter().cloned().chain(known).collect(), PATIENCE).await {
                Err(error) if error.is_refusal() || !peers.is_empty() => return Err(error.into()),
                _ => {}
            }
        }
        device.replica.team().map(drop).ok_or(DeviceError::Emptied(team))
    }
}

impl Device {
    /// Whether it had a ledger, and has lost it.
    pub(crate) fn is_emptied(&self) -> bool {
        self.replica.is_emptied()
            || (self.replica.team().is_none() && self.folder.join(PEERS).exists())
    }

    /// A failure is not worth an error: `sync --peer` does without them.
    pub(crate) fn note_peers(&self) {
        let peers = self.replica.team().map(|team| self.some_addresses(&team, |_| true).join("\n"));
        if let Some(peers) = peers.filter(|peers| *peers != self.known_peers()) {
            let _ = files::write(&self.folder.join(PEERS), peers.as_bytes());
        }
    }

    fn known_peers(&self) -> String {
        std::fs::read_to_string(self.folder.join(PEERS)).unwrap_or_default()
    }
}
