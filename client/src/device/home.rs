//! The folder that holds a device: one key, and a replica of each of its teams.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use umbra_ledger::act::{Attestation, CreateTeam};
use umbra_ledger::{Measurements, Purpose, Record, SigningKey, TeamId, Ticket};
use umbra_rules::Name;
use umbra_store::{Clock, NodeFolder, StoreError, files};

use super::Device;
use crate::team::{Identity, recovery_key_text};
use crate::{Error, Event, Progress, Result};

const KEY: &str = "device.key";
const CURRENT: &str = "current-team";
const TEAMS: &str = "teams";
const PROVIDERS: &str = "providers.json";
const PROVIDER_TESTS: &str = "provider-tests";
const GUESTS: &str = "guests";
const TRANSFERS: &str = "transfers";
const LOCK: &str = "home.lock";
/// The label of the image that an emulated team trusts from the start.
const DEFAULT_IMAGE: &str = "umbra";

/// A device's home folder. Nothing is written to it until there is something to store.
#[derive(Clone)]
pub struct Home {
    path: PathBuf,
    pub(crate) clock: Clock,
    progress: Arc<dyn Progress>,
}

impl Home {
    /// The home at `path`, which need not exist. Its clients use `clock`, and report to `progress`.
    pub fn new(path: PathBuf, clock: Clock, progress: Arc<dyn Progress>) -> Self {
        Self { path, clock, progress }
    }

    pub(crate) fn report(&self, event: Event<'_>) {
        self.progress.report(event);
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Keeps other processes from founding a team or starting its CVMs, until the file is dropped.
    pub fn lock(&self) -> Result<File, StoreError> {
        files::create_folder(&self.path)?;
        files::lock(&self.path.join(LOCK))
    }

    /// Every team that this device has founded or joined, sorted by name.
    pub(crate) fn teams(&self) -> Result<Vec<Device>> {
        let mut teams = Vec::new();
        for id in self.team_ids() {
            teams.extend(Some(self.device(id)?).filter(|device| device.replica.team().is_some()));
        }
        teams.sort_by_key(|device| device.team().name.clone());
        Ok(teams)
    }

    /// The team with this name or id, or else the current team.
    pub(crate) fn team(&self, name: Option<&str>) -> Result<Device> {
        let Some(name) = name.map(|name| name.trim().to_ascii_lowercase()) else {
            let current = files::read(&self.path.join(CURRENT))?;
            let id = current.and_then(|id| str::from_utf8(&id).ok()?.parse().ok());
            let device = id
                .filter(|id| self.team_folder(id).exists())
                .map(|id| self.device(id))
                .transpose()?;
            // A command that was killed may have stored a team without making it current.
            return match device {
                Some(device) if device.replica.team().is_some() => Ok(device),
                Some(device) if device.was_set_aside() => Err(Error::Emptied(device.replica.id())),
                _ => self.teams()?.into_iter().next().ok_or_else(|| self.emptied_or(Error::NoTeam)),
            };
        };
        let has_name = |device: &Device| {
            let team = device.team();
            team.name.as_str() == name
                || (name.len() >= 8 && team.id.to_string().starts_with(&name))
        };
        self.teams()?
            .into_iter()
            .find(has_name)
            .ok_or_else(|| self.emptied_or(Error::NoSuchTeam(name.clone())))
    }

    /// `error`, unless a replica is empty: the team that was not found may have lost its name with it.
    fn emptied_or(&self, error: Error) -> Error {
        let was_set_aside =
            |id: &TeamId| self.device(*id).is_ok_and(|device| device.was_set_aside());
        self.team_ids().into_iter().find(was_set_aside).map_or(error, Error::Emptied)
    }

    pub(crate) fn make_current(&self, device: &Device) -> Result<(), StoreError> {
        files::write(&self.path.join(CURRENT), device.replica.id().to_string().as_bytes())
    }

    /// Founds a team, writes its recovery key, and makes it current.
    pub(crate) fn found(
        &self,
        name: Name,
        founder: Identity,
        attestation: Attestation,
    ) -> Result<Device> {
        if self.teams()?.iter().any(|device| device.team().name == name) {
            return Err(Error::TeamExists(name));
        }
        let key = self.key()?;
        let recovery = SigningKey::generate();
        let mut images = BTreeMap::new();
        if attestation == Attestation::Emulated {
            images.insert(DEFAULT_IMAGE.parse()?, Measurements::Emulated);
        }
        let found = CreateTeam {
            name,
            attestation,
            founder: founder.member,
            device: founder.device,
            recovery: recovery.public(),
            images,
        };
        let record = Record::sign(&key, None, Vec::new(), self.clock.now(), &found.into())?;
        let team = TeamId::of(record.hash());
        let device = self.device(team)?;
        // The second record makes the recovery key the founder's own, so that it counts as one admin's.
        let own = device.recovery_key_act(&recovery, false);
        let second = Record::sign(&key, Some(team), vec![record.hash()], record.time(), &own)?;
        let ticket =
            Ticket { team, purpose: Purpose::Recovery, key: recovery, peers: vec![], side: vec![] };
        files::write(&device.recovery_key_path(), recovery_key_text(&ticket).as_bytes())?;
        device.replica.import(vec![record.raw().clone(), second.raw().clone()])?;
        self.make_current(&device)?;
        Ok(device)
    }

    /// The home of every local CVM and QEMU guest, including those of teams that no longer open.
    pub fn local_cvms(&self) -> Vec<PathBuf> {
        let folders = self
            .team_ids()
            .into_iter()
            .flat_map(|id| [self.team_folder(&id).join(super::CVMS), self.guests(&id)]);
        let entries =
            folders.flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }

    /// The folder in which copies to and from sandboxes keep what is needed to undo them.
    pub fn transfers(&self) -> PathBuf {
        self.path.join(TRANSFERS)
    }

    /// The folder of a team's QEMU guests.
    pub(crate) fn guests(&self, team: &TeamId) -> PathBuf {
        self.team_folder(team).join(GUESTS)
    }

    /// The file of this device's settings for providers.
    pub(crate) fn providers(&self) -> PathBuf {
        self.path.join(PROVIDERS)
    }

    /// The folder with the home of each provider's test.
    pub fn provider_tests(&self) -> PathBuf {
        self.path.join(PROVIDER_TESTS)
    }

    /// Deletes one team. The device's key stays, since the other teams know it.
    pub(crate) fn purge_team(&self, team: &TeamId) -> Result<(), StoreError> {
        let current = self.path.join(CURRENT);
        if files::read(&current)?.is_some_and(|id| id == team.to_string().as_bytes()) {
            files::remove(&current)?;
        }
        files::remove(&self.team_folder(team))
    }

    /// Deletes the files that Umbra has put in the home, and no others.
    pub(crate) fn purge(&self) -> Result<(), StoreError> {
        let teams = self.team_ids().into_iter().map(|id| self.team_folder(&id));
        let node = Some(NodeFolder::in_home(&self.path))
            .filter(NodeFolder::is_initialized)
            .map(|it| it.path().to_owned());
        teams
            .chain(node)
            .chain(
                [CURRENT, KEY, PROVIDERS, PROVIDER_TESTS, TRANSFERS, LOCK]
                    .map(|file| self.path.join(file)),
            )
            .try_for_each(|it| files::remove(&it))?;
        // This fails, as it should, if the folder holds files that are not Umbra's.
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
        let device = Device::open(self.team_folder(&team), team, key, self.clock.clone())?;
        for damage in device.replica.take_damage() {
            self.report(Event::Damaged(damage));
        }
        device.discard_founding_key()?;
        Ok(device)
    }

    /// The folder of one team's files.
    pub fn team_folder(&self, team: &TeamId) -> PathBuf {
        self.path.join(TEAMS).join(team.to_string())
    }

    /// The teams that have a folder here, whether or not they still open.
    pub(crate) fn team_ids(&self) -> Vec<TeamId> {
        let entries = std::fs::read_dir(self.path.join(TEAMS)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}
