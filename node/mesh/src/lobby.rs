//! The connections that others have made and that have not passed the handshake yet.
//!
//! A lobby is never full for a newcomer. Whoever takes up the most room makes way, so that those who
//! stall or send noise push out one another.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;
use parking_lot::Mutex;
use tokio::sync::Notify;
use umbra_ledger::PublicKey;

/// What a connection is reckoned to hold before it has said anything.
const BUFFERS: usize = 128 << 10;
const ROOM_FOR_STRANGERS: usize = 32 << 20;
/// It takes an outline of the largest size.
const ROOM_FOR_THE_KNOWN: usize = 256 << 20;

/// Who is charged for a seat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    /// A stranger's IPv4 address or IPv6 network. A relayed one has neither.
    Address(Option<IpAddr>),
    Known(PublicKey),
}

#[derive(Default)]
pub(crate) struct Lobby {
    /// The oldest first.
    seats: Mutex<Vec<Entry>>,
}

struct Entry {
    source: Source,
    bytes: usize,
    evicted: Arc<Notify>,
}

/// One connection's place, until it is dropped.
pub(crate) struct Seat {
    lobby: Arc<Lobby>,
    evicted: Arc<Notify>,
}

impl Lobby {
    pub(crate) fn enter(self: &Arc<Self>, from: &Multiaddr) -> Seat {
        let source = Source::Address(match from.iter().next() {
            Some(Protocol::Ip4(address)) => Some(address.into()),
            Some(Protocol::Ip6(address)) => Some(match address.to_ipv4_mapped() {
                Some(address) => address.into(),
                None => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
            }),
            _ => None,
        });
        let seat = Seat { lobby: self.clone(), evicted: Arc::default() };
        self.seats.lock().push(Entry { source, bytes: 0, evicted: seat.evicted.clone() });
        seat.charge(BUFFERS);
        seat
    }
}

impl Seat {
    /// Counts bytes that have come.
    pub(crate) fn charge(&self, bytes: usize) {
        self.change(|entry| entry.bytes += bytes);
    }

    /// Takes it out of the strangers' reach.
    pub(crate) fn recognise(&self, key: PublicKey) {
        self.change(|entry| entry.source = Source::Known(key));
    }

    /// Resolves once it has had to make way.
    pub(crate) async fn evicted(&self) {
        self.evicted.notified().await;
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        let mut seats = self.lobby.seats.lock();
        if let Some(entry) = seats.iter_mut().find(|it| Arc::ptr_eq(&it.evicted, &self.evicted)) {
            change(entry);
            let is_known = entry.is_known();
            while let Some(at) = next_to_go(&seats, is_known) {
                seats.remove(at).evicted.notify_one();
            }
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.lobby.seats.lock().retain(|it| !Arc::ptr_eq(&it.evicted, &self.evicted));
    }
}

impl Entry {
    fn is_known(&self) -> bool {
        matches!(self.source, Source::Known(_))
    }
}

/// If they take too much room: of the source that takes most, the largest seat, or else the oldest.
fn next_to_go(seats: &[Entry], are_known: bool) -> Option<usize> {
    let these = || seats.iter().enumerate().filter(|(_, it)| it.is_known() == are_known);
    let room = if are_known { ROOM_FOR_THE_KNOWN } else { ROOM_FOR_STRANGERS };
    if these().map(|(_, it)| it.bytes).sum::<usize>() <= room {
        return None;
    }
    // A hello is too small to count, or it would be held against whoever has sent one.
    let size = |it: &Entry| it.bytes / BUFFERS;
    let mut taken = HashMap::<Source, usize>::new();
    these().for_each(|(_, it)| *taken.entry(it.source).or_default() += size(it));
    these().rev().max_by_key(|(_, it)| (taken[&it.source], size(it))).map(|(at, _)| at)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn crowd(lobby: &Arc<Lobby>, count: usize, from: impl Fn(usize) -> String) -> Vec<Seat> {
        (0..count).map(|at| lobby.enter(&from(at).parse().unwrap())).collect()
    }

    fn left(seats: &[Seat]) -> usize {
        seats.iter().filter(|seat| seat.evicted().now_or_never().is_none()).count()
    }

    #[test]
    fn a_crowd_from_one_network_pushes_out_only_its_own() {
        let lobby = Arc::default();
        let early = crowd(&lobby, 3, |_| "/ip4/192.0.2.1".into());
        let flood = crowd(&lobby, 5000, |at| format!("/ip6/2001:db8::{at:x}"));
        assert_eq!((left(&early), left(&flood[..4747]), left(&flood[4747..])), (3, 0, 253));
    }

    #[test]
    fn a_crowd_from_many_networks_pushes_out_the_oldest_stranger_and_nobody_who_is_known() {
        let lobby = Arc::default();
        let early = crowd(&lobby, 2, |at| format!("/ip4/192.0.2.{at}"));
        early[0].recognise(PublicKey([1; 32]));
        let flood = crowd(&lobby, 5000, |at| format!("/ip6/2001:db8:{at:x}::1"));
        assert_eq!((left(&early[..1]), left(&early[1..]), left(&flood)), (1, 0, 256));
    }

    #[test]
    fn whoever_sends_most_goes_first_whether_known_or_not() {
        for (is_known, room) in [(false, ROOM_FOR_STRANGERS), (true, ROOM_FOR_THE_KNOWN)] {
            let seats = crowd(&Arc::default(), 2, |_| "/ip4/192.0.2.1".into());
            seats.iter().filter(|_| is_known).for_each(|it| it.recognise(PublicKey([1; 32])));
            seats[1].charge(room - 2 * BUFFERS);
            assert_eq!(left(&seats), 2);
            seats[0].charge(1);
            assert_eq!((left(&seats[..1]), left(&seats[1..])), (1, 0));
        }
    }
}
