//! Keeping the issuer's keys in the charter current. Whoever holds one of them could log in as anyone,
//! so a change needs the threshold, and each admin's device signs only for keys that it has fetched itself.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::time::timeout;
use umbra_client::Client;
use umbra_ledger::act::{Approve, Reject, SetSignOn};
use umbra_ledger::{Act, Hash, Issuer, LoginError, SignOnSetting};
use umbra_store::files;

use super::issuer;
use crate::context::Context;
use crate::{change, output, summary};

/// In a team's folder: the hour in which this device last fetched the keys, and the keys and proposals of that time.
const CHECKED: &str = "issuer-checked";
const HOUR: u64 = 3_600_000;
/// How long the issuer may hold up a command that is about something else.
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// `auth update-keys`.
pub(super) async fn update(context: &Context) -> Result<()> {
    let client = &Client::connect(&context.config).await?;
    let known = client.team().sign_on.issuer.clone().ok_or(LoginError::Off)?;
    let present = issuer::fetch(&known.url).await?;
    let what = format!("trust the present keys of {}", known.url);
    let is_new = present != known;
    change::submit_with(context, client, |_| Ok(is_new.then(|| setting(present).into())), what)
        .await
}

/// Like [`follow`], but only once an hour, or when the keys or their proposals have changed.
pub(crate) async fn follow_when_due(client: &Client) {
    if known_issuer(client).is_some()
        && files::read(&client.folder().join(CHECKED)).ok().flatten() != Some(stamp(client))
    {
        follow(client).await;
    }
}

/// On an admin's device that has just synced, signs for the keys that the issuer publishes now.
pub(crate) async fn follow(client: &Client) {
    let Some(known) = known_issuer(client) else { return };
    if let Err(error) = sign_for_present_keys(client, &known).await {
        output::warn(format_args!("the issuer's keys were not checked: {error:#}"));
    }
    // Without the stamp, the next command only checks again.
    let _ = files::write(&client.folder().join(CHECKED), &stamp(client));
}

/// The charter's issuer, if this device can sign for its keys now.
fn known_issuer(client: &Client) -> Option<Issuer> {
    let team = client.team();
    let issuer = team.sign_on.issuer.as_ref()?;
    let is_settled = team.dispute.is_none() && !team.is_frozen() && !team.needs_upgrade;
    let is_admin = client.member().is_ok_and(|me| me.is_admin());
    (is_admin && is_settled && client.connected_cvm().is_some()).then(|| issuer.clone())
}

fn stamp(client: &Client) -> Vec<u8> {
    let team = client.team();
    let proposals = team.proposals.iter().filter(|it| it.sets_issuer).map(|it| it.id);
    let keys = summary::fingerprint(&team.sign_on.issuer);
    format!("{} {keys} {}", client.now() / HOUR, output::list(proposals)).into_bytes()
}

async fn sign_for_present_keys(client: &Client, known: &Issuer) -> Result<()> {
    let present =
        timeout(FETCH_TIMEOUT, issuer::fetch(&known.url)).await.context("it does not answer")??;
    ensure!(
        present.url == known.url,
        "it now calls itself {}; see `umbra team set oidc-issuer`",
        present.url
    );
    let me = client.member()?.id;
    let signed = || output::note(format_args!("Signed for the new keys of {}.", known.url));
    let mut is_proposed = false;
    for proposal in client.team().proposals.iter().filter(|it| it.sets_issuer) {
        let Some(proposed) = proposed_issuer(client, proposal.id)?.filter(|it| it.url == known.url)
        else {
            continue;
        };
        let is_wanted = proposed == present
            && client.team().sign_on.issuer.as_ref() == Some(known)
            && present != *known;
        if is_wanted && !proposal.approvals.contains(&me) {
            client.submit(Approve { proposal: proposal.id }).await?;
            signed();
        } else if !is_wanted && proposal.author == me {
            client.submit(Reject { proposal: proposal.id }).await?;
        }
        is_proposed |= is_wanted;
    }
    if present != *known && !is_proposed {
        // Another command may have changed the issuer, or turned sign-on off, during the fetch.
        let act = |team: &umbra_ledger::Team| {
            anyhow::Ok(
                (team.sign_on.issuer.as_ref() == Some(known)).then(|| setting(present).into()),
            )
        };
        if client.submit_with(act).await?.record.is_some() {
            signed();
        }
    }
    Ok(())
}

/// If a proposal sets an issuer's keys, checks that the issuer really publishes them.
pub(crate) async fn check_proposed(client: &Client, proposal: Hash) -> Result<()> {
    let Some(proposed) = proposed_issuer(client, proposal)? else { return Ok(()) };
    ensure!(
        !client.config().offline,
        "its keys must be checked with the issuer, so leave out --offline"
    );
    ensure!(
        proposed.keys.is_subset(&issuer::fetch(&proposed.url).await?.keys),
        "it has keys that {} does not publish; reject it, and run `umbra auth update-keys`",
        proposed.url
    );
    Ok(())
}

fn proposed_issuer(client: &Client, proposal: Hash) -> Result<Option<Issuer>> {
    Ok(match client.ledger()?.get(&proposal).map(|record| record.act()) {
        Some(Act::SetSignOn(SetSignOn { setting: SignOnSetting::Issuer(issuer) })) => {
            issuer.clone()
        }
        _ => None,
    })
}

fn setting(issuer: Issuer) -> SetSignOn {
    SetSignOn { setting: SignOnSetting::Issuer(Some(issuer)) }
}
