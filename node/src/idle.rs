//! Stops a dev CVM that is idle, with no session and no traffic, or whose `run` has lost its client.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};
use umbra_ledger::act::Idle;
use umbra_ledger::{Act, Cvm, Hash};
use umbra_mesh::Link;

use crate::Node;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a node that has stopped itself stays, if it cannot tell another node.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MIN_ABSENCE: Duration = Duration::from_secs(20);
const MAX_ABSENCE: Duration = Duration::from_secs(120);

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
        let mut last_attended = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let Some(team) = node.replica.team() else { continue };
            let cvm = team.cvms.get(&node.cvm).filter(|cvm| cvm.should_run());
            let is_used = self.was_active.swap(false, Ordering::Relaxed)
                || Arc::strong_count(&self.sessions) > 1;
            if is_used || cvm.is_none() {
                last_used = Instant::now();
            }
            let absence = cvm.and_then(longest_absence);
            if node.mesh.has_devices() || absence.is_none() {
                last_attended = Instant::now();
            }
            let is_idle = team.idle_stop.is_some_and(|limit| last_used.elapsed() >= limit);
            let is_abandoned = absence.is_some_and(|limit| last_attended.elapsed() >= limit);
            // Without a linked node, the team would never learn why the machine is off.
            let has_peer = node.mesh.links().borrow().iter().any(|it| it.peer().node().is_some());
            if has_peer
                && (is_idle || is_abandoned)
                && let Ok(_unsent) = node.unsent_stop.try_write()
            {
                enrolment(node)
                    .inspect(|it| node.sign("stop the CVM", Idle { enrolment: *it }.into()));
                let _ = timeout(DELIVERY_TIMEOUT, deliver_records(node)).await;
                last_used = Instant::now();
                last_attended = Instant::now();
            }
        }
    }
}

/// Returns once a gateway has this node's records or, with no gateway linked, a node that keeps running.
async fn deliver_records(node: &Node) {
    let delivers = async |link: &Link| {
        link.sync(&node.replica).await.ok()?;
        let (cvm, _) = link.peer().node()?;
        node.replica.team()?.cvms.get(&cvm)?.should_run().then_some(())
    };
    loop {
        let mut links = node.mesh.links().borrow().clone();
        if links.iter().any(|it| it.peer().is_gateway()) {
            links.retain(|it| it.peer().is_gateway());
        }
        let mut deliveries = FuturesUnordered::from_iter(links.iter().map(&delivers));
        while let Some(delivery) = deliveries.next().await {
            if delivery.is_some() {
                return;
            }
        }
        sleep(CHECK_INTERVAL).await;
    }
}

/// How long the CVM runs with no device connected, if it is a `run`'s: a tenth of its time to live,
/// within the bounds.
fn longest_absence(cvm: &Cvm) -> Option<Duration> {
    let time_to_live = cvm.expires.filter(|_| cvm.is_attended)?.saturating_sub(cvm.launched);
    Some(Duration::from_millis(time_to_live / 10).clamp(MIN_ABSENCE, MAX_ABSENCE))
}

/// The node's enrolment in the ledger, which may be from an earlier boot.
fn enrolment(node: &Node) -> Option<Hash> {
    let ledger = block_in_place(|| node.replica.ledger()).ok()?;
    let mut own = ledger.records().filter(|record| record.author() == node.key.public());
    own.rfind(|record| matches!(record.act(), Act::Enrol(_))).map(|record| record.hash())
}
