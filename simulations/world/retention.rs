//! A model of the daemon's loop that expires audit entries, with a check that none is dropped
//! early.
//!
//! Ages here are in the simulation's true time, not by any actor's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use umbra_ledger::act::Approve;
use umbra_ledger::{Retention, Team};
use umbra_store::AuditLog;

use crate::actor::{self, Actor, Running};
use crate::acts::{ALICE, BOB};
use crate::net::Addr;
use crate::{durability, rng, trace};

/// The periods that admins set, in seconds. The first two elapse within a scenario.
const PERIODS: [u64; 4] = [3, 15, 90 * 86_400, 400 * 86_400];

/// The period under which each gateway is writing.
static PERIODS_IN_USE: Mutex<BTreeMap<Addr, Duration>> = Mutex::new(BTreeMap::new());
/// By the path of each request, when it was logged and under which period.
static WRITTEN: Mutex<BTreeMap<String, (Instant, Duration)>> = Mutex::new(BTreeMap::new());

pub(crate) fn change(admin: &Actor) {
    let seconds = rng::pick(PERIODS).unwrap();
    if let Some(proposal) = admin.sign(|team| Some(team.retention.change_to(seconds))) {
        trace::count("changes of the retention period");
        // At a threshold of 2, random approvals would seldom come in time, so schedule one.
        let other = actor::at(ALICE + BOB - admin.addr).unwrap();
        tokio::spawn(async move {
            sleep(rng::milliseconds(1_000..3_000)).await;
            other.sync_with(None);
            sleep(rng::milliseconds(1_000..3_000)).await;
            let is_open = |team: &Team| team.proposals.iter().any(|it| it.id == proposal);
            other.sign(|team| is_open(team).then_some(Approve { proposal }.into()));
            other.sync_with(None);
        });
    }
}

pub(crate) fn logged(gateway: &Actor, path: &str) {
    let period = PERIODS_IN_USE.lock()[&gateway.addr];
    WRITTEN.lock().insert(path.into(), (Instant::now(), period));
}

/// Whether a request is older than the period under which it was logged.
pub(crate) fn may_be_gone(path: &str) -> bool {
    let (written, period) = WRITTEN.lock()[path];
    written.elapsed() >= period
}

pub(crate) async fn keep_expiring(actor: &Actor, running: &Running, log: &AuditLog) {
    let mut team = running.replica.watch();
    let retention_of = |team: &Option<Arc<Team>>| team.as_ref().map(|it| it.retention.clone());
    loop {
        let known = retention_of(&team.borrow_and_update());
        let retention = known.clone().unwrap_or_default();
        log.set_retention(&retention);
        PERIODS_IN_USE.lock().insert(actor.addr, retention.period);
        if known.is_some() {
            expire(actor, running, log, &retention);
        }
        // Cap the interval, because the daemon's longest is longer than a scenario.
        let interval = AuditLog::expiry_interval(&retention).min(Duration::from_secs(20));
        tokio::select! {
            biased;
            _ = team.wait_for(|team| retention_of(team) != known) => {}
            () = sleep(interval) => {}
        }
    }
}

fn expire(actor: &Actor, running: &Running, log: &AuditLog, retention: &Retention) {
    let held = || {
        Some(BTreeSet::from_iter(durability::try_traffic(running)?.into_iter().map(|it| it.path)))
    };
    let epoch = log.epoch();
    let before = held();
    let _ = log.expire(retention);
    let Some((before, after)) = before.zip(held()).filter(|_| log.epoch() == epoch) else { return };
    for path in before.difference(&after) {
        trace::count("expired requests checked");
        let (time, period) = WRITTEN.lock()[path];
        let due = retention.period.max(period);
        let age = time.elapsed();
        assert!(age >= due, "promise 7: {} drops {path} after {age:?}, not {due:?}", actor.name);
    }
}
