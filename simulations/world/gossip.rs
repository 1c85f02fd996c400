//! A model of gossipsub with its default settings: a message's author tells every neighbour, others
//! tell their few mesh neighbours at once, and offer it to some of the rest in three heartbeats.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use umbra_ledger::{Hash, PublicKey};
use umbra_mesh::network::{Event, HeadAnnouncement};

use crate::chance;
use crate::pipe::End;
use crate::station::Station;

/// How many mesh neighbours a node looks for, and how many it takes.
const DEGREE: usize = 6;
const MOST: usize = 12;
const HEARTBEAT: Duration = Duration::from_secs(1);
const MEMORY: Duration = Duration::from_secs(60);
/// About what a message's topic and framing take, or an offer.
const ENVELOPE: [u8; 60] = [0; 60];

#[derive(Default)]
pub(crate) struct Gossip {
    /// By the id of the link.
    neighbours: Mutex<BTreeMap<u64, Neighbour>>,
    seen: Mutex<BTreeMap<Hash, (Instant, Vec<u8>)>>,
}

#[derive(Clone)]
struct Neighbour {
    station: Weak<Station>,
    key: PublicKey,
    ends: [End; 2],
    is_in_mesh: bool,
}

impl Gossip {
    /// The side that joins first decides whether the link is in the mesh.
    pub(crate) fn join(own: &Station, link: u64, peer: &Arc<Station>, ends: &[End; 2]) {
        let degrees = [own, peer].map(|it| it.gossip.all().filter(|it| it.is_in_mesh).count());
        let is_wanted =
            degrees.iter().any(|it| *it < DEGREE) && degrees.iter().all(|it| *it < MOST);
        let decided = peer.gossip.all().filter(|it| it.key == own.key).last();
        let is_in_mesh = decided.map_or(is_wanted, |it| it.is_in_mesh);
        let station = Arc::downgrade(peer);
        let key = peer.key;
        let ends = ends.clone();
        own.gossip.neighbours.lock().insert(link, Neighbour { station, key, ends, is_in_mesh });
        let _ = own.events.send(Event::Subscribed(key));
    }

    pub(crate) fn leave(&self, link: u64) {
        self.neighbours.lock().remove(&link);
    }

    pub(crate) fn publish(&self, own: PublicKey, heads: Vec<u8>) {
        if self.note(&heads) {
            self.all().for_each(|it| _ = tokio::spawn(it.tell(own, heads.clone())));
        }
    }

    pub(crate) fn forward(&self, own: PublicKey, news: HeadAnnouncement) {
        let Some((_, heads)) = self.seen.lock().get(&news.id).cloned() else { return };
        let (mesh, rest): (Vec<_>, Vec<_>) =
            self.all().filter(|it| it.key != news.source).partition(|it| it.is_in_mesh);
        mesh.into_iter().for_each(|it| _ = tokio::spawn(it.tell(own, heads.clone())));
        let offers = DEGREE.max(rest.len() / 4);
        let first = chance::milliseconds(0..1000);
        for beat in 0..3 {
            for neighbour in rest.iter().filter(|_| chance::below(rest.len()) < offers) {
                tokio::spawn(neighbour.clone().offer(first + beat * HEARTBEAT, own, heads.clone()));
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = Neighbour> + use<> {
        Vec::from_iter(self.neighbours.lock().values().cloned()).into_iter()
    }

    fn has_seen(&self, heads: &[u8]) -> bool {
        self.seen
            .lock()
            .get(&HeadAnnouncement::id_of(heads))
            .is_some_and(|(at, _)| at.elapsed() < MEMORY)
    }

    /// Says whether it is news.
    fn note(&self, heads: &[u8]) -> bool {
        let is_news = !self.has_seen(heads);
        if is_news {
            self.seen
                .lock()
                .insert(HeadAnnouncement::id_of(heads), (Instant::now(), heads.to_vec()));
        }
        is_news
    }
}

impl Neighbour {
    /// Gives its station once `bytes` have gone from one of the ends to the other.
    async fn carry(&self, from: usize, bytes: &[u8]) -> Option<Arc<Station>> {
        let is_open = |end: usize| (!self.ends[end].closed.is_cancelled()).then_some(());
        is_open(from)?;
        sleep_until(self.ends[from].send(&[&ENVELOPE, bytes].concat())).await;
        is_open(1 - from).and(self.station.upgrade())
    }

    async fn tell(self, source: PublicKey, heads: Vec<u8>) {
        if let Some(station) = self.carry(0, &heads).await.filter(|it| it.gossip.note(&heads)) {
            let _ = station.events.send(Event::Heard(HeadAnnouncement {
                id: HeadAnnouncement::id_of(&heads),
                source,
            }));
        }
    }

    async fn offer(self, after: Duration, source: PublicKey, heads: Vec<u8>) {
        sleep(after).await;
        let is_wanted = self.carry(0, &[]).await.is_some_and(|it| !it.gossip.has_seen(&heads));
        if is_wanted && self.carry(1, &[]).await.is_some() {
            self.tell(source, heads).await;
        }
    }
}
