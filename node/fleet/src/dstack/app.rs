//! What dstack is given for an order.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};
use umbra_attest::BOOT_MARK;
use umbra_ledger::{Measurements, Purpose};
use zeroize::Zeroizing;

use super::DstackSettings;
use super::vmm::Configuration;
use crate::api::Cause;
use crate::{GUEST_PORT, MachineName, Order};

pub(super) struct App<'a> {
    settings: &'a DstackSettings,
    order: &'a Order<'a>,
    /// It is hashed as it stands, so it is never parsed.
    compose: String,
}

impl<'a> App<'a> {
    pub(super) fn new(settings: &'a DstackSettings, order: &'a Order<'a>) -> Result<Self, Cause> {
        let Order { image, role, ticket, .. } = order;
        let Measurements::Dstack { compose, .. } = order.measurements else {
            return Err(format!(
                "{image} is not an image for dstack; trust and choose one that is"
            ));
        };
        let Some(template) = compose.get(role) else {
            return Err(format!("{image} has no compose file for a {role} CVM; choose another"));
        };
        let Purpose::Boot { cvm, .. } = &ticket.purpose else {
            return Err("its ticket is not a boot ticket".into());
        };
        let compose = template.replace(BOOT_MARK, &format!("{}.{cvm}", ticket.team));
        Ok(Self { settings, order, compose })
    }

    pub(super) fn address(&self, port: u16) -> String {
        format!("{}/tcp/{port}", self.settings.address.0)
    }

    /// Whether a machine is already of this revision.
    pub(super) fn is_in(&self, held: &Configuration) -> bool {
        held.compose_file == self.compose && held.user_config.starts_with(&self.revision())
    }

    /// The file that dstack hands the guest unmeasured. The node reads it as a ticket with comments.
    pub(super) fn user_config(&self, port: u16) -> Zeroizing<String> {
        let address = self.address(port);
        let ticket = self.order.ticket.encode();
        format!("{}# announce {address}\n{}\n", self.revision(), ticket.as_str()).into()
    }

    /// It is made stopped, so that a twin from a repeated request never runs.
    pub(super) fn creation(&self, name: &MachineName, port: u16) -> Value {
        let mut request = self.fields(port, 0);
        request["name"] = name.to_string().into();
        request["stopped"] = true.into();
        request
    }

    /// It names no app id, so the machine keeps its first, and with that the key of its disk.
    pub(super) fn update(&self, id: &str, held: &Configuration, port: u16) -> Value {
        let mut request = self.fields(port, held.disk_size);
        request["id"] = id.into();
        request["update_ports"] = held.port().is_none().into();
        request
    }

    fn fields(&self, port: u16, least_disk: u64) -> Value {
        let shape = self.order.shape();
        let bind = self.settings.bind.unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        json!({
            "image": self.settings.os_image,
            "compose_file": self.compose,
            "user_config": self.user_config(port).as_str(),
            "vcpu": shape.cpus,
            "memory": shape.memory_gib * 1024,
            "disk_size": shape.disk_gib.max(least_disk),
            "ports": [
                {"protocol": "tcp", "host_address": bind, "host_port": port, "vm_port": GUEST_PORT},
            ],
        })
    }

    fn revision(&self) -> String {
        format!("# revision {}\n", self.order.revision)
    }
}
