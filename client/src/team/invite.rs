//! Issuing the tickets with which members, devices, bots and hosts enter a team.

use futures::future::join_all;
use umbra_ledger::act::{
    self, AddBot, AddHost, Invite, InviteDevice, Power, RevokeInvite, Role, SetPower,
};
use umbra_ledger::{Act, Cvm, Hash, OpeningKey, Purpose, SigningKey, Ticket, Time};
use umbra_mesh::Address;
use umbra_rules::Name;

use crate::{Change, Client, Error, Result, lookup, node};

/// A ticket, and the change that makes it valid.
pub struct Issued {
    /// What became of the record.
    pub change: Change,
    /// The ticket. Its key exists nowhere else.
    pub ticket: Ticket,
}

/// Invites a new member, with a ticket that works once.
pub async fn invite(client: &Client, name: Name, role: Role, expires: Time) -> Result<Issued> {
    check_name_is_free(client, &name)?;
    let key = SigningKey::generate();
    issue_invite(client, Invite { name, role, ticket: key.public(), expires }.into(), key).await
}

/// Invites another device of this member's, with a ticket that works once.
pub async fn invite_device(client: &Client, expires: Time) -> Result<Issued> {
    let key = SigningKey::generate();
    issue_invite(client, InviteDevice { ticket: key.public(), expires }.into(), key).await
}

async fn issue_invite(client: &Client, act: Act, key: SigningKey) -> Result<Issued> {
    let recovery = &client.team().recovery;
    let needs_witness = recovery.current.len() + recovery.retired.len() > 1;
    if needs_witness && let Some(old) = old_gateways(client).await.into_iter().next() {
        return Err(Error::OldGateway(old.name));
    }
    let record = client.sign(act)?;
    issue(client, record, Purpose::Join(record), key).await
}

/// Adds a bot. The ticket is its token.
pub async fn add_bot(client: &Client, name: Name) -> Result<Issued> {
    check_name_is_free(client, &name)?;
    let key = SigningKey::generate();
    let proof = act::consent(&key, &client.team().id, &client.public_key());
    let record = client.sign(AddBot { name, device: key.public(), proof })?;
    issue(client, record, Purpose::Bot, key).await
}

/// Adds a host that members will reach at `address`.
pub async fn add_host(client: &Client, name: Name, address: &Address) -> Result<Issued> {
    let key = SigningKey::generate();
    let address = address.with_port(address.port).to_string();
    let sealing = OpeningKey::from_seed(&key.seed()).public();
    let record = client.sign_with(|team| match lookup::host(team, &name) {
        Ok(_) => Err(Error::Exists("host", name)),
        Err(_) => {
            Ok(Some(AddHost { name, address: address.clone(), key: key.public(), sealing }.into()))
        }
    })?;
    let id = record.ok_or(Error::Emptied(client.replica().id()))?;
    issue(client, id, Purpose::Host { id, address }, key).await
}

async fn issue(client: &Client, record: Hash, purpose: Purpose, key: SigningKey) -> Result<Issued> {
    let change = client.send(Some(record)).await?;
    Ok(Issued { change, ticket: client.device.ticket(purpose, key) })
}

fn check_name_is_free(client: &Client, name: &Name) -> Result<()> {
    match lookup::member(&client.team(), name) {
        Ok(_) => Err(Error::MemberExists(name.clone())),
        Err(_) => Ok(()),
    }
}

/// Revokes invites. The [`old_gateways`] cannot read a revocation, and must not go on admitting the
/// invited. With a threshold of 1 they close by themselves; otherwise they are stopped here.
pub async fn revoke_invites(
    client: &Client,
    invites: &[Hash],
    old_gateways: &[Cvm],
) -> Result<Change> {
    let mut record = None;
    for invite in invites.iter().copied() {
        record = Some(client.sign(RevokeInvite { invite })?);
    }
    for gateway in old_gateways.iter().filter(|_| client.team().threshold > 1) {
        client.sign(SetPower { cvm: gateway.id, power: Power::Stopped })?;
    }
    client.send(record).await
}

/// The running gateways of version 1 that still forward traffic. There are none once the team has
/// replaced its version 1 recovery key, because they cannot read that record and so close.
pub async fn old_gateways(client: &Client) -> Vec<Cvm> {
    let team = client.team();
    let may_be_open = team.recovery.has_legacy_key() && !client.config().offline;
    let if_old = async |gateway: &Cvm| {
        node::health(client, gateway).await.ok()?.version.is_none().then(|| gateway.clone())
    };
    let gateways = team.gateways().filter(|it| may_be_open && it.should_run());
    join_all(gateways.map(if_old)).await.into_iter().flatten().collect()
}
