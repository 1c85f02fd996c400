//! Reconciling one instance and its disks: bringing them to the requested state from any state.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde_json::json;
use umbra_ledger::Measurements;

use super::compute::{Compute, OPERATION_TIMEOUT};
use super::image;
use super::instance::{DISK_TYPE, Disk, Instance, MIN_DISK_GIB, STATE_SUFFIX};
use super::project::Project;
use super::settings::GcpSettings;
use crate::api::{Cause, Poller, sanitize};
use crate::provider::{MachineName, MachineSpec};

/// A machine whose zone has not been looked up yet.
pub(super) struct Gcp {
    pub(super) settings: GcpSettings,
    pub(super) project: Project,
    pub(super) name: MachineName,
    pub(super) disk: Option<PathBuf>,
}

/// A machine, and the zone in which it exists or will be created.
pub(super) struct Machine<'a> {
    gcp: &'a Gcp,
    compute: &'a Compute,
    zone: String,
    scope: String,
}

impl<'a> Machine<'a> {
    /// Finds the zone by the machine's disks, so a changed `zone` setting does not orphan it.
    pub(super) async fn find(gcp: &'a Gcp) -> Result<Self, Cause> {
        let compute = &gcp.project.compute;
        let mut zone = gcp.settings.zone.to_string();
        let state = format!("zones/{zone}/disks/{}{STATE_SUFFIX}", gcp.name);
        if compute.get::<Disk>(&state).await?.is_none() {
            let disks: Vec<Disk> = compute.in_all_zones("disks", &gcp.name.to_string()).await?;
            let mut own = disks.iter().filter(|disk| disk.owner() == gcp.name.to_string());
            zone = own.find_map(Disk::zone).unwrap_or(zone);
        }
        Ok(Self { gcp, compute, scope: format!("zones/{zone}"), zone })
    }

    pub(super) async fn start(&self, spec: &MachineSpec<'_>) -> Result<Ipv4Addr, Cause> {
        let Gcp { settings, project, name, disk } = self.gcp;
        if matches!(spec.measurements, Measurements::Dstack { .. }) {
            return Err(format!("{} is an image for dstack; choose one with a disk", spec.image));
        }
        // Run the checks that cost nothing before creating anything that is billed.
        settings.machine_type(spec.resources())?;
        self.wait_for_operations().await?;
        let old = self.instance().await?;
        let image = match &old {
            Some(instance) if instance.has_revision_of(spec) => Ok(None),
            _ => image::ensure(project, name, disk.as_deref(), spec).await.map(Some),
        };
        // Delete the upload even if the import failed, and then report the import's error first.
        let deleted = self.delete_archive().await;
        let image = image?;
        deleted?;
        self.open_firewall().await?;
        if old.is_some() && image.is_some() {
            self.compute.delete(&self.scope, &self.path("")).await?;
        }
        self.ensure_state_disk(spec.resources().disk_gib.max(MIN_DISK_GIB)).await?;
        if let Some(image) = image {
            // A leftover boot disk would be attached as it is, even if it holds another image.
            self.delete_disk("").await?;
            let instance = settings.instance(name, &self.zone, &image, spec)?;
            self.compute.insert(&self.scope, "instances", &instance).await?;
        }
        self.turn_on(spec, old.is_none_or(|it| !it.has_revision_of(spec))).await
    }

    /// `was_started` prevents endless restarts of a guest that turns itself off.
    async fn turn_on(
        &self,
        spec: &MachineSpec<'_>,
        mut was_started: bool,
    ) -> Result<Ipv4Addr, Cause> {
        let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
        loop {
            let instance = self.instance().await?.filter(|it| it.has_revision_of(spec));
            let instance = instance.ok_or("someone else has deleted or replaced it; try again")?;
            let is_on = instance.status == "RUNNING";
            if let Some(metadata) =
                instance.new_metadata(spec).filter(|_| is_on || instance.is_off())
            {
                self.compute.call(&self.scope, &self.path("/setMetadata"), Some(&metadata)).await?;
            }
            if is_on {
                let advice = "the instance has no external address; add one in Google's console";
                return instance.address().ok_or(advice.into());
            } else if instance.is_off() && was_started {
                return Err(ended(&instance));
            } else if instance.is_off() {
                self.compute.call(&self.scope, &self.path("/start"), None).await?;
                was_started = true;
            } else {
                poller.wait(&format!("the instance is {}", instance.status)).await?;
            }
        }
    }

    pub(super) async fn stop(&self) -> Result<(), Cause> {
        self.wait_for_operations().await?;
        match self.instance().await? {
            Some(instance) if !instance.is_off() => {
                self.compute.call(&self.scope, &self.path("/stop"), None).await
            }
            _ => Ok(()),
        }
    }

    /// The state disk is deleted last in its zone, because the zone is found by that disk.
    pub(super) async fn delete(&self) -> Result<(), Cause> {
        self.wait_for_operations().await?;
        self.compute.delete(&self.scope, &self.path("")).await?;
        self.delete_disk("").await?;
        self.delete_disk(STATE_SUFFIX).await?;
        self.delete_archive().await
    }

    pub(super) async fn fault(&self) -> Result<Option<Cause>, Cause> {
        Ok(match self.instance().await? {
            Some(instance) => (!instance.is_running()).then(|| ended(&instance)),
            None => Some("its instance has been deleted".into()),
        })
    }

    async fn ensure_state_disk(&self, gib: u64) -> Result<(), Cause> {
        let name = format!("{}{STATE_SUFFIX}", self.gcp.name);
        match self.compute.get::<Disk>(&format!("{}/disks/{name}", self.scope)).await? {
            // The disk's creation failed, so it holds no data.
            Some(disk) if disk.status == "FAILED" => self.delete_disk(STATE_SUFFIX).await?,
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

    /// An existing rule is left unchanged, because an admin may have narrowed it.
    async fn open_firewall(&self) -> Result<(), Cause> {
        let path = format!("global/firewalls/{}", self.gcp.settings.firewall_name());
        match self.compute.get::<serde::de::IgnoredAny>(&path).await? {
            Some(_) => Ok(()),
            None => self.compute.insert("global", "firewalls", &self.gcp.settings.firewall()).await,
        }
    }

    async fn delete_archive(&self) -> Result<(), Cause> {
        match &self.gcp.project.bucket {
            Some(bucket) => bucket.delete(&self.gcp.name).await,
            None => Ok(()),
        }
    }

    async fn delete_disk(&self, suffix: &str) -> Result<(), Cause> {
        self.compute.delete(&self.scope, &format!("disks/{}{suffix}", self.gcp.name)).await
    }

    async fn wait_for_operations(&self) -> Result<(), Cause> {
        self.compute.wait_for_operations(&self.scope, &self.gcp.name.to_string()).await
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
    let status = sanitize(&format!("{status}{why}"));
    format!("its instance is {status}; see its logs in Google's console")
}
