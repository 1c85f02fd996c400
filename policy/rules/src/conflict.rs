//! Finding conflicts between profiles, which keep them from being attached together.

use std::collections::BTreeSet;

use crate::policy::Sourced;
use crate::{Injection, Name, Policy, Rule, SecretSource};

/// Two profiles give different values to one variable, private host or header.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("profiles {first} and {second} give {what} different values")]
pub struct ProfileConflict {
    first: Name,
    second: Name,
    what: String,
}

impl Policy {
    /// Every conflict between the policy's profiles.
    pub fn profile_conflicts(&self) -> Vec<ProfileConflict> {
        let mut found = BTreeSet::new();
        for (name, values) in &self.variables {
            let differ = pairs(values).filter(|(a, b)| a.value != b.value);
            found.extend(differ.map(|(a, b)| between(a, b, format!("the variable {name}"))));
        }
        for group in self.private_hosts.groups() {
            let differ = pairs(group).filter(|(a, b)| a.value != b.value);
            found.extend(differ.map(|(a, b)| between(a, b, format!("the host {}", a.value.host))));
        }
        // If two host patterns overlap then one covers the other, so `covering` finds every pair.
        for one in self.injections.groups().flatten() {
            for other in self.injections.covering(&one.value.requests.host) {
                let (a, b) = if one.profile < other.profile { (one, other) } else { (other, one) };
                if a.profile != b.profile
                    && disagree(a, b)
                    && !yields(&a.value, &b.value)
                    && !yields(&b.value, &a.value)
                    && a.value.requests.overlaps(&b.value.requests)
                {
                    let Injection { header, requests, .. } = &a.value;
                    found.insert(between(
                        a,
                        b,
                        format!("the {header} header for {}", requests.host),
                    ));
                }
            }
        }
        found.into_iter().collect()
    }
}

/// Whether two injections would write different values into the same header.
pub(crate) fn disagree(a: &Sourced<Injection>, b: &Sourced<Injection>) -> bool {
    let same_secret = a.value.value_from == b.value.value_from
        && (matches!(a.value.value_from, SecretSource::UserSecret(_)) || a.profile == b.profile);
    a.value.header == b.value.header && !(same_secret && a.value.writes_like(&b.value))
}

/// Whether `wide` is for a whole host, and so gives way to `narrow`, which is for exact paths there.
pub(crate) fn yields(wide: &Injection, narrow: &Injection) -> bool {
    let Rule { paths, exact_paths, path_prefixes, .. } = &narrow.requests;
    let is_exact = !exact_paths.is_empty() && paths.is_empty() && path_prefixes.is_empty();
    is_exact && wide.header == narrow.header && wide.requests.path_patterns().next().is_none()
}

/// Every pair of entries from different profiles, with each pair ordered by profile name.
fn pairs<T>(entries: &[Sourced<T>]) -> impl Iterator<Item = (&Sourced<T>, &Sourced<T>)> {
    let all = entries.iter().flat_map(move |a| entries.iter().map(move |b| (a, b)));
    all.filter(|(a, b)| a.profile < b.profile)
}

fn between<T>(a: &Sourced<T>, b: &Sourced<T>, what: String) -> ProfileConflict {
    ProfileConflict { first: a.profile.clone(), second: b.profile.clone(), what }
}
