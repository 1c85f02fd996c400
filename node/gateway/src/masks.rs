//! Choosing the secrets to mask in the responses of each host.
//!
//! A host can store a secret and return it later, to a request that did not carry it. So every
//! response from a secret's hosts is masked, whether or not a profile injects the secret now.
//!
//! Masking can itself leak, if an attacker makes the host send guesses. Asterisks confirm a guess
//! at the whole secret, which endangers weak secrets. Text that the masker holds back during a
//! pause confirms a guess at a prefix, which endangers all secrets.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use umbra_ledger::{MemberId, OpeningKey, Secret, Team};
use umbra_rules::{Certificates, HostIndex, Injection, Mask, Permit, Policy, Scheme};

use crate::inject::InjectedSecrets;
use crate::tokens::Tokens;

/// The masks for one CVM in one state of the team.
pub(crate) struct MaskCache {
    team: Arc<Team>,
    owner: MemberId,
    tokens: Arc<Tokens>,
    /// The indexes in `team.secrets` of the owner's personal secrets and of all shared secrets.
    by_host: HostIndex<usize>,
    /// `None` if there is nothing to mask, as when this gateway can decrypt none of the secrets.
    cache: Mutex<HashMap<Vec<Candidate>, Option<CachedMask>>>,
}

/// A secret of the host that a request is for.
#[derive(PartialEq, Eq, Hash)]
struct Candidate {
    index: usize,
    /// Whether a profile could have redirected the request to an impostor of the secret's host.
    may_be_impersonated: bool,
}

struct CachedMask {
    mask: Arc<Mask>,
    /// If it masks tokens, [`Tokens::count`] at the time that it was built.
    token_count: Option<u64>,
    /// For each masked secret, the CA that its setter pinned.
    pins: Vec<Option<Certificates>>,
}

/// How one response is masked.
pub(crate) struct Masking {
    pub(crate) mask: Arc<Mask>,
    /// Whether the origin was verified by a CA that every masked secret trusts. Any other origin
    /// could send guesses at a secret's prefix, to see which of them are held back.
    pub(crate) is_origin_trusted: bool,
}

impl Masking {
    pub(crate) fn widen(&mut self, other: &Self) {
        self.is_origin_trusted &= other.is_origin_trusted;
        if let Some(wider) = self.mask.widened_by(&other.mask) {
            self.mask = Arc::new(wider);
        }
    }
}

impl MaskCache {
    pub(crate) fn new(team: Arc<Team>, owner: MemberId, tokens: Arc<Tokens>) -> Self {
        let mut by_host = HostIndex::default();
        for (index, secret) in team.secrets.iter().enumerate() {
            if secret.setter == owner || secret.binding.profile.is_some() {
                secret.binding.hosts.iter().for_each(|host| by_host.insert(host, index));
            }
        }
        Self { team, owner, tokens, by_host, cache: Mutex::default() }
    }

    /// The masking for the response to a request that carries `secrets`, if its host has any.
    pub(crate) fn get(
        &self,
        key: &OpeningKey,
        policy: &Policy,
        permit: &Permit,
        secrets: &InjectedSecrets,
    ) -> Option<Masking> {
        let trust = secrets.trust(permit);
        let endpoint = &permit.target().endpoint;
        let is_https = endpoint.scheme == Scheme::Https;
        let candidate = |&index: &usize| {
            let may_be_impersonated = match is_https {
                true => trust.has_foreign_ca(self.team.secrets[index].binding.ca.as_ref()),
                false => permit.private_host().is_some_and(|private| private.address.is_some()),
            };
            Candidate { index, may_be_impersonated }
        };
        let candidates: Vec<Candidate> = self.by_host.get(&endpoint.host).map(candidate).collect();
        if candidates.is_empty() || endpoint.scheme == Scheme::Tcp {
            return None;
        }
        let mut cache = self.cache.lock();
        let is_outdated =
            |it: &CachedMask| it.token_count.is_some_and(|it| it != self.tokens.count());
        if cache.get(&candidates).is_some_and(|it| it.as_ref().is_some_and(is_outdated)) {
            cache.remove(&candidates);
        }
        let cached = cache.entry(candidates).or_insert_with_key(|it| self.build(key, policy, it));
        let CachedMask { mask, pins, .. } = cached.as_ref()?;
        let is_origin_trusted = is_https && pins.iter().all(|pin| trust.satisfies(pin.as_ref()));
        Some(Masking { mask: mask.clone(), is_origin_trusted })
    }

    fn build(&self, key: &OpeningKey, policy: &Policy, all: &[Candidate]) -> Option<CachedMask> {
        let open = |candidate: &Candidate| {
            let secret = &self.team.secrets[candidate.index];
            let value = key.open(&self.team.id, secret).ok()?;
            let is_masked = !value.is_weak()
                || (self.owner_may_use(policy, secret) && !candidate.may_be_impersonated);
            is_masked.then_some((secret, value))
        };
        let mut opened: Vec<_> = all.iter().filter_map(open).collect();
        let secrets = all.iter().map(|candidate| &self.team.secrets[candidate.index]);
        let mut token_count = None;
        for secret in secrets.filter(|it| it.binding.tokens.is_some()) {
            token_count.get_or_insert_with(|| self.tokens.count());
            opened.extend(self.tokens.all(&secret.record).into_iter().map(|token| (secret, token)));
        }
        if opened.is_empty() && token_count.is_none() {
            return None;
        }
        let mask =
            Mask::new(opened.iter().map(|(secret, value)| (value, injections_of(policy, secret))));
        let pins = opened.iter().map(|(secret, _)| secret.binding.ca.clone()).collect();
        Some(CachedMask { mask: Arc::new(mask), token_count, pins })
    }

    /// Whether the CVM's owner could have the secret injected: it is theirs, or they have access to
    /// the profile that shares it.
    fn owner_may_use(&self, policy: &Policy, secret: &Secret) -> bool {
        let Some(profile) = &secret.binding.profile else { return true };
        let Some(profile) = self.team.profiles.get(profile) else { return false };
        self.team.members.get(&self.owner).is_some_and(|owner| profile.is_open_to(owner))
            || policy.injections().any(|(name, _)| *name == profile.name)
    }
}

/// The injections that use a secret with this name.
fn injections_of<'a>(policy: &'a Policy, secret: &Secret) -> Vec<&'a Injection> {
    let injections = policy.injections().map(|(_, injection)| injection);
    injections.filter(|injection| *injection.value_from.name() == secret.binding.name).collect()
}
