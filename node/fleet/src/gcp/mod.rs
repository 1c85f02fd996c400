//! The `gcp` provider: a CVM is a TDX instance of Compute Engine, and a disk that outlasts it.

mod bucket;
mod compute;
mod image;
mod instance;
mod machine;
mod refusal;
mod settings;
#[cfg(test)]
mod tests;
mod token;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use umbra_ledger::TeamId;
use umbra_mesh::Multiaddr;

use self::bucket::Bucket;
use self::compute::Compute;
use self::instance::{Instance, STATE};
use self::machine::Machine;
pub use self::settings::GcpSettings;
use self::settings::Word;
use self::token::Tokens;
use crate::api::{Api, Cause, Endpoint};
use crate::{FleetError, GUEST_PORT, Listed, MachineName, Order, Provider};

impl GcpSettings {
    /// The machine of that name. `disk` is the boot disk of the image that it will be ordered to
    /// run, and is read only if the project lacks that image.
    pub fn machine(
        &self,
        name: MachineName,
        disk: Option<PathBuf>,
    ) -> Result<Box<dyn Provider>, FleetError> {
        let project = Project::new(self).map_err(|why| failed(format!("reach {name}"), why))?;
        Ok(Box::new(Gcp { settings: self.clone(), project, name, disk }))
    }

    /// The team's machines in every zone, with those of which only a disk or an upload is left.
    pub async fn machines(&self, team: &TeamId) -> Result<Vec<Listed>, FleetError> {
        let listed = async { Project::new(self)?.machines(team).await };
        listed.await.map_err(|why| failed("list the team's machines".into(), why))
    }
}

struct Gcp {
    settings: GcpSettings,
    project: Project,
    name: MachineName,
    disk: Option<PathBuf>,
}

#[async_trait]
impl Provider for Gcp {
    async fn start(&self, order: &Order<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let started = async {
            let ip = Machine::find(self).await?.start(order).await?;
            let address = format!("/ip4/{ip}/tcp/{GUEST_PORT}").parse();
            Ok(vec![address.map_err(|why| format!("{ip} is not an address: {why}"))?])
        };
        started.await.map_err(|why| failed(format!("start {}", self.name), why))
    }

    async fn stop(&self) -> Result<(), FleetError> {
        let stopped = async { Machine::find(self).await?.stop().await };
        stopped.await.map_err(|why| failed(format!("stop {}", self.name), why))
    }

    async fn delete(&self) -> Result<(), FleetError> {
        let deleted = async { Machine::find(self).await?.delete().await };
        deleted.await.map_err(|why| failed(format!("delete {}", self.name), why))
    }

    /// That Google does not answer is no fault of the machine's.
    async fn fault(&self) -> Option<String> {
        Machine::find(self).await.ok()?.fault().await.ok()?
    }
}

fn failed(doing: String, cause: Cause) -> FleetError {
    FleetError::Provider { provider: "gcp", doing, cause }
}

/// The two services, under one token.
struct Project {
    compute: Compute,
    bucket: Option<Bucket>,
}

impl Project {
    fn new(settings: &GcpSettings) -> Result<Self, Cause> {
        let api = |endpoint: Option<&Endpoint>, service: &str| match endpoint {
            Some(endpoint) => Api::new(endpoint),
            None => Api::new(&format!("https://{service}.googleapis.com").try_into()?),
        };
        let tokens = Arc::new(Tokens::of(settings.token_command.clone()));
        let endpoint = settings.endpoint.as_ref();
        let bucket = match settings.bucket.clone() {
            Some(name) => {
                let api = api(settings.storage_endpoint.as_ref().or(endpoint), "storage")?;
                Some(Bucket { api, tokens: tokens.clone(), name })
            }
            None => None,
        };
        let api = api(endpoint, "compute")?;
        let project = settings.project.clone();
        Ok(Self { compute: Compute { api, tokens, project }, bucket })
    }

    async fn machines(&self, team: &TeamId) -> Result<Vec<Listed>, Cause> {
        let prefix = format!("umbra-{}-", team.short());
        let mut found = BTreeMap::new();
        if let Some(bucket) = &self.bucket {
            found.extend(bucket.owners(&prefix).await?.into_iter().map(|name| (name, false)));
        }
        let disks: Vec<Disk> = self.compute.everywhere("disks", &prefix).await?;
        found.extend(disks.iter().map(|disk| (disk.owner().into(), false)));
        let instances: Vec<Instance> = self.compute.everywhere("instances", &prefix).await?;
        for instance in instances {
            *found.entry(instance.name.clone()).or_default() |= instance.is_running();
        }
        let listed = found.into_iter().filter_map(|(name, is_running)| {
            Some(Listed { name: MachineName::in_team(team, &name)?, is_running })
        });
        Ok(listed.collect())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Disk {
    name: String,
    status: String,
    size_gb: String,
    /// A URL.
    zone: String,
}

impl Disk {
    fn owner(&self) -> &str {
        self.name.strip_suffix(STATE).unwrap_or(&self.name)
    }

    fn zone(&self) -> Option<String> {
        let zone = Word::try_from(self.zone.rsplit('/').next()?.to_owned());
        Some(zone.ok()?.to_string())
    }
}
