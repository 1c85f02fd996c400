//! Rechecking a request in flight whenever its CVM's policy or secrets change.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use umbra_rules::{Mask, Permit, Reason, Refusal};

use crate::context::{ContextCache, CvmContext};
use crate::inject::InjectedSecrets;
use crate::load::{self, LoadGuard};
use crate::masks::Masking;

/// Watches the ledger and the clock on behalf of one allowed request.
pub(crate) struct PolicyWatch {
    contexts: Arc<ContextCache>,
    /// The context under which the request was allowed.
    pub(crate) context: Arc<CvmContext>,
    pub(crate) permit: Permit,
    pub(crate) secrets: Arc<InjectedSecrets>,
    /// Grows if another secret is set for the host while the response streams.
    masking: Option<Mutex<Masking>>,
    /// The count of the gateway's tokens when `masking` was made.
    token_count: u64,
    _response: LoadGuard,
}

impl PolicyWatch {
    pub(crate) fn new(
        contexts: &Arc<ContextCache>,
        context: &Arc<CvmContext>,
        permit: Permit,
        secrets: Arc<InjectedSecrets>,
    ) -> Self {
        let token_count = contexts.tokens.count();
        let masking = context.masks.get(&contexts.key, &context.policy, &permit, &secrets);
        Self {
            contexts: contexts.clone(),
            context: context.clone(),
            permit,
            secrets,
            masking: masking.map(Mutex::new),
            token_count,
            _response: context.resources.load.add(load::RESPONSE),
        }
    }

    /// The mask for the rest of the response, if the host has any secrets.
    pub(crate) fn mask(&self) -> Option<Arc<Mask>> {
        self.masking.as_ref().map(|masking| masking.lock().mask.clone())
    }

    /// [`Masking::is_origin_trusted`], for every secret that has been masked so far.
    pub(crate) fn is_origin_trusted(&self) -> bool {
        self.masking.as_ref().is_some_and(|masking| masking.lock().is_origin_trusted)
    }

    pub(crate) fn current_context(&self) -> Result<Arc<CvmContext>, Refusal> {
        self.contexts.current(self.context.cvm)
    }

    /// Resolves once policy no longer allows the request.
    pub(crate) async fn revoked(&self) -> Refusal {
        let mut team = self.contexts.team.clone();
        let mut context = self.context.clone();
        let mut token_count = self.token_count;
        loop {
            let expiry = context.expires.map(|time| time.saturating_sub(self.contexts.clock.now()));
            let staleness = self.contexts.time_until_stale(&context.team);
            let next_check = expiry.map(Duration::from_millis).into_iter().chain(staleness).min();
            let is_current = |team: &_| Arc::ptr_eq(team, &context.team);
            let ledger_changed = team.wait_for(|team| !team.as_ref().is_some_and(is_current));
            tokio::select! {
                is_running = async { ledger_changed.await.is_ok() } => if !is_running {
                    return Refusal::new(Reason::PolicyStale, "the gateway is stopping");
                },
                () = async { sleep(next_check.unwrap_or_default()).await }, if next_check.is_some() => {}
                () = self.contexts.tokens.changed_since(token_count), if self.masking.is_some() => {}
            }
            token_count = self.contexts.tokens.count();
            match self.recheck() {
                Ok(current) => context = current,
                Err(refusal) => return refusal,
            }
        }
    }

    pub(crate) fn recheck(&self) -> Result<Arc<CvmContext>, Refusal> {
        let context = self.current_context()?;
        if self.permit.is_token_request() {
            context
                .policy
                .permit_token_request(self.permit.target(), self.permit.rule().clone())?;
            return Ok(context);
        }
        context.policy.decide(self.permit.target())?;
        self.recheck_secrets(&context)?;
        if !self.permit.survives(&context.policy) {
            let detail = "the rules that allowed it have changed";
            return Err(Refusal::new(Reason::DestinationNotAllowed, detail));
        }
        Ok(context)
    }

    fn recheck_secrets(&self, context: &CvmContext) -> Result<(), Refusal> {
        let refuse = |why| Err(Refusal::new(Reason::InjectionUnfulfilled, why));
        let Self { permit, secrets, .. } = self;
        let still_set = context.secret_owner().select(permit, |name, it| secrets.uses(name, it))?;
        if still_set.len() < secrets.names.len() {
            return refuse("its secret is no longer set for this request");
        }
        let mut scopes = still_set.iter().filter_map(|it| it.secret.binding.github.as_ref());
        if !scopes.all(|scope| secrets.scopes.contains(scope)) {
            return refuse("what its token may do has changed");
        }
        let current = context.masks.get(&self.contexts.key, &context.policy, permit, secrets);
        match (&self.masking, current) {
            (_, None) => {}
            (None, Some(_)) => return refuse("its host has been given a secret since it began"),
            (Some(masking), Some(current)) => masking.lock().widen(&current),
        }
        Ok(())
    }
}
