//! Each CVM's policy and secrets, compiled once for each state of the ledger.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use umbra_ledger::audit::Event;
use umbra_ledger::{CvmId, MemberId, OpeningKey, Team, Time};
use umbra_rules::{Actions, Name, Permit, Policy, Reason, Refusal};
use umbra_store::{AuditLog, Clock, LastContact, Replica};

use crate::budget::{Budget, MAX_LOGGED_PATH};
use crate::inject::{InjectedSecrets, InjectionId, SecretOwner, SelectedSecret};
use crate::load::Load;
use crate::masks::MaskCache;
use crate::resources::Resources;
use crate::tokens::Tokens;

/// What the gateway knows of one CVM. It is valid until the ledger changes, or until `expires`.
pub(crate) struct CvmContext {
    pub(crate) team: Arc<Team>,
    pub(crate) cvm: CvmId,
    pub(crate) name: Name,
    pub(crate) owner: MemberId,
    pub(crate) policy: Policy,
    /// When a temporary rule, the CVM itself or its owner's login next expires.
    pub(crate) expires: Option<Time>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) masks: MaskCache,
    /// Decrypted secrets, keyed by the injections that use them.
    secrets: Mutex<HashMap<Vec<InjectionId>, Arc<InjectedSecrets>>>,
}

impl CvmContext {
    pub(crate) fn secret_owner(&self) -> SecretOwner<'_> {
        SecretOwner { team: &self.team, member: &self.owner }
    }

    /// Decrypts the selected secrets, or returns them from the cache. None may be one for tokens.
    pub(crate) fn open_secrets(
        &self,
        key: &OpeningKey,
        permit: &Permit,
        selected: &[SelectedSecret<'_>],
    ) -> Result<Arc<InjectedSecrets>, Refusal> {
        match self.secrets.lock().entry(selected.iter().map(SelectedSecret::id).collect()) {
            Entry::Occupied(cached) => Ok(cached.get().clone()),
            Entry::Vacant(slot) => {
                let owner = self.secret_owner();
                let values = selected.iter().map(|it| owner.decrypt(key, permit, it));
                let secrets =
                    owner.fill(permit, selected, &values.collect::<Result<Vec<_>, _>>()?)?;
                Ok(slot.insert(Arc::new(secrets)).clone())
            }
        }
    }

    /// An audit event whose actor is the CVM's owner. The log sets its time.
    pub(crate) fn event(&self, action: &str, target: String, detail: String) -> Event {
        let actor = self.team.name_of(&self.owner);
        Event { time: 0, actor, action: action.into(), target, detail, concerns: vec![self.owner] }
    }
}

/// The current [`CvmContext`] of each CVM that uses this gateway.
pub(crate) struct ContextCache {
    pub(crate) team: watch::Receiver<Option<Arc<Team>>>,
    pub(crate) key: OpeningKey,
    pub(crate) clock: Clock,
    pub(crate) tokens: Arc<Tokens>,
    last_contact: LastContact,
    pub(crate) audit: Arc<AuditLog>,
    slots: Mutex<HashMap<CvmId, Arc<Slot>>>,
}

#[derive(Default)]
struct Slot {
    /// Has its own lock, so that compiling one CVM's policy does not block other CVMs.
    context: Mutex<Option<Arc<CvmContext>>>,
    resources: Arc<Resources>,
    budget: Budget,
}

impl ContextCache {
    pub(crate) fn new(replica: &Replica, key: OpeningKey, audit: Arc<AuditLog>) -> Self {
        Self {
            team: replica.watch(),
            key,
            clock: replica.clock(),
            tokens: Arc::default(),
            last_contact: replica.last_contact().clone(),
            audit,
            slots: Mutex::default(),
        }
    }

    /// Returns the CVM's context, and compiles its policy first if the cached one is outdated.
    pub(crate) fn current(&self, cvm: CvmId) -> Result<Arc<CvmContext>, Refusal> {
        let stale = |why: &str| Refusal::new(Reason::PolicyStale, why);
        let team = self.team.borrow().clone();
        let team = team.ok_or_else(|| stale("the gateway has no ledger yet"))?;
        if self.is_stale() {
            return Err(stale(
                "the gateway has had no contact with an admin's device within the team's staleness \
                 limit, which any admin can fix with `umbra sync`",
            ));
        }
        let slot = self.slots.lock().entry(cvm).or_default().clone();
        let mut cached = slot.context.lock();
        let now = self.clock.now();
        if let Some(context) = &*cached
            && Arc::ptr_eq(&context.team, &team)
            && context.expires.is_none_or(|expires| now < expires)
        {
            return Ok(context.clone());
        }
        self.prune();
        let policy = team.policy_for(&cvm, now).map_err(|error| stale(&error.to_string()))?;
        let record = &team.cvms[&cvm];
        let expiries = record.allowances.iter().map(|(_, until)| *until);
        let expiries = expiries.chain(record.expires).chain(team.logged_in_until(&record.owner));
        let context = CvmContext {
            cvm,
            name: record.name.clone(),
            owner: record.owner,
            policy,
            expires: expiries.filter(|expires| now < *expires).min(),
            resources: slot.resources.clone(),
            masks: MaskCache::new(team.clone(), record.owner, self.tokens.clone()),
            secrets: Mutex::default(),
            team,
        };
        Ok(cached.insert(Arc::new(context)).clone())
    }

    /// Drops stopped CVMs and outdated contexts. Each context keeps a policy and a version of the
    /// team in memory, and a CVM that has moved to another gateway would never replace its own.
    fn prune(&self) {
        let Some(team) = self.team.borrow().clone() else { return };
        self.tokens.retain(&team);
        let mut outdated = Vec::new();
        self.slots.lock().retain(|id, slot| {
            // A locked slot is in use by `current`, which replaces its context if necessary.
            if let Some(mut context) = slot.context.try_lock() {
                outdated.extend(context.take_if(|it| !Arc::ptr_eq(&it.team, &team)));
            }
            team.cvms.get(id).is_some_and(|cvm| cvm.should_run())
        });
        // Freeing large policies is slow, so it is done outside the lock.
        drop(outdated);
    }

    /// The time left to forward without new contact with an admin, if the team has a limit.
    pub(crate) fn time_until_stale(&self, team: &Team) -> Option<Duration> {
        Some(team.staleness_limit?.saturating_sub(self.last_contact.age().unwrap_or(Duration::MAX)))
    }

    pub(crate) fn is_stale(&self) -> bool {
        let team = self.team.borrow();
        team.as_ref().is_none_or(|team| self.time_until_stale(team) == Some(Duration::ZERO))
    }

    pub(crate) fn load(&self, cvm: CvmId) -> Load {
        self.slots.lock().entry(cvm).or_default().resources.load.clone()
    }

    /// The largest worst-case memory use of any CVM, and that CVM.
    pub(crate) fn heaviest(&self) -> Option<(usize, CvmId)> {
        self.slots.lock().iter().map(|(cvm, slot)| (slot.resources.worst_case_memory(), *cvm)).max()
    }

    /// Charges the CVM's log budget for a request's actions, as it would be for paths of that size.
    pub(crate) async fn spend_log_budget_on(&self, cvm: CvmId, actions: &Actions) {
        for _ in 0..actions.size() / MAX_LOGGED_PATH {
            self.spend_log_budget(cvm, MAX_LOGGED_PATH).await;
        }
    }

    /// Waits until the CVM's log budget has room for a request with a path of this length.
    pub(crate) async fn spend_log_budget(&self, cvm: CvmId, path_length: usize) {
        let slot = self.slots.lock().entry(cvm).or_default().clone();
        let hourly = || self.team.borrow().as_ref().map_or(u32::MAX, |team| team.log_budget);
        let on_wait = || {
            tracing::debug!("waiting for the log budget");
            if let Ok(context) = self.current(cvm) {
                let detail = "it is past its log budget".into();
                self.audit.record_throttled(context.event(
                    "log.slow",
                    context.name.to_string(),
                    detail,
                ));
            }
        };
        slot.budget.spend(path_length, hourly, on_wait).await;
    }
}
