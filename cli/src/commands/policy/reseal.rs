//! `secret reseal`, and the advice for secrets that a gateway lacks.

use std::collections::BTreeSet;
use std::io::IsTerminal;

use anyhow::Result;
use umbra_client::secret::{Consent, Distribution, own_secrets};
use umbra_client::{Change, Client};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, Secret, Team};
use umbra_rules::Name;

use crate::context::Context;
use crate::output::{self, list};
use crate::{change, input, summary};

pub(crate) async fn run(context: &Context, client: &Client, only: &[Name]) -> Result<()> {
    let consent =
        Consent::needed(client, |gateway| only.is_empty() || only.contains(&gateway.image));
    let what = describe(&client.team(), &consent);
    if !consent.is_empty() && std::io::stdin().is_terminal() {
        input::confirm(context.yes, &what)?;
    }
    change::report(context, client, give(client, consent).await?, what)
}

/// After a CVM has got a new image, offers to carry the member's secrets over to it if it is a gateway.
/// Only a person can consent to that, so `--yes` does not.
pub(crate) async fn offer(
    context: &Context,
    client: &Client,
    role: CvmRole,
    name: &Name,
) -> Result<()> {
    let consent = Consent::needed(client, |gateway| gateway.name == *name);
    let can_ask = std::io::stdin().is_terminal() && !context.yes && !consent.is_empty();
    match role {
        CvmRole::Gateway
            if can_ask && input::confirm(false, &describe(&client.team(), &consent)).is_ok() =>
        {
            give(client, consent).await?;
        }
        CvmRole::Gateway => warnings(client).into_iter().for_each(output::warn),
        CvmRole::Dev => {}
    }
    Ok(())
}

async fn give(client: &Client, consent: Consent) -> Result<Change> {
    let change = consent.give(client).await?;
    warnings(client).into_iter().for_each(output::warn);
    Ok(change)
}

/// Names every image and place that the consent covers, so that the member signs for nothing unseen.
fn describe(team: &Team, consent: &Consent) -> String {
    let gateways = consent.gateways.iter().filter_map(|(id, is_new_place)| {
        let gateway = team.cvms.get(id)?;
        let place = place(team, gateway, *is_new_place);
        match consent.secrets.is_empty() {
            true => (!place.is_empty()).then(|| format!("{}{place}", gateway.name)),
            false => Some(format!("the image {} of {}{place}", gateway.image, gateway.name)),
        }
    });
    match list(BTreeSet::from_iter(gateways)) {
        gateways if gateways.is_empty() => "carry your secrets over to the gateways".into(),
        gateways if consent.secrets.is_empty() => {
            format!("let the secrets that you set go to {gateways}")
        }
        gateways => format!("carry your secrets ({}) over to {gateways}", list(&consent.secrets)),
    }
}

fn place(team: &Team, gateway: &Cvm, is_new: bool) -> String {
    summary::place(team, gateway)
        .filter(|_| is_new)
        .map(|place| format!(" {place}"))
        .unwrap_or_default()
}

/// One warning for each of the member's secrets that a gateway lacks.
pub(crate) fn warnings(client: &Client) -> Vec<String> {
    let team = client.team();
    let Ok(me) = client.member() else { return Vec::new() };
    let warning = |it: &Secret| {
        Some(format!("a gateway lacks the secret {}: {}", it.binding.name, advice(&team, it)?))
    };
    own_secrets(&team, me.id).filter_map(warning).collect()
}

/// The names of the gateways that lack `secret`.
pub(super) fn lacking<'a>(team: &'a Team, secret: &'a Secret) -> BTreeSet<&'a Name> {
    let Distribution { accepted, unaccepted, .. } = Distribution::of(team, secret);
    accepted.into_iter().chain(unaccepted).map(|gateway| &gateway.name).collect()
}

/// What to do about `secret`, unless every gateway holds it.
pub(super) fn advice(team: &Team, secret: &Secret) -> Option<String> {
    let distribution = Distribution::of(team, secret);
    let lacking = list(lacking(team, secret));
    let awaiting = list(distribution.awaiting_consent().into_iter().map(|it| {
        format!(
            "{} (image {}){}",
            it.name,
            it.image,
            place(team, it, !team.accepts_place(it, secret))
        )
    }));
    match distribution.holders.first() {
        _ if !awaiting.is_empty() => {
            Some(format!("`umbra secret reseal` carries it over to {awaiting}"))
        }
        None if lacking.is_empty() => Some("no gateway holds it; set it again".into()),
        None if distribution.accepted.iter().any(|it| secret.was_sealed_to(it)) => Some(format!(
            "it comes back when a device of {}'s reaches {lacking}; if it does not, set it again",
            team.name_of(&secret.setter)
        )),
        None => Some(format!("set it again for {lacking}")),
        Some(holder) => (!lacking.is_empty())
            .then(|| format!("{} is yet to pass it on to {lacking}", holder.name)),
    }
}
