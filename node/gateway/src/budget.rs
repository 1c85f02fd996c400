//! A rate limit on each CVM's entries in the traffic log. A CVM that exceeds it is slowed down.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

/// The longest path that the traffic log keeps, and so the most that a request is charged for.
pub(crate) const MAX_LOGGED_PATH: usize = 2048;
const HOUR: f64 = 3600.0;
/// A request costs one unit, and one more for each full `PATH_UNIT` bytes of its logged path.
const PATH_UNIT: usize = 256;
/// How often a waiting request checks whether the team's budget has changed.
const RECHECK: Duration = Duration::from_secs(1);

/// A leaky bucket: the units that a CVM has spent, and when that was last computed. It drains at
/// the hourly rate.
#[derive(Default)]
pub(crate) struct Budget(Mutex<Option<(f64, Instant)>>);

impl Budget {
    /// Waits until a request with a path of this length fits into `hourly` requests an hour.
    pub(crate) async fn spend(
        &self,
        path_length: usize,
        hourly: impl Fn() -> u32,
        on_wait: impl Fn(),
    ) {
        let cost = (1 + path_length.min(MAX_LOGGED_PATH) / PATH_UNIT) as f64;
        let mut state = self.0.lock().await;
        loop {
            let hourly = f64::from(hourly().max(1));
            let now = Instant::now();
            let spent = state.map_or(0.0, |(spent, at)| {
                (spent.min(hourly) - (now - at).as_secs_f64() * hourly / HOUR).max(0.0)
            });
            let excess = spent + cost.min(hourly) - hourly;
            *state = Some((if excess > 0.0 { spent } else { spent + cost }, now));
            if excess <= 0.0 {
                return;
            }
            on_wait();
            let wait = Duration::from_secs_f64(excess * HOUR / hourly);
            sleep(wait.clamp(Duration::from_millis(1), RECHECK)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_hours_budget_may_be_spent_at_once_and_after_that_only_at_its_rate() {
        let budget = Budget::default();
        let start = Instant::now();
        let mut seconds = Vec::new();
        for path_length in [0; 61].into_iter().chain([0, 512]) {
            budget.spend(path_length, || 60, || {}).await;
            seconds.push(start.elapsed().as_secs());
        }
        assert_eq!(seconds[59..], [0, 60, 120, 300]);
    }
}
