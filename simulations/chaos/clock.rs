//! Sleeps that end early when the run is stopped, so that every thread heals its fault and cleans up.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

static STOPPED: Mutex<bool> = Mutex::new(false);
static CHANGED: Condvar = Condvar::new();

/// Returns `None`, without waiting further, when the run is stopped.
pub(crate) fn sleep(time: Duration) -> Option<()> {
    let waited = CHANGED.wait_timeout_while(STOPPED.lock().unwrap(), time, |stopped| !*stopped);
    (!*waited.unwrap().0).then_some(())
}

pub(crate) fn stop() {
    *STOPPED.lock().unwrap() = true;
    CHANGED.notify_all();
}

pub(crate) fn stop_on_signal_or_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        stop();
    }));
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let mut signal = runtime.block_on(async { signal(kind) }).unwrap();
        std::thread::spawn(move || runtime.block_on(signal.recv()).map(|()| stop()));
    }
}
