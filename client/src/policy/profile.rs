//! Creating and editing profiles.

use std::collections::BTreeMap;

use umbra_ledger::act::{Binding, CreateProfile, Edit, EditProfile};
use umbra_ledger::{ProfileId, TeamProfile};
use umbra_rules::{HostPattern, InlineSecret, Item, Key, Name, ProfileFile};

use crate::{Change, Client, Error, Event, Result, lookup};

/// Creates a profile with the rules of `file`, and seals the file's inline values as its secrets.
pub async fn create(client: &Client, name: &Name, file: ProfileFile) -> Result<Change> {
    seal_inline(client, &file.secrets, None).await?;
    let edits = file.items.into_values().map(Edit::put).collect();
    let record = client.sign_with(|team| match team.profile(name) {
        _ if *name == Name::of_allowances() => Err(Error::ReservedName(name.clone())),
        Some(_) => Err(Error::ProfileExists(name.clone())),
        None => Ok(Some(CreateProfile { name: name.clone(), edits }.into())),
    })?;
    seal_inline(client, &file.secrets, record.map(ProfileId::of)).await?;
    client.send(record).await
}

/// Makes the edits that `edits` computes from the profile as it is at signing, leaving out those that
/// change nothing. `secrets` are sealed as secrets of the profile.
pub async fn edit<E: From<Error>>(
    client: &Client,
    name: &Name,
    secrets: &[InlineSecret],
    edits: impl FnOnce(&TeamProfile) -> Result<Vec<Edit>, E>,
) -> Result<Change, E> {
    let profile = lookup::profile(&client.team(), name)?.id;
    seal_inline(client, secrets, None).await?;
    let record = client.sign_with::<E>(|team| {
        let profile = lookup::profile(team, name)?;
        let edits = effective(profile, edits(profile)?);
        Ok((!edits.is_empty()).then(|| EditProfile { profile: profile.id, edits }.into()))
    })?;
    seal_inline(client, secrets, Some(profile)).await?;
    Ok(client.send(record).await?)
}

/// Those of `edits` that would change `profile`, or settle a conflict in it.
pub fn effective(profile: &TeamProfile, edits: impl IntoIterator<Item = Edit>) -> Vec<Edit> {
    let changes = |edit: &Edit| match profile.places.get(&edit.key()) {
        Some(versions) => versions.iter().any(|version| version.item.as_ref() != edit.item()),
        None => edit.item().is_some(),
    };
    edits.into_iter().filter(changes).collect()
}

/// The edits that make `profile` hold exactly `items`.
pub fn edits_toward(profile: &TeamProfile, items: &BTreeMap<Key, Item>) -> Vec<Edit> {
    let removals =
        profile.places.keys().filter(|key| !items.contains_key(key)).cloned().map(Edit::Remove);
    effective(profile, removals.chain(items.values().cloned().map(Edit::put)))
}

/// Seals a file's inline values as secrets of `profile`. Without a profile it signs nothing, and only
/// checks that sealing works, so that a failure comes before the profile has changed.
async fn seal_inline(
    client: &Client,
    secrets: &[InlineSecret],
    profile: Option<ProfileId>,
) -> Result<()> {
    for InlineSecret { injection, value } in secrets {
        if injection.requests.host == HostPattern::Any {
            return Err(Error::InjectionForAnyHost(injection.id.clone()));
        }
        let binding = Binding {
            github: None,
            tokens: None,
            name: injection.id.clone(),
            profile,
            hosts: [injection.requests.host.clone()].into(),
            headers: [injection.header.clone()].into(),
            ca: None,
            environment: BTreeMap::new(),
            paths: BTreeMap::new(),
        };
        let sealed = client
            .device
            .seal(binding, value)
            .await
            .map_err(|error| Error::InlineSecret(error.into()))?;
        if profile.is_some() {
            client.sign(sealed)?;
            client.report(Event::InlineSecretSealed(&injection.id));
        }
    }
    Ok(())
}
