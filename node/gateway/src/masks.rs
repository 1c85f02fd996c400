//! Which secrets are hidden in the responses of which hosts.
//!
//! A host can store a secret and give it back later, to a request that carries none. So every
//! response from a secret's hosts is masked, whatever the profiles say now.
//!
//! But a mask also answers questions. Stars confirm a guess at a whole secret, which matters if that
//! is weak. What is held back during a pause confirms a guess at its start, which matters for all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use umbra_ledger::{MemberId, OpeningKey, Secret, Team};
use umbra_rules::{Certificates, HostIndex, Injection, Mask, Permit, Scheme};

use crate::grant::Grant;
use crate::origin::Trust;

/// The masks for one CVM in one state of the team.
pub(crate) struct Masks {
    /// The places in the team's list of the owner's secrets and of the shared ones.
    by_host: HostIndex<usize>,
    /// `None` if nothing is left to hide, as when this gateway can open none of the secrets.
    made: Mutex<HashMap<Vec<Candidate>, Option<Arc<Made>>>>,
}

/// A secret of the host that a request is for.
#[derive(PartialEq, Eq, Hash)]
struct Candidate {
    place: usize,
    /// Whether somebody could have put a server of their own in the place of the secret's host.
    may_meet_stand_in: bool,
}

struct Made {
    mask: Arc<Mask>,
    /// For each secret that it hides, the CA that its setter pinned.
    pins: Vec<Option<Certificates>>,
}

/// How one response is masked.
pub(crate) struct Masking {
    pub(crate) mask: Arc<Mask>,
    /// Whether each secret's own trust vouches for the origin. Any other origin could send guesses
    /// at a secret's start, to see which are held back.
    pub(crate) is_authentic: bool,
}

impl Masking {
    pub(crate) fn widen(&mut self, other: &Self) {
        self.is_authentic &= other.is_authentic;
        if let Some(wider) = self.mask.widened_by(&other.mask) {
            self.mask = Arc::new(wider);
        }
    }
}

impl Masks {
    pub(crate) fn new(team: &Team, owner: &MemberId) -> Self {
        let mut by_host = HostIndex::default();
        for (place, secret) in team.secrets.iter().enumerate() {
            if secret.setter == *owner || secret.binding.profile.is_some() {
                secret.binding.hosts.iter().for_each(|host| by_host.insert(host, place));
            }
        }
        Self { by_host, made: Mutex::default() }
    }

    /// For the response to a request that is sent under `trust`.
    pub(crate) fn get(
        &self,
        key: &OpeningKey,
        grant: &Grant,
        permit: &Permit,
        trust: &Trust,
    ) -> Option<Masking> {
        let endpoint = &permit.target().endpoint;
        let is_https = endpoint.scheme == Scheme::Https;
        let candidate = |&place: &usize| {
            let may_meet_stand_in = match is_https {
                true => trust.has_foreign_ca(grant.team.secrets[place].binding.ca.as_ref()),
                false => permit.private_host().is_some_and(|private| private.address.is_some()),
            };
            Candidate { place, may_meet_stand_in }
        };
        let candidates: Vec<Candidate> = self.by_host.get(&endpoint.host).map(candidate).collect();
        if candidates.is_empty() || endpoint.scheme == Scheme::Tcp {
            return None;
        }
        let mut all = self.made.lock();
        let made = all.entry(candidates).or_insert_with_key(|it| make(key, grant, it)).as_ref()?;
        let is_authentic = is_https && made.pins.iter().all(|pin| trust.satisfies(pin.as_ref()));
        Some(Masking { mask: made.mask.clone(), is_authentic })
    }
}

fn make(key: &OpeningKey, grant: &Grant, candidates: &[Candidate]) -> Option<Arc<Made>> {
    let open = |candidate: &Candidate| {
        let secret = &grant.team.secrets[candidate.place];
        let value = key.open(&grant.team.id, secret).ok()?;
        let is_hidden =
            !value.is_weak() || (may_use(grant, secret) && !candidate.may_meet_stand_in);
        is_hidden.then_some((secret, value))
    };
    let opened: Vec<_> = candidates.iter().filter_map(open).collect();
    if opened.is_empty() {
        return None;
    }
    let mask =
        Mask::new(opened.iter().map(|(secret, value)| (value, injections_of(grant, secret))));
    let pins = opened.iter().map(|(secret, _)| secret.binding.ca.clone()).collect();
    Some(Arc::new(Made { mask: Arc::new(mask), pins }))
}

/// Whether the CVM's owner can have the secret sent: it is their own, or they have its profile.
fn may_use(grant: &Grant, secret: &Secret) -> bool {
    let Some(profile) = &secret.binding.profile else { return true };
    let Some(profile) = grant.team.profiles.get(profile) else { return false };
    grant.team.members.get(&grant.owner).is_some_and(|owner| profile.is_open_to(owner))
        || grant.policy.injections().any(|(name, _)| *name == profile.name)
}

/// The injections that name a secret of this name.
fn injections_of<'a>(grant: &'a Grant, secret: &Secret) -> Vec<&'a Injection> {
    let injections = grant.policy.injections().map(|(_, injection)| injection);
    injections.filter(|injection| *injection.value_from.name() == secret.binding.name).collect()
}
