//! The folder that makes a device: one key, and a replica of each of its teams.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use umbra_ledger::act::{Attestation, Found};
use umbra_ledger::{LedgerError, Measurements, Purpose, Record, SigningKey, TeamId, Ticket};
use umbra_rules::Name;
use umbra_store::{NodeFolder, StoreError, files};

use crate::{Device, DeviceError, recovery_key_text};

const KEY: &str = "device.key";
const CURRENT: &str = "current-team";
const TEAMS: &str = "teams";
const PROVIDERS: &str = "providers.json";
const GUESTS: &str = "guests";
const TRANSFERS: &str = "transfers";
const LOCK: &str = "home.lock";
/// The label of the image that an emulated team trusts from the start.
const DEFAULT_IMAGE: &str = "umbra";

/// A device's home. Nothing is written to it until there is something to keep.
#[derive(Debug, Clone)]
pub struct Home {
    path: PathBuf,
    on_damage: fn(StoreError),
}

impl Home {
    /// The home at `path`, which need not exist.
    pub fn at(path: PathBuf) -> Self {
        Self { path, on_damage: drop }
    }

    /// Has it tell of each damaged file that it sets aside.
    pub fn reporting(self, on_damage: fn(StoreError)) -> Self {
        Self { on_damage, ..self }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The image that CVMs of an emulated team run unless they are told otherwise.
    pub fn default_image() -> Name {
        DEFAULT_IMAGE.parse().expect("the label is a valid name")
    }

    /// Keeps other commands from founding a team or starting its CVMs, until the file is dropped.
    pub fn lock(&self) -> Result<File, StoreError> {
        files::create_folder(&self.path)?;
        files::lock(&self.path.join(LOCK))
    }

    /// Every team that this device has founded or joined, by name.
    pub fn teams(&self) -> Result<Vec<Device>, DeviceError> {
        let mut teams = Vec::new();
        for id in self.team_ids() {
            teams.extend(Some(self.device(id)?).filter(|device| device.replica().team().is_some()));
        }
        teams.sort_by_key(|device| device.team().name.clone());
        Ok(teams)
    }

    /// The team of that name or id, or without one the current team.
    pub fn team(&self, name: Option<&str>) -> Result<Device, DeviceError> {
        let Some(name) = name.map(|name| name.trim().to_ascii_lowercase()) else {
            let current = files::read(&self.path.join(CURRENT))?;
            let id = current.and_then(|id| str::from_utf8(&id).ok()?.parse().ok());
            let device = id
                .filter(|id| self.team_folder(id).exists())
                .map(|id| self.device(id))
                .transpose()?;
            // A command that was killed may have stored a team without making it current.
            return match device {
                Some(device) if device.replica().team().is_some() => Ok(device),
                Some(device) if device.is_emptied() => {
                    Err(DeviceError::Emptied(device.replica().id()))
                }
                _ => self
                    .teams()?
                    .into_iter()
                    .next()
                    .ok_or_else(|| self.emptied_or(DeviceError::NoTeam)),
            };
        };
        let is_it = |device: &Device| {
            let team = device.team();
            team.name.as_str() == name
                || (name.len() >= 8 && team.id.to_string().starts_with(&name))
        };
        self.teams()?
            .into_iter()
            .find(is_it)
            .ok_or_else(|| self.emptied_or(DeviceError::NoSuchTeam(name.clone())))
    }

    /// A team that is not found may be one whose name has been lost with its ledger.
    fn emptied_or(&self, error: DeviceError) -> DeviceError {
        let is_emptied = |id: &TeamId| self.device(*id).is_ok_and(|device| device.is_emptied());
        self.team_ids().into_iter().find(is_emptied).map_or(error, DeviceError::Emptied)
    }

    /// Makes a team the one that commands mean.
    pub fn make_current(&self, device: &Device) -> Result<(), StoreError> {
        files::write(&self.path.join(CURRENT), device.replica().id().to_string().as_bytes())
    }

    /// Founds a team, writes its recovery key, and makes it current.
    pub fn found(
        &self,
        name: Name,
        founder: Name,
        device: Name,
        attestation: Attestation,
    ) -> Result<Device, DeviceError> {
        if self.teams()?.iter().any(|device| device.team().name == name) {
            return Err(DeviceError::TeamExists(name));
        }
        let key = self.key()?;
        let recovery = SigningKey::generate();
        let emulated = (attestation == Attestation::Emulated)
            .then(|| (Self::default_image(), Measurements::Emulated));
        let images = BTreeMap::from_iter(emulated);
        let found =
            Found { name, attestation, founder, device, recovery: recovery.public(), images };
        let record = Record::sign(&key, None, Vec::new(), umbra_store::now(), &found.into());
        let record = record.map_err(|error| StoreError::from(LedgerError::from(error)))?;
        let device = self.device(TeamId::of(record.hash()))?;
        let ticket = Ticket {
            team: TeamId::of(record.hash()),
            purpose: Purpose::Recovery,
            key: recovery,
            peers: vec![],
            side: vec![],
        };
        // The second record makes the key the founder's own, which counts for no more than they do.
        let own = device.recovery_key_act(&ticket.key, false);
        let second =
            Record::sign(&key, Some(ticket.team), vec![ticket.team.record()], record.time(), &own);
        let second = second.map_err(|error| StoreError::from(LedgerError::from(error)))?;
        files::write(&device.recovery_key_path(), recovery_key_text(&ticket).as_bytes())?;
        device.replica().import(vec![record.raw().clone(), second.raw().clone()])?;
        self.make_current(&device)?;
        Ok(device)
    }

    /// The homes of every local CVM and guest, whatever team it is of and whether or not that still opens.
    pub fn local_cvms(&self) -> Vec<PathBuf> {
        let folders = self
            .team_ids()
            .into_iter()
            .flat_map(|id| [self.team_folder(&id).join(crate::device::CVMS), self.guests(&id)]);
        let entries =
            folders.flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }

    /// The folder of what copies to and from sandboxes keep, for every team.
    pub fn transfers(&self) -> PathBuf {
        self.path.join(TRANSFERS)
    }

    /// The folder of a team's QEMU guests.
    pub fn guests(&self, team: &TeamId) -> PathBuf {
        self.team_folder(team).join(GUESTS)
    }

    /// The file of this device's settings for providers.
    pub fn providers(&self) -> PathBuf {
        self.path.join(PROVIDERS)
    }

    /// Deletes one team. The device's key stays, since the other teams know it.
    pub fn purge_team(&self, team: &TeamId) -> Result<(), StoreError> {
        let current = self.path.join(CURRENT);
        if files::read(&current)?.is_some_and(|id| id == team.to_string().as_bytes()) {
            files::remove(&current)?;
        }
        files::remove(&self.team_folder(team))
    }

    /// Deletes all that umbra has put in the home, and nothing that anyone else has.
    pub fn purge(&self) -> Result<(), StoreError> {
        let teams = self.team_ids().into_iter().map(|id| self.team_folder(&id));
        let node = Some(NodeFolder::in_home(&self.path))
            .filter(NodeFolder::is_a_nodes)
            .map(|it| it.path().to_owned());
        teams
            .chain(node)
            .chain([CURRENT, KEY, PROVIDERS, TRANSFERS, LOCK].map(|file| self.path.join(file)))
            .try_for_each(|it| files::remove(&it))?;
        // This fails, rightly, if anything of someone else's is in it.
        let _ = std::fs::remove_dir(self.path.join(TEAMS));
        Ok(())
    }

    pub(crate) fn key(&self) -> Result<SigningKey, StoreError> {
        files::create_folder(&self.path)?;
        Ok(SigningKey::from_seed(&*files::seed(&self.path.join(KEY))?))
    }

    pub(crate) fn device(&self, team: TeamId) -> Result<Device, StoreError> {
        self.device_with(team, self.key()?)
    }

    pub(crate) fn device_with(&self, team: TeamId, key: SigningKey) -> Result<Device, StoreError> {
        let device = Device::open(self.team_folder(&team), team, key)?;
        device.replica.take_damage().into_iter().for_each(self.on_damage);
        device.discard_founding_key()?;
        Ok(device)
    }

    /// The folder for what concerns one team.
    pub fn team_folder(&self, team: &TeamId) -> PathBuf {
        self.path.join(TEAMS).join(team.to_string())
    }

    /// The teams that have a folder here, whether or not they still open.
    pub fn team_ids(&self) -> Vec<TeamId> {
        let entries = std::fs::read_dir(self.path.join(TEAMS)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}
