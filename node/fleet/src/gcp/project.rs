//! One Google Cloud project: its two services, and the team's machines in it.

use std::collections::BTreeMap;
use std::sync::Arc;

use umbra_ledger::TeamId;

use super::bucket::Bucket;
use super::client::Client;
use super::compute::Compute;
use super::instance::{Disk, Instance};
use super::settings::GcpSettings;
use super::token::Tokens;
use crate::api::{Api, Cause, Endpoint};
use crate::provider::{ListedMachine, MachineName};

pub(super) struct Project {
    pub(super) compute: Compute,
    pub(super) bucket: Option<Bucket>,
}

impl Project {
    pub(super) fn new(settings: &GcpSettings) -> Result<Self, Cause> {
        let tokens = Arc::new(Tokens::of(settings.token_command.clone()));
        let client = |endpoint: Option<&Endpoint>, service: &str| {
            let default = format!("https://{service}.googleapis.com").try_into()?;
            let api = Api::new(endpoint.or(settings.endpoint.as_ref()).unwrap_or(&default))?;
            Ok::<_, Cause>(Client { api, tokens: tokens.clone() })
        };
        let bucket = settings.bucket.clone().map(|name| {
            client(settings.storage_endpoint.as_ref(), "storage")
                .map(|client| Bucket { client, name })
        });
        let compute =
            Compute { client: client(None, "compute")?, project: settings.project.clone() };
        Ok(Self { compute, bucket: bucket.transpose()? })
    }

    pub(super) async fn machines(&self, team: &TeamId) -> Result<Vec<ListedMachine>, Cause> {
        let prefix = MachineName::prefix(team);
        let mut found = BTreeMap::new();
        if let Some(bucket) = &self.bucket {
            found.extend(bucket.owners(&prefix).await?.into_iter().map(|name| (name, false)));
        }
        let disks: Vec<Disk> = self.compute.in_all_zones("disks", &prefix).await?;
        found.extend(disks.iter().map(|disk| (disk.owner().into(), false)));
        let instances: Vec<Instance> = self.compute.in_all_zones("instances", &prefix).await?;
        for instance in instances {
            *found.entry(instance.name.clone()).or_default() |= instance.is_running();
        }
        let listed = found.into_iter().filter_map(|(name, is_running)| {
            Some(ListedMachine { name: MachineName::in_team(team, &name)?, is_running })
        });
        Ok(listed.collect())
    }
}
