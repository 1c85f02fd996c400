//! The team of a test. It has a home of its own, which outlives a test that is killed, so that its
//! machines can still be found.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use umbra_fleet::{GcpSettings, MachineName, Settings};
use umbra_ledger::act::Attestation;
use umbra_rules::Name;
use umbra_store::files;

use crate::cvm::{Location, local};
use crate::team::Identity;
use crate::{Client, Config, Error, Event, Home, Progress, Result, team};

/// Lists the resources at Google that the test may create, and that no machine owns.
const SHARED_RESOURCES: &str = "shared-resources";

pub(super) struct TestTeam {
    pub(super) config: Config,
    location: Location,
    _lock: File,
}

/// The providers at which a test is running, or has left machines.
pub fn leftovers(config: &Config) -> Vec<Location> {
    let all = Location::MANAGED.into_iter().chain([Location::Local]);
    all.filter(|location| folder(config, location).exists()).collect()
}

/// Deletes what tests that are no longer running have left, and returns the number of machines.
pub async fn remove_leftovers(config: &Config) -> Result<usize> {
    let mut deleted = 0;
    for location in leftovers(config).into_iter().filter(|it| !(config.offline && it.is_cloud())) {
        match TestTeam::lock(config, &location) {
            Err(Error::TestRunning(_)) => {}
            team => deleted += team?.delete(config).await?,
        }
    }
    Ok(deleted)
}

fn folder(config: &Config, location: &Location) -> PathBuf {
    config.home.provider_tests().join(location.provider_name())
}

impl TestTeam {
    pub(super) fn lock(config: &Config, location: &Location) -> Result<Self> {
        let path = folder(config, location);
        files::create_folder(&config.home.provider_tests())?;
        let lock = files::open(&path.with_extension("lock"))?;
        lock.try_lock().or(Err(Error::TestRunning(location.provider_name())))?;
        let home =
            Home::new(path, config.home.clock.clone(), Arc::new(Filter(config.home.clone())));
        let config = Config::new(home, config.cache.clone(), config.program.clone());
        Ok(Self { config, location: location.clone(), _lock: lock })
    }

    /// Copies the user's settings for this provider, and for no other.
    pub(super) fn copy_settings(&self, from: &Config) -> Result<()> {
        files::create_folder(self.config.home.path())?;
        let mut settings = self.config.providers()?;
        settings
            .providers
            .extend(from.providers()?.providers.remove_entry(self.location.provider_name()));
        Ok(settings.write()?)
    }

    pub(super) fn found(&self, attestation: Attestation) -> Result<Client> {
        let name: Name = "test".parse()?;
        let founder = Identity { member: name.clone(), device: name.clone() };
        team::found(&self.config, name, founder, attestation, None)
    }

    pub(super) async fn note_shared_resources(&self, image: &Name) -> Result<()> {
        if self.location == Location::Gcp {
            let missing = self.gcp()?.missing_shared_resources(image).await?;
            files::write(
                &self.config.home.path().join(SHARED_RESOURCES),
                missing.join("\n").as_bytes(),
            )?;
        }
        Ok(())
    }

    /// Deletes the machines and then the home, and returns the number of machines.
    pub(super) async fn delete(&self, user: &Config) -> Result<usize> {
        let home = self.config.home.path();
        if !home.exists() {
            return Ok(0);
        }
        let delete = async {
            self.renew_credentials(user)?;
            let mut deleted = 0;
            for client in Client::all(&self.config)? {
                deleted += self.delete_machines(&client).await?;
            }
            if let Some(listed) = files::read(&home.join(SHARED_RESOURCES))? {
                let paths =
                    Vec::from_iter(String::from_utf8_lossy(&listed).lines().map(Into::into));
                self.gcp()?.delete_shared_resources(&paths).await?;
            }
            local::down(&self.config, true).await?;
            files::remove(home)?;
            Ok(deleted)
        };
        delete
            .await
            .map_err(|error| Error::TestLeft(self.location.provider_name(), Box::new(error)))
    }

    /// A CVM's record is signed before its machine is requested. So the ledger also names a machine
    /// that the provider does not list yet.
    async fn delete_machines(&self, client: &Client) -> Result<usize> {
        let team = client.team();
        let names = BTreeSet::from_iter(team.cvms.keys().map(|cvm| MachineName::of(&team.id, cvm)));
        if !self.location.is_cloud() || names.is_empty() {
            return Ok(names.len());
        }
        let list = || self.location.machines(&self.config, &team.id);
        let count = list().await.map_or(names.len(), |listed| listed.len());
        let delete = async |name: &MachineName| {
            Ok(self.location.machine(&self.config, &team.id, name.clone(), None)?.delete().await?)
        };
        join_all(names.iter().map(delete)).await.into_iter().collect::<Result<()>>()?;
        match list().await?.first() {
            Some(left) => Err(Error::TestFailed(format!("{} is still listed", left.name))),
            None => Ok(count),
        }
    }

    /// The test's settings say where its machines are, but its credentials may have expired since.
    fn renew_credentials(&self, user: &Config) -> Result<()> {
        let name = self.location.provider_name();
        let mut current = user.providers()?.providers.remove(name).unwrap_or_default();
        current.retain(|key, _| Settings::is_credential(key));
        let mut settings = self.config.providers()?;
        settings.providers.entry(name.into()).and_modify(|values| values.extend(current));
        Ok(settings.write()?)
    }

    fn gcp(&self) -> Result<GcpSettings> {
        Ok(self.config.providers()?.of("gcp")?)
    }
}

/// Passes on the events that are about more than the test's own team.
struct Filter(Home);

impl Progress for Filter {
    fn report(&self, event: Event<'_>) {
        use Event::{Building, BuildingSandboxImage, Finished, LimitUnenforced, Prerequisite};
        if matches!(
            event,
            Building(_) | BuildingSandboxImage | Finished | LimitUnenforced(_) | Prerequisite(_)
        ) {
            self.0.report(event);
        }
    }
}
