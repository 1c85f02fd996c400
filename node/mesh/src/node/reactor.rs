//! The one task that owns a node's network: it keeps links up and spreads news.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use libp2p::Multiaddr;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use umbra_ledger::{PublicKey, cbor};
use umbra_store::{AuditLog, Replica};

use super::dialer::Dialer;
use crate::network::{Event, Gate, HeadAnnouncement, Network};
use crate::{Link, MeshError, Peer, audit, vigil};

/// How often a link syncs when no news prompts it.
const ANTI_ENTROPY: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);
/// A timer stands still while a laptop sleeps, so the clock is read again this often.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How many announcements may wait for one link's next sync.
const MAX_NEWS: usize = 64;

/// Makes one link sync, perhaps for an announcement that waits on it.
type Prompt = mpsc::Sender<Option<HeadAnnouncement>>;

pub(super) struct Reactor<N> {
    network: N,
    dialer: Dialer,
    gate: Arc<Gate>,
    replica: Arc<Replica>,
    log: Arc<AuditLog>,
    /// Each link by its id, and for a node's the way to make it sync.
    links: BTreeMap<u64, (Link, Option<Prompt>)>,
    /// The links to nodes.
    nodes: watch::Sender<Vec<Link>>,
    pub(super) addresses: watch::Sender<Vec<Multiaddr>>,
    /// Whether a link may be about to come up.
    pub(super) is_dialing: watch::Sender<bool>,
    /// News whose records have been fetched.
    fetched: (mpsc::Sender<HeadAnnouncement>, mpsc::Receiver<HeadAnnouncement>),
    /// One for each link to a node. It ends with its link, or says why that must close.
    tasks: JoinSet<Option<(u64, MeshError)>>,
    /// When a peer's login may have expired.
    next_expiry: Instant,
}

impl<N: Network> Reactor<N> {
    pub(super) fn new(
        network: N,
        (gate, log): (Arc<Gate>, Arc<AuditLog>),
        seeds: Vec<Multiaddr>,
        nodes: watch::Sender<Vec<Link>>,
    ) -> Self {
        Self {
            network,
            dialer: Dialer::new(gate.key, seeds),
            replica: gate.identity.replica.clone(),
            gate,
            log,
            links: BTreeMap::new(),
            nodes,
            addresses: watch::Sender::default(),
            is_dialing: watch::Sender::new(true),
            fetched: mpsc::channel(MAX_NEWS),
            tasks: JoinSet::new(),
            next_expiry: Instant::now(),
        }
    }

    pub(super) async fn run(mut self) {
        let mut team = self.replica.watch();
        let mut word = self.replica.last_contact().watch();
        let mut collateral = self.replica.collateral().watch();
        let mut next_dial = Instant::now();
        loop {
            tokio::select! {
                event = self.network.next() => if !self.on_event(event) { continue },
                Ok(()) = team.changed() => self.on_change(),
                Some(news) = self.fetched.1.recv() => {
                    self.network.pass_on(news);
                    continue;
                }
                Ok(()) = word.changed() => self.pass_on_word(),
                Ok(()) = collateral.changed() => self.prompt_all(),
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

    /// Makes the dials that are due, and says when more may be.
    fn dial(&mut self) -> Instant {
        let mut linked = HashMap::new();
        for link in self.nodes.borrow().iter() {
            *linked.entry(*link.peer().key()).or_default() |= !link.is_relayed();
        }
        let (ways, next) =
            self.dialer.poll(self.replica.team().as_deref(), &linked, Instant::now());
        ways.into_iter().for_each(|way| self.network.dial(way));
        self.is_dialing.send_replace(self.dialer.has_first_try_under_way());
        next
    }

    /// Says whether the event may have changed whom to dial.
    fn on_event(&mut self, event: Event) -> bool {
        match event {
            Event::Linked(link) => return self.on_linked(link),
            Event::Dialled(way, failure) => {
                self.dialer.ended(&way, failure, Instant::now());
                return true;
            }
            Event::Closed(link) => {
                self.links.remove(&link);
                self.on_links_changed();
                return true;
            }
            Event::Heard(news)
                if self.heads().is_some_and(|it| HeadAnnouncement::id_of(&it) == news.id) =>
            {
                self.network.pass_on(news);
            }
            Event::Heard(news) => self.prompt(&news.source, Some(news)),
            // What was announced before the subscription was known would be missed otherwise.
            Event::Subscribed(node) => self.prompt(&node, None),
            Event::Listening(addresses) => drop(self.addresses.send_replace(addresses)),
        }
        false
    }

    fn on_linked(&mut self, link: Link) -> bool {
        match link.peer().peer() {
            Peer::Node { .. } => self.gate.note(link.peer(), "peer.admit", "as a node".into()),
            Peer::Device => self.gate.note(link.peer(), "peer.admit", "as a device".into()),
            Peer::Departing => {
                self.gate.note(link.peer(), "peer.admit", "to hand over its log".into())
            }
            Peer::Guest => {}
        }
        let prompt = link.peer().node().map(|_| self.tend(link.clone()));
        let is_node = prompt.is_some();
        self.links.insert(link.id(), (link, prompt));
        self.on_links_changed();
        is_node
    }

    fn heads(&self) -> Option<Vec<u8>> {
        self.replica.team().map(|team| cbor::encode(&team.heads))
    }

    fn prompt(&self, node: &PublicKey, news: Option<HeadAnnouncement>) {
        let links = self.links.values().filter(|(link, _)| link.peer().key() == node);
        // Of several, an older one may lead to an address that the peer has left.
        if let Some((_, Some(prompt))) =
            links.max_by_key(|(link, _)| (!link.is_relayed(), link.id()))
        {
            // A full queue means that a sync is due anyway.
            let _ = prompt.try_send(news);
        }
    }

    /// Under a staleness limit, the neighbours are told at once that an admin has been heard from.
    fn pass_on_word(&self) {
        if self.replica.team().is_some_and(|team| team.staleness_limit.is_some()) {
            self.prompt_all();
        }
    }

    fn prompt_all(&self) {
        for prompt in self.links.values().filter_map(|(_, prompt)| prompt.as_ref()) {
            let _ = prompt.try_send(None);
        }
    }

    fn close(&mut self, id: u64, why: impl std::fmt::Display) {
        if let Some((link, _)) = self.links.remove(&id) {
            tracing::warn!("closing the connection to {:?}: {why}", link.peer().key());
            self.gate.note(link.peer(), "peer.close", why.to_string());
            self.network.close(id);
        }
    }

    fn on_change(&mut self) {
        self.on_links_changed();
        self.heads().into_iter().for_each(|heads| self.network.announce(heads));
    }

    /// Or each fault would leave relayed links behind, until every node had one to every gateway.
    fn close_spare_relays(&mut self) {
        let links = || self.links.values().map(|(link, _)| link);
        let relayed = links().filter(|link| link.is_relayed());
        let spare = relayed.filter(|link| links().any(|other| link.gives_way_to(other)));
        for id in spare.map(Link::id).collect::<Vec<_>>() {
            self.links.remove(&id);
            self.network.close(id);
        }
    }

    /// Closes the links that are spare or whose peers the ledger no longer trusts, and says which
    /// nodes are left.
    fn on_links_changed(&mut self) {
        self.close_spare_relays();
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
        let logins = devices.filter_map(|(link, _)| team.as_ref()?.login_of(link.peer().key()));
        let left = logins.map(|login| Duration::from_millis(login.expires.saturating_sub(now)));
        self.next_expiry = Instant::now() + left.fold(LONGEST_WAIT, Duration::min);
        let nodes =
            self.links.values().map(|(link, _)| link).filter(|link| link.peer().node().is_some());
        let nodes: Vec<Link> = nodes.cloned().collect();
        if self.nodes.borrow().iter().map(Link::id).ne(nodes.iter().map(Link::id)) {
            // Until the dialer has had its turn.
            self.is_dialing.send_replace(true);
            let old = self.nodes.send_replace(nodes);
            self.gate.identity.note_linked(old.iter().map(|link| *link.peer().key()));
        }
    }

    /// Starts what runs on a link to a node for as long as that lasts.
    fn tend(&mut self, link: Link) -> Prompt {
        let (prompt, prompted) = mpsc::channel(MAX_NEWS);
        let replica = self.replica.clone();
        let log = self.log.clone();
        let fetched = self.fetched.0.clone();
        let own = self.gate.key;
        self.tasks.spawn(async move {
            let why = tokio::select! {
                () = keep_synced(&link, &replica, prompted, fetched) => return None,
                () = audit::keep_copying(&link, &replica, &log, &own) => return None,
                () = link.given_up() => MeshError::Unreachable("it is silent".into()),
                why = vigil::keep(&link, &replica, &own) => why,
            };
            Some((link.id(), why))
        });
        prompt
    }
}

/// Syncs with a node at once, whenever it has news, and now and then regardless.
async fn keep_synced(
    link: &Link,
    replica: &Replica,
    mut prompted: mpsc::Receiver<Option<HeadAnnouncement>>,
    fetched: mpsc::Sender<HeadAnnouncement>,
) {
    let mut waiting = Vec::new();
    loop {
        let pause = match link.sync(replica).await {
            Ok(_) => {
                for news in waiting.drain(..).flatten() {
                    let _ = fetched.send(news).await;
                }
                ANTI_ENTROPY
            }
            Err(error) => {
                tracing::warn!("cannot sync with {:?}: {error}", link.peer().key());
                waiting.clear();
                RETRY
            }
        };
        if timeout(pause, prompted.recv_many(&mut waiting, MAX_NEWS)).await == Ok(0) {
            return;
        }
    }
}
