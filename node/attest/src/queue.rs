//! Taking turns at a machine that makes about one quote a second.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, Semaphore};
use umbra_ledger::{Evidence, PublicKey};

use crate::{QuoteError, Quoter, ReportData};

/// The last in a full queue is served before its handshake's 30 s are up.
const MAX_WAITING: usize = 20;
const KEPT_FREE: usize = 12;

/// A quoter behind a bounded queue, in which each peer has one place. Whoever stops waiting gives
/// up their place, and costs no quote.
pub struct Quotes {
    quoter: Mutex<Arc<dyn Quoter>>,
    places: Semaphore,
    peers: parking_lot::Mutex<HashMap<PublicKey, Weak<Mutex<()>>>>,
}

impl Quotes {
    /// An empty queue in front of `quoter`.
    pub fn new(quoter: Arc<dyn Quoter>) -> Self {
        let quoter = Mutex::new(quoter);
        let places = Semaphore::new(MAX_WAITING);
        Self { quoter, places, peers: Default::default() }
    }

    /// Evidence for `peer` that carries `report_data`.
    pub async fn get(
        &self,
        peer: &PublicKey,
        report_data: &ReportData,
    ) -> Result<Evidence, QuoteError> {
        let turn = self.turn_of(peer);
        let _turn = turn.lock().await;
        let _place = self.places.try_acquire().map_err(|_| QuoteError::Busy)?;
        self.quoter.lock().await.quote(*report_data).await
    }

    /// Whether the queue is long enough for those who can wait to be turned away.
    pub fn is_crowded(&self) -> bool {
        self.places.available_permits() <= KEPT_FREE
    }

    fn turn_of(&self, peer: &PublicKey) -> Arc<Mutex<()>> {
        let mut peers = self.peers.lock();
        peers.retain(|_, turn| turn.strong_count() > 0);
        let turn = peers.get(peer).and_then(Weak::upgrade).unwrap_or_default();
        peers.insert(*peer, Arc::downgrade(&turn));
        turn
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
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

    /// After how many seconds of virtual time the peer had its answer, and whether it was a quote.
    async fn ask(quotes: &Quotes, peer: u8) -> (u64, bool) {
        let start = Instant::now();
        let served = quotes.get(&PublicKey([peer; 32]), &ReportData([0; 64])).await.is_ok();
        (start.elapsed().as_secs(), served)
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_refuses_at_once_and_serves_the_rest_in_turn() {
        let quotes = Quotes::new(Arc::new(OneASecond::default()));
        let answers = join_all((0..22).map(|peer| ask(&quotes, peer))).await;
        let expected: Vec<_> = (1..=20).map(|at| (at, true)).chain([(0, false); 2]).collect();
        assert_eq!(answers, expected);
        assert_eq!(ask(&quotes, 21).await, (1, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_floods_delays_another_by_one_quote_and_what_it_abandons_costs_none() {
        let machine = Arc::new(OneASecond::default());
        let quotes = Quotes::new(machine.clone());
        let flood = join_all((0..25).map(|_| ask(&quotes, 1)));
        let (_, other) =
            tokio::join!(biased; timeout(Duration::from_millis(2500), flood), ask(&quotes, 2));
        assert_eq!((other, machine.0.load(Ordering::Relaxed)), ((2, true), 3));
    }
}
