//! Which secrets are hidden in the responses of which hosts.
//!
//! A host can store a secret and give it back later, to a request that carries none. So every
//! response from a secret's hosts is masked, whatever the profiles say now.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use umbra_ledger::{MemberId, OpeningKey, Secret, Team};
use umbra_rules::{Host, HostIndex, Injection, Mask};

use crate::grant::Grant;

/// The masks for one CVM in one state of the team.
pub(crate) struct Masks {
    /// The places in the team's list of the owner's secrets and of the shared ones.
    by_host: HostIndex<usize>,
    /// By the secrets that they hide. `None` if this gateway can open none of those.
    made: Mutex<HashMap<Vec<usize>, Option<Arc<Mask>>>>,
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

    pub(crate) fn get(&self, key: &OpeningKey, grant: &Grant, host: &Host) -> Option<Arc<Mask>> {
        let places: Vec<usize> = self.by_host.get(host).copied().collect();
        if places.is_empty() {
            return None;
        }
        self.made.lock().entry(places).or_insert_with_key(|places| make(key, grant, places)).clone()
    }
}

fn make(key: &OpeningKey, grant: &Grant, places: &[usize]) -> Option<Arc<Mask>> {
    let open =
        |secret| Some((key.open(&grant.team.id, secret).ok()?, injections_of(grant, secret)));
    let opened: Vec<_> = places.iter().filter_map(|at| open(&grant.team.secrets[*at])).collect();
    let secrets = opened.iter().map(|(value, injections)| (value, injections.clone()));
    (!opened.is_empty()).then(|| Arc::new(Mask::new(secrets)))
}

/// The injections that name a secret of this name.
fn injections_of<'a>(grant: &'a Grant, secret: &Secret) -> Vec<&'a Injection> {
    let injections = grant.policy.injections().map(|(_, injection)| injection);
    injections.filter(|injection| *injection.value_from.name() == secret.binding.name).collect()
}
