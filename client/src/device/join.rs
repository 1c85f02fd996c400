//! Joining a team: with a ticket, a login or a bot's token.

use std::time::Duration;

use itertools::Itertools;
use umbra_ledger::act::{Join, Login, consent};
use umbra_ledger::{
    Act, Hash, IdToken, Purpose, Record, SigningKey, Team, TeamId, TeamLink, Ticket,
};
use umbra_mesh::{Credential, MeshError, Multiaddr};
use umbra_rules::Name;
use umbra_store::{AtPath, StoreError, files};

use super::{Device, Home};
use crate::{Error, Result};

/// A newcomer may have a whole ledger to fetch and check.
pub(crate) const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(60);

impl Home {
    /// Verifies a node, redeems the ticket there, pulls the ledger and makes the team current.
    /// The ticket's key is used to sign, and never leaves this device.
    pub(crate) async fn join(
        &self,
        ticket: &Ticket,
        name: Name,
        peers: &[Multiaddr],
    ) -> Result<Device> {
        let Purpose::Join(invite) = ticket.purpose else {
            return Err(Error::WrongTicket("a ticket from `umbra invite`"));
        };
        let device = self.newcomer(ticket.team, &ticket.peers, self.key()?, peers)?;
        if let Some(team) =
            device.replica.team().filter(|team| team.member_with(&device.key.public()).is_some())
        {
            return Err(Error::AlreadyJoined(team.name.clone()));
        }
        let join = Join {
            invite,
            device: name,
            proof: consent(&ticket.key, &ticket.team, &device.key.public()),
        };
        let guest = Credential::Joiner(Some(invite), Box::new(ticket.key.clone()));
        let entered = match device.redeem(guest, &device.key, |_| Ok(join.into())).await {
            Ok(_) => device.pull(&ticket.side).await,
            // An earlier attempt may have used the ticket, and been cut short before it pulled.
            Err(used @ Error::Mesh(MeshError::Forbidden(_))) => {
                device.pull(&ticket.side).await.map_err(|_| used)
            }
            Err(error) => Err(error),
        };
        entered.map_err(|error| self.abandon(&device, error))?;
        self.make_current(&device)?;
        Ok(device)
    }

    /// The nonce that binds an ID token to this device and to `team`.
    pub fn nonce(&self, team: &TeamId, salt: &Hash) -> Result<String> {
        Ok(IdToken::nonce(team, &self.key()?.public(), salt))
    }

    /// Joins, or renews a login, with an ID token that has that nonce, and makes the team current.
    pub(crate) async fn log_in(
        &self,
        link: &TeamLink,
        token: IdToken,
        name: Name,
        peers: &[Multiaddr],
    ) -> Result<Device> {
        let device = self.newcomer(link.team, &link.peers, self.key()?, peers)?;
        let login = |team: &Team| {
            let verified =
                team.sign_on.judge(&token, &team.id, &device.key.public(), self.clock.now());
            let (_, key) = verified.map_err(|why| MeshError::Forbidden(why.to_string()))?;
            Ok(Login { token: token.clone(), key: key.into(), device: name }.into())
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
    pub(crate) async fn bot(&self, token: &Ticket) -> Result<Device> {
        if token.purpose != Purpose::Bot {
            return Err(Error::WrongTicket("a token from `umbra member add-bot`"));
        }
        let device = self.newcomer(token.team, &token.peers, token.key.clone(), &[])?;
        match device.replica.team() {
            Some(team) if team.devices.iter().any(|known| known.key == device.key.public()) => {
                Ok(device)
            }
            _ => match device.pull(&token.side).await {
                Ok(()) => Ok(device),
                Err(error) => Err(self.abandon(&device, error)),
            },
        }
    }

    /// A device whose replica may be empty. It looks for nodes at `peers`, and then at `listed`.
    pub(crate) fn newcomer(
        &self,
        team: TeamId,
        listed: &[String],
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

    /// After a failed join, removes the team's folder if it is empty, and returns `error`.
    pub(crate) fn abandon(&self, device: &Device, error: Error) -> Error {
        let _ = std::fs::remove_dir(self.team_folder(&device.replica.id()));
        error
    }
}

impl Device {
    /// Connects as `guest`, and sends the verified node one record that `author` signs.
    pub(crate) async fn redeem(
        &self,
        guest: Credential,
        author: &SigningKey,
        act: impl FnOnce(&Team) -> Result<Act>,
    ) -> Result<Hash> {
        let (link, team) = self.dial(guest, self.seeds.clone(), FIRST_SYNC_TIMEOUT).await?;
        // The node lacks this device's queued records, so those cannot be parents.
        let queued = self.replica.queued();
        let parents = match team.parents.iter().any(|parent| queued.contains(parent)) {
            true => self.delivered_parents(&team)?,
            false => team.parents.clone(),
        };
        let record =
            Record::sign(author, Some(team.id), parents, self.replica.now(), &act(&team)?)?;
        link.redeem(record.raw().clone()).await?;
        Ok(record.hash())
    }

    /// The parents of `team`, with the records that are queued here replaced by their own parents.
    fn delivered_parents(&self, team: &Team) -> Result<Vec<Hash>, StoreError> {
        let queued = self.replica.queued();
        let ledger = self.replica.ledger()?;
        let lists = queued.iter().filter_map(|record| ledger.get(record)).map(|it| it.parents());
        let first = team.id.record();
        // In each list, the charter's records come before the team's id.
        let (charter, others): (Vec<_>, Vec<_>) = (lists.chain([&team.parents[..]]))
            .map(|list| list.split_at(list.iter().position(|it| *it == first).unwrap_or(0)))
            .unzip();
        let all = [charter.concat(), vec![first], others.concat()].concat();
        Ok(all.into_iter().filter(|parent| !queued.contains(parent)).unique().collect())
    }

    /// Fetches the ledger. In a dispute a replica keeps the side that it saw first, so the records of
    /// `side` are stored before the others, by way of a temporary replica.
    pub(crate) async fn pull(&self, side: &[Hash]) -> Result<()> {
        if !side.is_empty() && self.replica.team().is_none() {
            let scratch = self.folder.join("first-pull");
            files::remove(&scratch)?;
            let first = Device::open(
                scratch.clone(),
                self.replica.id(),
                self.key.clone(),
                self.replica.clock(),
            )?;
            first.connect_at(self.seeds.clone(), FIRST_SYNC_TIMEOUT).await?;
            let records =
                first.replica.ledger()?.records_favouring(&side.iter().copied().collect());
            self.replica.ingest(records.iter().map(|record| record.raw().clone()).collect())?;
            std::fs::remove_dir_all(&scratch).at(&scratch)?;
        }
        self.connect_at(self.seeds.clone(), FIRST_SYNC_TIMEOUT).await?;
        Ok(())
    }
}
