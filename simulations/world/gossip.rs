//! A model of gossipsub with its default settings. The author of a message sends it to every
//! neighbour. Other nodes forward it to their mesh neighbours at once, and advertise it (IHAVE) to
//! some of the rest during three heartbeats.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use umbra_ledger::{Hash, PublicKey};
use umbra_mesh::network::{Event, HeadAnnouncement};

use crate::endpoint::Endpoint;
use crate::pipe::End;
use crate::rng;

/// How many mesh neighbours a node seeks, and the most that it accepts.
const DEGREE: usize = 6;
const MAX_DEGREE: usize = 12;
const HEARTBEAT: Duration = Duration::from_secs(1);
const SEEN_TTL: Duration = Duration::from_secs(60);
/// The approximate size of a message's topic and framing, or of an advertisement.
const ENVELOPE: [u8; 60] = [0; 60];

#[derive(Default)]
pub(crate) struct Gossip {
    /// By the id of the link.
    neighbours: Mutex<BTreeMap<u64, Neighbour>>,
    seen: Mutex<BTreeMap<Hash, (Instant, Vec<u8>)>>,
}

#[derive(Clone)]
struct Neighbour {
    endpoint: Weak<Endpoint>,
    key: PublicKey,
    ends: [End; 2],
    is_in_mesh: bool,
}

impl Gossip {
    /// The side that joins first decides whether the link is in the mesh.
    pub(crate) fn join(own: &Endpoint, link: u64, peer: &Arc<Endpoint>, ends: &[End; 2]) {
        let degrees = [own, peer].map(|it| it.gossip.all().filter(|it| it.is_in_mesh).count());
        let is_wanted =
            degrees.iter().any(|it| *it < DEGREE) && degrees.iter().all(|it| *it < MAX_DEGREE);
        let decided = peer.gossip.all().filter(|it| it.key == own.key).last();
        let is_in_mesh = decided.map_or(is_wanted, |it| it.is_in_mesh);
        let endpoint = Arc::downgrade(peer);
        let key = peer.key;
        let ends = ends.clone();
        own.gossip.neighbours.lock().insert(link, Neighbour { endpoint, key, ends, is_in_mesh });
        let _ = own.events.send(Event::Subscribed(key));
    }

    pub(crate) fn leave(&self, link: u64) {
        self.neighbours.lock().remove(&link);
    }

    pub(crate) fn publish(&self, own: PublicKey, heads: Vec<u8>) {
        if self.mark_seen(&heads) {
            self.all().for_each(|it| _ = tokio::spawn(it.deliver(own, heads.clone())));
        }
    }

    pub(crate) fn forward(&self, own: PublicKey, announcement: HeadAnnouncement) {
        let Some((_, heads)) = self.seen.lock().get(&announcement.id).cloned() else { return };
        let (mesh, rest): (Vec<_>, Vec<_>) =
            self.all().filter(|it| it.key != announcement.source).partition(|it| it.is_in_mesh);
        mesh.into_iter().for_each(|it| _ = tokio::spawn(it.deliver(own, heads.clone())));
        let advertisements = DEGREE.max(rest.len() / 4);
        let first = rng::milliseconds(0..1000);
        for beat in 0..3 {
            for neighbour in rest.iter().filter(|_| rng::below(rest.len()) < advertisements) {
                tokio::spawn(neighbour.clone().advertise(
                    first + beat * HEARTBEAT,
                    own,
                    heads.clone(),
                ));
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = Neighbour> + use<> {
        Vec::from_iter(self.neighbours.lock().values().cloned()).into_iter()
    }

    fn has_seen(&self, heads: &[u8]) -> bool {
        let id = HeadAnnouncement::id_of(heads);
        self.seen.lock().get(&id).is_some_and(|(at, _)| at.elapsed() < SEEN_TTL)
    }

    /// Marks `heads` as seen, and returns whether they were new.
    fn mark_seen(&self, heads: &[u8]) -> bool {
        let is_new = !self.has_seen(heads);
        if is_new {
            let id = HeadAnnouncement::id_of(heads);
            self.seen.lock().insert(id, (Instant::now(), heads.to_vec()));
        }
        is_new
    }
}

impl Neighbour {
    /// Sends `bytes` from the end `from` to the other, and returns the neighbour if they arrive.
    async fn transmit(&self, from: usize, bytes: &[u8]) -> Option<Arc<Endpoint>> {
        let is_open = |end: usize| (!self.ends[end].closed.is_cancelled()).then_some(());
        is_open(from)?;
        sleep_until(self.ends[from].send(&[&ENVELOPE, bytes].concat())).await;
        is_open(1 - from).and(self.endpoint.upgrade())
    }

    async fn deliver(self, source: PublicKey, heads: Vec<u8>) {
        if let Some(endpoint) =
            self.transmit(0, &heads).await.filter(|it| it.gossip.mark_seen(&heads))
        {
            let id = HeadAnnouncement::id_of(&heads);
            let _ = endpoint.events.send(Event::Announced(HeadAnnouncement { id, source }));
        }
    }

    async fn advertise(self, after: Duration, source: PublicKey, heads: Vec<u8>) {
        sleep(after).await;
        let is_wanted = self.transmit(0, &[]).await.is_some_and(|it| !it.gossip.has_seen(&heads));
        if is_wanted && self.transmit(1, &[]).await.is_some() {
            self.deliver(source, heads).await;
        }
    }
}
