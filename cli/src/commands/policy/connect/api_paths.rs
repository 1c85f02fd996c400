//! The paths of a service's API that a member's key is sealed for.
//!
//! Such a key can also delete files and invite people. So it is sealed only for the paths at which the
//! catalog, or the service's profile at the time of `connect`, injects it. No other profile can send it further.

use std::collections::BTreeSet;

use anyhow::Result;
use umbra_ledger::{MemberId, Team};
use umbra_rules::{HostPattern, Injection, Item, ProfileFile, SecretSource};

use super::HostPaths;
use crate::commands::policy::profile::Update;
use crate::output;

/// Those of `items` that inject the personal secret `name`.
pub(super) fn injections<'a>(
    name: &str,
    items: impl Iterator<Item = &'a Item>,
) -> impl Iterator<Item = &'a Injection> {
    items.filter_map(move |item| match item {
        Item::Injection(it @ Injection { value_from: SecretSource::UserSecret(secret), .. }) => {
            (secret.as_str() == name).then_some(it)
        }
        _ => None,
    })
}

/// The paths for the secret `name` at `hosts`. There are none if the team injects it all over one of them.
fn paths<'a>(
    team: &Team,
    name: &str,
    rules: impl Iterator<Item = &'a Item>,
    hosts: &BTreeSet<HostPattern>,
) -> Result<HostPaths> {
    let mut items = team.profile(&name.parse()?).map(|it| it.items()).unwrap_or_default();
    for update in Update::all()?.iter().filter(|update| update.name == name) {
        items.retain(|_, item| !update.is_outdated(item));
    }
    let items = Vec::from_iter(items.into_values().chain(rules.cloned()));
    let mut paths = HostPaths::new();
    for Injection { requests, .. } in injections(name, items.iter()) {
        for host in hosts.iter().filter(|host| host.overlaps(&requests.host)) {
            if requests.path_patterns().next().is_none() || !requests.path_prefixes.is_empty() {
                return Ok(HostPaths::new());
            }
            paths.entry(host.clone()).or_default().extend(requests.path_patterns().cloned());
        }
    }
    Ok(paths)
}

/// Whether `connect` sealed the member's key for the whole host, and would now confine it.
pub(super) fn is_key_outdated(team: &Team, owner: MemberId, update: &Update) -> bool {
    let own = umbra_client::secret::own_secrets(team, owner).map(|it| &it.binding);
    // Only `connect` gives a secret an environment.
    own.filter(|it| {
        it.name.as_str() == update.name && it.paths.is_empty() && !it.environment.is_empty()
    })
    .any(|it| {
        paths(team, update.name, update.current(), &it.hosts).is_ok_and(|paths| !paths.is_empty())
    })
}

/// The paths for a new key. It also prints where the key will go.
pub(super) fn choose(
    team: &Team,
    name: &str,
    rules: &ProfileFile,
    hosts: &BTreeSet<HostPattern>,
) -> Result<HostPaths> {
    let paths = paths(team, name, rules.items.values(), hosts)?;
    output::note(match paths.is_empty() {
        true => format!(
            "Profile {name} has an injection of its own that is not kept to paths, so the credential can go to all of the API."
        ),
        false => format!(
            "The credential goes only to {}. For more of the API, add an injection to profile {name} and connect again.",
            output::list(paths.values().flatten())
        ),
    });
    Ok(paths)
}
