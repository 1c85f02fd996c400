//! Bringing one machine to the state that is asked for, from whatever state it is found in.

use std::net::Ipv4Addr;

use serde_json::json;
use umbra_ledger::Measurements;

use super::compute::{Compute, SLOW};
use super::instance::{DISK_TYPE, Instance, LEAST_DISK, STATE};
use super::{Disk, Gcp};
use crate::Order;
use crate::api::{Cause, Patience, tame};

/// A machine, and the zone that it is in or is to be made in.
pub(super) struct Machine<'a> {
    gcp: &'a Gcp,
    compute: &'a Compute,
    zone: String,
    scope: String,
}

impl<'a> Machine<'a> {
    /// Finds it by its disks, so that a changed `zone` neither loses it nor makes a second.
    pub(super) async fn find(gcp: &'a Gcp) -> Result<Self, Cause> {
        let compute = &gcp.project.compute;
        let mut zone = gcp.settings.zone.to_string();
        let state = format!("zones/{zone}/disks/{}{STATE}", gcp.name);
        if compute.get::<Disk>(&state).await?.is_none() {
            let disks: Vec<Disk> = compute.everywhere("disks", &gcp.name.to_string()).await?;
            let mut own = disks.iter().filter(|disk| disk.owner() == gcp.name.to_string());
            zone = own.find_map(Disk::zone).unwrap_or(zone);
        }
        Ok(Self { gcp, compute, scope: format!("zones/{zone}"), zone })
    }

    pub(super) async fn start(&self, order: &Order<'_>) -> Result<Ipv4Addr, Cause> {
        if matches!(order.measurements, Measurements::Dstack { .. }) {
            return Err(format!("{} is an image for dstack; choose one with a disk", order.image));
        }
        // Whatever can be refused for nothing comes before the first thing that costs.
        self.gcp.settings.machine_type(order.shape())?;
        self.settle().await?;
        let old = self.instance().await?;
        let image = match &old {
            Some(instance) if instance.is_of(order) => Ok(None),
            _ => self.gcp.image(order).await.map(Some),
        };
        let dropped = self.drop_archive().await;
        let image = image?;
        let () = dropped?;
        self.open_firewall().await?;
        if old.is_some() && image.is_some() {
            self.compute.delete(&self.scope, &self.path("")).await?;
        }
        self.provide_state(order.shape().disk_gib.max(LEAST_DISK)).await?;
        if let Some(image) = image {
            // A boot disk that was left behind would be attached as it is, whatever its image.
            self.delete_disk("").await?;
            let instance = self.gcp.settings.instance(&self.gcp.name, &self.zone, &image, order)?;
            self.compute.insert(&self.scope, "instances", &instance).await?;
        }
        self.turn_on(order, old.is_none_or(|it| !it.is_of(order))).await
    }

    /// `was_started` keeps a guest that turns itself off from being started without end.
    async fn turn_on(&self, order: &Order<'_>, mut was_started: bool) -> Result<Ipv4Addr, Cause> {
        let mut patience = Patience::of(SLOW);
        loop {
            let Some(instance) = self.instance().await?.filter(|it| it.is_of(order)) else {
                return Err("someone else has deleted or replaced it meanwhile; try again".into());
            };
            let is_on = instance.status == "RUNNING";
            if let Some(metadata) =
                instance.new_metadata(order).filter(|_| is_on || instance.is_off())
            {
                self.compute.call(&self.scope, &self.path("/setMetadata"), Some(&metadata)).await?;
            }
            if is_on {
                return instance.address().ok_or_else(|| {
                    "it has no external address; give it one in Google's console".into()
                });
            } else if instance.is_off() && was_started {
                return Err(ended(&instance));
            } else if instance.is_off() {
                self.compute.call(&self.scope, &self.path("/start"), None).await?;
                was_started = true;
            } else {
                patience.wait(&format!("it is {}", instance.status)).await?;
            }
        }
    }

    pub(super) async fn stop(&self) -> Result<(), Cause> {
        self.settle().await?;
        match self.instance().await? {
            Some(instance) if !instance.is_off() => {
                self.compute.call(&self.scope, &self.path("/stop"), None).await
            }
            _ => Ok(()),
        }
    }

    /// The state disk is the last of its zone's things to go, since it is how the zone is found.
    pub(super) async fn delete(&self) -> Result<(), Cause> {
        self.settle().await?;
        self.compute.delete(&self.scope, &self.path("")).await?;
        self.delete_disk("").await?;
        self.delete_disk(STATE).await?;
        self.drop_archive().await
    }

    pub(super) async fn fault(&self) -> Result<Option<Cause>, Cause> {
        Ok(match self.instance().await? {
            Some(instance) => (!instance.is_running()).then(|| ended(&instance)),
            None => Some("its instance has been deleted".into()),
        })
    }

    async fn provide_state(&self, gib: u64) -> Result<(), Cause> {
        let name = format!("{}{STATE}", self.gcp.name);
        match self.compute.get::<Disk>(&format!("{}/disks/{name}", self.scope)).await? {
            // It is the making of it that failed, so it holds nothing.
            Some(disk) if disk.status == "FAILED" => self.delete_disk(STATE).await?,
            Some(disk) if disk.size_gb.parse().is_ok_and(|has: u64| has >= gib) => return Ok(()),
            Some(_) => {
                let path = format!("disks/{name}/resize");
                let size = gib.to_string();
                return self.compute.call(&self.scope, &path, Some(&json!({"sizeGb": size}))).await;
            }
            None => {}
        }
        let kind = format!("{}/diskTypes/{DISK_TYPE}", self.scope);
        let disk = json!({"name": name, "sizeGb": gib.to_string(), "type": kind});
        self.compute.insert(&self.scope, "disks", &disk).await
    }

    /// A rule that is there is left as it is: an admin may have narrowed it.
    async fn open_firewall(&self) -> Result<(), Cause> {
        let (name, rule) = self.gcp.settings.firewall();
        match self.compute.get::<serde::de::IgnoredAny>(&format!("global/firewalls/{name}")).await?
        {
            Some(_) => Ok(()),
            None => self.compute.insert("global", "firewalls", &rule).await,
        }
    }

    async fn drop_archive(&self) -> Result<(), Cause> {
        match &self.gcp.project.bucket {
            Some(bucket) => bucket.delete(&self.gcp.name).await,
            None => Ok(()),
        }
    }

    async fn delete_disk(&self, suffix: &str) -> Result<(), Cause> {
        self.compute.delete(&self.scope, &format!("disks/{}{suffix}", self.gcp.name)).await
    }

    async fn settle(&self) -> Result<(), Cause> {
        self.compute.settle(&self.scope, &self.gcp.name.to_string()).await
    }

    async fn instance(&self) -> Result<Option<Instance>, Cause> {
        self.compute.get(&format!("{}/{}", self.scope, self.path(""))).await
    }

    fn path(&self, method: &str) -> String {
        format!("instances/{}{method}", self.gcp.name)
    }
}

fn ended(Instance { status, status_message, .. }: &Instance) -> Cause {
    let why = status_message.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
    format!("its instance is {}; see its logs in Google's console", tame(&format!("{status}{why}")))
}
