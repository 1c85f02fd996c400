//! The JSON of instances, disks and firewall rules, in requests to Compute Engine and responses.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::settings::{GcpSettings, ResourceName};
use crate::api::Cause;
use crate::provider::{GUEST_PORT, MachineName, MachineSpec, Resources};

/// The state disk is named after its machine, with this suffix. The boot disk has no suffix.
pub(super) const STATE_SUFFIX: &str = "-state";
/// The only type of disk that a TDX instance accepts.
pub(super) const DISK_TYPE: &str = "pd-balanced";
pub(super) const MIN_DISK_GIB: u64 = 10;
/// The vCPU counts of the `c3-standard` types. Each vCPU comes with 4 GiB of memory.
const C3_CPUS: [u32; 6] = [4, 8, 22, 44, 88, 176];
const TAG: &str = "umbra";
const TICKET: &str = "umbra-ticket";
const REVISION: &str = "umbra-revision";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Instance {
    pub(super) name: String,
    pub(super) status: String,
    pub(super) status_message: Option<String>,
    #[serde(default)]
    metadata: Metadata,
    #[serde(default)]
    network_interfaces: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    fingerprint: String,
    items: Vec<Attribute>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default)]
struct Attribute {
    key: String,
    value: String,
}

impl Instance {
    pub(super) fn is_off(&self) -> bool {
        matches!(self.status.as_str(), "TERMINATED" | "STOPPED")
    }

    /// Whether the instance is on, or is starting.
    pub(super) fn is_running(&self) -> bool {
        let leaving = ["PENDING_STOP", "STOPPING", "DEPROVISIONING", "SUSPENDING", "SUSPENDED"];
        !self.is_off() && !leaving.contains(&self.status.as_str())
    }

    pub(super) fn has_revision_of(&self, spec: &MachineSpec<'_>) -> bool {
        self.has(REVISION, &spec.revision.to_string())
    }

    pub(super) fn address(&self) -> Option<Ipv4Addr> {
        self.network_interfaces[0]["accessConfigs"][0]["natIP"].as_str()?.parse().ok()
    }

    /// The body of `setMetadata`, if the instance does not have the spec's ticket yet.
    pub(super) fn new_metadata(&self, spec: &MachineSpec<'_>) -> Option<Value> {
        let ticket = spec.ticket.encode();
        let mut items = self.metadata.items.clone();
        items.retain(|it| it.key != TICKET);
        items.push(Attribute { key: TICKET.into(), value: ticket.to_string() });
        (!self.has(TICKET, &ticket))
            .then(|| json!({"fingerprint": self.metadata.fingerprint, "items": items}))
    }

    fn has(&self, key: &str, value: &str) -> bool {
        self.metadata.items.iter().any(|it| it.key == key && it.value == value)
    }
}

impl GcpSettings {
    pub(super) fn machine_type(&self, resources: Resources) -> Result<String, Cause> {
        if let Some(named) = &self.machine_type {
            return Ok(named.to_string());
        }
        let Resources { cpus, memory_gib, .. } = resources;
        let fitting = C3_CPUS.iter().find(|&&it| it >= cpus && u64::from(it) * 4 >= memory_gib);
        fitting.map(|cpus| format!("c3-standard-{cpus}")).ok_or_else(|| {
            format!(
                "no c3-standard type has {cpus} processors and {memory_gib} GiB; ask for less, or \
                 set `machine-type`"
            )
        })
    }

    /// The body that creates an instance in `zone`. The instance has no service account.
    pub(super) fn instance(
        &self,
        name: &MachineName,
        zone: &str,
        image: &str,
        spec: &MachineSpec<'_>,
    ) -> Result<Value, Cause> {
        let mut interface = json!({
            "network": format!("global/networks/{}", self.network()),
            "nicType": "GVNIC",
            "accessConfigs": [{"type": "ONE_TO_ONE_NAT", "name": "External NAT"}],
        });
        if let Some(subnetwork) = &self.subnetwork {
            let region = zone.rsplit_once('-').map_or(zone, |(region, _)| region);
            interface["subnetwork"] = format!("regions/{region}/subnetworks/{subnetwork}").into();
        }
        let machine_type = self.machine_type(spec.resources())?;
        Ok(json!({
            "name": name.to_string(),
            "machineType": format!("zones/{zone}/machineTypes/{machine_type}"),
            "confidentialInstanceConfig": {"confidentialInstanceType": "TDX"},
            // The kernel is not signed. The quote proves which kernel booted.
            "shieldedInstanceConfig": {"enableSecureBoot": false},
            // A trust domain cannot be live-migrated.
            "scheduling": {"onHostMaintenance": "TERMINATE", "automaticRestart": true},
            "disks": [
                {
                    "boot": true,
                    "autoDelete": true,
                    "interface": "NVME",
                    "initializeParams": {
                        "sourceImage": image,
                        "diskType": format!("zones/{zone}/diskTypes/{DISK_TYPE}"),
                        "diskSizeGb": MIN_DISK_GIB.to_string(),
                    },
                },
                {
                    "autoDelete": false,
                    "interface": "NVME",
                    "deviceName": "umbra-state",
                    "source": format!("zones/{zone}/disks/{name}{STATE_SUFFIX}"),
                },
            ],
            "networkInterfaces": [interface],
            "tags": {"items": [TAG]},
            "metadata": {"items": [
                {"key": TICKET, "value": spec.ticket.encode().as_str()},
                {"key": REVISION, "value": spec.revision.to_string()},
            ]},
        }))
    }

    pub(super) fn firewall_name(&self) -> String {
        format!("umbra-{:.57}", self.network()).trim_end_matches('-').to_owned()
    }

    /// The firewall rule that lets peers reach the nodes in the network.
    pub(super) fn firewall(&self) -> Value {
        json!({
            "name": self.firewall_name(),
            "network": format!("global/networks/{}", self.network()),
            "direction": "INGRESS",
            "sourceRanges": ["0.0.0.0/0"],
            "targetTags": [TAG],
            "allowed": [{"IPProtocol": "tcp", "ports": [GUEST_PORT.to_string()]}],
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Disk {
    name: String,
    pub(super) status: String,
    pub(super) size_gb: String,
    /// The zone's URL.
    zone: String,
}

impl Disk {
    /// The name of the machine to which the disk belongs.
    pub(super) fn owner(&self) -> &str {
        self.name.strip_suffix(STATE_SUFFIX).unwrap_or(&self.name)
    }

    pub(super) fn zone(&self) -> Option<String> {
        let zone = ResourceName::try_from(self.zone.rsplit('/').next()?.to_owned());
        Some(zone.ok()?.to_string())
    }
}
