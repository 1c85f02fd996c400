//! Getting a replica back after damage has emptied it.

use std::time::Duration;

use umbra_ledger::{RawRecord, TeamId};
use umbra_mesh::Multiaddr;
use umbra_store::{NodeFolder, Replica, files};

use super::{Device, Home};
use crate::{Error, Result};

/// A file with some nodes' addresses, one a line. The ledger has them too, but is lost with the replica.
const PEERS: &str = "peers";
/// A whole ledger may have to be checked.
const TIMEOUT: Duration = Duration::from_secs(30);

impl Home {
    /// Refills a replica from `records` and from the replicas of this home's own nodes. If it is still
    /// empty, asks `peers` and the nodes that it last knew. `None` means that no node may be asked.
    pub(crate) async fn refill(
        &self,
        team: TeamId,
        records: Vec<RawRecord>,
        peers: Option<&[Multiaddr]>,
    ) -> Result<()> {
        let device = self.device(team)?;
        for home in self.local_cvms().iter().filter(|home| home.starts_with(&device.folder)) {
            // A node's replica that does not open is treated as missing.
            let copy =
                Replica::open_checked(NodeFolder::in_home(home).path(), team, self.clock.clone());
            let held = copy.and_then(|copy| copy.beyond(&[])).unwrap_or_default();
            device.replica.ingest(held.iter().map(|record| record.raw().clone()).collect())?;
        }
        device.replica.import(records)?;
        if let Some(peers) = peers.filter(|_| device.replica.team().is_none()) {
            let known = device.known_peers();
            let known =
                known.lines().filter_map(|line| line.parse().ok()).map(umbra_mesh::without_peer_id);
            match device.connect_at(peers.iter().cloned().chain(known).collect(), TIMEOUT).await {
                Err(error) if error.is_refusal() || !peers.is_empty() => return Err(error.into()),
                _ => {}
            }
        }
        device.replica.team().map(drop).ok_or(Error::Emptied(team))
    }
}

impl Device {
    /// Whether the device once had a ledger, and has lost it.
    pub(crate) fn was_set_aside(&self) -> bool {
        self.replica.was_set_aside()
            || (self.replica.team().is_none() && self.folder.join(PEERS).exists())
    }

    /// A failure is ignored, because the user can always name a peer.
    pub(super) fn record_peers(&self) {
        let peers = self.replica.team().map(|team| self.some_addresses(&team, |_| true).join("\n"));
        if let Some(peers) = peers.filter(|peers| *peers != self.known_peers()) {
            let _ = files::write(&self.folder.join(PEERS), peers.as_bytes());
        }
    }

    fn known_peers(&self) -> String {
        std::fs::read_to_string(self.folder.join(PEERS)).unwrap_or_default()
    }
}
