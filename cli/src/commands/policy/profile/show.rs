//! The commands that print profiles.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use umbra_client::Client;
use umbra_ledger::{TeamProfile, Version};
use umbra_rules::{Key, Name, Profile};

use crate::context::Context;
use crate::lookup;
use crate::output::{self, counted, sanitize};

pub(super) fn list(context: &Context, client: &Client) {
    let team = client.team();
    let mut profiles: Vec<&TeamProfile> = team.profiles.values().collect();
    profiles.sort_by_key(|profile| &profile.name);
    let entries = profiles.into_iter().map(|profile| {
        let rules = profile.places.keys().filter(|key| matches!(key, Key::Rule(_))).count();
        let required = profile.places.contains_key(&Key::Required);
        let conflicts = profile.conflicts().count();
        let present = |member: &Option<_>| member.is_none_or(|id| team.current_members().any(|it| it.id == id));
        let members = profile.access.iter().filter(|it| present(it)).map(|it| it.map_or("everyone".into(), |id| team.name_of(&id)));
        let members: Vec<String> = members.collect();
        let users = team.live_cvms().filter(|cvm| cvm.profiles.contains_key(&profile.id));
        let cvms: Vec<String> = users.map(|cvm| client.cvm_name(cvm)).collect();
        let value = json!({"name": profile.name, "rules": rules, "required": required, "members": members, "cvms": cvms, "conflicts": conflicts, "id": profile.id});
        let attached = if required { "every sandbox".into() } else { output::list(cvms) };
        let members = output::list(["admins".to_owned()].into_iter().chain(members));
        (value, [profile.name.to_string(), rules.to_string(), members, attached])
    });
    let when_empty = "There are no profiles. Make one with `umbra profile create NAME`.";
    context.list(["NAME", "RULES", "MAY ATTACH", "ATTACHED TO"], entries, when_empty);
}

pub(super) fn profile(context: &Context, client: &Client, name: &Name) -> Result<()> {
    let team = client.team();
    let profile = lookup::profile(&team, name)?;
    if profile.conflicts().next().is_some() {
        output::warn(format_args!(
            "where edits conflict, this shows one side; see `umbra profile conflicts {name}`"
        ));
    }
    let text = toml(profile)?.lines().map(sanitize).collect::<Vec<_>>().join("\n");
    context.result(json!(profile.items().into_values().collect::<Profile>()), text);
    Ok(())
}

pub(super) fn toml(profile: &TeamProfile) -> Result<String> {
    Ok(::toml::to_string(&profile.items().into_values().collect::<Profile>())?)
}

pub(super) fn conflicts(context: &Context, client: &Client, name: Option<&Name>) -> Result<()> {
    let team = client.team();
    let only = name.map(|name| lookup::profile(&team, name)).transpose()?;
    let mut values = Vec::new();
    let mut lines = Vec::new();
    for profile in
        team.profiles.values().filter(|profile| only.is_none_or(|only| only.id == profile.id))
    {
        for (key, versions) in profile.conflicts() {
            lines.push(format!("profile {}, {key}:", profile.name));
            let sides = versions.iter().map(|Version { record, author, item }| {
                let author = team.signer_name(author);
                let text = item.as_ref().map_or("removed".into(), ToString::to_string);
                lines.push(sanitize(&format!("  {author} in {}: {text}", record.short())));
                json!({"author": author, "record": record, "summary": text, "value": item})
            });
            let rule = if let Key::Rule(id) | Key::Pattern(id) | Key::Injection(id) = key {
                id.to_string()
            } else {
                key.to_string()
            };
            values.push(
                json!({"profile": profile.name, "rule": rule, "sides": sides.collect::<Vec<_>>()}),
            );
        }
    }
    lines.push(match values.is_empty() {
        true => "There are no conflicts.".into(),
        false => "The stricter reading holds. Any later edit of the same rule settles it.".into(),
    });
    context.result(json!(values), lines.join("\n"));
    Ok(())
}

pub(super) fn lint(context: &Context, path: &Path) -> Result<()> {
    let file = super::read(path)?;
    if !file.secrets.is_empty() {
        output::warn(format_args!(
            "the file holds {} in the clear",
            counted(file.secrets.len(), "secret")
        ));
    }
    let text = format!(
        "{} is a valid profile, with {}.",
        path.display(),
        counted(file.items.len(), "item")
    );
    context.result(json!(file.items.into_values().collect::<Profile>()), text);
    Ok(())
}
