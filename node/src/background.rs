//! The background tasks of both roles, and the conditions under which a node exits.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use umbra_ledger::act::Power;
use umbra_ledger::{Act, Cvm, Retention, Team};
use umbra_store::{AuditLog, StoreError, files};

use crate::Node;

const CLOCK_CHECK: Duration = Duration::from_secs(10);
/// After a boot, the replica on disk may be out of date. A node waits this long for newer records
/// before it acts on a stop, termination or expiry that it finds there.
const FIRST_SYNC: Duration = Duration::from_secs(120);
/// How long a guest VM keeps running after a stop, so that its peers can fetch its last records.
const STOP_DELAY: Duration = Duration::from_secs(5);
/// How old a segment is before it is packed.
const PACK_AFTER: Duration = Duration::from_secs(60);
/// A record that turns out to be void would be signed again at once. This pause prevents a flood.
pub(crate) const SIGNING_PAUSE: Duration = Duration::from_secs(1);

impl Node {
    /// Resolves once the CVM is terminated or expired, or its owner is removed or over quota.
    pub(crate) async fn gone(&self) {
        tokio::select! {
            () = self.mesh.cvm_gone() => {}
            () = self.expired() => {}
            () = async {
                self.terminated().await;
                self.mesh.finish_syncs(&self.replica).await;
            } => {}
        }
        tracing::info!("the CVM is terminated or expired, or its owner is removed or over quota");
    }

    async fn terminated(&self) {
        let mut team = self.replica.watch();
        let own_cvm_is = |team: &Option<Arc<Team>>, test: fn(&Cvm) -> bool| {
            team.as_ref().and_then(|team| team.cvms.get(&self.cvm)).is_some_and(test)
        };
        // The owner may have restored the CVM in a record that has not arrived yet.
        let restored = team.wait_for(|team| !own_cvm_is(team, |cvm| cvm.termination.is_some()));
        drop(timeout(FIRST_SYNC, restored).await);
        let mut was_listed = false;
        // A checkpoint may drop the CVM before this node has seen its termination.
        let has_ended = |team: &Option<Arc<Team>>| {
            let is_listed = own_cvm_is(team, |_| true);
            was_listed |= is_listed;
            let has_base = team.as_ref().is_some_and(|team| team.checkpoints.time.is_some());
            own_cvm_is(team, |cvm| cvm.power == Power::Terminated)
                || (was_listed && !is_listed && has_base)
        };
        drop(team.wait_for(has_ended).await);
    }

    /// Resolves once the CVM is stopped, if it is a guest VM or a throwaway CVM. Nobody else may be
    /// there to turn those off.
    pub(crate) async fn stopped(&self) {
        let mut team = self.replica.watch();
        let is_throwaway = |team: &Option<Arc<Team>>| {
            team.as_ref()
                .and_then(|team| team.cvms.get(&self.cvm))
                .is_some_and(|it| it.expires.is_some())
        };
        drop(team.wait_for(|team| self.is_guest || is_throwaway(team)).await);
        let should_run =
            |team: &Option<Arc<Team>>| Some(team.as_ref()?.cvms.get(&self.cvm)?.should_run());
        // The replica still holds the previous stop, until the record that started the CVM arrives.
        let _ = timeout(FIRST_SYNC, team.wait_for(|it| should_run(it) == Some(true))).await;
        loop {
            let _ = team.wait_for(|it| should_run(it) == Some(false)).await;
            sleep(STOP_DELAY).await;
            drop(self.unsent_stop.read().await);
            if should_run(&team.borrow()) == Some(false) {
                return;
            }
        }
    }

    /// Copies the replica's reports of damage to the audit log. The replica can find damage when it
    /// opens, and whenever it stores a change.
    pub(crate) async fn keep_logging_damage(&self) {
        let mut team = self.replica.watch();
        loop {
            self.replica.take_damage().iter().for_each(|it| self.log.record_damage(it.to_string()));
            let _ = team.changed().await;
        }
    }

    /// Applies the team's retention setting to the log, and drops entries once their period is
    /// over.
    pub(crate) async fn keep_expiring(&self) {
        let mut team = self.replica.watch();
        let retention_of = |team: &Option<Arc<Team>>| {
            team.as_ref().map(|team| team.retention.clone()).unwrap_or_default()
        };
        loop {
            let retention = retention_of(&team.borrow_and_update());
            self.log.set_retention(&retention);
            let expire = async {
                // Without a ledger, the team's period is not known.
                if self.replica.team().is_some_and(|team| team.retention == retention) {
                    self.expire(retention.clone()).await;
                }
                sleep(AuditLog::expiry_interval(&retention)).await;
            };
            tokio::select! {
                () = expire => {}
                _ = team.wait_for(|team| retention_of(team) != retention) => {}
            }
        }
    }

    async fn expire(&self, retention: Retention) {
        let log = self.log.clone();
        let seen = self.folder.path().join("retention-count");
        let team = self.replica.team();
        let expire = move || {
            if is_up_to_date(&seen, &retention)? {
                log.expire(&retention)?;
                team.iter().try_for_each(|team| log.forget_ended(team))?;
            }
            log.pack(&retention, PACK_AFTER)
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(expire).await {
            tracing::error!("cannot drop old audit entries: {error}");
        }
    }

    async fn expired(&self) {
        let mut team = self.replica.watch();
        let left = |team: &Option<Arc<Team>>| {
            let expires = team.as_ref()?.cvms.get(&self.cvm)?.expires?;
            Some(Duration::from_millis(expires.saturating_sub(self.replica.now())))
        };
        // A retained CVM is started again so that its work can be collected. Wait for the record
        // that sets its new expiry.
        let is_revived = |team: &Option<Arc<Team>>| {
            let cvm = team.as_ref().and_then(|team| team.cvms.get(&self.cvm));
            cvm.is_none_or(|cvm| cvm.retained.is_none()) || left(team) != Some(Duration::ZERO)
        };
        let _ = timeout(FIRST_SYNC, team.wait_for(is_revived)).await;
        loop {
            let left = left(&team.borrow_and_update());
            match left {
                Some(Duration::ZERO) => return,
                // Timers stop while a laptop sleeps, so read the wall clock regularly.
                Some(left) => drop(timeout(left.min(CLOCK_CHECK), team.changed()).await),
                None => drop(team.changed().await),
            }
        }
    }

    /// Signs and stores `act`. A failure is only logged, as "cannot `action`".
    pub(crate) fn sign(&self, action: &str, act: Act) {
        if let Err(error) =
            block_in_place(|| self.replica.sign(&self.key, |_| Ok::<_, StoreError>(act)))
        {
            tracing::error!("cannot {action}: {error}");
        }
    }

    /// Signs the act that `due` returns, if any, each time the ledger or the collateral changes.
    pub(crate) async fn keep_signing(&self, action: &str, due: impl Fn(&Team) -> Option<Act>) {
        let mut team = self.replica.watch();
        let mut collateral = self.replica.collateral().watch();
        loop {
            let current = team.borrow_and_update().clone();
            if let Some(act) = block_in_place(|| due(current.as_ref()?)) {
                self.sign(action, act);
                sleep(SIGNING_PAUSE).await;
            }
            tokio::select! {
                _ = team.changed() => {}
                _ = collateral.changed() => {}
            }
        }
    }
}

/// Whether `retention` includes every setting that this node has ever seen, whose count is kept in
/// the file `seen`. A ledger that is being refilled may lack a setting that lengthened the period.
fn is_up_to_date(seen: &Path, retention: &Retention) -> Result<bool, StoreError> {
    let most =
        files::read(seen)?.and_then(|it| str::from_utf8(&it).ok()?.parse().ok()).unwrap_or(0);
    if retention.count > most {
        files::write(seen, retention.count.to_string().as_bytes())?;
    }
    Ok(retention.count >= most)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_that_lacks_a_retention_which_the_node_has_known_drops_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let may_drop = |count| {
            let mut retention = Retention::default();
            retention.count = count;
            is_up_to_date(&folder.path().join("seen"), &retention).unwrap()
        };
        assert_eq!([0, 2, 1, 2].map(may_drop), [true, true, false, true]);
    }
}
