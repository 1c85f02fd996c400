//! One CVM's share of the gateway's resources, which keeps one sandbox from starving another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::allowlist::Allowlist;
use crate::decompress;
use crate::failure::Failure;
use crate::load::Load;

/// The memory that one CVM may use for held bodies, WebSocket messages and decompressors.
const MEMORY_QUOTA: usize = 256 << 20;
const MEMORY_TIMEOUT: Duration = Duration::from_secs(30);
/// After a scan that is shorter than this, yielding to the scheduler would cost more than it helps.
const MIN_SCAN_TO_YIELD: Duration = Duration::from_micros(50);

/// The state of one CVM that outlives changes of its policy.
pub(crate) struct Resources {
    memory: Arc<Semaphore>,
    scan_lock: Mutex<()>,
    /// Held while the internal API queries the traffic log for this CVM.
    pub(crate) query_lock: Arc<Mutex<()>>,
    pub(crate) load: Load,
    pub(crate) allowlist: Arc<Allowlist>,
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            memory: Arc::new(Semaphore::new(MEMORY_QUOTA)),
            scan_lock: Mutex::default(),
            query_lock: Arc::default(),
            load: Load::default(),
            allowlist: Arc::default(),
        }
    }
}

impl Resources {
    /// Runs `scan` after the CVM's earlier scans, and then yields. So each CVM gets one scan in
    /// each round of the scheduler, however many streams it has and however costly they are.
    pub(crate) async fn run_scan<T>(&self, scan: impl Future<Output = T>) -> T {
        let _guard = self.scan_lock.lock().await;
        let started = Instant::now();
        let outcome = scan.await;
        if started.elapsed() > MIN_SCAN_TO_YIELD {
            tokio::task::yield_now().await;
        }
        outcome
    }

    pub(crate) fn worst_case_memory(&self) -> usize {
        let reserved = MEMORY_QUOTA - self.memory.available_permits();
        self.load.bytes() + decompress::WORST_CASE_FACTOR * reserved
    }

    /// Waits until `bytes` of the CVM's memory quota are free, and holds them in the result.
    pub(crate) async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        let reserved = self.memory.clone().acquire_many_owned(bytes.min(MEMORY_QUOTA) as u32);
        timeout(MEMORY_TIMEOUT, reserved).await.ok().and_then(Result::ok).ok_or_else(|| {
            Failure::unavailable("this sandbox has 256 MiB of bodies in the gateway already")
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_sandboxs_scans_run_one_at_a_time_and_beside_anothers() {
        let sandboxes = <[Resources; 2]>::default();
        let running = Cell::new(0);
        let most = Cell::new(0);
        let scan = async || {
            running.update(|it| it + 1);
            most.update(|it| running.get().max(it));
            tokio::task::yield_now().await;
            running.update(|it| it - 1);
        };
        futures::future::join_all((0..1000).map(|at| sandboxes[at % 2].run_scan(scan()))).await;
        assert_eq!(most.get(), 2);
    }

    #[tokio::test]
    async fn a_decompressor_weighs_as_much_as_its_largest_windows() {
        let resources = Resources::default();
        let codings = ["zstd", "br", "zstd"].map(String::from);
        let decompressor = decompress::Decompressor::new(codings.into_iter()).unwrap().unwrap();
        let held = resources.reserve(decompressor.memory()).await;
        assert_eq!(resources.worst_case_memory(), 3 * (16 << 20));
        drop(held);
        assert_eq!(resources.worst_case_memory(), 0);
    }
}
