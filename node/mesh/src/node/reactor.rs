//! The task that owns a node's network. It maintains links, and announces the ledger's heads.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use libp2p::Multiaddr;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::Instrument;
use umbra_ledger::{Hash, PublicKey, cbor};
use umbra_store::{AuditLog, Replica};

use super::dialer::Dialer;
use crate::network::{Event, Handshaker, HeadAnnouncement, Network};
use crate::protocols::{audit, reattestation};
use crate::{Link, MeshError, Peer};

/// How often a link syncs when no announcement triggers it.
const SYNC_INTERVAL: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);
/// Timers stop while a laptop sleeps, so the wall clock is read at least this often.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How many announcements may wait for one link's next sync.
const MAX_ANNOUNCEMENTS: usize = 64;

/// Triggers a sync on one link. An announcement sent here is forwarded once that sync has finished.
type Trigger = mpsc::Sender<Option<HeadAnnouncement>>;

pub(super) struct Reactor<N> {
    network: N,
    dialer: Dialer,
    handshaker: Arc<Handshaker>,
    replica: Arc<Replica>,
    log: Arc<AuditLog>,
    /// Each link by its id. A link to a node also has a trigger.
    links: BTreeMap<u64, (Link, Option<Trigger>)>,
    /// The links to nodes.
    nodes: watch::Sender<Vec<Link>>,
    pub(super) addresses: watch::Sender<Vec<Multiaddr>>,
    /// Whether a dial is in progress that may soon produce a link.
    pub(super) is_dialing: watch::Sender<bool>,
    pub(super) has_devices: watch::Sender<bool>,
    /// Announcements whose records have been fetched, and that can now be forwarded.
    fetched: mpsc::Receiver<HeadAnnouncement>,
    on_fetched: mpsc::Sender<HeadAnnouncement>,
    /// The ledger's summary at the last announcement.
    announced: Vec<Hash>,
    /// One task for each link to a node. A task that returns an error asks for its link to be
    /// closed.
    tasks: JoinSet<Option<(u64, MeshError)>>,
    /// When to check next whether a device's login has expired.
    next_expiry: Instant,
}

impl<N: Network> Reactor<N> {
    pub(super) fn new(
        network: N,
        handshaker: Arc<Handshaker>,
        log: Arc<AuditLog>,
        seeds: Vec<Multiaddr>,
        nodes: watch::Sender<Vec<Link>>,
    ) -> Self {
        let (on_fetched, fetched) = mpsc::channel(MAX_ANNOUNCEMENTS);
        Self {
            network,
            announced: handshaker.identity.replica.summary().0,
            dialer: Dialer::new(handshaker.key, seeds),
            replica: handshaker.identity.replica.clone(),
            handshaker,
            log,
            links: BTreeMap::new(),
            nodes,
            addresses: watch::Sender::default(),
            is_dialing: watch::Sender::new(true),
            has_devices: watch::Sender::default(),
            fetched,
            on_fetched,
            tasks: JoinSet::new(),
            next_expiry: Instant::now(),
        }
    }

    pub(super) async fn run(mut self) {
        let mut team = self.replica.watch();
        let mut last_contact = self.replica.last_contact().watch();
        let mut collateral = self.replica.collateral().watch();
        let mut next_dial = Instant::now();
        loop {
            tokio::select! {
                event = self.network.next() => if !self.on_event(event) { continue },
                Ok(()) = team.changed() => self.on_change(),
                Some(announcement) = self.fetched.recv() => {
                    self.network.forward(announcement);
                    continue;
                }
                Ok(()) = last_contact.changed() => self.on_admin_contact(),
                Ok(()) = collateral.changed() => self.trigger_all(),
                Some(Ok(ended)) = self.tasks.join_next() => if let Some((link, why)) = ended {
                    self.close(link, why);
                    self.on_links_changed();
                },
                () = sleep_until(next_dial) => {}
                () = sleep_until(self.next_expiry) => self.on_links_changed(),
                () = self.addresses.closed() => return,
            }
            next_dial = self.dial();
        }
    }

    /// Starts the dials that are due, and returns when to check again.
    fn dial(&mut self) -> Instant {
        let mut linked = HashMap::new();
        for link in self.nodes.borrow().iter() {
            *linked.entry(*link.peer().key()).or_default() |= !link.is_relayed();
        }
        let (targets, next) =
            self.dialer.poll(self.replica.team().as_deref(), &linked, Instant::now());
        targets.into_iter().for_each(|target| self.network.dial(target));
        self.is_dialing.send_replace(self.dialer.has_first_try_under_way());
        next
    }

    /// Returns whether the event may have changed which nodes to dial.
    fn on_event(&mut self, event: Event) -> bool {
        match event {
            Event::Linked(link) => return self.on_linked(link),
            Event::Dialled(target, failure) => {
                self.dialer.ended(&target, failure, Instant::now());
                return true;
            }
            Event::Closed(link) => {
                self.links.remove(&link);
                self.on_links_changed();
                return true;
            }
            Event::Announced(announcement)
                if self
                    .heads()
                    .is_some_and(|it| HeadAnnouncement::id_of(&it) == announcement.id) =>
            {
                self.network.forward(announcement);
            }
            Event::Announced(announcement) => {
                self.trigger(&announcement.source, Some(announcement))
            }
            // Sync now, or announcements from before the subscription would be missed.
            Event::Subscribed(node) => self.trigger(&node, None),
            Event::Listening(addresses) => drop(self.addresses.send_replace(addresses)),
        }
        false
    }

    fn on_linked(&mut self, link: Link) -> bool {
        let detail = match link.peer().peer() {
            Peer::Node { .. } => Some("as a node"),
            Peer::Device => Some("as a device"),
            Peer::Departing => Some("to hand over its log"),
            Peer::Joiner => None,
        };
        detail.inspect(|it| self.handshaker.log_peer(link.peer(), "peer.admit", it.to_string()));
        let trigger = link.peer().node().map(|_| self.spawn_link_task(link.clone()));
        let is_node = trigger.is_some();
        self.links.insert(link.id(), (link, trigger));
        self.on_links_changed();
        is_node
    }

    fn heads(&self) -> Option<Vec<u8>> {
        self.replica.team().map(|team| cbor::encode(&team.version()))
    }

    fn trigger(&self, node: &PublicKey, announcement: Option<HeadAnnouncement>) {
        let links = self.links.values().filter(|(link, _)| link.peer().key() == node);
        // Prefer a direct link, and then the newest: an older link may lead to an address that the
        // peer has left.
        if let Some((_, Some(trigger))) =
            links.max_by_key(|(link, _)| (!link.is_relayed(), link.id()))
        {
            // A full queue means that a sync is due anyway.
            let _ = trigger.try_send(announcement);
        }
    }

    /// If the team has a staleness limit, tells the neighbours at once of a contact with an admin.
    fn on_admin_contact(&self) {
        if self.replica.team().is_some_and(|team| team.staleness_limit.is_some()) {
            self.trigger_all();
        }
    }

    fn trigger_all(&self) {
        for trigger in self.links.values().filter_map(|(_, trigger)| trigger.as_ref()) {
            let _ = trigger.try_send(None);
        }
    }

    fn close(&mut self, id: u64, why: impl std::fmt::Display) {
        if let Some((link, _)) = self.links.remove(&id) {
            tracing::warn!("closing the connection to {:?}: {why}", link.peer().key());
            self.handshaker.log_peer(link.peer(), "peer.close", why.to_string());
            self.network.close(id);
        }
    }

    fn on_change(&mut self) {
        self.on_links_changed();
        let Some(team) = self.replica.team() else { return };
        self.network.announce(cbor::encode(&team.version()));
        let previous = std::mem::replace(&mut self.announced, self.replica.summary().0);
        if tracing::enabled!(tracing::Level::DEBUG) {
            for record in crate::blocking(|| self.replica.beyond(&previous)).unwrap_or_default() {
                let kind = record.kind();
                tracing::debug!(record = ?record.hash(), %kind, "enforced and announced");
            }
        }
    }

    /// Without this, each network fault would leave relayed links behind, until every node had one
    /// to every gateway.
    fn close_redundant_relays(&mut self) {
        let links = || self.links.values().map(|(link, _)| link);
        let relayed = links().filter(|link| link.is_relayed());
        let redundant = relayed.filter(|link| links().any(|other| link.is_superseded_by(other)));
        for id in redundant.map(Link::id).collect::<Vec<_>>() {
            self.links.remove(&id);
            self.network.close(id);
        }
    }

    /// Closes redundant links and links to peers that the ledger no longer trusts, and publishes
    /// the remaining links.
    fn on_links_changed(&mut self) {
        self.close_redundant_relays();
        let withdrawn = self
            .links
            .iter()
            .filter_map(|(id, (link, _))| Some((*id, link.peer().withdrawn(&self.replica)?)));
        for (id, why) in withdrawn.collect::<Vec<_>>() {
            self.close(id, why);
        }
        let team = self.replica.team();
        let now = self.replica.now();
        let devices =
            self.links.values().filter(|(link, _)| matches!(link.peer().peer(), Peer::Device));
        self.has_devices.send_replace(devices.clone().next().is_some());
        let logins = devices.filter_map(|(link, _)| team.as_ref()?.login_of(link.peer().key()));
        let left = logins.map(|login| Duration::from_millis(login.expires.saturating_sub(now)));
        self.next_expiry = Instant::now() + left.fold(LONGEST_WAIT, Duration::min);
        let nodes =
            self.links.values().map(|(link, _)| link).filter(|link| link.peer().node().is_some());
        let nodes: Vec<Link> = nodes.cloned().collect();
        if self.nodes.borrow().iter().map(Link::id).ne(nodes.iter().map(Link::id)) {
            // Assume that a dial is coming, until `dial` has run and knows.
            self.is_dialing.send_replace(true);
            let old = self.nodes.send_replace(nodes);
            self.handshaker.identity.note_linked(old.iter().map(|link| *link.peer().key()));
        }
    }

    /// Spawns the task that syncs, copies the audit log and re-attests on a link to a node.
    fn spawn_link_task(&mut self, link: Link) -> Trigger {
        let (trigger, triggered) = mpsc::channel(MAX_ANNOUNCEMENTS);
        let replica = self.replica.clone();
        let log = self.log.clone();
        let fetched = self.on_fetched.clone();
        let own = self.handshaker.key;
        let span = link.peer().span.clone();
        let task = async move {
            let why = tokio::select! {
                () = keep_synced(&link, &replica, triggered, fetched) => return None,
                () = audit::keep_copying(&link, &replica, &log, &own) => return None,
                () = link.close_requested() => MeshError::Unreachable("it is silent".into()),
                why = reattestation::keep(&link, &replica, &own) => why,
            };
            Some((link.id(), why))
        };
        self.tasks.spawn(task.instrument(span));
        trigger
    }
}

/// Syncs with a node at the start, on each trigger, and every [`SYNC_INTERVAL`].
async fn keep_synced(
    link: &Link,
    replica: &Replica,
    mut triggered: mpsc::Receiver<Option<HeadAnnouncement>>,
    fetched: mpsc::Sender<HeadAnnouncement>,
) {
    let mut waiting = Vec::new();
    loop {
        let pause = match link.sync(replica).await {
            Ok(_) => {
                for announcement in waiting.drain(..).flatten() {
                    let _ = fetched.send(announcement).await;
                }
                SYNC_INTERVAL
            }
            Err(error) => {
                tracing::warn!("cannot sync with {:?}: {error}", link.peer().key());
                waiting.clear();
                RETRY
            }
        };
        if timeout(pause, triggered.recv_many(&mut waiting, MAX_ANNOUNCEMENTS)).await == Ok(0) {
            return;
        }
    }
}
