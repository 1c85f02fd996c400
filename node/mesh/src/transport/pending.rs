//! Bounds the memory of inbound connections that have not finished the handshake.
//!
//! A new connection is never turned away. When memory runs out, the source that uses the most loses
//! a connection, so peers that stall or send noise evict each other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;
use parking_lot::Mutex;
use tokio::sync::Notify;
use umbra_ledger::PublicKey;

/// The estimated memory of a connection that has not sent anything yet.
const BASE_COST: usize = 128 << 10;
const UNKNOWN_BUDGET: usize = 32 << 20;
/// Fits a redacted ledger of the largest size.
const KNOWN_BUDGET: usize = 256 << 20;

/// Whom a connection's memory is charged to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    /// An unknown peer's IPv4 address or IPv6 /64. All relayed connections share `None`.
    Address(Option<IpAddr>),
    Known(PublicKey),
}

#[derive(Default)]
pub(crate) struct PendingHandshakes {
    /// The oldest first.
    slots: Mutex<Vec<Entry>>,
}

struct Entry {
    source: Source,
    bytes: usize,
    evicted: Arc<Notify>,
}

/// One pending connection. Dropping the slot releases its memory.
pub(crate) struct Slot {
    pending: Arc<PendingHandshakes>,
    evicted: Arc<Notify>,
}

impl PendingHandshakes {
    pub(crate) fn insert(self: &Arc<Self>, from: &Multiaddr) -> Slot {
        let source = Source::Address(match from.iter().next() {
            Some(Protocol::Ip4(address)) => Some(address.into()),
            Some(Protocol::Ip6(address)) => Some(match address.to_ipv4_mapped() {
                Some(address) => address.into(),
                None => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
            }),
            _ => None,
        });
        let slot = Slot { pending: self.clone(), evicted: Arc::default() };
        self.slots.lock().push(Entry { source, bytes: 0, evicted: slot.evicted.clone() });
        slot.charge(BASE_COST);
        slot
    }
}

impl Slot {
    /// Charges the connection for bytes received.
    pub(crate) fn charge(&self, bytes: usize) {
        self.change(|entry| entry.bytes += bytes);
    }

    /// Moves the connection to the budget of known peers, where unknown peers cannot evict it.
    pub(crate) fn recognise(&self, key: PublicKey) {
        self.change(|entry| entry.source = Source::Known(key));
    }

    /// Resolves once the connection has been evicted.
    pub(crate) async fn evicted(&self) {
        self.evicted.notified().await;
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        let mut slots = self.pending.slots.lock();
        if let Some(entry) = slots.iter_mut().find(|it| Arc::ptr_eq(&it.evicted, &self.evicted)) {
            change(entry);
            let is_known = entry.is_known();
            while let Some(at) = next_to_evict(&slots, is_known) {
                slots.remove(at).evicted.notify_one();
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pending.slots.lock().retain(|it| !Arc::ptr_eq(&it.evicted, &self.evicted));
    }
}

impl Entry {
    fn is_known(&self) -> bool {
        matches!(self.source, Source::Known(_))
    }
}

/// If the known (or the unknown) peers are over their budget, picks the largest connection of the
/// source that uses the most. Of equal connections, it picks the oldest.
fn next_to_evict(slots: &[Entry], are_known: bool) -> Option<usize> {
    let these = || slots.iter().enumerate().filter(|(_, it)| it.is_known() == are_known);
    let budget = if are_known { KNOWN_BUDGET } else { UNKNOWN_BUDGET };
    if these().map(|(_, it)| it.bytes).sum::<usize>() <= budget {
        return None;
    }
    // Round sizes down, or a peer that has sent its hello would be evicted before a silent one.
    let size = |it: &Entry| it.bytes / BASE_COST;
    let mut taken = HashMap::<Source, usize>::new();
    these().for_each(|(_, it)| *taken.entry(it.source).or_default() += size(it));
    these().rev().max_by_key(|(_, it)| (taken[&it.source], size(it))).map(|(at, _)| at)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn connect(
        pending: &Arc<PendingHandshakes>,
        count: usize,
        from: impl Fn(usize) -> String,
    ) -> Vec<Slot> {
        (0..count).map(|at| pending.insert(&from(at).parse().unwrap())).collect()
    }

    fn surviving(slots: &[Slot]) -> usize {
        slots.iter().filter(|slot| slot.evicted().now_or_never().is_none()).count()
    }

    #[test]
    fn a_flood_from_one_network_evicts_only_its_own_connections() {
        let pending = Arc::default();
        let early = connect(&pending, 3, |_| "/ip4/192.0.2.1".into());
        let flood = connect(&pending, 5000, |at| format!("/ip6/2001:db8::{at:x}"));
        assert_eq!(
            (surviving(&early), surviving(&flood[..4747]), surviving(&flood[4747..])),
            (3, 0, 253)
        );
    }

    #[test]
    fn a_flood_from_many_networks_evicts_the_oldest_unknown_peer_and_no_known_one() {
        let pending = Arc::default();
        let early = connect(&pending, 2, |at| format!("/ip4/192.0.2.{at}"));
        early[0].recognise(PublicKey([1; 32]));
        let flood = connect(&pending, 5000, |at| format!("/ip6/2001:db8:{at:x}::1"));
        assert_eq!(
            (surviving(&early[..1]), surviving(&early[1..]), surviving(&flood)),
            (1, 0, 256)
        );
    }

    #[test]
    fn whoever_sends_most_goes_first_whether_known_or_not() {
        for (is_known, budget) in [(false, UNKNOWN_BUDGET), (true, KNOWN_BUDGET)] {
            let slots = connect(&Arc::default(), 2, |_| "/ip4/192.0.2.1".into());
            slots.iter().filter(|_| is_known).for_each(|it| it.recognise(PublicKey([1; 32])));
            slots[1].charge(budget - 2 * BASE_COST);
            assert_eq!(surviving(&slots), 2);
            slots[0].charge(1);
            assert_eq!((surviving(&slots[..1]), surviving(&slots[1..])), (1, 0));
        }
    }
}
