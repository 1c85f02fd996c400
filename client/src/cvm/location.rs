//! Where a CVM runs, and the provider that starts and stops its machine there.

use std::path::PathBuf;

use umbra_fleet::{
    DstackSettings, GcpSettings, ListedMachine, Local, MachineName, PhalaSettings, Provider,
    QemuSettings, Settings,
};
use umbra_images::{CvmImage, ImageError};
use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, Host, Measurements, Team, TeamId};
use umbra_rules::Name;

use super::hosted::Hosted;
use crate::{Client, Config, Error, Result, lookup};

/// Where a CVM runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Location {
    /// As a process on a member's own machine.
    Local,
    /// On one of the team's shared servers.
    Host(Box<Host>),
    /// As a QEMU guest on a member's own machine.
    Qemu,
    /// On a dstack server.
    Dstack,
    /// On Phala Cloud, which runs dstack.
    Phala,
    /// In Google Cloud.
    Gcp,
    /// Wherever somebody starts its node by hand, with a boot ticket.
    Manual,
}

impl Location {
    /// The locations at which a device manages virtual machines, with settings of its own.
    pub const MANAGED: [Self; 4] = [Self::Qemu, Self::Dstack, Self::Phala, Self::Gcp];

    /// The host called `name`, or else the team's default host, or else this machine.
    pub fn host_or_default(team: &Team, name: Option<&Name>) -> Result<Self> {
        let named = name.map(|name| lookup::host(team, name)).transpose()?;
        let host = named.or_else(|| team.hosts.get(&team.default_host?));
        Ok(host.map_or(Self::Local, |host| Self::Host(host.clone().into())))
    }

    /// Where the ledger says that `cvm` runs.
    pub fn of(team: &Team, cvm: &Cvm) -> Self {
        let mut others = Self::MANAGED.into_iter().chain([Self::Local]);
        match team.host_of(cvm) {
            Some(host) => Self::Host(host.clone().into()),
            None => others
                .find(|it| it.provider_name() == cvm.provider.as_str())
                .unwrap_or(Self::Manual),
        }
    }

    /// The provider's name, as the ledger records it.
    pub fn provider_name(&self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Host(_) => "host",
            Self::Qemu => "qemu",
            Self::Dstack => "dstack",
            Self::Phala => "phala",
            Self::Gcp => "gcp",
            Self::Manual => "manual",
        }
    }

    /// Whether this is one of [`Location::MANAGED`].
    pub fn is_managed(&self) -> bool {
        Self::MANAGED.contains(self)
    }

    /// Whether its machines are elsewhere than on this one, and may bill.
    pub fn is_cloud(&self) -> bool {
        self.is_managed() && *self != Self::Qemu
    }

    /// Whether its machines boot dstack's OS, and run the node as an app.
    pub fn runs_dstack(&self) -> bool {
        matches!(self, Self::Dstack | Self::Phala)
    }

    /// Whether `image` is of the kind that boots here.
    pub fn suits(&self, team: &Team, image: &Name) -> bool {
        match self {
            Self::Qemu | Self::Gcp => CvmImage::is_id(image),
            Self::Dstack | Self::Phala => {
                matches!(team.trusted(image), Some(Measurements::Dstack { .. }))
            }
            _ => team.attestation == Attestation::Emulated && !CvmImage::is_id(image),
        }
    }

    /// The keys of the provider's settings, each with its meaning.
    pub fn setting_keys(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Qemu => QemuSettings::KEYS,
            Self::Dstack => DstackSettings::KEYS,
            Self::Phala => PhalaSettings::KEYS,
            Self::Gcp => GcpSettings::KEYS,
            _ => &[],
        }
    }

    /// Checks that `settings` are complete and valid for this provider.
    pub fn check_settings(&self, settings: &Settings) -> Result<()> {
        let name = self.provider_name();
        Ok(match self {
            Self::Qemu => settings.of::<QemuSettings>(name).map(drop),
            Self::Dstack => settings.of::<DstackSettings>(name).map(drop),
            Self::Phala => settings.of::<PhalaSettings>(name).map(drop),
            Self::Gcp => settings.of::<GcpSettings>(name).map(drop),
            _ => Ok(()),
        }?)
    }

    /// Whether this device has settings for the provider. QEMU needs none.
    pub fn is_configured(&self, config: &Config) -> Result<bool> {
        Ok(*self == Self::Qemu || config.providers()?.providers.contains_key(self.provider_name()))
    }

    /// Whether this device can manage machines here now.
    pub(super) fn is_usable(&self, config: &Config) -> Result<bool> {
        let is_reachable = *self == Self::Qemu || (self.is_managed() && !config.offline);
        Ok(is_reachable && self.is_configured(config)?)
    }

    /// Fails if a managed provider could not boot `image`. Call it before signing anything.
    pub(super) async fn check_can_boot(
        &self,
        config: &Config,
        team: &Team,
        image: &Name,
    ) -> Result<()> {
        let gcp = || config.providers().ok()?.of::<GcpSettings>("gcp").ok();
        let is_stand_in = || gcp().is_some_and(|it| it.is_stand_in());
        match self {
            Self::Local | Self::Host(_) | Self::Manual => return Ok(()),
            Self::Qemu => {
                QemuSettings::check(team.attestation)?;
                CvmImage::find(&config.cache, image)?;
            }
            _ if config.offline => return Err(Error::CloudOffline(self.provider_name())),
            Self::Dstack | Self::Phala if !self.suits(team, image) => {
                return Err(Error::NotADstackApp(image.clone()));
            }
            Self::Gcp if team.attestation != Attestation::Tdx && !is_stand_in() => {
                return Err(Error::GcpInEmulatedTeam);
            }
            Self::Gcp if !self.suits(team, image) => {
                return Err(ImageError::NotBuilt(image.clone()).into());
            }
            Self::Dstack | Self::Phala | Self::Gcp => {}
        }
        self.machines(config, &team.id).await?;
        self.check_settings(&config.providers()?)
    }

    /// The provider of one managed machine. `disk` is the image that it boots, if this device has it.
    pub(crate) fn machine(
        &self,
        config: &Config,
        team: &TeamId,
        machine: MachineName,
        disk: Option<PathBuf>,
    ) -> Result<Box<dyn Provider>> {
        let settings = config.providers()?;
        let name = self.provider_name();
        Ok(match self {
            Self::Qemu => {
                let home = config.home.guests(team).join(machine.to_string());
                Box::new(settings.of::<QemuSettings>(name)?.machine(home, &config.cache))
            }
            Self::Dstack => settings.of::<DstackSettings>(name)?.machine(machine)?,
            Self::Phala => settings.of::<PhalaSettings>(name)?.machine(machine)?,
            Self::Gcp => settings.of::<GcpSettings>(name)?.machine(machine, disk)?,
            _ => return Err(Error::NoMachines(name)),
        })
    }

    /// The team's machines at a managed provider.
    pub(super) async fn machines(
        &self,
        config: &Config,
        team: &TeamId,
    ) -> Result<Vec<ListedMachine>> {
        let settings = config.providers()?;
        let name = self.provider_name();
        Ok(match self {
            Self::Qemu => QemuSettings::machines(&config.home.guests(team), team),
            Self::Dstack => settings.of::<DstackSettings>(name)?.machines(team).await?,
            Self::Phala => settings.of::<PhalaSettings>(name)?.machines(team).await?,
            Self::Gcp => settings.of::<GcpSettings>(name)?.machines(team).await?,
            _ => Vec::new(),
        })
    }
}

/// The provider through which this device can start and stop `cvm`, if there is one.
pub(crate) async fn provider(client: &Client, cvm: &Cvm) -> Result<Option<Box<dyn Provider>>> {
    find_provider(client, cvm, cvm.nodes.is_empty()).await
}

/// Like [`provider`]. Unless `may_create` is set, a managed machine must exist already: a device with
/// the settings for another project or server would otherwise create a second one.
pub(super) async fn find_provider(
    client: &Client,
    cvm: &Cvm,
    may_create: bool,
) -> Result<Option<Box<dyn Provider>>> {
    let team = client.team();
    let config = client.config();
    if let Some(home) = client.device.local_home(cvm) {
        return Ok(Some(Box::new(Local::at(home).process(&config.program, &config.cache, None))));
    }
    match Location::of(&team, cvm) {
        Location::Host(host) if !config.offline => {
            Ok(Some(Box::new(Hosted { client: client.clone(), host, cvm: cvm.id })))
        }
        location if location.is_usable(config)? => {
            let name = MachineName::of(&team.id, &cvm.id);
            let is_ours = may_create
                || location.machines(config, &team.id).await?.iter().any(|it| it.name == name);
            let disk =
                CvmImage::find(&config.cache, &cvm.image).ok().map(|image| image.disk(cvm.role));
            is_ours.then(|| location.machine(config, &team.id, name, disk)).transpose()
        }
        _ => Ok(None),
    }
}
