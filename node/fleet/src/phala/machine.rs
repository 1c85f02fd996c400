//! Reconciling one machine at Phala: bringing it to the requested state from any state it is found in.

use std::time::Duration;

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use umbra_mesh::Multiaddr;

use super::app::{Compose, VARIABLES, encrypted_environment};
use super::cloud::{Cloud, Vm};
use super::settings::PhalaSettings;
use crate::api::{Cause, Poller, sanitize};
use crate::{GUEST_PORT, MachineName, MachineSpec};

/// How long Phala has for one change, which may include a boot.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub(super) struct Machine {
    pub(super) settings: PhalaSettings,
    pub(super) cloud: Cloud,
    pub(super) name: MachineName,
}

/// The response to the first of the two calls that create a machine or change its compose file.
#[derive(Deserialize)]
struct Provision {
    app_id: Option<String>,
    compose_hash: String,
}

impl Machine {
    /// Creates, updates and starts the machine as needed, and returns its node's address.
    pub(super) async fn turn_on(&self, spec: &MachineSpec<'_>) -> Result<Multiaddr, Cause> {
        let trusted = Compose::trusted(spec)?;
        let instance_type = match &self.settings.instance_type {
            Some(named) => named.clone(),
            None => self.cloud.smallest_type(spec.resources()).await?,
        };
        let disk = spec.resources().disk_gib;
        let vm = match self.settled().await? {
            Some(vm) => vm,
            None => self.create(&trusted.without_environment(), &instance_type, disk).await?,
        };
        let was_running = vm.status == "running";
        let has_environment = self.compose(&vm).await?.has_environment();
        match has_environment {
            true => self.ensure_compose(&vm, &trusted).await?,
            // The machine gets its ticket only once its compose file has been checked.
            false => self.ensure_compose(&vm, &trusted.without_environment()).await?,
        }
        let has_os = |vm: &Vm| vm.detail("/os/name").map(|it| it == self.settings.os_image);
        let has_size = |vm: &Vm| {
            vm.detail("/resource/instance_type")
                .map(|it| it == instance_type && vm.disk_gib() >= disk)
        };
        if !has_os(&vm)? {
            let image = json!({"os_image_name": self.settings.os_image});
            self.change(&vm, Method::PATCH, "/os-image", &image).await?;
        }
        if !has_size(&vm)? {
            let disk = disk.max(vm.disk_gib());
            let size =
                json!({"instance_type": instance_type, "disk_size": disk, "allow_restart": true});
            self.change(&vm, Method::PATCH, "/resources", &size).await?;
        }
        let address = address(&vm)?;
        // A new environment restarts the machine, so one that is running keeps its old ticket.
        if !has_environment || !was_running {
            let key = vm.detail("/kms_info/encrypted_env_pubkey")?;
            let environment = encrypted_environment(key, &address, spec.ticket)?;
            let environment = json!({"encrypted_env": environment, "env_keys": VARIABLES});
            self.change(&vm, Method::PATCH, "/envs", &environment).await?;
            trusted.check(&self.compose(&vm).await?)?;
        }
        if self.existing().await?.status != "running" {
            self.change(&vm, Method::POST, "/start", &json!({})).await?;
        }
        let vm = self.existing().await?;
        match has_os(&vm)? && has_size(&vm)? && vm.status == "running" {
            true => Ok(address),
            false => Err(unfinished(&vm)),
        }
    }

    pub(super) async fn turn_off(&self) -> Result<(), Cause> {
        // A guest that has not finished its boot ignores the request to shut down.
        for method in ["/shutdown", "/stop"] {
            if let Some(vm) = self.settled().await?.filter(|vm| vm.status != "stopped") {
                let changed = self.change(&vm, Method::POST, method, &json!({})).await;
                changed.or_else(|why| if method == "/stop" { Err(why) } else { Ok(()) })?;
            }
        }
        self.settled()
            .await?
            .filter(|vm| vm.status != "stopped")
            .map_or(Ok(()), |vm| Err(unfinished(&vm)))
    }

    pub(super) async fn erase(&self) -> Result<(), Cause> {
        let Some(vm) = self.settled().await? else { return Ok(()) };
        // A retry fails if the first attempt worked, so an error counts only if the machine remains.
        let requested = self.cloud.change(Method::DELETE, &vm.path("")?, &json!({})).await;
        match self.settled().await? {
            Some(_) => requested.and(Err("Phala has not deleted it; try again".into())),
            None => Ok(()),
        }
    }

    pub(super) async fn why_ended(&self) -> Result<Option<Cause>, Cause> {
        Ok(match self.find().await? {
            None => Some("its machine has been deleted".into()),
            Some(vm) if vm.status == "running" || vm.is_changing() => None,
            Some(vm) => {
                Some(format!("its machine is {}; see Phala's console", sanitize(&vm.status)))
            }
        })
    }

    async fn create(&self, compose: &Compose, instance_type: &str, disk: u64) -> Result<Vm, Cause> {
        let mut request = json!({
            "name": self.name.to_string(),
            "compose_file": compose.request(),
            "image": self.settings.os_image,
            "instance_type": instance_type,
            "disk_size": disk,
            "kms": "PHALA",
            "listed": false,
        });
        if let Some(region) = &self.settings.region {
            request["region"] = region.as_str().into();
        }
        let created = async {
            let provision = self.cloud.change(Method::POST, "cvms/provision", &request).await?;
            let Provision { app_id, compose_hash } = provision.json()?;
            let commit = json!({"app_id": app_id, "compose_hash": compose_hash});
            self.cloud.change(Method::POST, "cvms", &commit).await
        };
        // A name is unique in a workspace, so a retry or another device fails and makes no second machine.
        let created = created.await;
        let unlisted = || "Phala does not list the machine that it created; try again".into();
        self.settled().await?.ok_or_else(|| created.err().unwrap_or_else(unlisted))
    }

    async fn ensure_compose(&self, vm: &Vm, wanted: &Compose) -> Result<(), Cause> {
        if wanted.check(&self.compose(vm).await?).is_ok() {
            return Ok(());
        }
        let path = vm.path("/compose_file/provision")?;
        let provision = self.cloud.change(Method::POST, &path, &wanted.request()).await?;
        let Provision { compose_hash, .. } = provision.json()?;
        self.change(vm, Method::PATCH, "/compose_file", &json!({"compose_hash": compose_hash}))
            .await?;
        let checked = wanted.check(&self.compose(vm).await?);
        if checked.is_err() {
            self.turn_off().await?;
        }
        checked
    }

    async fn compose(&self, vm: &Vm) -> Result<Compose, Cause> {
        self.cloud.get(&vm.path("/compose_file")?, &[]).await.map(Compose::shown)
    }

    /// Requests a change, and waits until Phala has made it.
    async fn change(&self, vm: &Vm, method: Method, path: &str, body: &Value) -> Result<(), Cause> {
        self.cloud.begin_change(method, &vm.path(path)?, body).await?;
        self.existing().await.map(drop)
    }

    async fn existing(&self) -> Result<Vm, Cause> {
        self.settled().await?.ok_or_else(|| "someone else has deleted it; try again".into())
    }

    /// The machine, once no change to it is under way.
    async fn settled(&self) -> Result<Option<Vm>, Cause> {
        let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
        loop {
            match self.find().await? {
                Some(vm) if vm.is_changing() => {
                    poller.wait(&format!("it is {}", vm.status)).await?
                }
                settled => return Ok(settled),
            }
        }
    }

    async fn find(&self) -> Result<Option<Vm>, Cause> {
        Ok(self.cloud.list().await?.into_iter().find(|vm| vm.name == self.name.to_string()))
    }
}

fn unfinished(vm: &Vm) -> Cause {
    format!(
        "Phala has not made every change, and the machine is {}; try again",
        sanitize(&vm.status)
    )
}

/// Phala's ingress terminates TLS, and passes the WebSocket inside it to the node's port.
fn address(vm: &Vm) -> Result<Multiaddr, Cause> {
    let host =
        format!("{}-{GUEST_PORT}.{}", vm.detail("/app_id")?, vm.detail("/gateway/base_domain")?);
    let address = url::Host::parse(&host)
        .ok()
        .and_then(|host| format!("/dns/{host}/tcp/443/tls/ws").parse().ok());
    address.ok_or_else(|| format!("{} is not a host name", sanitize(&host)))
}
