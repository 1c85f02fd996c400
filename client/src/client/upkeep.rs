//! The records that an admin's device signs without being asked, because they decide nothing new.

use umbra_ledger::act::{Approve, RevokeInvite};
use umbra_ledger::{Act, MemberId, Team, Time};

use crate::{Client, Event};

/// Signs and sends those records. Call this only just after a sync. The user has asked for something
/// else, so a failure is only reported.
pub(super) async fn sign_due_records(client: &Client) {
    let Some(me) = client.member().ok().filter(|me| me.is_admin()) else { return };
    let team = client.team();
    let due = Vec::from_iter(ratifications(&team, me.id).chain(revocations(&team, client.now())));
    if due.is_empty() {
        return;
    }
    match due.into_iter().try_for_each(|act| client.sign(act).map(drop)) {
        Ok(()) => client.reconnect().await,
        Err(error) => client.report(Event::UpkeepFailed(error)),
    }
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
