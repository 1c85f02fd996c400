//! Stopping a dev CVM that nobody uses: no session is open, and no byte has left its sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::Idle;

use crate::Node;

const LOOK: Duration = Duration::from_secs(1);

/// Signs of use. A session holds a clone for as long as it lasts.
#[derive(Default)]
pub(crate) struct Activity {
    sessions: Arc<()>,
    has_stirred: Arc<AtomicBool>,
}

impl Activity {
    /// The CVM counts as used until this is dropped.
    pub(crate) fn session(&self) -> Arc<()> {
        self.has_stirred.store(true, Ordering::Relaxed);
        self.sessions.clone()
    }

    /// What to call with the bytes that leave the sandbox.
    pub(crate) fn on_egress(&self) -> impl FnMut(&[u8]) + Send + use<> {
        let has_stirred = self.has_stirred.clone();
        move |_| has_stirred.store(true, Ordering::Relaxed)
    }

    /// Runs for as long as the node does.
    pub(crate) async fn stop_when_idle(&self, node: &Node) {
        let mut used = Instant::now();
        loop {
            sleep(LOOK).await;
            let Some(team) = node.replica.team() else { continue };
            let is_on = team.cvms.get(&node.cvm).is_some_and(|cvm| cvm.should_run());
            let is_used = self.has_stirred.swap(false, Ordering::Relaxed)
                || Arc::strong_count(&self.sessions) > 1;
            // With no peer to tell, the team would never learn why the machine is off.
            let can_tell = node.mesh.links().borrow().iter().any(|it| it.peer().node().is_some());
            if is_used || !is_on {
                used = Instant::now();
            } else if can_tell && team.idle_stop.is_some_and(|limit| used.elapsed() >= limit) {
                node.sign("stop the idle CVM", Idle { enrolment: node.enrolment }.into());
                used = Instant::now();
            }
        }
    }
}
