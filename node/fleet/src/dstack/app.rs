//! Turning a machine spec into the bodies of dstack-vmm's requests.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};
use umbra_attest::BOOT_MARK;
use umbra_ledger::{Measurements, Purpose};
use zeroize::Zeroizing;

use super::settings::DstackSettings;
use super::vmm::Configuration;
use crate::api::Cause;
use crate::{GUEST_PORT, MachineName, MachineSpec};

pub(super) struct App<'a> {
    settings: &'a DstackSettings,
    spec: &'a MachineSpec<'a>,
    /// dstack measures these exact bytes, so the file is never parsed and written again.
    compose: String,
}

impl<'a> App<'a> {
    pub(super) fn new(settings: &'a DstackSettings, spec: &'a MachineSpec) -> Result<Self, Cause> {
        let MachineSpec { image, role, ticket, .. } = spec;
        let Measurements::Dstack { compose, .. } = spec.measurements else {
            return Err(format!("{image} is not an image for dstack; trust and use one that is"));
        };
        let Some(template) = compose.get(role) else {
            return Err(format!("{image} has no compose file for a {role} CVM; choose another"));
        };
        let Purpose::Boot { cvm, .. } = &ticket.purpose else {
            return Err("the ticket is not a boot ticket".into());
        };
        let compose = template.replace(BOOT_MARK, &format!("{}.{cvm}", ticket.team));
        Ok(Self { settings, spec, compose })
    }

    pub(super) fn address(&self, port: u16) -> String {
        format!("{}/tcp/{port}", self.settings.address.0)
    }

    /// Whether a VM's configuration is already at this revision.
    pub(super) fn matches(&self, current: &Configuration) -> bool {
        current.compose_file == self.compose && current.user_config.starts_with(&self.revision())
    }

    /// A file that dstack gives the guest unmeasured. The node reads it as a commented ticket.
    pub(super) fn user_config(&self, port: u16) -> Zeroizing<String> {
        let address = self.address(port);
        let ticket = self.spec.ticket.encode();
        format!("{}# announce {address}\n{}\n", self.revision(), ticket.as_str()).into()
    }

    /// The body of `CreateVm`. The VM starts off stopped, so a duplicate from a retry never runs.
    pub(super) fn creation(&self, name: &MachineName, port: u16) -> Value {
        let mut request = self.fields(port, 0);
        request["name"] = name.to_string().into();
        request["stopped"] = true.into();
        request
    }

    /// The body of `UpdateVm`. It has no app id, so the VM keeps its id and thereby its disk key.
    pub(super) fn update(&self, id: &str, current: &Configuration, port: u16) -> Value {
        let mut request = self.fields(port, current.disk_size);
        request["id"] = id.into();
        request["update_ports"] = current.port().is_none().into();
        request
    }

    fn fields(&self, port: u16, min_disk: u64) -> Value {
        let resources = self.spec.resources();
        let bind = self.settings.bind.unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        json!({
            "image": self.settings.os_image,
            "compose_file": self.compose,
            "user_config": self.user_config(port).as_str(),
            "vcpu": resources.cpus,
            "memory": resources.memory_gib * 1024,
            "disk_size": resources.disk_gib.max(min_disk),
            "ports": [
                {"protocol": "tcp", "host_address": bind, "host_port": port, "vm_port": GUEST_PORT},
            ],
        })
    }

    fn revision(&self) -> String {
        format!("# revision {}\n", self.spec.revision)
    }
}
