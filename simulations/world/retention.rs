//! The expiry of audit entries: a model of the daemon's loop, and the promise that it must keep.
//!
//! Ages here are in true time, which no party's clock shows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use umbra_ledger::act::Approve;
use umbra_ledger::{Retention, Team};
use umbra_store::AuditLog;

use crate::acts::{ALICE, BOB};
use crate::net::Place;
use crate::party::{self, Party, Running};
use crate::{chance, owed, trace};

/// The periods that admins set, in seconds. The first two pass within a story.
const PERIODS: [u64; 4] = [3, 15, 90 * 86_400, 400 * 86_400];

/// The period under which each gateway is writing.
static PERIODS_IN_USE: Mutex<BTreeMap<Place, Duration>> = Mutex::new(BTreeMap::new());
/// By the path of each request, when it was logged and under which period.
static WRITTEN: Mutex<BTreeMap<String, (Instant, Duration)>> = Mutex::new(BTreeMap::new());

pub(crate) fn change(admin: &Party) {
    let seconds = chance::pick(PERIODS).unwrap();
    if let Some(proposal) = admin.sign(|team| Some(team.retention.change_to(seconds))) {
        trace::count("changes of the retention period");
        // Left to chance, few would pass in time at a threshold of 2.
        let other = party::at(ALICE + BOB - admin.place).unwrap();
        tokio::spawn(async move {
            sleep(chance::milliseconds(1_000..3_000)).await;
            other.sync_with(None);
            sleep(chance::milliseconds(1_000..3_000)).await;
            let is_open = |team: &Team| team.proposals.iter().any(|it| it.id == proposal);
            other.sign(|team| is_open(team).then_some(Approve { proposal }.into()));
            other.sync_with(None);
        });
    }
}

pub(crate) fn logged(gateway: &Party, path: &str) {
    let period = PERIODS_IN_USE.lock()[&gateway.place];
    WRITTEN.lock().insert(path.into(), (Instant::now(), period));
}

/// Whether a request is older than the period under which it was logged.
pub(crate) fn may_be_gone(path: &str) -> bool {
    let (written, period) = WRITTEN.lock()[path];
    written.elapsed() >= period
}

pub(crate) async fn keep_expiring(party: &Party, running: &Running, log: &AuditLog) {
    let mut team = running.replica.watch();
    let retention_of = |team: &Option<Arc<Team>>| team.as_ref().map(|it| it.retention.clone());
    loop {
        let known = retention_of(&team.borrow_and_update());
        let retention = known.clone().unwrap_or_default();
        log.set_retention(&retention);
        PERIODS_IN_USE.lock().insert(party.place, retention.period);
        if known.is_some() {
            expire(party, running, log, &retention);
        }
        // The daemon's longest interval is longer than a story.
        let interval = AuditLog::expiry_interval(&retention).min(Duration::from_secs(20));
        tokio::select! {
            biased;
            _ = team.wait_for(|team| retention_of(team) != known) => {}
            () = sleep(interval) => {}
        }
    }
}

fn expire(party: &Party, running: &Running, log: &AuditLog, retention: &Retention) {
    let held =
        || Some(BTreeSet::from_iter(owed::try_traffic(running)?.into_iter().map(|it| it.path)));
    let epoch = log.epoch();
    let before = held();
    let _ = log.expire(retention);
    let Some((before, after)) = before.zip(held()).filter(|_| log.epoch() == epoch) else { return };
    for path in before.difference(&after) {
        trace::count("expired requests checked");
        let (time, period) = WRITTEN.lock()[path];
        let due = retention.period.max(period);
        assert!(
            time.elapsed() >= due,
            "promise 7: {} drops {path} after {:?}, and not {due:?}",
            party.name,
            time.elapsed()
        );
    }
}
