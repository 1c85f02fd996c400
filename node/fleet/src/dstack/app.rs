//! Turning a machine spec into the bodies of dstack-vmm's requests.

use std::net::{IpAddr, Ipv4Addr};

use data_encoding::HEXLOWER;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::settings::DstackSettings;
use super::vmm::Configuration;
use crate::api::Cause;
use crate::{GUEST_PORT, MachineName, MachineSpec};

const ALLOWLIST: &str = "/etc/dstack/auth-allowlist.json";

pub(super) struct App<'a> {
    settings: &'a DstackSettings,
    spec: &'a MachineSpec<'a>,
    /// dstack measures these exact bytes, so the file is never parsed and written again.
    compose: String,
}

impl<'a> App<'a> {
    pub(super) fn new(settings: &'a DstackSettings, spec: &'a MachineSpec) -> Result<Self, Cause> {
        Ok(Self { settings, spec, compose: spec.compose()? })
    }

    fn compose_hash(&self) -> String {
        HEXLOWER.encode(&Sha256::digest(&self.compose))
    }

    /// A new VM's app id, which it keeps through updates. dstack's own tools choose the same one.
    pub(super) fn new_id(&self) -> String {
        self.compose_hash()[..40].to_owned()
    }

    /// How to have the key service that `dstackup` installs give this app its keys.
    pub(super) fn registration(&self, id: &str) -> String {
        let hash = self.compose_hash();
        format!(
            "dstack's key service refuses a guest whose app id and compose hash are not registered. \
             The app id is {id}, and the compose hash is {hash}. On the server, this registers them:\n  \
             list=$(sudo jq '.apps[\"{id}\"].composeHashes += [\"{hash}\"]' {ALLOWLIST}) && \
             echo \"$list\" | sudo tee {ALLOWLIST} >/dev/null"
        )
    }

    pub(super) fn address(&self, port: u16) -> String {
        format!("{}/tcp/{port}", self.settings.address.0)
    }

    /// Whether a VM's configuration is already at this revision.
    pub(super) fn matches(&self, current: &Configuration) -> bool {
        self.has_compose_of(current) && current.user_config.starts_with(&self.revision())
    }

    pub(super) fn has_compose_of(&self, current: &Configuration) -> bool {
        current.compose_file == self.compose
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
        request["app_id"] = self.new_id().into();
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
