//! Making recovery keys, taking a team over with them, and choosing a side in a dispute.

use std::collections::BTreeSet;

use umbra_fleet::Local;
use umbra_ledger::act::{Approve, Recover, consent};
use umbra_ledger::{
    Act, Hash, MemberId, PublicKey, Purpose, RawRecord, Record, RecordStatus, SigningKey, Team,
    Ticket,
};
use umbra_mesh::{Credential, MeshError, Multiaddr};
use umbra_rules::Name;
use umbra_store::{NodeFolder, Replica, files};
use zeroize::Zeroizing;

use super::Identity;
use crate::device::{Device, FIRST_SYNC_TIMEOUT};
use crate::{Change, Client, Config, Error, Result, cvm, lookup};

/// The contents of a recovery key's file.
pub(crate) fn recovery_key_text(ticket: &Ticket) -> Zeroizing<String> {
    format!(
        "# A recovery key of an Umbra team. Whoever has enough of them can replace the admins.\n\
         # Keep it off your laptop. It is used with `umbra team recover`.\n{}\n",
        *ticket.encode()
    )
    .into()
}

/// Makes this admin's recovery key, or the one for the team's safe, and retires the key that it
/// replaces. `store` gets the text of the key's file, before the key counts for anything.
pub async fn make_recovery_key<E: From<Error>>(
    client: &Client,
    is_for_safe: bool,
    store: impl FnOnce(&str) -> Result<(), E>,
) -> Result<Change, E> {
    let me = Some(client.member()?).filter(|me| me.is_admin());
    let me = me.ok_or(Error::NotAnAdmin("has a recovery key"))?;
    let had_legacy_key = client.team().recovery.has_legacy_key();
    let ticket = client.device.ticket(Purpose::Recovery, SigningKey::generate());
    store(&recovery_key_text(&ticket))?;
    let record = client.sign(client.device.recovery_key_act(&ticket.key, is_for_safe))?;
    if had_legacy_key {
        countersign_keys(client, me.id)?;
    }
    let recovery = &client.team().recovery;
    if recovery.retired.contains(&recovery.founding) {
        files::remove(&client.device.recovery_key_path()).map_err(Error::Store)?;
    }
    Ok(client.send(Some(record)).await?)
}

/// Approves the other admins' recovery keys. A version 1 node cannot read those records and should
/// close, but it closes only on a record that as many admins as the threshold have signed.
fn countersign_keys(client: &Client, me: MemberId) -> Result<()> {
    let team = client.team();
    let is_anothers = |key| {
        team.recovery
            .current
            .iter()
            .any(|it| it.key == key && it.admin().is_some_and(|it| it != me))
    };
    let registers_one = |act: &Act| matches!(act, Act::SetRecoveryKey(set) if !set.is_for_safe && is_anothers(set.key));
    let records = Vec::from_iter(
        client.ledger()?.records().filter(|it| registers_one(it.act())).map(|it| it.hash()),
    );
    records.into_iter().try_for_each(|proposal| client.sign(Approve { proposal }).map(drop))
}

/// How to recover a team.
pub struct Recovery {
    /// The recovery keys.
    pub keys: Vec<Ticket>,
    /// The new admin. The member's name is used only if this device is not a member's already.
    pub admin: Identity,
    /// The admins who stay admins.
    pub keep: Vec<Name>,
    /// The members to remove.
    pub remove: Vec<Name>,
    /// Addresses of the team's nodes.
    pub peers: Vec<Multiaddr>,
    /// An exported ledger. With it, or with a replica in the home, no node has to answer.
    pub records: Vec<RawRecord>,
    /// Whether to use keys that a thief has retired, by signing as of when they last sufficed.
    pub contests: bool,
}

/// Makes this device an admin's, and the team current. Returns the client and the recovery's record.
pub async fn recover(config: &Config, mut recovery: Recovery) -> Result<(Client, Hash)> {
    let home = &config.home;
    let records = std::mem::take(&mut recovery.records);
    let first = recovery.first_key()?;
    let listed = Vec::from_iter(recovery.keys.iter().flat_map(|it| it.peers.iter().cloned()));
    let mut device = home.newcomer(first.team, &listed, home.key()?, &recovery.peers)?;
    device.replica.import(records)?;
    let known = device.replica.team();
    let cvms = known.iter().flat_map(|team| team.live_cvms());
    device.seeds.extend(Vec::from_iter(cvms.flat_map(|it| device.addresses(it))));

    let act = |team: &Team| recovery.act(team, &device, &first.key);
    let guest = Credential::Joiner(None, Box::new(first.key.clone()));
    let record = if recovery.contests {
        contest(&device, &first.key, &recovery.public_keys(), act)?
    } else {
        match (device.dial(guest.clone(), device.seeds.clone(), FIRST_SYNC_TIMEOUT).await, known) {
            (Ok(_), _) => {
                let record = device.redeem(guest, &first.key, act).await?;
                device.pull(&first.side).await.map(|()| record)?
            }
            (Err(error @ MeshError::Forbidden(_)), _) | (Err(error), None) => {
                return Err(home.abandon(&device, error.into()));
            }
            (Err(_), Some(team)) => device.replica.sign(&first.key, |_| act(&team))?,
        }
    };
    home.make_current(&device)?;
    let client = Client::new(config, device);
    client.reconnect().await;
    Ok((client, record))
}

impl Recovery {
    /// The key that signs the record. The others co-sign it.
    fn first_key(&self) -> Result<&Ticket> {
        let are_recovery_keys = self.keys.iter().all(|it| it.purpose == Purpose::Recovery);
        let first = self
            .keys
            .first()
            .filter(|_| are_recovery_keys)
            .ok_or(Error::WrongTicket("a recovery key"))?;
        self.keys
            .iter()
            .all(|it| it.team == first.team)
            .then_some(first)
            .ok_or(Error::KeysOfOtherTeams)
    }

    fn public_keys(&self) -> BTreeSet<PublicKey> {
        self.keys.iter().map(|it| it.key.public()).collect()
    }

    fn act(&self, team: &Team, device: &Device, author: &SigningKey) -> Result<Act> {
        let keys = self.public_keys();
        if !team.recovery.suffice(&keys, team.threshold) {
            let is_retired = !team.recovery.retired.is_disjoint(&keys);
            return Err(if is_retired {
                Error::RetiredKey
            } else {
                Error::TooFewKeys(team.threshold)
            });
        }
        let name = &self.admin.member;
        let is_new_member = team.member_with(&device.key.public()).is_none();
        if is_new_member && lookup::member(team, name).is_ok() && !self.remove.contains(name) {
            return Err(Error::RecoveryNameTaken(name.clone()));
        }
        for kept in &self.keep {
            if !lookup::member(team, kept)?.is_admin() || self.remove.contains(kept) {
                return Err(Error::CannotKeep(kept.clone()));
            }
        }
        let ids = |names: &[Name]| -> Result<BTreeSet<MemberId>> {
            names.iter().map(|name| Ok(lookup::member(team, name)?.id)).collect()
        };
        let mut recover = Recover {
            device: device.key.public(),
            proof: consent(&device.key, &team.id, &author.public()),
            device_name: self.admin.device.clone(),
            name: name.clone(),
            keep: ids(&self.keep)?,
            remove: ids(&self.remove)?,
            uphold: team.dispute.iter().flat_map(|it| it.kept.iter().copied()).collect(),
            cosignatures: Vec::new(),
        };
        for other in self.keys.iter().filter(|it| it.key.public() != author.public()) {
            recover.cosign(&team.id, &other.key);
        }
        Ok(recover.into())
    }
}

/// Signs a recovery on top of the last state in which `keys` sufficed, and takes that record's side.
fn contest(
    device: &Device,
    author: &SigningKey,
    keys: &BTreeSet<PublicKey>,
    act: impl FnOnce(&Team) -> Result<Act>,
) -> Result<Hash> {
    let replica = &device.replica;
    let current = replica.team().ok_or(Error::NothingToContest)?;
    let too_few = || Error::TooFewKeys(current.threshold);
    let parents = replica.ledger()?.last_recoverable_heads(keys).ok_or_else(too_few)?;
    let earlier = replica.ledger()?.charter_at(&parents).ok_or_else(too_few)?;
    let record = Record::sign(author, Some(current.id), parents, replica.now(), &act(&earlier)?)?;
    replica.import(vec![record.raw().clone()])?;
    replica.choose_side(&[record.hash()].into())?;
    Ok(record.hash())
}

/// Takes the side of the `chosen` records in a dispute, on this device and on its local nodes. Those
/// nodes are restarted, and their sandboxes keep running.
pub async fn choose_side(client: &Client, chosen: &BTreeSet<Hash>) -> Result<()> {
    client.replica().choose_side(chosen)?;
    for record in chosen {
        if client.ledger()?.status(record) == RecordStatus::Void {
            return Err(Error::VoidOnBothSides(*record));
        }
    }
    let team = client.team();
    let records = client.replica().export()?;
    let mut were_running = Vec::new();
    for cvm in team.cvms.values() {
        let Some(home) = client.device.local_home(cvm) else { continue };
        let folder = NodeFolder::in_home(&home);
        if folder.running().is_some() {
            were_running.push(cvm.id);
            Local::at(home).end_node().await?;
        }
        if folder.is_initialized() {
            let replica = Replica::open_checked(folder.path(), team.id, client.replica().clock())?;
            replica.ingest(records.clone())?;
            replica.choose_side(chosen)?;
        }
    }
    for id in were_running {
        cvm::boot(client, id, &[]).await?;
    }
    Ok(())
}

/// Accepts a base that records on this device void, or one that is this device's own base already.
/// An admin's device then signs a checkpoint in its place.
pub async fn choose_checkpoint(client: &Client, checkpoint: Hash) -> Result<()> {
    client.replica().choose_checkpoint(checkpoint);
    client.sync(&[], None).await.map(drop)
}
