//! When what is sent from one place arrives at another.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use umbra_mesh::Multiaddr;

use crate::{chance, trace};

/// A computer's place on the network.
pub(crate) type Place = usize;

const RETRANSMISSION: Duration = Duration::from_millis(200);

static CUT: Mutex<BTreeMap<(Place, Place), Instant>> = Mutex::new(BTreeMap::new());
static POOR: Mutex<BTreeMap<Place, Poor>> = Mutex::new(BTreeMap::new());

/// A bad line to one place.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Poor {
    pub(crate) until: Instant,
    /// One packet in so many is lost.
    pub(crate) loss: usize,
    /// The most milliseconds that a packet is held.
    pub(crate) delay: u64,
}

pub(crate) fn address(place: Place) -> Multiaddr {
    format!("/memory/{place}").parse().unwrap()
}

pub(crate) fn place(address: &Multiaddr) -> Option<Place> {
    address.to_string().strip_prefix("/memory/")?.parse().ok()
}

/// Nothing gets from `from` to `to` for a time. The other way may be open.
pub(crate) fn cut(from: Place, to: Place, until: Instant) {
    CUT.lock().entry((from, to)).and_modify(|it| *it = until.max(*it)).or_insert(until);
}

pub(crate) fn spoil(place: Place, line: Poor) {
    POOR.lock().insert(place, line);
}

/// When something that is sent now arrives. As in TCP, what is lost is sent again, ever later.
pub(crate) fn arrival(from: Place, to: Place) -> Instant {
    let now = Instant::now();
    let mut arrival = CUT.lock().get(&(from, to)).map_or(now, |healed| now.max(*healed));
    for line in [from, to].map(|it| POOR.lock().get(&it).copied()).into_iter().flatten() {
        if now < line.until {
            let losses = (0..6).take_while(|_| chance::one_in(line.loss)).count();
            trace::add("packets lost", losses as u64);
            arrival += chance::milliseconds(0..line.delay) + RETRANSMISSION * ((1 << losses) - 1);
        }
    }
    arrival + chance::milliseconds(20..31)
}
