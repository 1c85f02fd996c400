//! Stops a dev CVM that is idle: no session is open, and its sandbox sends nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::Idle;

use crate::Node;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Tracks whether the CVM is in use. Each open session holds a clone of `sessions`.
#[derive(Default)]
pub(crate) struct Activity {
    sessions: Arc<()>,
    was_active: Arc<AtomicBool>,
}

impl Activity {
    /// The CVM counts as used until this is dropped.
    pub(crate) fn session(&self) -> Arc<()> {
        self.was_active.store(true, Ordering::Relaxed);
        self.sessions.clone()
    }

    /// A callback for the bytes that the sandbox sends.
    pub(crate) fn on_egress(&self) -> impl FnMut(&[u8]) + Send + use<> {
        let was_active = self.was_active.clone();
        move |_| was_active.store(true, Ordering::Relaxed)
    }

    /// Runs for as long as the node does.
    pub(crate) async fn stop_when_idle(&self, node: &Node) {
        let mut last_used = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let Some(team) = node.replica.team() else { continue };
            let should_run = team.cvms.get(&node.cvm).is_some_and(|cvm| cvm.should_run());
            let is_used = self.was_active.swap(false, Ordering::Relaxed)
                || Arc::strong_count(&self.sessions) > 1;
            // Without a linked node, the team would never learn why the machine is off.
            let has_peer = node.mesh.links().borrow().iter().any(|it| it.peer().node().is_some());
            if is_used || !should_run {
                last_used = Instant::now();
            } else if has_peer && team.idle_stop.is_some_and(|limit| last_used.elapsed() >= limit) {
                node.sign("stop the idle CVM", Idle { enrolment: node.enrolment }.into());
                last_used = Instant::now();
            }
        }
    }
}
