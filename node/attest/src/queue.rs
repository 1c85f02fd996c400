//! A fair queue for the quoting hardware, which makes about one quote a second.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, Semaphore};
use umbra_ledger::{Evidence, PublicKey};

use crate::{QuoteError, Quoter, ReportData};

/// Short enough that the last request is served within the handshake's timeout of 30 s.
const MAX_WAITING: usize = 20;
const RESERVED_SLOTS: usize = 12;

/// A quoter behind a bounded queue, in which each peer has at most one slot. A cancelled request
/// frees its slot and costs no quote.
pub struct QuoteQueue {
    quoter: Mutex<Arc<dyn Quoter>>,
    slots: Semaphore,
    count: AtomicU64,
    peers: parking_lot::Mutex<HashMap<PublicKey, Weak<Mutex<()>>>>,
}

impl QuoteQueue {
    /// An empty queue in front of `quoter`.
    pub fn new(quoter: Arc<dyn Quoter>) -> Self {
        let slots = Semaphore::new(MAX_WAITING);
        Self {
            quoter: Mutex::new(quoter),
            slots,
            count: AtomicU64::new(0),
            peers: Default::default(),
        }
    }

    /// Evidence for `peer` that carries `report_data`.
    pub async fn get(
        &self,
        peer: &PublicKey,
        report_data: &ReportData,
    ) -> Result<Evidence, QuoteError> {
        let lock = self.peer_lock(peer);
        let _guard = lock.lock().await;
        let _slot = self.slots.try_acquire().map_err(|_| QuoteError::Busy)?;
        let quoter = self.quoter.lock().await;
        self.count.fetch_add(1, Ordering::Relaxed);
        quoter.quote(*report_data).await
    }

    /// How many quotes have been made.
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    /// Whether only the reserved slots are left, so that peers who can retry should be refused.
    pub fn is_congested(&self) -> bool {
        self.slots.available_permits() <= RESERVED_SLOTS
    }

    fn peer_lock(&self, peer: &PublicKey) -> Arc<Mutex<()>> {
        let mut peers = self.peers.lock();
        peers.retain(|_, lock| lock.strong_count() > 0);
        let lock = peers.get(peer).and_then(Weak::upgrade).unwrap_or_default();
        peers.insert(*peer, Arc::downgrade(&lock));
        lock
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::time::Duration;

    use futures::future::{BoxFuture, join_all};
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    #[derive(Default)]
    struct OneASecond(AtomicUsize);

    impl Quoter for OneASecond {
        fn quote(&self, _: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
            Box::pin(async {
                self.0.fetch_add(1, Ordering::Relaxed);
                sleep(Duration::from_secs(1)).await;
                Ok(Evidence::default())
            })
        }
    }

    /// Returns the virtual seconds until the peer got a response, and whether it got a quote.
    async fn request(quotes: &QuoteQueue, peer: u8) -> (u64, bool) {
        let start = Instant::now();
        let served = quotes.get(&PublicKey([peer; 32]), &ReportData([0; 64])).await.is_ok();
        (start.elapsed().as_secs(), served)
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_refuses_at_once_and_serves_the_rest_in_turn() {
        let quotes = QuoteQueue::new(Arc::new(OneASecond::default()));
        let responses = join_all((0..22).map(|peer| request(&quotes, peer))).await;
        let expected: Vec<_> = (1..=20).map(|at| (at, true)).chain([(0, false); 2]).collect();
        assert_eq!(responses, expected);
        assert_eq!(request(&quotes, 21).await, (1, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flooding_peer_delays_others_by_one_quote_and_cancelled_requests_cost_none() {
        let machine = Arc::new(OneASecond::default());
        let quotes = QuoteQueue::new(machine.clone());
        let flood = join_all((0..25).map(|_| request(&quotes, 1)));
        let (_, other) =
            tokio::join!(biased; timeout(Duration::from_millis(2500), flood), request(&quotes, 2));
        assert_eq!((other, machine.0.load(Ordering::Relaxed)), ((2, true), 3));
    }
}
