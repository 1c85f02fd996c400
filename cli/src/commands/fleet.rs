//! Finding the provider that has a CVM's machine. It defines no command.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use umbra_fleet::{
    DstackSettings, GcpSettings, Listed, Local, MachineName, Provider, QemuSettings, Settings,
};
use umbra_images::{CvmImage, ImageError};
use umbra_ledger::act::{Attestation, Power};
use umbra_ledger::{Cvm, Measurements, Team, TeamId};
use umbra_rules::Name;

use super::hosted::Hosted;
use crate::context::{Context, Session};
use crate::output::{self};

/// A provider that keeps machines of its own, and so has settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Fleet {
    /// Guests on this machine
    Qemu,
    /// A dstack server
    Dstack,
    /// Google Cloud
    Gcp,
}

impl Fleet {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Qemu => "qemu",
            Self::Dstack => "dstack",
            Self::Gcp => "gcp",
        }
    }

    pub(super) fn of(cvm: &Cvm) -> Option<Self> {
        Self::from_str(cvm.provider.as_str(), false).ok()
    }

    pub(super) fn keys(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Qemu => QemuSettings::KEYS,
            Self::Dstack => DstackSettings::KEYS,
            Self::Gcp => GcpSettings::KEYS,
        }
    }

    pub(super) fn check(self, settings: &Settings) -> Result<(), umbra_fleet::FleetError> {
        match self {
            Self::Qemu => settings.of::<QemuSettings>(self.name()).map(drop),
            Self::Dstack => settings.of::<DstackSettings>(self.name()).map(drop),
            Self::Gcp => settings.of::<GcpSettings>(self.name()).map(drop),
        }
    }

    pub(super) fn is_reachable(self, context: &Context) -> bool {
        self == Self::Qemu || !context.offline
    }

    pub(super) fn is_configured(self, context: &Context) -> Result<bool> {
        Ok(self == Self::Qemu || context.providers()?.providers.contains_key(self.name()))
    }

    /// Finds what would keep a launch from working, before anything is signed.
    pub(super) async fn check_launch(
        self,
        context: &Context,
        team: &Team,
        image: &Name,
    ) -> Result<()> {
        match self {
            Self::Qemu => {
                QemuSettings::check(team.attestation)?;
                CvmImage::find(&context.cache, image)?;
            }
            _ if context.offline => bail!("a launch at {} cannot be made offline", self.name()),
            Self::Dstack if !matches!(team.trusted(image), Some(Measurements::Dstack { .. })) => {
                bail!("image {image} is not a dstack app; see docs/specs/clouds.md")
            }
            Self::Gcp if team.attestation != Attestation::Tdx => {
                bail!("a machine at gcp is a trust domain, which runs only the CVMs of a TDX team")
            }
            Self::Gcp if !CvmImage::is_id(image) => {
                return Err(ImageError::NotBuilt(image.clone()).into());
            }
            Self::Dstack | Self::Gcp => {}
        }
        self.machines(context, &team.id)
            .await
            .and(self.check(&context.providers()?).map_err(Into::into))
    }

    /// `disk` is what it boots, if this device has that.
    pub(super) fn machine(
        self,
        context: &Context,
        team: &TeamId,
        name: MachineName,
        disk: Option<PathBuf>,
    ) -> Result<Box<dyn Provider>> {
        let settings = context.providers()?;
        let provider = self.name();
        Ok(match self {
            Self::Qemu => {
                let home = context.home.guests(team).join(name.to_string());
                Box::new(settings.of::<QemuSettings>(provider)?.machine(home, &context.cache))
            }
            Self::Dstack => settings.of::<DstackSettings>(provider)?.machine(name)?,
            Self::Gcp => settings.of::<GcpSettings>(provider)?.machine(name, disk)?,
        })
    }

    pub(super) async fn machines(self, context: &Context, team: &TeamId) -> Result<Vec<Listed>> {
        let settings = context.providers()?;
        let provider = self.name();
        Ok(match self {
            Self::Qemu => QemuSettings::machines(&context.home.guests(team), team),
            Self::Dstack => settings.of::<DstackSettings>(provider)?.machines(team).await?,
            Self::Gcp => settings.of::<GcpSettings>(provider)?.machines(team).await?,
        })
    }
}

impl Session<'_> {
    /// What starts and stops `cvm`, if this device can have that done.
    pub(super) async fn provider(&self, cvm: &Cvm) -> Result<Option<Box<dyn Provider>>> {
        self.find_provider(cvm, cvm.nodes.is_empty()).await
    }

    async fn find_provider(
        &self,
        cvm: &Cvm,
        may_be_unmade: bool,
    ) -> Result<Option<Box<dyn Provider>>> {
        let team = self.team();
        let context = self.context;
        if let Some(home) = self.device.local_home(cvm) {
            return Ok(Some(Box::new(Local::at(home).process(&context.cache, None))));
        } else if let Some(host) = team.host_of(cvm).filter(|_| !context.offline) {
            return Ok(Some(Box::new(Hosted {
                device: self.device.clone(),
                host: host.clone(),
                cvm: cvm.id,
            })));
        }
        let Some(fleet) = Fleet::of(cvm).filter(|it| it.is_reachable(context)) else {
            return Ok(None);
        };
        // With settings for another project or machine, this device would make a second one.
        let name = MachineName::of(&team.id, &cvm.id);
        let is_ours = fleet.is_configured(context)?
            && (may_be_unmade
                || fleet.machines(context, &team.id).await?.iter().any(|it| it.name == name));
        let disk =
            CvmImage::find(&context.cache, &cvm.image).ok().map(|image| image.disk(cvm.role));
        is_ours.then(|| fleet.machine(context, &team.id, name, disk)).transpose()
    }

    /// Stops or deletes the machine of a CVM whose record now has this `power`.
    pub(super) async fn turn_off(&self, cvm: &Cvm, power: Power) -> Result<()> {
        let left = || {
            format!(
                "the machine of {} may still be billing; `umbra provider prune` tries again",
                cvm.name
            )
        };
        let turn_off = async {
            match (self.find_provider(cvm, false).await?, Fleet::of(cvm)) {
                (Some(provider), _) if power == Power::Terminated => provider.delete().await?,
                (Some(provider), _) => provider.stop().await?,
                (None, Some(fleet)) => output::warn(format_args!(
                    "this device finds no machine of {} at {}; if another has one, run `umbra provider prune` there",
                    cvm.name,
                    fleet.name()
                )),
                (None, None) => {}
            }
            anyhow::Ok(())
        };
        turn_off
            .await
            .map_err(|error| if Fleet::of(cvm).is_some() { error.context(left()) } else { error })
    }
}
