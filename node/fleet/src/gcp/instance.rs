//! What an instance is asked to be, and what Compute Engine says of one.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::GcpSettings;
use crate::api::Cause;
use crate::provider::Shape;
use crate::{GUEST_PORT, MachineName, Order};

/// What follows a machine's name in that of its state disk. Its boot disk has its own name.
pub(super) const STATE: &str = "-state";
/// The one kind of disk that a TDX instance takes, and the least GiB that such a disk has.
pub(super) const DISK_TYPE: &str = "pd-balanced";
pub(super) const LEAST_DISK: u64 = 10;
/// The processors of the `c3-standard` types, each of which comes with 4 GiB.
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

    /// Whether it is on, or about to be.
    pub(super) fn is_running(&self) -> bool {
        let leaving = ["PENDING_STOP", "STOPPING", "DEPROVISIONING", "SUSPENDING", "SUSPENDED"];
        !self.is_off() && !leaving.contains(&self.status.as_str())
    }

    pub(super) fn is_of(&self, order: &Order<'_>) -> bool {
        self.has(REVISION, &order.revision.to_string())
    }

    pub(super) fn address(&self) -> Option<Ipv4Addr> {
        self.network_interfaces[0]["accessConfigs"][0]["natIP"].as_str()?.parse().ok()
    }

    /// Its metadata with the order's ticket, if it has another.
    pub(super) fn new_metadata(&self, order: &Order<'_>) -> Option<Value> {
        let ticket = order.ticket.encode();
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
    pub(super) fn machine_type(&self, shape: Shape) -> Result<String, Cause> {
        if let Some(named) = &self.machine_type {
            return Ok(named.to_string());
        }
        let Shape { cpus, memory_gib, .. } = shape;
        let fitting = C3_CPUS.iter().find(|&&it| it >= cpus && u64::from(it) * 4 >= memory_gib);
        fitting.map(|cpus| format!("c3-standard-{cpus}")).ok_or_else(|| {
            format!(
                "no c3-standard type has {cpus} processors and {memory_gib} GiB; ask for less, or \
                 set `machine-type`"
            )
        })
    }

    /// An instance to insert in `zone`. It names no service account, and so has none.
    pub(super) fn instance(
        &self,
        name: &MachineName,
        zone: &str,
        image: &str,
        order: &Order<'_>,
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
        let machine_type = self.machine_type(order.shape())?;
        Ok(json!({
            "name": name.to_string(),
            "machineType": format!("zones/{zone}/machineTypes/{machine_type}"),
            "confidentialInstanceConfig": {"confidentialInstanceType": "TDX"},
            // The kernel is not signed: it is the quote that vouches for it.
            "shieldedInstanceConfig": {"enableSecureBoot": false},
            // A TD cannot be moved while it runs.
            "scheduling": {"onHostMaintenance": "TERMINATE", "automaticRestart": true},
            "disks": [
                {
                    "boot": true,
                    "autoDelete": true,
                    "interface": "NVME",
                    "initializeParams": {
                        "sourceImage": image,
                        "diskType": format!("zones/{zone}/diskTypes/{DISK_TYPE}"),
                        "diskSizeGb": LEAST_DISK.to_string(),
                    },
                },
                {
                    "autoDelete": false,
                    "interface": "NVME",
                    "deviceName": "umbra-state",
                    "source": format!("zones/{zone}/disks/{name}{STATE}"),
                },
            ],
            "networkInterfaces": [interface],
            "tags": {"items": [TAG]},
            "metadata": {"items": [
                {"key": TICKET, "value": order.ticket.encode().as_str()},
                {"key": REVISION, "value": order.revision.to_string()},
            ]},
        }))
    }

    /// The rule that lets peers reach the network's nodes, and its name.
    pub(super) fn firewall(&self) -> (String, Value) {
        let name = format!("umbra-{:.57}", self.network()).trim_end_matches('-').to_owned();
        let rule = json!({
            "name": name,
            "network": format!("global/networks/{}", self.network()),
            "direction": "INGRESS",
            "sourceRanges": ["0.0.0.0/0"],
            "targetTags": [TAG],
            "allowed": [{"IPProtocol": "tcp", "ports": [GUEST_PORT.to_string()]}],
        });
        (name, rule)
    }
}
