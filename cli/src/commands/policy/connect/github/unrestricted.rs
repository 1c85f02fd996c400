//! `github connect --unrestricted`: a token that may do anything, on some paths or everywhere.

use std::collections::BTreeSet;

use anyhow::Result;
use umbra_ledger::Team;
use umbra_ledger::act::Binding;
use umbra_rules::{GithubScope, Item, Name, Repository, Rule};

use super::super::{HostPaths, Service};
use super::rules::with_injections;
use crate::commands::policy::profile::github;
use crate::output;

/// With `named` repositories, the token goes to those and to the earlier token's. With none, it goes
/// as far as the earlier one did, or else as far as the profile allows now.
pub(super) fn service(
    team: &Team,
    name: Name,
    server: &GithubScope,
    named: &[String],
    earlier: Option<&Binding>,
) -> Result<Service> {
    let profile = team.profile(&name).map(|profile| profile.items()).unwrap_or_default();
    let mut service = with_injections(team, name, server, github::rules(server, named), None)?;
    let earlier = earlier.map(|it| it.paths.clone()).unwrap_or_default();
    let mut paths = match named.is_empty() {
        false => confining_paths(&service, service.rules.items.values()),
        true if earlier.is_empty() => confining_paths(&service, profile.values()),
        true => HostPaths::new(),
    };
    for (host, earlier) in earlier {
        paths.entry(host).or_default().extend(earlier);
    }
    let repositories = repositories(&paths);
    if repositories.is_empty() {
        output::note(
            "The token may do anything, wherever on GitHub a profile allows. --repo confines it.",
        );
    } else {
        output::note(format_args!(
            "The token goes only to {}, and may do anything there. GraphQL does not get it, so `gh pr` does not work.",
            output::list(&repositories)
        ));
        service.paths = paths;
    }
    Ok(service)
}

/// The paths that `items` allow on the token's hosts, or none if they allow more than listed paths.
/// Exact paths are left out: GraphQL's is one, and would reach every repository.
fn confining_paths<'a>(service: &Service, items: impl Iterator<Item = &'a Item>) -> HostPaths {
    let mut paths = HostPaths::new();
    let is_for_token = |rule: &Rule| service.hosts.contains(&rule.host.to_string());
    for item in items {
        match item {
            Item::Allow(rule) if !is_for_token(rule) => {}
            Item::Allow(rule)
                if rule.path_patterns().next().is_none() || !rule.path_prefixes.is_empty() =>
            {
                return HostPaths::new();
            }
            Item::Allow(rule) => {
                paths.entry(rule.host.clone()).or_default().extend(rule.paths.iter().cloned())
            }
            _ => {}
        }
    }
    paths
}

/// The repositories among some paths of the API.
fn repositories(paths: &HostPaths) -> BTreeSet<Repository> {
    let names = paths.values().flatten().filter_map(|path| path.as_str().split_once("/repos/"));
    names.filter_map(|(_, name)| name.parse().ok()).collect()
}
