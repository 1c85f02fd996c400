//! The paths of a model provider's API that a member's key is sealed for.
//!
//! Such a key can also delete files and invite people. So it is sealed only for the paths at which the
//! template, or the agent's profile at the time of `connect`, injects it. No other profile can send it further.

use anyhow::Result;
use umbra_ledger::{MemberId, Team};
use umbra_rules::{Host, HostPattern, Item, SecretSource};

use super::HostPaths;
use crate::commands::policy::profile::Update;
use crate::output;

/// The paths for the secret `name` at `host`. There are none if the team injects it all over the host.
fn paths(team: &Team, name: &str, host: &str) -> Result<HostPaths> {
    let host: Host = host.parse()?;
    let profile = team.profile(&name.parse()?).map(|it| it.items()).unwrap_or_default();
    let updates = Update::all()?;
    let update = updates.iter().find(|update| update.name == name);
    let source = SecretSource::UserSecret(name.parse()?);
    let mut paths = HostPaths::new();
    for item in update.into_iter().flat_map(|update| update.with_own(&profile)) {
        let Item::Injection(injection) = item else { continue };
        let requests = &injection.requests;
        if injection.value_from != source || !requests.host.matches(&host) {
            continue;
        }
        if requests.path_patterns().next().is_none() || !requests.path_prefixes.is_empty() {
            return Ok(HostPaths::new());
        }
        let on_host = paths.entry(HostPattern::Exact(host.clone())).or_default();
        on_host.extend(requests.path_patterns().cloned());
    }
    Ok(paths)
}

/// Whether `connect` sealed the member's key for the whole host, and would now confine it.
pub(super) fn is_key_outdated(team: &Team, owner: MemberId, name: &str) -> bool {
    let own = umbra_client::secret::own_secrets(team, owner).map(|it| &it.binding);
    // Only `connect` gives a secret an environment.
    own.filter(|it| it.name.as_str() == name && it.paths.is_empty() && !it.environment.is_empty())
        .flat_map(|binding| &binding.hosts)
        .any(|host| paths(team, name, &host.to_string()).is_ok_and(|paths| !paths.is_empty()))
}

/// The paths for a new key. It also prints where the key will go.
pub(super) fn choose(team: &Team, name: &str, host: &str) -> Result<HostPaths> {
    let paths = paths(team, name, host)?;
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
