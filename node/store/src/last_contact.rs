//! How long ago a node last had word from an admin's device, directly or through its peers.
//!
//! It is kept in memory and by the monotonic clock, so a node that has just booted has had none,
//! and neither a restored disk nor a wrong clock can make it think otherwise.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// Word that is fresher by less than this is not worth passing on at once.
const NEWSWORTHY: Duration = Duration::from_secs(1);

/// When that was.
#[derive(Debug, Clone, Default)]
pub struct LastContact(watch::Sender<Option<Instant>>);

impl LastContact {
    /// How long ago, or `None` if never.
    pub fn age(&self) -> Option<Duration> {
        self.0.borrow().map(|heard| heard.elapsed())
    }

    /// Notes word that is `age` old. The records that came with it must have been taken in.
    pub fn note(&self, age: Duration) {
        let heard = Instant::now().checked_sub(age);
        self.0.send_if_modified(|last| {
            let newsworthy = heard > last.map(|last| last + NEWSWORTHY);
            *last = heard.max(*last);
            newsworthy
        });
    }

    /// Changes when there is fresher word.
    pub fn watch(&self) -> watch::Receiver<Option<Instant>> {
        self.0.subscribe()
    }
}
