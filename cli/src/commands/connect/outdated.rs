//! What an earlier version's `connect` or templates left wider than today's would.

use anyhow::Result;
use umbra_ledger::act::EditProfile;

use super::{github, reach};
use crate::commands::profile::Update;
use crate::context::Session;
use crate::output;

impl Session<'_> {
    /// One warning for each thing that a `connect` would bring up to date.
    pub(in crate::commands) fn connect_warnings(&self) -> Vec<String> {
        let team = self.team();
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
        let Ok(me) = self.device.member() else { return warnings };
        for Update { name, .. } in &updates {
            if reach::is_key_behind(&team, &me.id, name) {
                warnings.push(format!(
                    "your {name} credential is behind its profile and can go to all of the API; `umbra {name} connect` confines it"
                ));
            }
        }
        if github::is_token_behind(&team, &me.id) {
            warnings.push(
                "profile github names repositories, but your token is behind it and can go to any; `umbra github connect --repo OWNER/REPO` confines it".into(),
            );
        }
        warnings
    }

    /// Signs the update of each profile that is behind the template called `name`.
    pub(super) fn sign_updates(&self, name: &str) -> Result<()> {
        let team = self.team();
        for update in Update::all()?.iter().filter(|update| update.name == name) {
            for profile in team.profiles.values() {
                let edits = update.edits(&profile.items());
                if edits.is_empty() {
                    continue;
                }
                let record = self.sign_once(EditProfile { profile: profile.id, edits })?;
                let profile = &profile.name;
                output::note(match self.team().proposals.iter().any(|it| it.id == record) {
                    true => format!(
                        "Profile {profile} is behind the {name} template until an admin runs `umbra proposal approve {}`.",
                        record.short()
                    ),
                    false => {
                        format!("Profile {profile} is now up to date with the {name} template.")
                    }
                });
            }
        }
        Ok(())
    }
}
