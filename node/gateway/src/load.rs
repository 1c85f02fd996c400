//! Estimating the memory of each CVM's connections and requests, and evicting a CVM to free it.
//!
//! Flow-control windows and buffers fill before the gateway reads them, so they cannot wait for a
//! quota as held bodies do. Instead they are counted at their maximum size, which shows which CVM
//! is the likely cause when memory runs short.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use umbra_ledger::CvmId;

/// The initial window of a mesh stream, and a buffer in each direction.
pub(crate) const CONNECTION: usize = 512 << 10;
/// The window of an HTTP/2 stream from the sandbox.
pub(crate) const REQUEST: usize = 1 << 20;
/// The window of an HTTP/2 stream from an origin.
pub(crate) const RESPONSE: usize = 4 << 20;
/// A CVM is not evicted if its load is at most this, minus half of the gateway's excess.
const THRESHOLD: usize = 256 << 20;
/// The allocator may keep freed memory for this long, so the excess can outlast an eviction.
const COOLDOWN: Duration = Duration::from_secs(10);
/// During the cooldown, another CVM is evicted only if the excess grows by more than this.
const COOLDOWN_GROWTH: usize = 32 << 20;

#[derive(Clone, Default)]
pub(crate) struct Load(Arc<State>);

#[derive(Default)]
struct State {
    bytes: AtomicUsize,
    evicted: Notify,
}

/// Counts some bytes in a load until it is dropped.
pub(crate) struct LoadGuard(Load, usize);

impl Load {
    pub(crate) fn add(&self, bytes: usize) -> LoadGuard {
        self.0.bytes.fetch_add(bytes, Relaxed);
        LoadGuard(self.clone(), bytes)
    }

    /// Resolves when the CVM is next evicted.
    pub(crate) async fn evicted(&self) {
        self.0.evicted.notified().await;
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }

    pub(crate) fn evict(&self) {
        self.0.evicted.notify_waiters();
    }
}

/// Runs a task until it ends or the CVM is evicted.
impl<F: Future<Output = ()> + Unpin + Send + 'static> hyper::rt::Executor<F> for Load {
    fn execute(&self, task: F) {
        let load = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = task => {}
                () = load.evicted() => {}
            }
        });
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        self.0.0.bytes.fetch_sub(self.1, Relaxed);
    }
}

/// Decides whether to evict the CVM with the largest load.
#[derive(Default)]
pub(crate) struct EvictionPolicy {
    last: Option<Eviction>,
}

struct Eviction {
    time: Instant,
    cvm: CvmId,
    excess: usize,
}

impl EvictionPolicy {
    /// `memory` is the CVM's worst-case use, and `excess` is how far the gateway is over its limit.
    pub(crate) fn should_evict(&mut self, cvm: CvmId, memory: usize, excess: usize) -> bool {
        let in_cooldown = self.last.as_ref().is_some_and(|last| {
            last.cvm != cvm
                && last.time.elapsed() < COOLDOWN
                && excess <= last.excess + COOLDOWN_GROWTH
        });
        let evict = !in_cooldown && memory > THRESHOLD.saturating_sub(excess / 2);
        if evict {
            self.last = Some(Eviction { time: Instant::now(), cvm, excess });
        }
        evict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOG: CvmId = CvmId([1; 32]);
    const OTHER: CvmId = CvmId([2; 32]);

    #[test]
    fn the_eviction_threshold_falls_as_the_excess_grows() {
        for (excess, spared) in [(1, THRESHOLD), (THRESHOLD, THRESHOLD / 2), (2 * THRESHOLD, 0)] {
            assert!(!EvictionPolicy::default().should_evict(HOG, spared, excess));
            assert!(EvictionPolicy::default().should_evict(HOG, spared + 1, excess));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_second_cvm_is_evicted_only_if_the_excess_grows_or_after_the_cooldown() {
        let mut policy = EvictionPolicy::default();
        let heavy = 2 * THRESHOLD;
        assert!(policy.should_evict(HOG, heavy, 1) && policy.should_evict(HOG, heavy, 1));
        assert!(!policy.should_evict(OTHER, heavy, 1 + COOLDOWN_GROWTH));
        assert!(policy.should_evict(OTHER, heavy, 2 + COOLDOWN_GROWTH));
        assert!(!policy.should_evict(HOG, heavy, 1));
        tokio::time::advance(COOLDOWN).await;
        assert!(policy.should_evict(HOG, heavy, 1));
    }
}
