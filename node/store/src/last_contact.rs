//! When a node last synced with an admin's device, directly or through its peers.
//!
//! The time is kept only in memory, on the monotonic clock. A node therefore boots with no contact,
//! and neither a restored disk nor a wrong wall clock can fake one.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// A contact must be this much newer than the previous one to wake the watchers.
const MIN_ADVANCE: Duration = Duration::from_secs(1);

/// The time of the last contact with an admin's device.
#[derive(Debug, Clone, Default)]
pub struct LastContact(watch::Sender<Option<Instant>>);

impl LastContact {
    /// The time since the last contact, or `None` if there has been none.
    pub fn age(&self) -> Option<Duration> {
        self.0.borrow().map(|contact| contact.elapsed())
    }

    /// Records a contact `age` ago. The caller must already have stored that sync's records.
    pub fn record(&self, age: Duration) {
        let contact = Instant::now().checked_sub(age);
        self.0.send_if_modified(|last| {
            let has_advanced = contact > last.map(|last| last + MIN_ADVANCE);
            *last = contact.max(*last);
            has_advanced
        });
    }

    /// Subscribes to newer contacts.
    pub fn watch(&self) -> watch::Receiver<Option<Instant>> {
        self.0.subscribe()
    }
}
