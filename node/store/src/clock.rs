//! The wall clock, as a value that is passed in so that a test can set the time.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use umbra_ledger::Time;

/// A source of the current time.
#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Time + Send + Sync>);

impl Clock {
    /// A clock that calls `read` for the time.
    pub fn new(read: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self(Arc::new(read))
    }

    /// The operating system's clock. Only a program's entry point should choose it.
    pub fn system() -> Self {
        Self::new(|| {
            SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_millis() as Time)
        })
    }

    /// The current time.
    pub fn now(&self) -> Time {
        self.0()
    }
}

impl std::fmt::Debug for Clock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Clock").field(&self.now()).finish()
    }
}
