//! What an admin's device signs by itself after a sync, because it decides nothing new.

use umbra_ledger::act::{Approve, RevokeInvite};
use umbra_ledger::{Act, MemberId, Team};

use crate::context::Session;
use crate::output;

impl Session<'_> {
    /// Signs and sends whatever is due. Call it only just after a sync. The user has asked for something
    /// else, so a failure is only a warning.
    pub(crate) async fn sign_what_is_due(&mut self) {
        let Some(me) = self.device.member().ok().filter(|me| me.is_admin()) else { return };
        let team = self.team();
        let due = Vec::from_iter(ratifications(&team, me.id).chain(revocations(&team)));
        if due.is_empty() {
            return;
        }
        match due.into_iter().try_for_each(|act| self.sign(|_| Ok(Some(act))).map(drop)) {
            Ok(()) => self.reconnect().await,
            Err(error) => output::warn(format_args!(
                "cannot ratify a removal or revoke a lapsed invite: {error}"
            )),
        }
    }
}

/// Any signature on top of a removal ratifies it, so this admin's next change would do the same.
fn ratifications(team: &Team, me: MemberId) -> impl Iterator<Item = Act> {
    let unsigned = team.unratified.iter().filter(move |(_, admins)| !admins.contains(&me));
    unsigned.map(|(removal, _)| Approve { proposal: *removal }.into())
}

/// An invite of version 1 needs no witness, so only a revocation keeps its holder from backdating a
/// join. That would close gateways of version 1, and so waits until new recovery keys have done so.
fn revocations(team: &Team) -> impl Iterator<Item = Act> {
    let now = umbra_store::now();
    let invitations = team.invitations.iter().filter(|_| !team.recovery.has_legacy_key());
    let lapsed = invitations.filter(move |(_, it)| it.has_lapsed(now) && !it.needs_witness);
    lapsed.map(|(invite, _)| RevokeInvite { invite: *invite }.into())
}
