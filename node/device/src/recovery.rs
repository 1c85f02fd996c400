//! Recovery keys in files, and taking over a team with them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use umbra_ledger::act::{Recover, Role, SetRecoveryKey, consent};
use umbra_ledger::{
    Act, Hash, LedgerError, MemberId, PublicKey, Purpose, RawRecord, Record, SigningKey, Team,
    Ticket,
};
use umbra_mesh::{Credential, MeshError, Multiaddr};
use umbra_rules::Name;
use umbra_store::{StoreError, files};
use zeroize::Zeroizing;

use crate::join::PATIENCE;
use crate::{Device, DeviceError, Home};

/// What a team is recovered with.
pub struct Recovery<'a> {
    /// The recovery keys.
    pub keys: &'a [Ticket],
    /// The new admin's name, if this device is not a member's.
    pub name: Name,
    /// This device's name.
    pub device_name: Name,
    /// Where to look for nodes.
    pub peers: &'a [Multiaddr],
    /// A ledger that was carried by hand. With it, or with a replica here, no node need answer.
    pub records: Vec<RawRecord>,
    /// Whether to sign it as of when the keys last sufficed, against whatever has retired them.
    pub contests: bool,
}

/// The contents of the file for a recovery key.
pub fn recovery_key_text(ticket: &Ticket) -> Zeroizing<String> {
    format!(
        "# A recovery key of an Umbra team. Whoever has enough of them can replace the admins.\n\
         # Keep it off your laptop. It is used with `umbra team recover`.\n{}\n",
        *ticket.encode()
    )
    .into()
}

impl Home {
    /// Makes this device the admin's. `plan` picks the admins who stay and the members who go, and
    /// is told whether this device would be a new member's.
    pub async fn recover<E: From<DeviceError>>(
        &self,
        recovery: Recovery<'_>,
        plan: impl Fn(&Team, bool) -> Result<(BTreeSet<MemberId>, BTreeSet<MemberId>), E>,
    ) -> Result<(Device, Hash), E> {
        let Recovery { keys, name, device_name, peers, records, contests } = recovery;
        let first = check_tickets(keys)?;
        let listed = Vec::from_iter(keys.iter().flat_map(|it| it.peers.iter().cloned()));
        let device = self.key().and_then(|key| self.newcomer((first.team, &listed), key, peers));
        let mut device = device.map_err(DeviceError::from)?;
        device.replica.import(records).map_err(DeviceError::from)?;
        let known = device.replica.team();
        let nodes = known.iter().flat_map(|team| team.live_cvms());
        device.seeds.extend(Vec::from_iter(nodes.flat_map(|it| device.addresses(it))));

        let public = BTreeSet::from_iter(keys.iter().map(|it| it.key.public()));
        let act = |team: &Team| {
            check_keys(team, &public)?;
            let (keep, remove) = plan(team, team.member_with(&device.public_key()).is_none())?;
            let mut recover = Recover {
                device: device.public_key(),
                proof: consent(&device.key, &team.id, &first.key.public()),
                device_name: device_name.clone(),
                name: name.clone(),
                keep,
                remove,
                uphold: team.dispute.iter().flat_map(|it| it.kept.iter().copied()).collect(),
                cosignatures: Vec::new(),
            };
            for other in keys.iter().filter(|it| it.key.public() != first.key.public()) {
                recover.cosign(&team.id, &other.key);
            }
            Ok::<Act, E>(recover.into())
        };
        let guest = Credential::Guest(None, Box::new(first.key.clone()));
        let record = if contests {
            device.contest(&first.key, &public, act)?
        } else {
            match (device.dial(guest.clone(), device.seeds.clone(), PATIENCE).await, known) {
                (Ok(_), _) => {
                    let record = device.redeem(guest, &first.key, act).await?;
                    device.pull(&first.side).await.map(|()| record)?
                }
                (Err(error @ MeshError::Forbidden(_)), _) | (Err(error), None) => {
                    return Err(self.abandon(&device, error.into()).into());
                }
                (Err(_), Some(team)) => {
                    let act = act(&team)?;
                    device.replica.sign(&first.key, |_| Ok::<_, DeviceError>(act))?
                }
            }
        };
        self.make_current(&device).map_err(DeviceError::from)?;
        Ok((device, record))
    }
}

fn check_tickets(keys: &[Ticket]) -> Result<&Ticket, DeviceError> {
    match keys.first() {
        Some(first) if keys.iter().all(|it| it.purpose == Purpose::Recovery) => {
            let is_one_team = keys.iter().all(|it| it.team == first.team);
            is_one_team.then_some(first).ok_or(DeviceError::KeysOfOtherTeams)
        }
        _ => Err(DeviceError::WrongTicket("a recovery key")),
    }
}

fn check_keys(team: &Team, keys: &BTreeSet<PublicKey>) -> Result<(), DeviceError> {
    if team.recovery.suffice(keys, team.threshold) {
        Ok(())
    } else if !team.recovery.retired.is_disjoint(keys) {
        Err(DeviceError::RetiredKey)
    } else {
        Err(DeviceError::TooFewKeys(team.threshold))
    }
}

impl Device {
    /// Where founding wrote the first recovery key.
    pub fn recovery_key_path(&self) -> PathBuf {
        self.folder.join("recovery-key.txt")
    }

    /// The act that registers `key`.
    pub fn recovery_key_act(&self, key: &SigningKey, is_for_safe: bool) -> Act {
        let proof = consent(key, &self.replica.id(), &self.key.public());
        SetRecoveryKey { key: key.public(), proof, is_for_safe }.into()
    }

    /// Deletes the first recovery key once the team has two admins, so that nobody gets a key with a
    /// laptop. The only key of a team of version 1 stays until it has been replaced.
    pub(crate) fn discard_founding_key(&self) -> Result<(), StoreError> {
        let Some(team) = self.replica.team() else { return Ok(()) };
        let admins = team.members.values().filter(|it| it.role == Some(Role::Admin)).count();
        match admins > 1 && !team.recovery.has_legacy_key() {
            true => files::remove(&self.recovery_key_path()),
            false => Ok(()),
        }
    }

    /// Signs a recovery as of when `keys` last sufficed, and takes its side.
    fn contest<E: From<DeviceError>>(
        &self,
        author: &SigningKey,
        keys: &BTreeSet<PublicKey>,
        act: impl FnOnce(&Team) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        let now = self.replica.team().ok_or(DeviceError::NothingToContest)?;
        let (parents, then) = {
            let ledger = self.replica.ledger().map_err(DeviceError::from)?;
            let parents = ledger.last_recoverable(keys);
            let then = parents.as_ref().and_then(|parents| ledger.team_at(parents));
            parents.zip(then).ok_or(DeviceError::TooFewKeys(now.threshold))?
        };
        let act = act(&then)?;
        let store = || {
            let record = Record::sign(author, Some(now.id), parents, umbra_store::now(), &act);
            let record = record.map_err(LedgerError::from)?;
            self.replica.import(vec![record.raw().clone()])?;
            self.replica.choose_side(&[record.hash()].into()).map(|()| record.hash())
        };
        Ok(store().map_err(DeviceError::Store)?)
    }
}
