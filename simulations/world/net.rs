//! The network model: latency, packet loss and partitions.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use umbra_mesh::Multiaddr;

use crate::{rng, trace};

/// A computer's address on the simulated network.
pub(crate) type Addr = usize;

const RETRANSMISSION: Duration = Duration::from_millis(200);

static PARTITIONS: Mutex<BTreeMap<(Addr, Addr), Instant>> = Mutex::new(BTreeMap::new());
static DEGRADED: Mutex<BTreeMap<Addr, Degraded>> = Mutex::new(BTreeMap::new());

/// A lossy and slow line to one address.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Degraded {
    pub(crate) until: Instant,
    /// One packet in this many is lost.
    pub(crate) loss: usize,
    /// The longest extra delay, in milliseconds.
    pub(crate) delay: u64,
}

pub(crate) fn address(addr: Addr) -> Multiaddr {
    format!("/memory/{addr}").parse().unwrap()
}

pub(crate) fn parse(address: &Multiaddr) -> Option<Addr> {
    address.to_string().strip_prefix("/memory/")?.parse().ok()
}

/// Blocks traffic from `from` to `to` until `until`. The reverse direction is not affected.
pub(crate) fn cut(from: Addr, to: Addr, until: Instant) {
    PARTITIONS.lock().entry((from, to)).and_modify(|it| *it = until.max(*it)).or_insert(until);
}

pub(crate) fn degrade(addr: Addr, line: Degraded) {
    DEGRADED.lock().insert(addr, line);
}

/// The arrival time of a packet that is sent now. As in TCP, a lost packet is retransmitted with
/// exponential backoff.
pub(crate) fn arrival(from: Addr, to: Addr) -> Instant {
    let now = Instant::now();
    let mut arrival = PARTITIONS.lock().get(&(from, to)).map_or(now, |healed| now.max(*healed));
    for line in [from, to].map(|it| DEGRADED.lock().get(&it).copied()).into_iter().flatten() {
        if now < line.until {
            let losses = (0..6).take_while(|_| rng::one_in(line.loss)).count();
            trace::add("packets lost", losses as u64);
            arrival += rng::milliseconds(0..line.delay) + RETRANSMISSION * ((1 << losses) - 1);
        }
    }
    arrival + rng::milliseconds(20..31)
}
