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
use umbra_store::{NodeFolder, QuoteCache};

use super::Device;
use crate::{Error, Result};

/// How long one address is tried before the next is tried alongside it.
const STAGGER: Duration = Duration::from_millis(200);
/// How long a node on TDX hardware may need to make a quote. It is added to the other timeouts.
const QUOTE_TIME: Duration = Duration::from_millis(1500);
/// How long to wait for a second node to watch, and then how long to pause before trying again.
const SECOND_NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// A node that has been verified and synced with.
#[derive(Debug, Clone)]
pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) synced: Synced,
}

impl Device {
    /// Where `cvm` can be dialed now. A local CVM that is not running has no address.
    pub(crate) fn addresses(&self, cvm: &Cvm) -> Vec<Multiaddr> {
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
    pub(crate) async fn connect_any(&self, limit: Duration) -> Result<Connection, MeshError> {
        let team = self.replica.team();
        let mut cvms: Vec<&Cvm> =
            team.iter().flat_map(|team| team.live_cvms()).filter(|cvm| cvm.should_run()).collect();
        cvms.sort_by_key(|cvm| (self.local_home(cvm).is_none(), std::cmp::Reverse(cvm.role)));
        let listed = cvms.into_iter().flat_map(|cvm| self.addresses(cvm)).chain(self.seeds.clone());
        // Peer ids are dropped: any node will do, even one that has taken over another's address.
        let deadline = Instant::now() + limit;
        match self.connect_at(listed.map(umbra_mesh::without_peer_id).collect(), limit).await {
            // Every node that this replica knows may have been replaced since.
            Err(error @ MeshError::Unreachable(_)) => {
                match timeout_at(deadline, self.hosted_addresses()).await {
                    Ok(hosted) if !hosted.is_empty() => self.connect_at(hosted, limit).await,
                    _ => Err(error),
                }
            }
            connected => connected,
        }
    }

    /// Where the team's hosts say that nodes are running.
    async fn hosted_addresses(&self) -> Vec<Multiaddr> {
        let team = self.replica.team();
        let hosts = team.iter().flat_map(|team| team.hosts.values()).filter(|host| !host.removed);
        let reports = join_all(hosts.map(|host| self.update_host(host)).collect::<Vec<_>>())
            .await
            .into_iter()
            .flatten()
            .flatten();
        reports.filter_map(|report| report.address?.parse().ok()).collect()
    }

    /// Connects to the node of `cvm` and no other, and syncs with it. If the node does not answer
    /// quickly at its own addresses, a relay through other nodes is tried at the same time.
    pub(crate) async fn connect(
        &self,
        cvm: &Cvm,
        limit: Duration,
    ) -> Result<Connection, MeshError> {
        let direct = async {
            let (link, _) = self.dial(Credential::Device, self.addresses(cvm), limit).await?;
            link.leads_to(cvm)
                .then_some(link)
                .ok_or(MeshError::Unreachable("another node has its address".into()))
        };
        let relayed = async {
            // No relay can help a local node that does not answer on this machine.
            let key = cvm.node().filter(|_| self.local_home(cvm).is_none())?.key;
            let relay = self.connect_any(limit).await.ok()?.link;
            if relay.leads_to(cvm) {
                return Some(Ok(relay));
            }
            timeout(limit + 2 * self.quote_time(), self.dialer().connect_through(&relay, &key))
                .await
                .ok()
        };
        let mut direct = pin!(direct);
        let mut relayed = pin!(relayed);
        let direct = match timeout(STAGGER + 2 * self.quote_time(), &mut direct).await {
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
        let link = match direct {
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
    pub(crate) async fn connect_at(
        &self,
        addresses: Vec<Multiaddr>,
        limit: Duration,
    ) -> Result<Connection, MeshError> {
        self.synced(self.dial(Credential::Device, addresses, limit).await?.0).await
    }

    async fn synced(&self, link: Link) -> Result<Connection, MeshError> {
        let synced = self.sync(&link).await?;
        match link.peer().withdrawn(&self.replica) {
            Some(refusal) => Err(refusal.into()),
            None => Ok(Connection { link, synced }),
        }
    }

    pub(super) fn dialer(&self) -> Client {
        self.dialer_as(Credential::Device)
    }

    fn dialer_as(&self, credential: Credential) -> Client {
        Client::new(self.key.clone(), credential, self.replica.clone()).resuming(self.quotes())
    }

    pub(crate) fn quotes(&self) -> QuoteCache {
        QuoteCache(self.folder.join("quotes"))
    }

    fn quote_time(&self) -> Duration {
        let is_emulated =
            self.replica.team().is_some_and(|team| team.attestation == Attestation::Emulated);
        if is_emulated { Duration::ZERO } else { QUOTE_TIME }
    }

    /// Whether a locked node, which is waiting for its disk key, answers where `cvm` last listened.
    pub(crate) async fn is_locked(&self, cvm: &Cvm) -> bool {
        !cvm.disk_keys.is_empty() && Locked::find(&self.addresses(cvm)).await.is_some()
    }

    /// If the node at `addresses` is locked, checks that it is `cvm` and releases its disk key.
    /// Returns whether this call unlocked it.
    pub(crate) async fn unlock(&self, cvm: &Cvm, addresses: &[Multiaddr]) -> Result<bool> {
        let Some(locked) = Locked::find(addresses).await else { return Ok(false) };
        let key = cvm.disk_key(&self.replica.id(), &self.key).ok_or(Error::NotAKeyHolder)?;
        match locked.unlock(&self.replica, cvm, &key).await {
            // Another key holder was quicker.
            Err(MeshError::Io(_)) => Ok(false),
            unlocked => Ok(unlocked.map(|()| true)?),
        }
    }

    /// Sends a host the records that it lacks, and returns its reports on its CVMs.
    pub(crate) async fn update_host(&self, host: &Host) -> Result<Vec<Report>, MeshError> {
        hosts::update(host, &self.key, &self.replica).await
    }

    /// Exchanges records with a node, which then enforces all that this device has signed.
    pub(crate) async fn sync(&self, link: &Link) -> Result<Synced, MeshError> {
        let mut queued = self.replica.deliverable()?;
        if !link.peer().is_gateway() && !queued.is_empty() {
            // A dev node passes on no lease that has ended, so a gateway that is away would never log it.
            let terminations = self.replica.ledger()?.lease_terminations();
            let has_gateway = self.team().gateways().any(Cvm::should_run);
            let ends_a_lease = queued.iter().any(|record| terminations.contains(record));
            if has_gateway && ends_a_lease && link.health().await?.gateways == 0 {
                queued.retain(|record| !terminations.contains(record));
            }
        }
        let synced = link.sync(&self.replica).await?;
        self.replica.delivered(&queued)?;
        self.record_sync_time();
        self.record_peers();
        self.discard_founding_key()?;
        self.restore_secrets(link).await;
        Ok(synced)
    }

    /// Waits until the node has other records than this device, and syncs with it.
    pub(crate) async fn sync_next_change(&self, link: &Link) -> Result<Synced, MeshError> {
        let version = self.team().version();
        link.wait_for_change(self.team().heads.clone()).await?;
        let synced = self.sync(link).await?;
        if self.team().version() == version {
            // The two sides differ in a way that syncing does not fix, so the next wait will not block.
            sleep(STAGGER).await;
        }
        Ok(synced)
    }

    /// Keeps a long-lived link attested, and returns when the link may no longer be used.
    pub(crate) async fn guard(&self, link: &Link) -> MeshError {
        let dialer = self.dialer();
        // A node that has lost the team's trust may withhold that record, so a second node is watched.
        let watch_second_node = async {
            // Most links are closed again at once, and need no second connection.
            sleep(STAGGER).await;
            loop {
                let team = self.team();
                for gateway in team.gateways().filter(|it| it.should_run() && !link.leads_to(it)) {
                    if let Ok(second) = self.connect(gateway, SECOND_NODE_TIMEOUT).await {
                        while self.sync_next_change(&second.link).await.is_ok() {}
                    }
                }
                sleep(SECOND_NODE_TIMEOUT).await;
            }
        };
        tokio::select! {
            why = dialer.guard(link) => why,
            never = watch_second_node => never,
        }
    }

    /// Tries the addresses in turn, a little apart, and returns the first that passes the handshake.
    pub(crate) async fn dial(
        &self,
        credential: Credential,
        addresses: Vec<Multiaddr>,
        limit: Duration,
    ) -> Result<(Link, Arc<Team>), MeshError> {
        let client = self.dialer_as(credential);
        // However many addresses are dead, the last one must be tried within the time limit.
        let stagger = (STAGGER + self.quote_time())
            .min(limit / 2 / addresses.len().max(1) as u32)
            .max(self.quote_time() / 4);
        let limit = limit + 2 * self.quote_time();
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
                        // One node's refusal is a more useful error than another node's silence.
                        Err(error) if is_telling(&error) || !is_telling(&failure) => failure = error,
                        Err(_) => {}
                    },
                    () = sleep(stagger), if waiting.len() > 0 => {}
                }
            }
        };
        match timeout(limit, first_to_answer).await {
            Ok(Some(connected)) => Ok(connected),
            Err(_) if !is_telling(&failure) => {
                Err(MeshError::Unreachable(format!("nothing within {limit:.0?}")))
            }
            _ => Err(failure),
        }
    }
}

fn is_telling(error: &MeshError) -> bool {
    error.is_refusal() || error.void_checkpoint().is_some()
}

fn with_peer_id<'a>(cvm: &Cvm, addresses: impl Iterator<Item = &'a String>) -> Vec<Multiaddr> {
    let peer = cvm.node().and_then(|node| umbra_mesh::peer_id(&node.key));
    let parsed = addresses.filter_map(|address| address.parse::<Multiaddr>().ok());
    parsed
        .filter_map(|address| peer.into_iter().try_fold(address, Multiaddr::with_p2p).ok())
        .collect()
}
