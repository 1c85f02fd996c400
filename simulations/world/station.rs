//! One boot's presence on the network: dialling, passing the gate, and keeping links.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::compat::FuturesAsyncReadCompatExt;
use tokio_util::sync::CancellationToken;
use umbra_ledger::{PublicKey, Team};
use umbra_mesh::network::{
    Accept, Channel, Event, Gate, HANDSHAKE_TIMEOUT, HeadAnnouncement, Network, Side, Way,
};
use umbra_mesh::{Link, MeshError, Peer};

use crate::gossip::Gossip;
use crate::net::{self, Place};
use crate::pipe::{End, Pipe};
use crate::{chance, promises, trace};

/// How long two pings take to go unanswered.
pub(crate) const SILENCE: Duration = Duration::from_secs(12);

static LISTENING: Mutex<BTreeMap<Place, Arc<Station>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Station {
    pub(crate) place: Place,
    pub(crate) key: PublicKey,
    gate: Arc<Gate>,
    accept: Accept,
    over: CancellationToken,
    pub(crate) events: mpsc::UnboundedSender<Event>,
    /// Its end of each link, by the link's id.
    pub(crate) links: Mutex<BTreeMap<u64, End>>,
    /// The links of nodes that have come back only to hand over their logs.
    departing: Mutex<BTreeSet<u64>>,
    pub(crate) gossip: Gossip,
}

/// A station as a node's network.
pub(crate) struct Aerial(pub(crate) Arc<Station>, mpsc::UnboundedReceiver<Event>);

/// What one side of a connection has of it.
struct Half {
    station: Arc<Station>,
    peer: Arc<Station>,
    side: Side,
    ends: [End; 2],
    exporter: [u8; 32],
    opened: mpsc::UnboundedSender<Pipe>,
    accepted: mpsc::UnboundedReceiver<Pipe>,
}

impl Station {
    pub(crate) fn start(
        (place, key): (Place, PublicKey),
        (gate, accept): (Arc<Gate>, Accept),
        over: CancellationToken,
    ) -> Aerial {
        let (events, heard) = mpsc::unbounded_channel();
        let (links, gossip) = Default::default();
        let departing = Mutex::default();
        Aerial(
            Arc::new(Self { place, key, gate, accept, over, events, links, departing, gossip }),
            heard,
        )
    }

    pub(crate) fn listen(self: &Arc<Self>) {
        LISTENING.lock().insert(self.place, self.clone());
        let _ = self.events.send(Event::Listening(vec![net::address(self.place)]));
    }

    /// Connects to whoever listens at `place`, if that has the key which is `wanted`.
    pub(crate) async fn connect(
        self: Arc<Self>,
        place: Place,
        wanted: Option<PublicKey>,
    ) -> Result<(Link, Arc<Team>), MeshError> {
        let unreachable = |why: &str| MeshError::Unreachable(why.into());
        let connect = async {
            // The round trips of TCP and TLS.
            for (from, to) in [(self.place, place), (place, self.place)].repeat(2) {
                sleep_until(net::arrival(from, to)).await;
            }
            let peer = LISTENING.lock().get(&place).cloned();
            let is_wanted = |it: &Arc<Self>| wanted.is_none_or(|key| key == it.key);
            let peer = peer.filter(|it| !it.over.is_cancelled() && it.key != self.key);
            let peer = peer.filter(is_wanted).ok_or_else(|| unreachable("connection refused"))?;
            let (near, far) = Half::both(self.clone(), peer);
            let [ours, theirs] = Pipe::between(near.ends.each_ref(), true);
            trace::count("handshakes begun");
            tokio::spawn(timeout(HANDSHAKE_TIMEOUT, far.attest(theirs)));
            near.attest(ours).await
        };
        timeout(HANDSHAKE_TIMEOUT, connect).await.unwrap_or_else(|_| Err(unreachable("timed out")))
    }

    /// Its ends of the links over which it serves a peer.
    pub(crate) fn serving(&self) -> Vec<End> {
        let departing = self.departing.lock();
        let links = self.links.lock();
        links.iter().filter(|(id, _)| !departing.contains(id)).map(|(_, end)| end.clone()).collect()
    }

    /// Closes its links to `place`, as the pings would after a silence.
    pub(crate) fn give_up_on(&self, place: Place) {
        self.links.lock().values().filter(|it| it.there == place).for_each(|it| it.closed.cancel());
    }
}

impl Half {
    fn both(dialer: Arc<Station>, listener: Arc<Station>) -> (Self, Self) {
        let near = End::new(dialer.place, listener.place, &dialer.over);
        let far = End::new(listener.place, dialer.place, &listener.over);
        let (to_near, at_near) = mpsc::unbounded_channel();
        let (to_far, at_far) = mpsc::unbounded_channel();
        let exporter = umbra_ledger::random();
        let half = |station: &Arc<Station>,
                    peer: &Arc<Station>,
                    side,
                    ends: [&End; 2],
                    opened,
                    accepted| {
            let station = station.clone();
            let peer = peer.clone();
            let ends = ends.map(End::clone);
            tokio::spawn(pass_on_closing(ends.clone(), Arc::clone(&station)));
            Self { station, peer, side, ends, exporter, opened, accepted }
        };
        (
            half(&dialer, &listener, Side::Dialer, [&near, &far], to_far, at_near),
            half(&listener, &dialer, Side::Listener, [&far, &near], to_near, at_far),
        )
    }

    async fn attest(mut self, pipe: Pipe) -> Result<(Link, Arc<Team>), MeshError> {
        let station = self.station.clone();
        let [end, far] = self.ends.clone();
        let closes = end.closed.clone().drop_guard();
        let side = self.side;
        let exporter = self.exporter;
        let channel = Channel { side, exporter, local: station.key, remote: self.peer.key };
        let (admitted, team) = station.gate.attest(&mut pipe.compat(), channel, || {}).await?;
        promises::admitted(station.place, end.there, &team);

        let admitted = Arc::new(admitted);
        let (link, mut openings) = Link::new(admitted.clone(), false);
        let id = link.id();
        station.links.lock().insert(id, end.clone());
        station.departing.lock().extend(matches!(admitted.peer(), Peer::Departing).then_some(id));
        let _ = station.events.send(Event::Linked(link.clone()));
        if admitted.node().is_some() {
            Gossip::join(&station, id, &self.peer, &self.ends);
        }
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    () = end.closed.cancelled() => break,
                    Some(pipe) = self.accepted.recv() => (station.accept)(admitted.clone(), Box::new(pipe)),
                    Some(opening) = openings.recv() => {
                        let [ours, theirs] = Pipe::between([&end, &far], false);
                        let _ = (self.opened.send(theirs), opening.send(Ok(Box::new(ours))));
                    }
                }
            }
            drop(closes);
            station.links.lock().remove(&id);
            station.gossip.leave(id);
            let _ = station.events.send(Event::Closed(id));
        });
        Ok((link, team))
    }
}

/// A computer that stops dead may or may not get to say so.
async fn pass_on_closing([near, far]: [End; 2], station: Arc<Station>) {
    near.closed.cancelled().await;
    if station.over.is_cancelled() && chance::one_in(2) {
        sleep(SILENCE).await;
    }
    sleep_until(near.send(&[]).max(Instant::now()) + Duration::from_millis(1)).await;
    far.closed.cancel();
}

impl Network for Aerial {
    fn dial(&mut self, way: Way) {
        let station = self.0.clone();
        let target = match &way {
            Way::Direct(key, addresses) => {
                addresses.iter().find_map(net::place).zip(Some(Some(*key)))
            }
            Way::Anyone(address) => net::place(address).zip(Some(None)),
            Way::Relayed(_) => None,
        };
        tokio::spawn(async move {
            let failure = match target {
                Some((place, wanted)) => station.clone().connect(place, wanted).await.err(),
                None => Some(MeshError::Unreachable("this network has no relays".into())),
            };
            let _ = station.events.send(Event::Dialled(way, failure));
        });
    }

    fn close(&mut self, link: u64) {
        self.0.links.lock().get(&link).inspect(|end| end.closed.cancel());
    }

    fn announce(&mut self, heads: Vec<u8>) {
        self.0.gossip.publish(self.0.key, heads);
    }

    fn pass_on(&mut self, news: HeadAnnouncement) {
        self.0.gossip.forward(self.0.key, news);
    }

    async fn next(&mut self) -> Event {
        self.1.recv().await.expect("the station holds a sender")
    }
}
