//! What a node of either role keeps doing, and when it ends.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use umbra_ledger::act::Power;
use umbra_ledger::{Act, Retention, Team};
use umbra_store::{AuditLog, StoreError, files};

use crate::Node;

const CLOCK_CHECK: Duration = Duration::from_secs(10);
const FIRST_SYNC: Duration = Duration::from_secs(120);
/// How long a guest stays on once it is stopped, so that its peers get its last records.
const FAREWELL: Duration = Duration::from_secs(5);
/// Should a record not count, it would be signed again; this keeps that from being a flood.
const PACE: Duration = Duration::from_secs(1);

impl Node {
    pub(crate) async fn gone(&self) {
        let mut team = self.replica.watch();
        let power = |team: &Team| team.cvms.get(&self.cvm).map(|cvm| cvm.power);
        tokio::select! {
            () = self.mesh.dismissed() => {}
            () = self.expired() => {}
            () = async {
                // Its owner may be bringing it back, which it has yet to hear.
                let may_be_restored = |team: &Team| team.cvms.get(&self.cvm).is_some_and(|it| it.termination.is_some());
                let has_heard = team.wait_for(|team| !team.as_deref().is_some_and(may_be_restored));
                drop(tokio::time::timeout(FIRST_SYNC, has_heard).await);
                drop(team.wait_for(|team| team.as_deref().and_then(power) == Some(Power::Terminated)).await);
                // Whoever brought the news is still owed the answer that it is stored.
                tokio::time::sleep(Duration::from_millis(500)).await;
            } => {}
        }
        tracing::info!(
            "the CVM is terminated or past its time, or its owner is removed or over quota"
        );
    }

    /// Resolves in a guest whose CVM has been stopped, so that the machine turns itself off.
    pub(crate) async fn stopped(&self) {
        if !self.is_guest {
            return std::future::pending().await;
        }
        let mut team = self.replica.watch();
        let wish =
            |team: &Option<Arc<Team>>| Some(team.as_ref()?.cvms.get(&self.cvm)?.should_run());
        // Its disk remembers the last stop, and the start has yet to be heard of.
        let _ = tokio::time::timeout(FIRST_SYNC, team.wait_for(|it| wish(it) == Some(true))).await;
        loop {
            let _ = team.wait_for(|it| wish(it) == Some(false)).await;
            tokio::time::sleep(FAREWELL).await;
            if wish(&team.borrow()) == Some(false) {
                return;
            }
        }
    }

    /// The replica finds damage as it opens, and later when it stores a change.
    pub(crate) async fn keep_logging_damage(&self) {
        let mut team = self.replica.watch();
        loop {
            self.replica.take_damage().iter().for_each(|it| self.log.record_damage(it.to_string()));
            let _ = team.changed().await;
        }
    }

    /// Has the log follow the retention setting, and drops entries as they pass their period.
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
                tokio::time::sleep(AuditLog::expiry_interval(&retention)).await;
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
        let expire = move || match is_up_to_date(&seen, &retention)? {
            true => log.expire(&retention),
            false => Ok(()),
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(expire).await {
            tracing::error!("cannot drop old audit entries: {error}");
        }
    }

    async fn expired(&self) {
        let mut team = self.replica.watch();
        let left = |team: &Option<Arc<Team>>| {
            let expires = team.as_ref()?.cvms.get(&self.cvm)?.expires?;
            Some(Duration::from_millis(expires.saturating_sub(umbra_store::now())))
        };
        // A retained CVM is started again to collect its work, and has yet to hear of its new time.
        let is_revived = |team: &Option<Arc<Team>>| {
            let cvm = team.as_ref().and_then(|team| team.cvms.get(&self.cvm));
            cvm.is_none_or(|cvm| cvm.retained.is_none()) || left(team) != Some(Duration::ZERO)
        };
        let _ = tokio::time::timeout(FIRST_SYNC, team.wait_for(is_revived)).await;
        loop {
            let left = left(&team.borrow_and_update());
            match left {
                Some(Duration::ZERO) => return,
                // A timer stands still while a laptop sleeps, so the clock is read again and again.
                Some(left) => {
                    drop(tokio::time::timeout(left.min(CLOCK_CHECK), team.changed()).await)
                }
                None => drop(team.changed().await),
            }
        }
    }

    /// A failure is only logged, with what the node was `doing`.
    pub(crate) fn sign(&self, doing: &str, act: Act) {
        if let Err(error) =
            block_in_place(|| self.replica.sign(&self.key, |_| Ok::<_, StoreError>(act)))
        {
            tracing::error!("cannot {doing}: {error}");
        }
    }

    /// Signs whatever is `due`, each time that the ledger or the collateral changes.
    pub(crate) async fn keep_signing(&self, doing: &str, due: impl Fn(&Team) -> Option<Act>) {
        let mut team = self.replica.watch();
        let mut collateral = self.replica.collateral().watch();
        loop {
            let current = team.borrow_and_update().clone();
            if let Some(act) = block_in_place(|| due(current.as_ref()?)) {
                self.sign(doing, act);
                tokio::time::sleep(PACE).await;
            }
            tokio::select! {
                _ = team.changed() => {}
                _ = collateral.changed() => {}
            }
        }
    }
}

/// Whether `retention` has every setting that this node has ever known, whose number is in the file
/// `seen`. A ledger that is being refilled may lack one that lengthened the period.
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
