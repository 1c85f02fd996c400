//! All that one CVM has under way at the gateway: how much memory that can take, and cutting it.
//!
//! Windows and buffers fill before the gateway reads them, so they cannot be made to wait for room
//! as held bodies do. They are counted at their worst, which tells whom to blame for a shortage.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use umbra_ledger::CvmId;

/// A stream's first window, and a buffer each way.
pub(crate) const CONNECTION: usize = 512 << 10;
/// The window of an HTTP/2 stream from the sandbox.
pub(crate) const REQUEST: usize = 1 << 20;
/// The window of an HTTP/2 stream from an origin.
pub(crate) const RESPONSE: usize = 4 << 20;
/// What a load may take and still be spared. Half of the gateway's excess comes off it.
const HARMLESS: usize = 256 << 20;
/// How long the allocator may keep what a cut has freed.
const AFTERMATH: Duration = Duration::from_secs(10);
/// How much the excess may grow meanwhile before another sandbox is blamed for it.
const DRIFT: usize = 32 << 20;

#[derive(Clone, Default)]
pub(crate) struct Load(Arc<State>);

#[derive(Default)]
struct State {
    bytes: AtomicUsize,
    cut: Notify,
}

/// A part of a load, until it is dropped.
pub(crate) struct Burden(Load, usize);

impl Load {
    pub(crate) fn add(&self, bytes: usize) -> Burden {
        self.0.bytes.fetch_add(bytes, Relaxed);
        Burden(self.clone(), bytes)
    }

    /// Resolves when the load is next cut.
    pub(crate) async fn is_cut(&self) {
        self.0.cut.notified().await;
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }

    pub(crate) fn cut(&self) {
        self.0.cut.notify_waiters();
    }
}

/// Runs a task until it ends or the load is cut.
impl<F: Future<Output = ()> + Unpin + Send + 'static> hyper::rt::Executor<F> for Load {
    fn execute(&self, task: F) {
        let load = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = task => {}
                () = load.is_cut() => {}
            }
        });
    }
}

impl Drop for Burden {
    fn drop(&mut self) {
        self.0.0.bytes.fetch_sub(self.1, Relaxed);
    }
}

/// Decides whether the heaviest load is cut. It remembers the last cut: when, whose, and the excess.
#[derive(Default)]
pub(crate) struct Blame(Option<(Instant, CvmId, usize)>);

impl Blame {
    /// Whether it falls on `cvm`, whose load may take `weight`, while the gateway holds `excess` too much.
    pub(crate) fn falls_on(&mut self, cvm: CvmId, weight: usize, excess: usize) -> bool {
        let is_anothers = self.0.is_some_and(|(at, culprit, then)| {
            culprit != cvm && at.elapsed() < AFTERMATH && excess <= then + DRIFT
        });
        let falls = !is_anothers && weight > HARMLESS.saturating_sub(excess / 2);
        if falls {
            self.0 = Some((Instant::now(), cvm, excess));
        }
        falls
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    const HOG: CvmId = CvmId([1; 32]);
    const OTHER: CvmId = CvmId([2; 32]);

    #[test]
    fn the_shorter_of_memory_a_gateway_is_the_less_it_spares() {
        for (excess, spared) in [(1, HARMLESS), (HARMLESS, HARMLESS / 2), (2 * HARMLESS, 0)] {
            assert!(!Blame::default().falls_on(HOG, spared, excess));
            assert!(Blame::default().falls_on(HOG, spared + 1, excess));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_cut_another_is_blamed_only_for_growth_or_once_memory_had_time_to_come_back() {
        let mut blame = Blame::default();
        let heavy = 2 * HARMLESS;
        assert!(blame.falls_on(HOG, heavy, 1) && blame.falls_on(HOG, heavy, 1));
        assert!(!blame.falls_on(OTHER, heavy, 1 + DRIFT));
        assert!(blame.falls_on(OTHER, heavy, 2 + DRIFT));
        assert!(!blame.falls_on(HOG, heavy, 1));
        tokio::time::advance(AFTERMATH).await;
        assert!(blame.falls_on(HOG, heavy, 1));
    }
}
