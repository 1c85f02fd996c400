//! Coming into a team from outside: with a ticket, a login or a bot's token.

use std::collections::BTreeSet;
use std::time::Duration;

use umbra_ledger::act::{Join, Login, consent};
use umbra_ledger::{
    Act, Hash, IdToken, LedgerError, Purpose, Record, SigningKey, Team, TeamId, TeamLink, Ticket,
};
use umbra_mesh::{Credential, MeshError, Multiaddr};
use umbra_rules::Name;
use umbra_store::{AtPath, StoreError, files};

use crate::{Device, DeviceError, Home};

/// A newcomer may have a whole ledger to fetch and check.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

impl Home {
    /// Verifies a node, redeems the ticket there, pulls the ledger and makes the team current.
    /// The ticket's key never leaves this device: it only signs.
    pub async fn join(
        &self,
        ticket: &Ticket,
        name: Name,
        peers: &[Multiaddr],
    ) -> Result<Device, DeviceError> {
        let Purpose::Join(invite) = ticket.purpose else {
            return Err(DeviceError::WrongTicket("a ticket from `umbra invite`"));
        };
        let device = self.newcomer((ticket.team, &ticket.peers), self.key()?, peers)?;
        if let Some(team) =
            device.replica.team().filter(|team| team.member_with(&device.public_key()).is_some())
        {
            return Err(DeviceError::AlreadyJoined(team.name.clone()));
        }
        let join = Join {
            invite,
            device: name,
            proof: consent(&ticket.key, &ticket.team, &device.public_key()),
        };
        let guest = Credential::Guest(Some(invite), Box::new(ticket.key.clone()));
        let redeemed =
            device.redeem(guest, &device.key, |_| Ok::<_, DeviceError>(join.into())).await;
        // The ticket may be used because an earlier try, which was cut short, used it.
        let pulled = match &redeemed {
            Err(DeviceError::Mesh(MeshError::Forbidden(_))) | Ok(_) => {
                device.pull(&ticket.side).await
            }
            Err(_) => Ok(()),
        };
        match (redeemed, pulled) {
            (Err(DeviceError::Mesh(MeshError::Forbidden(_))), Ok(())) | (Ok(_), Ok(())) => {}
            (Err(error), _) | (_, Err(error)) => return Err(self.abandon(&device, error)),
        }
        self.make_current(&device)?;
        Ok(device)
    }

    /// The nonce with which this device logs in to `team`.
    pub fn nonce(&self, team: &TeamId, salt: &Hash) -> Result<String, StoreError> {
        Ok(IdToken::nonce(team, &self.key()?.public(), salt))
    }

    /// Joins or renews with an ID token that has that nonce, and makes the team current.
    pub async fn log_in(
        &self,
        (link, token): (&TeamLink, IdToken),
        name: Name,
        peers: &[Multiaddr],
    ) -> Result<Device, DeviceError> {
        let device = self.newcomer((link.team, &link.peers), self.key()?, peers)?;
        let login = |team: &Team| {
            let judged =
                team.sign_on.judge(&token, &team.id, &device.public_key(), umbra_store::now());
            let (_, key) = judged.map_err(|why| MeshError::Forbidden(why.to_string()))?;
            Ok::<_, DeviceError>(
                Login { token: token.clone(), key: key.into(), device: name }.into(),
            )
        };
        let entered = async {
            device.redeem(Credential::Login(token.clone()), &device.key, login).await?;
            device.pull(&link.side).await
        };
        entered.await.map_err(|error| self.abandon(&device, error))?;
        self.make_current(&device)?;
        Ok(device)
    }

    /// The device that a bot's token stands for. The home only caches its replica.
    pub async fn bot(&self, token: &Ticket) -> Result<Device, DeviceError> {
        if token.purpose != Purpose::Bot {
            return Err(DeviceError::WrongTicket("a token from `umbra member add-bot`"));
        }
        let device = self.newcomer((token.team, &token.peers), token.key.clone(), &[])?;
        match device.replica.team() {
            Some(team) if team.devices.iter().any(|known| known.key == device.public_key()) => {
                Ok(device)
            }
            _ => match device.pull(&token.side).await {
                Ok(()) => Ok(device),
                Err(error) => Err(self.abandon(&device, error)),
            },
        }
    }

    pub(crate) fn newcomer(
        &self,
        (team, listed): (TeamId, &[String]),
        key: SigningKey,
        peers: &[Multiaddr],
    ) -> Result<Device, StoreError> {
        let mut device = self.device_with(team, key)?;
        device.seeds = peers
            .iter()
            .cloned()
            .chain(listed.iter().filter_map(|peer| peer.parse().ok()))
            .collect();
        Ok(device)
    }

    /// Removes the folder of a team that was never entered, if nothing is in it.
    pub(crate) fn abandon(&self, device: &Device, error: DeviceError) -> DeviceError {
        let _ = std::fs::remove_dir(self.team_folder(&device.replica.id()));
        error
    }
}

impl Device {
    /// Connects as `guest`, and hands the verified node one record by `author`.
    pub(crate) async fn redeem<E: From<DeviceError>>(
        &self,
        guest: Credential,
        author: &SigningKey,
        act: impl FnOnce(&Team) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        let (link, team) =
            self.dial(guest, self.seeds.clone(), PATIENCE).await.map_err(DeviceError::from)?;
        // The node lacks whatever this device has queued, so only its own records can be parents.
        let queued = self.replica.queued();
        let parents = match team.heads.iter().any(|head| queued.contains(head)) {
            true => self.delivered_heads(&team).map_err(DeviceError::from)?,
            false => team.heads.clone(),
        };
        let record = Record::sign(author, Some(team.id), parents, umbra_store::now(), &act(&team)?);
        let record = record.map_err(|error| DeviceError::Store(LedgerError::from(error).into()))?;
        link.redeem(record.raw().clone()).await.map_err(DeviceError::from)?;
        Ok(record.hash())
    }

    /// The newest records of `team` that are not among those queued here.
    fn delivered_heads(&self, team: &Team) -> Result<Vec<Hash>, StoreError> {
        let queued: BTreeSet<Hash> = self.replica.queued().into_iter().collect();
        let ledger = self.replica.ledger()?;
        let parents = queued
            .iter()
            .filter_map(|record| ledger.get(record))
            .flat_map(|record| record.parents());
        let known: BTreeSet<Hash> = team.heads.iter().chain(parents).copied().collect();
        Ok(known.difference(&queued).copied().collect())
    }

    /// Fetches the ledger. The `side` of a dispute that a ticket names is taken in first.
    pub(crate) async fn pull(&self, side: &[Hash]) -> Result<(), DeviceError> {
        if !side.is_empty() && self.replica.team().is_none() {
            let scratch = self.folder().join("first-pull");
            files::remove(&scratch)?;
            let first = Device::open(scratch.clone(), self.replica.id(), self.key.clone())?;
            first.connect_at(self.seeds.clone(), PATIENCE).await?;
            let later: BTreeSet<Hash> =
                first.replica.beyond(side)?.iter().map(|it| it.hash()).collect();
            let side = first
                .replica
                .beyond(&[])?
                .into_iter()
                .filter(|record| !later.contains(&record.hash()));
            self.replica.absorb(side.map(|record| record.raw().clone()).collect())?;
            std::fs::remove_dir_all(&scratch).at(&scratch)?;
        }
        self.connect_at(self.seeds.clone(), PATIENCE).await?;
        Ok(())
    }
}
