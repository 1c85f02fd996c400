//! How long a log has been open, summed over all boots. A segment's age is measured in uptime,
//! because a wrong wall clock must not be able to drop entries early.

use std::time::Duration;

use tokio::time::Instant;

/// The most time that counts between two readings. A VM's monotonic clock can jump too.
const MAX_STEP: Duration = Duration::from_secs(1200);

pub(super) struct Uptime {
    total: Duration,
    last_read: Instant,
}

impl Uptime {
    pub(super) fn starting_at(milliseconds: i64) -> Self {
        let total = Duration::from_millis(milliseconds.try_into().unwrap_or(0));
        Self { total, last_read: Instant::now() }
    }

    /// The uptime in milliseconds. It is signed because a peer's segment can predate this log.
    pub(super) fn read(&mut self) -> i64 {
        let now = Instant::now();
        self.total += now.duration_since(self.last_read).min(MAX_STEP);
        self.last_read = now;
        self.total.as_millis().try_into().unwrap_or(i64::MAX)
    }
}
