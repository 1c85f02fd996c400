//! The [`Client`]: one device's use of one team.

mod change;
pub mod lookup;
pub(crate) mod upkeep;

use std::sync::Arc;
use std::time::Duration;

pub use change::{Change, Enforcement, State};
use parking_lot::{MappedMutexGuard, Mutex};
use tokio::time::{sleep, timeout};
use umbra_ledger::{Cvm, Ledger, Member, PublicKey, RawRecord, Team, Time};
use umbra_mesh::{Link, MeshError, Multiaddr, Synced};
use umbra_store::Replica;

use crate::device::{Connection, Device};
use crate::history::Recalled;
use crate::{Config, Defaults, Error, Event, Result};

/// How long to wait for a node before working from the replica.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to pause before dialing again when no node has answered.
const REDIAL: Duration = Duration::from_millis(200);
/// How long a sync waits for a node that has just started to record its own addresses.
const ENROLMENT_TIMEOUT: Duration = Duration::from_secs(1);

/// A device in one team, and its connection to a node if it has one. Clones share the connection.
#[derive(Clone)]
pub struct Client {
    config: Config,
    pub(crate) device: Device,
    link: Arc<Mutex<Option<Link>>>,
    pub(crate) recalled: Arc<Mutex<Recalled>>,
}

impl Client {
    pub(crate) fn new(config: &Config, device: Device) -> Self {
        Self { config: config.clone(), device, link: Arc::default(), recalled: Arc::default() }
    }

    /// Opens the team and syncs with a node. If none answers within 3 s, the client works from its
    /// replica and queues its changes.
    pub async fn connect(config: &Config) -> Result<Self> {
        let client = Self::open(config).await?;
        if config.offline {
            return Ok(client);
        }
        match client.device.connect_any(CONNECT_TIMEOUT).await {
            Ok(connection) => {
                client.set_link(Some(connection.link));
                upkeep::sign_due_records(&client).await;
            }
            // In a dispute, the nodes may be on the side that has removed this device.
            Err(error @ MeshError::Forbidden(_))
                if client.team().dispute.is_none() || client.member().is_err() =>
            {
                return Err(error.into());
            }
            Err(error) => client.report(Event::WorkingOffline {
                error: &error,
                last_synced: client.last_synced(),
                has_cvms: !client.team().cvms.is_empty(),
            }),
        }
        Ok(client)
    }

    /// Opens the team without syncing. A node is contacted only if the replica is empty.
    pub async fn open(config: &Config) -> Result<Self> {
        Self::open_or_refill(config, &[], &[]).await
    }

    /// Like [`Client::open`], with more sources from which to refill a damaged replica.
    pub async fn open_or_refill(
        config: &Config,
        peers: &[Multiaddr],
        records: &[RawRecord],
    ) -> Result<Self> {
        let home = &config.home;
        if let Some(token) = &config.token {
            return Ok(Self::new(config, home.bot(&token.parse().map_err(Error::Token)?).await?));
        }
        match Self::named(config, config.team.as_deref()) {
            Err(Error::Emptied(team)) => {
                home.refill(team, records.to_vec(), (!config.offline).then_some(peers)).await?;
                home.report(Event::Refilled);
                Self::named(config, config.team.as_deref())
            }
            opened => opened,
        }
    }

    /// Opens the home's team with this name or id, or else its current team. It uses no network.
    pub fn named(config: &Config, team: Option<&str>) -> Result<Self> {
        Ok(Self::new(config, config.home.team(team)?))
    }

    /// Opens each of the home's teams, sorted by name. It uses no network.
    pub fn all(config: &Config) -> Result<Vec<Self>> {
        Ok(config.home.teams()?.into_iter().map(|device| Self::new(config, device)).collect())
    }

    /// Makes this team the home's current one.
    pub fn make_current(&self) -> Result<()> {
        Ok(self.config.home.make_current(&self.device)?)
    }

    /// The settings with which the client was opened.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The current time.
    pub fn now(&self) -> Time {
        self.replica().now()
    }

    /// The time that lies `duration` ahead.
    pub fn time_in(&self, duration: Duration) -> Time {
        self.now() + duration.as_millis() as Time
    }

    /// The team's current state, according to this device's replica. It also has the ended CVMs that
    /// have been [recalled](Self::recall_cvms).
    pub fn team(&self) -> Arc<Team> {
        self.recalled.lock().add_to(self.device.team())
    }

    /// This device's copy of the ledger.
    pub fn replica(&self) -> &Replica {
        &self.device.replica
    }

    /// The ledger's records. Drop the guard before signing or waiting.
    pub fn ledger(&self) -> Result<MappedMutexGuard<'_, Ledger>> {
        Ok(self.replica().ledger()?)
    }

    /// The member whose device this is.
    pub fn member(&self) -> Result<Member> {
        self.device.member()
    }

    /// This device's public key.
    pub fn public_key(&self) -> PublicKey {
        self.device.key.public()
    }

    /// The folder in which the home keeps this team's files.
    pub fn folder(&self) -> &std::path::Path {
        &self.device.folder
    }

    /// This device's defaults in the team.
    pub fn defaults(&self) -> Result<Defaults> {
        Defaults::load(self.folder())
    }

    /// Replaces this device's defaults in the team.
    pub fn set_defaults(&self, defaults: Defaults) -> Result<()> {
        defaults.save(self.folder())
    }

    /// When this device last synced with a node.
    pub fn last_synced(&self) -> Option<Time> {
        self.device.last_synced()
    }

    /// The CVM whose node the client is connected to.
    pub fn connected_cvm(&self) -> Option<Cvm> {
        self.team().cvms.get(&self.link()?.peer().node()?.0).cloned()
    }

    /// Syncs with any node that answers within 3 s, or else goes on without a connection.
    pub async fn reconnect(&self) {
        self.set_link(self.device.connect_any(CONNECT_TIMEOUT).await.ok().map(|it| it.link));
    }

    /// Syncs with one of `peers`, or with any node if there are none, and fails if none answers.
    pub async fn sync(&self, peers: &[Multiaddr], limit: Option<Duration>) -> Result<Synced> {
        self.require_online("syncing with a node")?;
        let limit = limit.unwrap_or(CONNECT_TIMEOUT);
        let Connection { link, mut synced } = match peers {
            [] => self.device.connect_any(limit).await?,
            _ => self.device.connect_at(peers.to_vec(), limit).await?,
        };
        self.set_link(Some(link.clone()));
        let is_unlisted = |cvm: Cvm| cvm.node().is_none_or(|node| node.addresses.is_empty());
        let enrolment = async {
            while self.connected_cvm().is_some_and(is_unlisted) {
                synced.received += self.device.sync_next_change(&link).await?.received;
            }
            Ok::<_, MeshError>(())
        };
        timeout(ENROLMENT_TIMEOUT, enrolment).await.unwrap_or(Ok(()))?;
        upkeep::sign_due_records(self).await;
        Ok(synced)
    }

    /// Waits until the team's state satisfies `is_done`, and returns whether it did within `limit`.
    pub(crate) async fn wait_until(
        &self,
        limit: Duration,
        is_done: impl Fn(&Team) -> bool,
    ) -> bool {
        let follow = async {
            while !is_done(&self.team()) {
                if let Some(link) = self.link()
                    && self.device.sync_next_change(&link).await.is_ok()
                {
                    continue;
                }
                sleep(REDIAL).await;
                if !self.config.offline {
                    self.reconnect().await;
                }
            }
        };
        timeout(limit, follow).await.is_ok()
    }

    pub(crate) fn link(&self) -> Option<Link> {
        self.link.lock().clone()
    }

    pub(crate) fn set_link(&self, link: Option<Link>) {
        *self.link.lock() = link;
    }

    /// A new connection to the node of `cvm`, synced.
    pub(crate) async fn dial(&self, cvm: &Cvm) -> Result<Link, MeshError> {
        Ok(self.device.connect(cvm, CONNECT_TIMEOUT).await?.link)
    }

    /// The client's own connection if that leads to `cvm`, and otherwise a new one.
    pub(crate) async fn link_to(&self, cvm: &Cvm) -> Result<Link, MeshError> {
        match self.link().filter(|link| link.leads_to(cvm)) {
            Some(link) => Ok(link),
            None => self.dial(cvm).await,
        }
    }

    pub(crate) fn require_online(&self, work: &'static str) -> Result<()> {
        if self.config.offline { Err(Error::Offline(work)) } else { Ok(()) }
    }

    pub(crate) fn report(&self, event: Event<'_>) {
        self.config.home.report(event);
    }
}
