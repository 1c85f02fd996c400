//! Profiles and credentials from an earlier version that allow more than `connect` would today.

use umbra_client::Client;

use super::{api_paths, github};
use crate::commands::policy::profile::Update;

/// One warning for each thing that a `connect` would bring up to date.
pub(crate) fn warnings(client: &Client) -> Vec<String> {
    let team = client.team();
    let updates = Update::all().unwrap_or_default();
    let mut warnings = Vec::new();
    for profile in team.profiles.values() {
        let items = profile.items();
        let behind = updates.iter().filter(|update| !update.edits(&items).is_empty());
        warnings.extend(behind.map(|Update { name, .. }| {
            format!(
                "profile {} is behind the {name} template, and allows more than the agent needs; `umbra {name} connect` brings it up to date",
                profile.name
            )
        }));
    }
    let Ok(me) = client.member() else { return warnings };
    for update @ Update { name, .. } in &updates {
        if api_paths::is_key_outdated(&team, me.id, update) {
            warnings.push(format!(
                "your {name} credential is behind its profile and can go to all of the API; `umbra {name} connect` confines it"
            ));
        }
    }
    if github::is_token_outdated(&team, me.id) {
        warnings.push(
            "your GitHub token is behind, and can change any ref or setting; `umbra github connect --repo OWNER/REPO` confines it".into(),
        );
    }
    warnings
}
