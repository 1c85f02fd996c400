//! Reaching nodes, and syncing with them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, Host, Team};
use umbra_mesh::hosts::{self, Report};
use umbra_mesh::unlock::Locked;
use umbra_mesh::{Client, Credential, Link, MeshError, Multiaddr, Synced};
use umbra_store::NodeFolder;

use crate::{Device, DeviceError};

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
        let deadline = Instant::now() + patience;
        match self.connect_at(listed.map(umbra_mesh::without_peer_id).collect(), patience).await {
            // Every node that this replica knows may have been replaced since.
            Err(error @ MeshError::Unreachable(_)) => {
                match timeout_at(deadline, self.hosted()).await {
                    Ok(hosted) if !hosted.is_empty() => self.connect_at(hosted, patience).await,
                    _ => Err(error),
                }
            }
            connected => connected,
        }
    }

    /// Where the team's hosts say that nodes are running.
    async fn hosted(&self) -> Vec<Multiaddr> {
        let team = self.replica.team();
        let hosts = team.iter().flat_map(|team| team.hosts.values()).filter(|host| !host.removed);
        let reports = join_all(hosts.map(|host| self.tell(host)).collect::<Vec<_>>())
            .await
            .into_iter()
            .flatten()
            .flatten();
        reports.filter_map(|report| report.address?.parse().ok()).collect()
    }

    /// Connects to the node of `cvm` and no other, and syncs with it. If it does not answer at its own
    /// addresses at once, the way through other nodes is tried beside them.
    pub async fn connect(&self, cvm: &Cvm, patience: Duration) -> Result<Connection, MeshError> {
        let is_it = |link: &Link| link.leads_to(cvm);
        let direct = async {
            let (link, _) = self.dial(Credential::Device, self.addresses(cvm), patience).await?;
            is_it(&link)
                .then_some(link)
                .ok_or(MeshError::Unreachable("another node has its address".into()))
        };
        let relayed = async {
            // One on this machine that does not answer here is down.
            let key = cvm.node().filter(|_| self.local_home(cvm).is_none())?.key;
            let relay = self.connect_any(patience).await.ok()?.link;
            if is_it(&relay) {
                return Some(Ok(relay));
            }
            timeout(patience + 2 * self.quote_time(), self.client().connect_through(&relay, &key))
                .await
                .ok()
        };
        let mut direct = pin!(direct);
        let mut relayed = pin!(relayed);
        let failure = match timeout(STAGGER + 2 * self.quote_time(), &mut direct).await {
            Ok(outcome) => outcome,
            Err(_) => tokio::select! {
                outcome = &mut direct => outcome,
                outcome = &mut relayed => return match outcome {
                    Some(Ok(link)) => self.synced(link).await,
                    Some(Err(refusal)) if refusal.is_refusal() => Err(refusal),
                    _ => self.synced(direct.await?).await,
                },
            },
        };
        let link = match failure {
            Err(error) if !error.is_refusal() => match relayed.await {
                Some(outcome) if outcome.as_ref().err().is_none_or(MeshError::is_refusal) => {
                    outcome
                }
                _ => Err(error),
            },
            outcome => outcome,
        };
        self.synced(link?).await
    }

    /// Connects to whichever of `addresses` answers first, and syncs with it.
    pub async fn connect_at(
        &self,
        addresses: Vec<Multiaddr>,
        patience: Duration,
    ) -> Result<Connection, MeshError> {
        self.synced(self.dial(Credential::Device, addresses, patience).await?.0).await
    }

    async fn synced(&self, link: Link) -> Result<Connection, MeshError> {
        let synced = self.sync(&link).await?;
        match link.peer().withdrawn(&self.replica) {
            Some(refusal) => Err(refusal.into()),
            None => Ok(Connection { link, synced }),
        }
    }

    pub(crate) fn client(&self) -> Client {
        Client::new(self.key.clone(), Credential::Device, self.replica.clone())
    }

    fn quote_time(&self) -> Duration {
        let is_emulated =
            self.replica.team().is_some_and(|team| team.attestation == Attestation::Emulated);
        if is_emulated { Duration::ZERO } else { QUOTE }
    }

    /// Whether a node that is locked answers where `cvm` last listened.
    pub async fn is_locked(&self, cvm: &Cvm) -> bool {
        !cvm.kept.is_empty() && Locked::find(&self.addresses(cvm)).await.is_some()
    }

    /// If the node at `addresses` is locked, checks that it is `cvm` and releases its disk key. Says
    /// whether it was.
    pub async fn unlock(&self, cvm: &Cvm, addresses: &[Multiaddr]) -> Result<bool, DeviceError> {
        let Some(locked) = Locked::find(addresses).await else { return Ok(false) };
        let key = cvm.disk_key(&self.replica.id(), &self.key).ok_or(DeviceError::NotAKeeper)?;
        match locked.unlock(&self.replica, cvm, &key).await {
            // Another holder has been quicker.
            Err(MeshError::Io(_)) => Ok(false),
            unlocked => Ok(unlocked.map(|()| true)?),
        }
    }

    /// Gives a host the records that it goes by, and hears how its CVMs are.
    pub async fn tell(&self, host: &Host) -> Result<Vec<Report>, MeshError> {
        hosts::tell(host, &self.key, &self.replica).await
    }

    /// Exchanges records with a node, which then enforces all that this device has signed.
    pub async fn sync(&self, link: &Link) -> Result<Synced, MeshError> {
        let queued = self.replica.deliverable()?;
        let synced = link.sync(&self.replica).await?;
        self.replica.delivered(&queued)?;
        self.note_synced();
        self.note_peers();
        self.discard_founding_key()?;
        self.restore_secrets(link).await;
        Ok(synced)
    }

    /// Watches over a link that lasts. Resolves with the reason why it may no longer be used.
    pub async fn guard(&self, link: &Link) -> MeshError {
        let client = self.client();
        // A node would hardly pass on the news that it is no longer trusted, so another is asked.
        let stay_informed = async {
            loop {
                let team = self.team();
                let others = team.gateways().filter(|it| it.should_run() && !link.leads_to(it));
                for gateway in others {
                    let Ok(Connection { link: other, .. }) = self.connect(gateway, INFORMANT).await
                    else {
                        continue;
                    };
                    while other.wait_for_change(self.team().heads.clone()).await.is_ok()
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
        // With many addresses that lead nowhere, the last must still get its turn.
        let stagger = (STAGGER + self.quote_time())
            .min(patience / 2 / addresses.len().max(1) as u32)
            .max(self.quote_time() / 4);
        let patience = patience + 2 * self.quote_time();
        let mut failure =
            MeshError::Unreachable("no node is running, as far as this device knows".into());
        let mut waiting = addresses.iter();
        let mut attempts = FuturesUnordered::new();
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
