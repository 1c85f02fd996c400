//! Each CVM's policy, compiled once for each state of the ledger.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};
use umbra_ledger::audit::Event;
use umbra_ledger::{CvmId, MemberId, OpeningKey, Team, Time};
use umbra_rules::{Host, Id, Injection, Mask, Name, Permit, Policy, Reason, Refusal};
use umbra_store::AuditLog;
use umbra_store::{LastContact, Replica};

use crate::budget::Budget;
use crate::failure::Failure;
use crate::inject::{Credentials, Found};
use crate::issued::Issued;
use crate::load::{self, Burden, Load};
use crate::masks::{Masking, Masks};
use crate::presented::Presented;
use crate::{Gateway, decompress};

/// How much memory one CVM's held bodies, messages and decompressors may take. More must wait.
const MEMORY: usize = 256 << 20;
/// A scan that takes less than this is not worth a trip through the scheduler.
const QUICK: Duration = Duration::from_micros(50);
const MEMORY_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Grants {
    team: watch::Receiver<Option<Arc<Team>>>,
    last_contact: LastContact,
    key: OpeningKey,
    /// Each has a lock of its own, so that compiling one CVM's policy holds up no other.
    cvms: Mutex<HashMap<CvmId, Arc<Slot>>>,
}

#[derive(Default)]
struct Slot {
    grant: Mutex<Option<Arc<Grant>>>,
    share: Arc<Share>,
    budget: Budget,
}

/// One CVM's share of the gateway.
pub(crate) struct Share {
    memory: Arc<Semaphore>,
    scanning: tokio::sync::Mutex<()>,
    /// Held while the log is read for it.
    pub(crate) asking: Arc<tokio::sync::Mutex<()>>,
    pub(crate) load: Load,
    pub(crate) issued: Arc<Issued>,
}

impl Default for Share {
    fn default() -> Self {
        Self {
            memory: Arc::new(Semaphore::new(MEMORY)),
            scanning: Default::default(),
            asking: Arc::default(),
            load: Load::default(),
            issued: Arc::default(),
        }
    }
}

/// What one CVM may do, for as long as the ledger stays as it is.
pub(crate) struct Grant {
    pub(crate) team: Arc<Team>,
    pub(crate) cvm: CvmId,
    pub(crate) name: Name,
    pub(crate) owner: MemberId,
    pub(crate) policy: Policy,
    /// When the first of its temporary rules lapses.
    until: Option<Time>,
    pub(crate) share: Arc<Share>,
    /// By the injections that call for them.
    credentials: Mutex<HashMap<Injections, Arc<Credentials>>>,
    masks: Masks,
}

impl Grant {
    /// The judge of the credentials that the CVM itself sends to `host`.
    pub(crate) fn presented_to<'a>(&'a self, host: &'a Host) -> Presented<'a> {
        Presented { policy: &self.policy, issued: &self.share.issued, host }
    }

    /// An event in the name of the CVM's owner.
    pub(crate) fn event(&self, action: &str, target: String, detail: String) -> Event {
        Event {
            time: 0,
            actor: self.team.name_of(&self.owner),
            action: action.into(),
            target,
            detail,
            concerns: vec![self.owner],
        }
    }
}

/// Each by its profile and its id.
type Injections = Vec<(Name, Id)>;

impl Grants {
    pub(crate) fn new(replica: &Replica, key: OpeningKey) -> Self {
        Self {
            team: replica.watch(),
            last_contact: replica.last_contact().clone(),
            key,
            cvms: Mutex::default(),
        }
    }

    /// How much longer the gateway may forward with no more word from an admin, if that is limited.
    fn fresh_for(&self, team: &Team) -> Option<Duration> {
        Some(team.staleness_limit?.saturating_sub(self.last_contact.age().unwrap_or(Duration::MAX)))
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.team
            .borrow()
            .as_ref()
            .is_none_or(|team| self.fresh_for(team).is_some_and(|left| left.is_zero()))
    }

    pub(crate) fn load(&self, cvm: CvmId) -> Load {
        self.cvms.lock().entry(cvm).or_default().share.load.clone()
    }

    /// The CVM that can be holding most memory, and how much.
    pub(crate) fn heaviest(&self) -> Option<(usize, CvmId)> {
        self.cvms.lock().iter().map(|(cvm, slot)| (slot.share.weight(), *cvm)).max()
    }

    /// Waits until the CVM's log budget has room for a request.
    pub(crate) async fn spend(&self, cvm: CvmId, path_length: usize, log: &AuditLog) {
        let slot = self.cvms.lock().entry(cvm).or_default().clone();
        let hourly = || self.team.borrow().as_ref().map_or(u32::MAX, |team| team.log_budget);
        let on_wait = || {
            if let Ok(grant) = self.current(cvm) {
                log.record_throttled(grant.event(
                    "log.slow",
                    grant.name.to_string(),
                    "it is past its log budget".into(),
                ));
            }
        };
        slot.budget.spend(path_length, hourly, on_wait).await;
    }

    pub(crate) fn current(&self, cvm: CvmId) -> Result<Arc<Grant>, Refusal> {
        let stale = |why: String| Refusal::new(Reason::PolicyStale, why);
        let team = self
            .team
            .borrow()
            .clone()
            .ok_or_else(|| stale("the gateway has no ledger yet".into()))?;
        if self.is_stale() {
            let why = "the gateway has had no word from an admin's device within the team's staleness limit";
            return Err(stale(format!("{why}, which any admin can mend with `umbra sync`")));
        }
        let slot = self.cvms.lock().entry(cvm).or_default().clone();
        let mut cached = slot.grant.lock();
        let now = umbra_store::now();
        if let Some(grant) = &*cached
            && Arc::ptr_eq(&grant.team, &team)
            && grant.until.is_none_or(|until| now < until)
        {
            return Ok(grant.clone());
        }
        self.forget_outdated();
        let policy = team.policy_for(&cvm, now).map_err(|error| stale(error.to_string()))?;
        let record = &team.cvms[&cvm];
        let grant = Grant {
            cvm,
            name: record.name.clone(),
            owner: record.owner,
            policy,
            until: record
                .allowances
                .iter()
                .map(|(_, until)| *until)
                .chain(record.expires)
                .chain(team.logged_in_until(&record.owner))
                .filter(|until| now < *until)
                .min(),
            share: slot.share.clone(),
            credentials: Mutex::default(),
            masks: Masks::new(&team, &record.owner),
            team,
        };
        Ok(cached.insert(Arc::new(grant)).clone())
    }

    /// Lets go of the CVMs that have stopped, and of outdated grants, each of which holds a policy
    /// and a version of the team. A CVM that has moved to another gateway would never replace its own.
    fn forget_outdated(&self) {
        let Some(team) = self.team.borrow().clone() else { return };
        let mut outdated = Vec::new();
        self.cvms.lock().retain(|id, slot| {
            // One that is locked is being looked at, and replaced if need be.
            if let Some(mut grant) = slot.grant.try_lock() {
                outdated.extend(grant.take_if(|it| !Arc::ptr_eq(&it.team, &team)));
            }
            team.cvms.get(id).is_some_and(|cvm| cvm.should_run())
        });
        // Freeing large policies takes a while, so it is done outside the lock.
        drop(outdated);
    }

    /// The secrets that `permit` calls for, if every one of them may go where it is aimed.
    pub(crate) fn credentials(
        &self,
        grant: &Grant,
        permit: &Permit,
        applies: impl Fn(&Name, &Injection) -> bool,
    ) -> Result<Arc<Credentials>, Refusal> {
        let secrets = Credentials::find(&grant.team, &grant.owner, permit, applies)?;
        let injections = secrets.iter().map(Found::id);
        let mut opened = grant.credentials.lock();
        match opened.entry(injections.collect()) {
            std::collections::hash_map::Entry::Occupied(known) => Ok(known.get().clone()),
            std::collections::hash_map::Entry::Vacant(new) => Ok(new
                .insert(Arc::new(Credentials::open(&self.key, grant, permit, &secrets)?))
                .clone()),
        }
    }

    /// What is hidden in the response to a request, if that is for one of a secret's hosts.
    fn masking(&self, grant: &Grant, permit: &Permit, carried: &Credentials) -> Option<Masking> {
        grant.masks.get(&self.key, grant, permit, &carried.trust(permit))
    }
}

impl Share {
    /// Does `scan` once no other of the CVM's is under way, and then lets other tasks run. However
    /// many streams a CVM has, and however costly they are, it takes one turn in each round.
    pub(crate) async fn in_turn<T>(&self, scan: impl Future<Output = T>) -> T {
        let _turn = self.scanning.lock().await;
        let started = std::time::Instant::now();
        let outcome = scan.await;
        if started.elapsed() > QUICK {
            tokio::task::yield_now().await;
        }
        outcome
    }

    /// The most memory that the CVM can be holding.
    fn weight(&self) -> usize {
        self.load.bytes() + decompress::UNDERCOUNT * (MEMORY - self.memory.available_permits())
    }

    /// Takes `bytes` from the CVM's share of memory, until the result is dropped.
    pub(crate) async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        let reserved = self.memory.clone().acquire_many_owned(bytes.min(MEMORY) as u32);
        let reserved = timeout(MEMORY_WAIT, reserved).await.ok().and_then(Result::ok);
        reserved.ok_or_else(|| {
            Failure::unavailable("this sandbox has 256 MiB of bodies in the gateway already")
        })
    }
}

/// Follows the ledger on behalf of one request that has been allowed.
pub(crate) struct Watch {
    gateway: Arc<Gateway>,
    grant: Arc<Grant>,
    pub(crate) permit: Arc<Permit>,
    pub(crate) credentials: Arc<Credentials>,
    /// It grows if a secret is set while the response is under way.
    masking: Option<Mutex<Masking>>,
    _response: Burden,
}

impl Gateway {
    pub(crate) fn watch(
        self: &Arc<Self>,
        grant: &Arc<Grant>,
        permit: &Arc<Permit>,
        credentials: &Arc<Credentials>,
    ) -> Watch {
        Watch {
            gateway: self.clone(),
            grant: grant.clone(),
            permit: permit.clone(),
            credentials: credentials.clone(),
            masking: self.grants.masking(grant, permit, credentials).map(Mutex::new),
            _response: grant.share.load.add(load::RESPONSE),
        }
    }
}

impl Watch {
    /// What is hidden in the response from now on.
    pub(crate) fn mask(&self) -> Option<Arc<Mask>> {
        self.masking.as_ref().map(|masking| masking.lock().mask.clone())
    }

    /// Whether the origin is vouched for as the host of every secret that has been masked so far.
    pub(crate) fn is_authentic(&self) -> bool {
        self.masking.as_ref().is_some_and(|masking| masking.lock().is_authentic)
    }

    pub(crate) fn share(&self) -> &Share {
        &self.grant.share
    }

    /// The CVM's policy as it is now.
    pub(crate) fn grant(&self) -> Result<Arc<Grant>, Refusal> {
        self.gateway.grants.current(self.grant.cvm)
    }

    /// Resolves once policy has narrowed so that it no longer allows the request.
    pub(crate) async fn withdrawn(&self) -> Refusal {
        let mut team = self.gateway.grants.team.clone();
        let mut grant = self.grant.clone();
        loop {
            let lapse = grant
                .until
                .map(|until| Duration::from_millis(until.saturating_sub(umbra_store::now())));
            let lapse = lapse.into_iter().chain(self.gateway.grants.fresh_for(&grant.team)).min();
            tokio::select! {
                Ok(()) = async {
                    team.wait_for(|now| !now.as_ref().is_some_and(|now| Arc::ptr_eq(now, &grant.team))).await.map(drop)
                } => {}
                () = async { sleep(lapse.unwrap_or_default()).await }, if lapse.is_some() => {}
                else => return Refusal::new(Reason::PolicyStale, "the gateway is stopping"),
            }
            match self.recheck() {
                Ok(current) => grant = current,
                Err(refusal) => return refusal,
            }
        }
    }

    fn recheck(&self) -> Result<Arc<Grant>, Refusal> {
        let grant = self.grant()?;
        grant.policy.decide(self.permit.target())?;
        self.recheck_secrets(&grant)?;
        match self.permit.survives(&grant.policy) {
            true => Ok(grant),
            false => Err(Refusal::new(
                Reason::DestinationNotAllowed,
                "the rules that allowed it have changed",
            )),
        }
    }

    fn recheck_secrets(&self, grant: &Grant) -> Result<(), Refusal> {
        let changed = |what| Err(Refusal::new(Reason::InjectionUnfulfilled, what));
        let used = &self.credentials.injections;
        let was_used = |profile: &Name, injection: &Injection| {
            used.iter().any(|(name, id)| name == profile && *id == injection.id)
        };
        if Credentials::find(&grant.team, &grant.owner, &self.permit, was_used)?.len() < used.len()
        {
            return changed("its secret is no longer set for this request");
        }
        match (&self.masking, self.gateway.grants.masking(grant, &self.permit, &self.credentials)) {
            (_, None) => {}
            (None, Some(_)) => return changed("its host has been given a secret since it began"),
            (Some(masking), Some(current)) => masking.lock().widen(&current),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_sandboxs_scans_run_one_at_a_time_and_beside_anothers() {
        let shares = <[Share; 2]>::default();
        let running = Cell::new(0);
        let most = Cell::new(0);
        let scan = async || {
            running.update(|it| it + 1);
            most.update(|it| running.get().max(it));
            tokio::task::yield_now().await;
            running.update(|it| it - 1);
        };
        futures::future::join_all((0..1000).map(|at| shares[at % 2].in_turn(scan()))).await;
        assert_eq!(most.get(), 2);
    }

    #[tokio::test]
    async fn a_decompressor_weighs_as_much_as_its_largest_windows() {
        let share = Share::default();
        let codings = ["zstd", "br", "zstd"].map(String::from);
        let decompressor = decompress::Decompressor::new(codings.into_iter()).unwrap().unwrap();
        let held = share.reserve(decompressor.memory()).await;
        assert_eq!(share.weight(), 3 * (16 << 20));
        drop(held);
        assert_eq!(share.weight(), 0);
    }
}
