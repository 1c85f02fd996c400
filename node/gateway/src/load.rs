//! All that one CVM has under way at the gateway: how much memory that can take, and cutting it.
//!
//! Windows and buffers fill before the gateway reads them, so they cannot be made to wait for room
//! as held bodies do. They are counted at their worst, which tells whom to blame for a shortage.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A stream's first window, and a buffer each way.
pub(crate) const CONNECTION: usize = 512 << 10;
/// The window of an HTTP/2 stream from the sandbox.
pub(crate) const REQUEST: usize = 1 << 20;
/// The window of an HTTP/2 stream from an origin.
pub(crate) const RESPONSE: usize = 4 << 20;
/// A load that cannot take more than this is never cut.
const HARMLESS: usize = 256 << 20;
/// How long the allocator may keep what a cut has freed. Meanwhile that is held against the same CVM.
const AFTERMATH: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(crate) struct Load(Arc<State>);

#[derive(Default)]
struct State {
    bytes: AtomicUsize,
    /// When it was last cut, and its blame at the time.
    last_cut: Mutex<Option<(Instant, usize)>>,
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

    /// How much of the gateway's memory may be its doing.
    pub(crate) fn blame(&self) -> usize {
        let lately = self.0.last_cut.lock().filter(|(at, _)| at.elapsed() < AFTERMATH);
        self.0.bytes.load(Relaxed).max(lately.map_or(0, |(_, blame)| blame))
    }

    /// Ends all of it, unless it is harmless. Says whether it did.
    pub(crate) fn cut(&self) -> bool {
        let is_harmful = self.0.bytes.load(Relaxed) > HARMLESS;
        if is_harmful {
            let blame = self.blame();
            *self.0.last_cut.lock() = Some((Instant::now(), blame));
            self.0.cut.notify_waiters();
        }
        is_harmful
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_harmful_load_is_cut_and_it_keeps_the_blame_for_a_while() {
        let load = Load::default();
        let most = load.add(HARMLESS);
        assert!(!load.cut());
        let more = load.add(1);
        assert!(load.cut());
        drop((most, more));
        assert!(load.blame() > HARMLESS && !load.cut());
        tokio::time::advance(AFTERMATH).await;
        assert_eq!(load.blame(), 0);
    }
}
