//! Connecting a member's sandboxes to a service, such as a model's API or GitHub, in one step.

use std::collections::BTreeMap;

use umbra_ledger::act::{Attach, Binding, CreateProfile, Edit, EditProfile, SetAccess};
use umbra_ledger::{Act, Cvm, Hash, ProfileId};
use umbra_rules::{Item, Key, Name, SecretValue};

use crate::{Change, Client, Error, Event, Result, State, secret};

/// What a service needs: a personal secret, and a profile of the same name that injects it.
pub struct Service {
    /// The name of the profile.
    pub name: Name,
    /// Where the secret may be sent.
    pub binding: Binding,
    /// The items of a new profile.
    pub items: BTreeMap<Key, Item>,
    /// Picks those of the items that an existing profile gets too, if it lacks them.
    pub extends: fn(&Item) -> bool,
    /// Whether an existing profile's allows give way to the items that have their ids.
    pub replaces_allows: bool,
    /// Edits that bring profiles up to date with the service's template.
    pub updates: Vec<EditProfile>,
}

/// The outcome of [`connect`].
pub struct Connected {
    /// The first record that needs approval, or else the record that sets the secret.
    pub change: Change,
    /// Further records that need approval.
    pub more_proposals: Vec<Hash>,
}

/// Sets the secret, creates the profile, opens it to the member and attaches it to `cvm`. All of that
/// is signed at once, so the parts that need an admin work as soon as one approves them.
pub async fn connect(
    client: &Client,
    service: Service,
    cvm: Option<&Cvm>,
    value: &SecretValue,
) -> Result<Connected> {
    let Service { name, binding, items, extends, replaces_allows, updates } = service;
    let team = client.team();
    let me = client.member()?;
    if cvm.is_some_and(|cvm| cvm.owner != me.id) {
        return Err(Error::NotOwnSandbox);
    }
    let mut records = vec![secret::sign(client, binding, value).await?];
    for update in updates {
        let Some(profile) = team.profiles.get(&update.profile) else { continue };
        let proposal =
            Some(sign_once(client, update)?).filter(|record| is_proposal(client, record));
        client.report(Event::ProfileUpdated { profile: &profile.name, template: &name, proposal });
    }

    let mut sign = |act: Act| sign_once(client, act).inspect(|record| records.push(*record));
    let existing = team.profile(&name);
    let is_missing = |item: &Item| {
        existing.is_none_or(|profile| match profile.items().get(&item.key()) {
            Some(old) => replaces_allows && matches!(old, Item::Allow(_)) && old != item,
            None => extends(item),
        })
    };
    let edits = Vec::from_iter(items.into_values().filter(is_missing).map(Edit::put));
    let profile = match existing {
        Some(existing) if edits.is_empty() => existing.id,
        Some(existing) => {
            sign(EditProfile { profile: existing.id, edits }.into()).map(|_| existing.id)?
        }
        None => ProfileId::of(sign(CreateProfile { name, edits }.into())?),
    };
    if !me.is_admin() && existing.is_none_or(|it| !it.is_open_to(&me)) {
        sign(SetAccess { profile, member: Some(me.id), allowed: true }.into())?;
    }
    if let Some(cvm) = cvm.filter(|cvm| cvm.profiles.get(&profile) != Some(&true)) {
        sign(Attach { cvm: cvm.id, profiles: [profile].into(), attached: true }.into())?;
    }

    let mut change = client.send(records.first().copied()).await?;
    records.retain(|record| is_proposal(client, record));
    if !records.is_empty() {
        change =
            Change { record: Some(records.remove(0)), state: State::Proposed, enforcement: None };
    } else if change.state == State::Applied {
        // The caller may start an agent next, which must find the secret in place.
        client.enforce(None).await?;
    }
    Ok(Connected { change, more_proposals: records })
}

/// Signs `act`, unless an open proposal has exactly that act already.
fn sign_once(client: &Client, act: impl Into<Act>) -> Result<Hash> {
    let act = act.into();
    client.find_proposal(|proposed| *proposed == act)?.map_or_else(|| client.sign(act), Ok)
}

fn is_proposal(client: &Client, record: &Hash) -> bool {
    client.team().proposals.iter().any(|proposal| proposal.id == *record)
}
