//! Setting secrets, and carrying them over to gateways that have a new image or run in a new place.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use umbra_images::CvmImage;
use umbra_ledger::act::{Accept, Binding, RemoveSecret};
use umbra_ledger::{Cvm, CvmId, Hash, MemberId, Secret, Team};
use umbra_rules::{Id, SecretValue};

use crate::client::CONNECT_TIMEOUT;
use crate::{Change, Client, Event, Result, State};

/// Seals `value` to the team's gateways, and submits the record that sets it.
pub async fn set(client: &Client, binding: Binding, value: &SecretValue) -> Result<Change> {
    client.send(Some(sign(client, binding, value).await?)).await
}

pub(crate) async fn sign(client: &Client, binding: Binding, value: &SecretValue) -> Result<Hash> {
    let sealed = client.device.seal(binding, value).await?;
    let team = client.team();
    let gateways = Vec::from_iter(sealed.seals.iter().filter_map(|seal| team.cvm_with(&seal.node)));
    client.report(Event::SecretSealed { team: &team, gateways: &gateways });

    // An older gateway ignores a personal secret in a format that it cannot read, and would go on using
    // the less confined secret that this one replaces. So that secret is removed first.
    let new = &sealed.binding;
    let is_replaced = |old: &Secret| {
        old.binding.name == new.name
            && old.binding.profile.is_none()
            && old.binding.version() < new.version()
    };
    if new.profile.is_none() && own_secrets(&team, client.member()?.id).any(is_replaced) {
        client.sign(RemoveSecret { name: new.name.clone(), profile: None })?;
    }
    client.sign(sealed)
}

/// Gives an existing secret a new value, such as a renewed token. It reports nothing, so it can run
/// while a session has the terminal. The record is queued: [`deliver`] or any sync sends it.
pub async fn renew(client: &Client, secret: &Secret, value: &SecretValue) -> Result<Hash> {
    client.sign(client.device.seal(secret.binding.clone(), value).await?)
}

/// Syncs with every gateway that answers, so that a renewed secret is in use at once.
pub async fn deliver(client: &Client) {
    join_all(client.team().gateways().map(|gateway| client.dial(gateway))).await;
}

/// The secrets that `member` has set.
pub fn own_secrets(team: &Team, member: MemberId) -> impl Iterator<Item = &Secret> {
    team.secrets.iter().filter(move |secret| secret.setter == member)
}

/// The binding of the personal secret `name` of `member`.
pub fn personal<'a>(team: &'a Team, member: MemberId, name: &str) -> Option<&'a Binding> {
    let mut own = own_secrets(team, member).map(|it| &it.binding);
    own.find(|it| it.name.as_str() == name && it.profile.is_none())
}

/// The secrets that would be lost with `gateway`, because no other one has them in memory or on disk.
pub fn held_only_by<'a>(team: &'a Team, gateway: &Cvm) -> Vec<&'a Id> {
    let is_lost = |secret: &&Secret| {
        team.gateways().filter(|it| secret.was_sealed_to(it)).map(|it| it.id).eq([gateway.id])
    };
    team.secrets.iter().filter(is_lost).map(|secret| &secret.binding.name).collect()
}

/// The team's enrolled gateways, grouped by whether they have one secret.
pub struct Distribution<'a> {
    secret: &'a Secret,
    /// The gateways that hold the secret.
    pub holders: Vec<&'a Cvm>,
    /// The gateways that lack it and may have it. They get it from a holder, or from their own disk.
    pub accepted: Vec<&'a Cvm>,
    /// The gateways whose image or place its setter has not accepted.
    pub unaccepted: Vec<&'a Cvm>,
}

impl<'a> Distribution<'a> {
    /// Groups the gateways for `secret`.
    pub fn of(team: &'a Team, secret: &'a Secret) -> Self {
        let enrolled = team.gateways().filter(|gateway| gateway.node().is_some());
        let (holders, others): (Vec<_>, Vec<_>) = enrolled.partition(|it| secret.is_held_by(it));
        let (accepted, unaccepted) = others.into_iter().partition(|it| team.may_hold(it, secret));
        Self { secret, holders, accepted, unaccepted }
    }

    /// Whether a running holder is about to pass the secret on to `gateway`.
    pub(crate) fn is_pending_at(&self, gateway: CvmId) -> bool {
        self.holders.iter().any(|it| it.should_run())
            && self.accepted.iter().any(|it| it.id == gateway)
    }

    /// The gateways that would get the secret if its setter agreed.
    pub fn awaiting_consent(&self) -> Vec<&'a Cvm> {
        let has_source = |it: &&Cvm| !self.holders.is_empty() || self.secret.was_sealed_to(it);
        self.unaccepted.iter().copied().filter(has_source).collect()
    }
}

/// The consent that some gateways need from this member, before they can get the member's secrets.
#[derive(Default)]
pub struct Consent {
    /// The secrets that are waiting. If there are none, the consent is for secrets set in future.
    pub secrets: BTreeSet<Id>,
    /// The gateways, each with whether its place is new to the member, and not only its image.
    pub gateways: BTreeMap<CvmId, bool>,
    /// The fingerprints of the images and places, which is what gets signed.
    fingerprints: BTreeSet<Hash>,
}

impl Consent {
    /// The consent that the gateways which satisfy `is_wanted` need. A gateway that has not enrolled is
    /// left out, because the member has not been warned of it.
    pub fn needed(client: &Client, is_wanted: impl Fn(&Cvm) -> bool) -> Self {
        let team = client.team();
        let mut consent = Self::default();
        for secret in client.member().iter().flat_map(|me| own_secrets(&team, me.id)) {
            let distribution = Distribution::of(&team, secret);
            for gateway in distribution.awaiting_consent().into_iter().filter(|it| is_wanted(it)) {
                consent.secrets.insert(secret.binding.name.clone());
                *consent.gateways.entry(gateway.id).or_default() |=
                    !team.accepts_place(gateway, secret);
                consent.fingerprints.extend(team.accepted_with(gateway));
                // A version 1 gateway in a guest cannot be upgraded in place, and it recognizes only an
                // image's plain fingerprint.
                let is_in_guest = distribution.holders.iter().any(|it| CvmImage::is_id(&it.image));
                let plain = team.fingerprint(&gateway.image);
                consent
                    .fingerprints
                    .extend(plain.filter(|_| is_in_guest && team.recovery.has_legacy_key()));
            }
        }
        let enrolled = || team.gateways().filter(|it| it.node().is_some());
        if consent.gateways.is_empty()
            && !enrolled().any(|it| client.device.accepts_place(&team, it))
        {
            for gateway in enrolled().filter(|it| is_wanted(it)) {
                consent.gateways.insert(gateway.id, true);
                consent.fingerprints.extend(team.accepted_with(gateway));
            }
        }
        consent
    }

    /// Whether there is nothing to consent to.
    pub fn is_empty(&self) -> bool {
        self.fingerprints.is_empty()
    }

    /// Signs the consent, and waits up to 3 s for the holders to pass the secrets on.
    pub async fn give(self, client: &Client) -> Result<Change> {
        let me = client.member()?.id;
        let record = (!self.is_empty())
            .then(|| client.sign(Accept { images: self.fingerprints }))
            .transpose()?;
        let change = client.send(record).await?;
        if change.state == State::Applied && client.link().is_some() {
            let is_pending = |team: &Team, secret: &Secret| {
                team.gateways().any(|it| Distribution::of(team, secret).is_pending_at(it.id))
            };
            client
                .wait_until(CONNECT_TIMEOUT, |team| {
                    !own_secrets(team, me).any(|it| is_pending(team, it))
                })
                .await;
        }
        if client.config().wait && change.state == State::Applied {
            // The new seals have to be enforced too.
            client.enforce(record).await?;
        }
        Ok(change)
    }
}
