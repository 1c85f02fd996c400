//! Profiles that cannot be attached together.

use std::collections::BTreeSet;

use crate::policy::Sourced;
use crate::{Injection, Name, Policy, SecretSource};

/// Two profiles give one thing different values.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("profiles {first} and {second} give {what} different values")]
pub struct Clash {
    first: Name,
    second: Name,
    what: String,
}

impl Policy {
    /// Every clash between the profiles that the policy was composed of.
    pub fn clashes(&self) -> Vec<Clash> {
        let mut found = BTreeSet::new();
        for (name, values) in &self.variables {
            let differ = pairs(values.iter()).filter(|(a, b)| a.value != b.value);
            found.extend(differ.map(|(a, b)| clash(a, b, format!("the variable {name}"))));
        }
        for group in self.private_hosts.groups() {
            let differ = pairs(group.iter()).filter(|(a, b)| a.value != b.value);
            found.extend(differ.map(|(a, b)| clash(a, b, format!("the host {}", a.value.host))));
        }
        // Of two host patterns that overlap, one covers the other.
        for one in self.injections.groups().flatten() {
            for other in self.injections.covering(&one.value.requests.host) {
                let (a, b) = if one.profile < other.profile { (one, other) } else { (other, one) };
                if a.profile != b.profile
                    && disagree(a, b)
                    && a.value.requests.overlaps(&b.value.requests)
                {
                    let Injection { header, requests, .. } = &a.value;
                    found.insert(clash(a, b, format!("the {header} header for {}", requests.host)));
                }
            }
        }
        found.into_iter().collect()
    }
}

/// Whether two injections would write different things into one header.
pub(crate) fn disagree(a: &Sourced<Injection>, b: &Sourced<Injection>) -> bool {
    let same_secret = a.value.value_from == b.value.value_from
        && (matches!(a.value.value_from, SecretSource::UserSecret(_)) || a.profile == b.profile);
    a.value.header == b.value.header && !(same_secret && a.value.writes_like(&b.value))
}

/// Each two entries that come from different profiles, in the order of the profiles' names.
fn pairs<'a, T: 'a>(
    entries: impl Iterator<Item = &'a Sourced<T>>,
) -> impl Iterator<Item = (&'a Sourced<T>, &'a Sourced<T>)> {
    let entries: Vec<_> = entries.collect();
    let count = entries.len();
    let all = (0..count * count).map(move |at| (entries[at / count], entries[at % count]));
    all.filter(|(a, b)| a.profile < b.profile)
}

fn clash<T>(a: &Sourced<T>, b: &Sourced<T>, what: String) -> Clash {
    Clash { first: a.profile.clone(), second: b.profile.clone(), what }
}
