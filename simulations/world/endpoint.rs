//! One boot's network endpoint: it dials, runs the handshake, and maintains links.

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
    Accept, Channel, DialTarget, Event, HANDSHAKE_TIMEOUT, Handshaker, HeadAnnouncement, Network,
    Side,
};
use umbra_mesh::{Link, MeshError, Peer};

use crate::gossip::Gossip;
use crate::net::{self, Addr};
use crate::pipe::{End, Pipe};
use crate::{promises, rng, trace};

/// How long two pings take to go unanswered.
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(12);

static LISTENING: Mutex<BTreeMap<Addr, Arc<Endpoint>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Endpoint {
    pub(crate) addr: Addr,
    pub(crate) key: PublicKey,
    handshaker: Arc<Handshaker>,
    accept: Accept,
    ended: CancellationToken,
    pub(crate) events: mpsc::UnboundedSender<Event>,
    /// This side's end of each link, by link id.
    pub(crate) links: Mutex<BTreeMap<u64, End>>,
    /// The links of terminated nodes that have reconnected only to hand over their logs.
    departing: Mutex<BTreeSet<u64>>,
    pub(crate) gossip: Gossip,
}

/// Implements a node's [`Network`] with an endpoint and the receiver of its events.
pub(crate) struct SimNetwork(pub(crate) Arc<Endpoint>, mpsc::UnboundedReceiver<Event>);

/// One side of a connection.
struct HalfConnection {
    endpoint: Arc<Endpoint>,
    peer: Arc<Endpoint>,
    side: Side,
    ends: [End; 2],
    exporter: [u8; 32],
    opened: mpsc::UnboundedSender<Pipe>,
    accepted: mpsc::UnboundedReceiver<Pipe>,
}

impl Endpoint {
    pub(crate) fn start(
        addr: Addr,
        key: PublicKey,
        handshaker: Arc<Handshaker>,
        accept: Accept,
        ended: CancellationToken,
    ) -> SimNetwork {
        let (events, receiver) = mpsc::unbounded_channel();
        let endpoint = Self {
            addr,
            key,
            handshaker,
            accept,
            ended,
            events,
            links: Mutex::default(),
            departing: Mutex::default(),
            gossip: Gossip::default(),
        };
        SimNetwork(Arc::new(endpoint), receiver)
    }

    pub(crate) fn listen(self: &Arc<Self>) {
        LISTENING.lock().insert(self.addr, self.clone());
        let _ = self.events.send(Event::Listening(vec![net::address(self.addr)]));
    }

    /// Connects to the listener at `addr`. If `wanted` is given, the listener must have that key.
    pub(crate) async fn connect(
        self: Arc<Self>,
        addr: Addr,
        wanted: Option<PublicKey>,
    ) -> Result<(Link, Arc<Team>), MeshError> {
        let unreachable = |why: &str| MeshError::Unreachable(why.into());
        let connect = async {
            // The round trips of TCP and TLS.
            for (from, to) in [(self.addr, addr), (addr, self.addr)].repeat(2) {
                sleep_until(net::arrival(from, to)).await;
            }
            let peer = LISTENING.lock().get(&addr).cloned();
            let is_wanted = |it: &Arc<Self>| wanted.is_none_or(|key| key == it.key);
            let peer = peer.filter(|it| !it.ended.is_cancelled() && it.key != self.key);
            let peer = peer.filter(is_wanted).ok_or_else(|| unreachable("connection refused"))?;
            let (near, far) = HalfConnection::both(self.clone(), peer);
            let [ours, theirs] = Pipe::between(near.ends.each_ref(), true);
            trace::count("handshakes begun");
            tokio::spawn(timeout(HANDSHAKE_TIMEOUT, far.attest(theirs)));
            near.attest(ours).await
        };
        timeout(HANDSHAKE_TIMEOUT, connect).await.unwrap_or_else(|_| Err(unreachable("timed out")))
    }

    /// This side's ends of the links on which it serves every request.
    pub(crate) fn serving(&self) -> Vec<End> {
        let departing = self.departing.lock();
        let links = self.links.lock();
        links.iter().filter(|(id, _)| !departing.contains(id)).map(|(_, end)| end.clone()).collect()
    }

    /// Closes the links to `addr`, as unanswered pings would.
    pub(crate) fn time_out_links(&self, addr: Addr) {
        self.links.lock().values().filter(|it| it.there == addr).for_each(|it| it.closed.cancel());
    }
}

impl HalfConnection {
    fn both(dialer: Arc<Endpoint>, listener: Arc<Endpoint>) -> (Self, Self) {
        let near = End::new(dialer.addr, listener.addr, &dialer.ended);
        let far = End::new(listener.addr, dialer.addr, &listener.ended);
        let (to_near, at_near) = mpsc::unbounded_channel();
        let (to_far, at_far) = mpsc::unbounded_channel();
        let exporter = umbra_ledger::random();
        let half = |[own, peer]: [&Arc<Endpoint>; 2], side, ends: [&End; 2], opened, accepted| {
            let ends = ends.map(End::clone);
            tokio::spawn(propagate_close(ends.clone(), own.clone()));
            Self {
                endpoint: own.clone(),
                peer: peer.clone(),
                side,
                ends,
                exporter,
                opened,
                accepted,
            }
        };
        (
            half([&dialer, &listener], Side::Dialer, [&near, &far], to_far, at_near),
            half([&listener, &dialer], Side::Listener, [&far, &near], to_near, at_far),
        )
    }

    async fn attest(mut self, pipe: Pipe) -> Result<(Link, Arc<Team>), MeshError> {
        let endpoint = self.endpoint.clone();
        let [end, far] = self.ends.clone();
        let closes = end.closed.clone().drop_guard();
        let Self { side, exporter, .. } = self;
        let channel = Channel { side, exporter, local: endpoint.key, remote: self.peer.key };
        let (admitted, team) =
            endpoint.handshaker.attest(&mut pipe.compat(), channel, || {}).await?;
        promises::admitted(endpoint.addr, end.there, &team);

        let admitted = Arc::new(admitted);
        let (link, mut openings) = Link::new(admitted.clone(), false);
        let id = link.id();
        endpoint.links.lock().insert(id, end.clone());
        endpoint.departing.lock().extend(matches!(admitted.peer(), Peer::Departing).then_some(id));
        let _ = endpoint.events.send(Event::Linked(link.clone()));
        if admitted.node().is_some() {
            Gossip::join(&endpoint, id, &self.peer, &self.ends);
        }
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    () = end.closed.cancelled() => break,
                    Some(pipe) = self.accepted.recv() => (endpoint.accept)(admitted.clone(), Box::new(pipe)),
                    Some(opening) = openings.recv() => {
                        let [ours, theirs] = Pipe::between([&end, &far], false);
                        let _ = (self.opened.send(theirs), opening.send(Ok(Box::new(ours))));
                    }
                }
            }
            drop(closes);
            endpoint.links.lock().remove(&id);
            endpoint.gossip.leave(id);
            let _ = endpoint.events.send(Event::Closed(id));
        });
        Ok((link, team))
    }
}

/// Closes the far end after the near end. After a crash, the peer may notice only when its pings
/// time out.
async fn propagate_close([near, far]: [End; 2], endpoint: Arc<Endpoint>) {
    near.closed.cancelled().await;
    if endpoint.ended.is_cancelled() && rng::one_in(2) {
        sleep(PING_TIMEOUT).await;
    }
    sleep_until(near.send(&[]).max(Instant::now()) + Duration::from_millis(1)).await;
    far.closed.cancel();
}

impl Network for SimNetwork {
    fn dial(&mut self, target: DialTarget) {
        let endpoint = self.0.clone();
        let resolved = match &target {
            DialTarget::Direct(key, addresses) => {
                addresses.iter().find_map(net::parse).zip(Some(Some(*key)))
            }
            DialTarget::AnyNode(address) => net::parse(address).zip(Some(None)),
            DialTarget::Relayed(_) => None,
        };
        tokio::spawn(async move {
            let failure = match resolved {
                Some((addr, wanted)) => endpoint.clone().connect(addr, wanted).await.err(),
                None => Some(MeshError::Unreachable("this network has no relays".into())),
            };
            let _ = endpoint.events.send(Event::Dialled(target, failure));
        });
    }

    fn close(&mut self, link: u64) {
        self.0.links.lock().get(&link).inspect(|end| end.closed.cancel());
    }

    fn announce(&mut self, heads: Vec<u8>) {
        self.0.gossip.publish(self.0.key, heads);
    }

    fn forward(&mut self, announcement: HeadAnnouncement) {
        self.0.gossip.forward(self.0.key, announcement);
    }

    async fn next(&mut self) -> Event {
        self.1.recv().await.expect("the endpoint holds a sender")
    }
}
