//! Reaching nodes, and syncing with them.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{sleep, timeout};
use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, Team};
use umbra_mesh::wire::Request;
use umbra_mesh::{Client, Credential, Link, MeshError, Multiaddr, Synced};
use umbra_store::NodeFolder;

use crate::Device;

/// How long an address gets before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(200);
/// What a node on hardware may need for its quote, on top of every other wait.
const QUOTE: Duration = Duration::from_millis(1500);

/// How long a lasting link goes without a second node to hear news from, before trying again.
const INFORMANT: Duration = Duration::from_secs(10);

/// A node that has been verified and synced with.
#[derive(Debug, Clone)]
pub struct Connection {
    /// The link to it.
    pub link: Link,
    /// What the sync moved.
    pub synced: Synced,
}

impl Device {
    /// Where `cvm` can be dialled now. A local one that is not running has no address.
    pub fn addresses(&self, cvm: &Cvm) -> Vec<Multiaddr> {
        match self.local_home(cvm).map(|home| NodeFolder::in_home(&home).running()) {
            Some(running) => {
                with_peer_id(cvm, running.iter().flat_map(|running| &running.addresses))
            }
            None => self.listed_addresses(cvm),
        }
    }

    /// Where the ledger says that `cvm` listens.
    pub(crate) fn listed_addresses(&self, cvm: &Cvm) -> Vec<Multiaddr> {
        with_peer_id(cvm, cvm.node().iter().flat_map(|node| &node.addresses))
    }

    /// Connects to whichever node answers first, and syncs with it.
    pub async fn connect_any(&self, patience: Duration) -> Result<Connection, MeshError> {
        let team = self.replica.team();
        let mut cvms: Vec<&Cvm> =
            team.iter().flat_map(|team| team.live_cvms()).filter(|cvm| cvm.should_run()).collect();
        cvms.sort_by_key(|cvm| (self.local_home(cvm).is_none(), std::cmp::Reverse(cvm.role)));
        let listed = cvms.into_iter().flat_map(|cvm| self.addresses(cvm)).chain(self.seeds.clone());
        // Any node will do, also one that has taken the address of another since the last sync.
        self.connect_at(listed.map(umbra_mesh::without_peer_id).collect(), patience).await
    }

    /// Connects to the node of `cvm` and no other, and syncs with it.
    pub async fn connect(&self, cvm: &Cvm, patience: Duration) -> Result<Connection, MeshError> {
        let connection = self.connect_at(self.addresses(cvm), patience).await?;
        match connection.link.peer().node() {
            Some((id, _)) if id == cvm.id => Ok(connection),
            _ => Err(MeshError::Unreachable("another node has its address".into())),
        }
    }

    /// Connects to whichever of `addresses` answers first, and syncs with it.
    pub async fn connect_at(
        &self,
        addresses: Vec<Multiaddr>,
        patience: Duration,
    ) -> Result<Connection, MeshError> {
        let (link, _) = self.dial(Credential::Device, addresses, patience).await?;
        let synced = self.sync(&link).await?;
        match self.replica.team().and_then(|team| link.peer().withdrawn(&team)) {
            Some(refusal) => Err(refusal.into()),
            None => Ok(Connection { link, synced }),
        }
    }

    /// Exchanges records with a node, which then enforces all that this device has signed.
    pub async fn sync(&self, link: &Link) -> Result<Synced, MeshError> {
        let queued = self.replica.queued();
        let synced = link.sync(&self.replica).await?;
        self.replica.delivered(&queued)?;
        self.note_synced();
        Ok(synced)
    }

    /// Watches over a link that lasts. Resolves with the reason why it may no longer be used.
    pub async fn guard(&self, link: &Link) -> MeshError {
        let client = Client::new(self.key.clone(), Credential::Device, self.replica.clone());
        // A node would hardly pass on the news that it is no longer trusted, so another is asked.
        let stay_informed = async {
            loop {
                let team = self.team();
                let others = team
                    .gateways()
                    .filter(|it| it.should_run() && link.peer().node() != Some((it.id, it.role)));
                let addresses = others.flat_map(|gateway| self.addresses(gateway)).collect();
                if let Ok(Connection { link: other, .. }) =
                    self.connect_at(addresses, INFORMANT).await
                {
                    while other.ask::<()>(&Request::News(self.team().heads.clone())).await.is_ok()
                        && self.sync(&other).await.is_ok()
                    {
                        sleep(STAGGER).await;
                    }
                }
                sleep(INFORMANT).await;
            }
        };
        tokio::select! {
            why = client.guard(link) => why,
            never = async { sleep(STAGGER).await; stay_informed.await } => never,
        }
    }

    pub(crate) async fn dial(
        &self,
        credential: Credential,
        addresses: Vec<Multiaddr>,
        patience: Duration,
    ) -> Result<(Link, Arc<Team>), MeshError> {
        let client = Client::new(self.key.clone(), credential, self.replica.clone());
        let is_emulated =
            self.replica.team().is_some_and(|team| team.attestation == Attestation::Emulated);
        let quote = if is_emulated { Duration::ZERO } else { QUOTE };
        let (stagger, patience) = (STAGGER + quote, patience + 2 * quote);
        let mut failure =
            MeshError::Unreachable("no node is running, as far as this device knows".into());
        let (mut waiting, mut attempts) = (addresses.iter(), FuturesUnordered::new());
        let first_to_answer = async {
            loop {
                attempts.extend(waiting.next().map(|address| client.connect(address)));
                tokio::select! {
                    outcome = attempts.next() => match outcome? {
                        Ok(connected) => return Some(connected),
                        // A node's judgement says more than another's silence.
                        Err(error) if error.is_refusal() || !failure.is_refusal() => failure = error,
                        Err(_) => {}
                    },
                    () = sleep(stagger), if waiting.len() > 0 => {}
                }
            }
        };
        match timeout(patience, first_to_answer).await {
            Ok(Some(connected)) => Ok(connected),
            Err(_) if !failure.is_refusal() => {
                Err(MeshError::Unreachable(format!("nothing within {patience:.0?}")))
            }
            _ => Err(failure),
        }
    }
}

fn with_peer_id<'a>(cvm: &Cvm, addresses: impl Iterator<Item = &'a String>) -> Vec<Multiaddr> {
    let peer = cvm.node().and_then(|node| umbra_mesh::peer_id(&node.key));
    let parsed = addresses.filter_map(|address| address.parse::<Multiaddr>().ok());
    parsed
        .filter_map(|address| peer.into_iter().try_fold(address, Multiaddr::with_p2p).ok())
        .collect()
}
