//! The records that an admin's device signs without being asked, because they decide nothing new.

use futures::future::join_all;
use umbra_ledger::act::{Approve, RevokeInvite};
use umbra_ledger::{Act, CLOCK_SKEW, Checkpoints, Ledger, MemberId, Proposal, Team, Time};

use crate::node::{self, Health};
use crate::{Client, Error, Event, Result};

/// Signs and sends those records. Call this only just after a sync. The user has asked for something
/// else, so a failure is only reported.
pub(crate) async fn sign_due_records(client: &Client) {
    let Some(me) = client.member().ok().filter(|me| me.is_admin()) else { return };
    let team = client.team();
    let due = Vec::from_iter(ratifications(&team, me.id).chain(revocations(&team, client.now())));
    let has_signed = !due.is_empty();
    match due.into_iter().try_for_each(|act| client.sign(act).map(drop)) {
        Ok(()) if has_signed => client.reconnect().await,
        Ok(()) => {}
        Err(error) => client.report(Event::UpkeepFailed(error)),
    }
    if let Err(error) = sign_checkpoints(client, me.id).await {
        client.report(Event::UpkeepFailed(error));
    }
}

pub(super) async fn replace_void_checkpoint(client: &Client) {
    if client.team().checkpoints.void.is_some() {
        sign_due_records(client).await;
    }
}

/// Co-signs the open checkpoint that this replica would have made too, and then proposes one if one
/// is due. Both wait for a gateway, whose log keeps the records that are dropped.
async fn sign_checkpoints(client: &Client, me: MemberId) -> Result<()> {
    let team = client.team();
    let is_signed = |it: &Proposal| it.approvals.contains(&me);
    let Checkpoints { open, is_due, .. } = &team.checkpoints;
    let has_work = if open.is_empty() { *is_due } else { !open.iter().all(is_signed) };
    if !has_work || team.dispute.is_some() || team.is_frozen() || team.needs_upgrade {
        return Ok(());
    }
    let Some(gateway) = client.gateway_link().await else { return Ok(()) };
    if !client.ledger()?.may_build_on_bases(&client.public_key())
        || !are_gateways_ready(client).await
    {
        return Ok(());
    }
    client.device.sync(&gateway).await?;
    let is_right =
        |it: &&Proposal| client.ledger().is_ok_and(|all| all.would_make(&it.id, client.now()));
    if let Some(proposal) = open.iter().filter(|it| !is_signed(it)).find(is_right) {
        client.sign(Approve { proposal: proposal.id })?;
        client.device.sync(&gateway).await?;
    }
    client.sign_with(|team| {
        let Checkpoints { open, is_due, .. } = &team.checkpoints;
        Ok::<_, Error>((*is_due && !open.iter().any(is_signed)).then(Ledger::checkpoint))
    })?;
    Ok(client.device.sync(&gateway).await.map(drop)?)
}

/// Whether every gateway that answers can read a checkpoint, and agrees with this device's clock, by
/// which the checkpoint drops expired CVMs.
async fn are_gateways_ready(client: &Client) -> bool {
    let team = client.team();
    let gateways = team.gateways().filter(|it| it.should_be_reachable(client.now()));
    let answers = join_all(gateways.map(|gateway| node::health(client, gateway))).await;
    let is_ready =
        |it: Health| it.version.is_some() && it.time.abs_diff(client.now()) <= CLOCK_SKEW;
    answers.into_iter().flatten().all(is_ready)
}

/// An approval of each removal that this admin has not ratified. Any record that is signed on top of
/// a removal ratifies it, so the admin's next change would have the same effect.
fn ratifications(team: &Team, me: MemberId) -> impl Iterator<Item = Act> {
    let unsigned = team.unratified.iter().filter(move |(_, admins)| !admins.contains(&me));
    unsigned.map(|(removal, _)| Approve { proposal: *removal }.into())
}

/// A revocation of each expired invite from version 1. Such an invite needs no witness, so its holder
/// could otherwise backdate a join. A version 1 gateway closes when it sees a revocation, so none is
/// signed until the team's new recovery keys have closed those gateways anyway.
fn revocations(team: &Team, now: Time) -> impl Iterator<Item = Act> {
    let invitations = team.invitations.iter().filter(|_| !team.recovery.has_legacy_key());
    let expired = invitations.filter(move |(_, it)| it.has_lapsed(now) && !it.needs_witness);
    expired.map(|(invite, _)| RevokeInvite { invite: *invite }.into())
}
