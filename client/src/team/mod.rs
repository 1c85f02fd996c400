//! Founding a team, joining one, letting members, bots and hosts in, and recovering it.

mod invite;
mod recovery;

use std::path::PathBuf;

pub use invite::{Issued, add_bot, add_host, invite, invite_device, old_gateways, revoke_invites};
pub(crate) use recovery::recovery_key_text;
pub use recovery::{Recovery, choose_checkpoint, choose_side, make_recovery_key, recover};
use umbra_ledger::act::{Attestation, CreateProfile, Edit};
use umbra_ledger::{Accounts, IdToken, Team, TeamLink, Ticket};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use crate::device::dispute_side;
use crate::{Client, Config, Error, Event, Result};

/// The names under which a person and their device enter a team.
#[derive(Debug, Clone)]
pub struct Identity {
    /// The member's name.
    pub member: Name,
    /// The device's name.
    pub device: Name,
}

/// Founds a team and makes it current. It starts with copies of the profiles of `template`.
pub fn found(
    config: &Config,
    name: Name,
    founder: Identity,
    attestation: Attestation,
    template: Option<&Team>,
) -> Result<Client> {
    let profiles = || template.iter().flat_map(|team| team.profiles.values());
    // A copy has only one side of a conflict, and so could allow more than the original.
    if let Some(profile) = profiles().find(|it| it.conflicts().next().is_some()) {
        return Err(Error::Conflicts(profile.name.clone()));
    }
    let _lock = config.home.lock()?;
    let client = found_locked(config, name, founder, attestation)?;
    for profile in profiles() {
        let edits = profile.items().into_values().map(Edit::put).collect();
        client.sign(CreateProfile { name: profile.name.clone(), edits })?;
    }
    Ok(client)
}

/// Founds a team. The caller holds the home's lock.
pub(crate) fn found_locked(
    config: &Config,
    name: Name,
    founder: Identity,
    attestation: Attestation,
) -> Result<Client> {
    if config.token.is_some() {
        return Err(Error::BotCannotFound);
    }
    let client = Client::new(config, config.home.found(name, founder, attestation)?);
    client.report(Event::Founded(&founding_key_file(&client)));
    Ok(client)
}

/// The file with the team's first recovery key. It is deleted once the team has a second admin.
pub fn founding_key_file(client: &Client) -> PathBuf {
    client.device.recovery_key_path()
}

/// Joins a team with a ticket, and makes it current. `peers` are tried besides the ticket's nodes.
pub async fn join(
    config: &Config,
    ticket: &Ticket,
    device: Name,
    peers: &[Multiaddr],
) -> Result<Client> {
    Ok(Client::new(config, config.home.join(ticket, device, peers).await?))
}

/// Joins a team, or renews a login, with an ID token that carries [`Home::nonce`](crate::Home::nonce).
pub async fn log_in(
    config: &Config,
    link: &TeamLink,
    token: IdToken,
    device: Name,
    peers: &[Multiaddr],
) -> Result<Client> {
    Ok(Client::new(config, config.home.log_in(link, token, device, peers).await?))
}

/// The link with which people log in to the team, if it has single sign-on.
pub fn link(client: &Client) -> Option<TeamLink> {
    let team = client.team();
    Some(TeamLink {
        team: team.id,
        issuer: team.sign_on.issuer.clone()?.url,
        client: team.sign_on.client.clone()?,
        groups: team.sign_on.allowed.iter().any(|it| matches!(it, Accounts::Group(_))),
        peers: client.device.some_addresses(&team, |_| true),
        side: dispute_side(&team),
    })
}
