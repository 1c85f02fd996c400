//! Reconciling one dstack VM: bringing it to the requested state from any state it is found in.

use std::time::Duration;

use serde_json::json;

use super::app::App;
use super::settings::DstackSettings;
use super::vmm::{Vm, Vmm};
use crate::api::{ATTEMPTS, Cause, Poller, sanitize};
use crate::{MachineName, MachineSpec};

/// How long a guest has to shut down before its power is cut.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the server has to create, stop or remove a VM.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub(super) struct Machine {
    pub(super) settings: DstackSettings,
    pub(super) vmm: Vmm,
    pub(super) name: MachineName,
}

impl Machine {
    /// Creates, updates and starts the VM as needed, and returns its node's multiaddr.
    pub(super) async fn turn_on(&self, spec: &MachineSpec<'_>) -> Result<String, Cause> {
        let app = App::new(&self.settings, spec)?;
        let mut vm = self.find_or_create(&app).await?;
        let current = vm.configuration.take().unwrap_or_default();
        let port = match current.port() {
            Some(port) => port,
            None => self.free_port().await?,
        };
        let is_current = app.matches(&current) && current.port().is_some();
        if !is_current || vm.status == "stopping" {
            self.shut_down(&vm).await?;
        }
        if !is_current {
            self.vmm.call("UpdateVm", &app.update(&vm.id, &current, port)).await?;
            let stored = self.refresh(&vm).await?.and_then(|vm| vm.configuration);
            if !stored.is_some_and(|stored| app.matches(&stored)) {
                return Err(
                    "the server does not keep the compose file as it is given, so no quote \
                            would match; check that `endpoint` is dstack-vmm itself"
                        .into(),
                );
            }
        } else if current.user_config != *app.user_config(port) {
            let update = json!({"id": vm.id, "user_config": app.user_config(port).as_str()});
            self.vmm.call("UpdateVm", &update).await?;
        }
        self.vmm.call("StartVm", &json!({"id": vm.id})).await?;
        Ok(app.address(port))
    }

    pub(super) async fn turn_off(&self) -> Result<(), Cause> {
        for vm in self.vms_with_name().await? {
            self.shut_down(&vm).await?;
        }
        Ok(())
    }

    pub(super) async fn erase(&self) -> Result<(), Cause> {
        for vm in self.vms_with_name().await? {
            self.remove(&vm).await?;
        }
        Ok(())
    }

    pub(super) async fn why_ended(&self) -> Result<Option<Cause>, Cause> {
        Ok(match self.vms_with_name().await?.first() {
            None => Some("its machine has been removed".into()),
            Some(vm) if vm.is_unregistered() && vm.is_running() => None,
            Some(vm) if !vm.boot_error.is_empty() => {
                Some(format!("its boot failed: {}", sanitize(&vm.boot_error)))
            }
            Some(vm) if vm.status == "running" => None,
            Some(vm) => {
                Some(format!("its machine is {}; see its log in dstack", sanitize(&vm.status)))
            }
        })
    }

    /// How to register the app, unless it has already got its keys with this compose file.
    pub(super) async fn registration(
        &self,
        spec: &MachineSpec<'_>,
    ) -> Result<Option<String>, Cause> {
        let app = App::new(&self.settings, spec)?;
        let Some(vm) = self.vms_with_name().await?.into_iter().next() else {
            return Ok(Some(app.registration(&app.new_id())));
        };
        // The id goes into a command that somebody will paste into a shell.
        if vm.app_id.len() != 40 || !vm.app_id.bytes().all(|it| it.is_ascii_hexdigit()) {
            return Err("its app id is not 40 hex digits".into());
        }
        let is_current = vm.configuration.as_ref().is_some_and(|it| app.has_compose_of(it));
        let has_keys = is_current && vm.has_booted() && !vm.is_unregistered();
        Ok((!has_keys).then(|| app.registration(&vm.app_id)))
    }

    /// Returns the VM with this name, and creates it if there is none. If there are several, the
    /// oldest is kept, so that all devices choose the same one.
    async fn find_or_create(&self, app: &App<'_>) -> Result<Vm, Cause> {
        let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
        let mut attempts = 0;
        let mut outcome = Ok(());
        loop {
            let mut vms = self.vms_with_name().await?.into_iter();
            match vms.next() {
                Some(vm) if vm.status == "removing" => {}
                Some(vm) => return self.remove_duplicates(vms.as_slice()).await.map(|()| vm),
                None if attempts == ATTEMPTS => {
                    let unlisted = "the server does not list the VM that it created; see its log";
                    return Err(outcome.err().unwrap_or(unlisted.into()));
                }
                None => {
                    let creation = app.creation(&self.name, self.free_port().await?);
                    attempts += 1;
                    outcome = self.vmm.create(&creation).await?;
                    if outcome.is_ok() {
                        continue;
                    }
                }
            }
            poller.wait("the VM has not been created").await?;
        }
    }

    async fn remove_duplicates(&self, duplicates: &[Vm]) -> Result<(), Cause> {
        for duplicate in duplicates {
            if duplicate.has_booted() && duplicate.status != "removing" {
                return Err(format!(
                    "a second machine, {}, has its name and a disk that has been used; remove one \
                     of them in dstack",
                    sanitize(&duplicate.id)
                ));
            }
            self.remove(duplicate).await?;
        }
        Ok(())
    }

    async fn shut_down(&self, vm: &Vm) -> Result<(), Cause> {
        // This fails for a guest that is still booting, because its guest agent is not running yet.
        if vm.status == "running"
            && self.vmm.call("ShutdownVm", &json!({"id": vm.id})).await.is_ok()
        {
            let mut poller = Poller::with_timeout(SHUTDOWN_TIMEOUT);
            let is_on = |vm: Vm| ["running", "stopping"].contains(&vm.status.as_str());
            while self.refresh(vm).await?.is_some_and(is_on) && poller.wait("on").await.is_ok() {}
        }
        self.cut_power(vm).await
    }

    /// Needed even after a clean shutdown, or the server would restart the exited VM.
    async fn cut_power(&self, vm: &Vm) -> Result<(), Cause> {
        let is_off = |vm: &Vm| ["stopped", "removing"].contains(&vm.status.as_str());
        if is_off(vm) {
            return Ok(());
        }
        let requested = self.vmm.call("StopVm", &json!({"id": vm.id})).await.map(drop);
        let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
        while self.refresh(vm).await?.is_some_and(|it| !is_off(&it)) {
            requested.clone()?;
            poller.wait("the VM has not stopped").await?;
        }
        Ok(())
    }

    async fn remove(&self, vm: &Vm) -> Result<(), Cause> {
        self.cut_power(vm).await?;
        // A retry fails if the first attempt worked, so an error counts only if the VM remains.
        let requested = self.vmm.call("RemoveVm", &json!({"id": vm.id})).await.map(drop);
        let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
        while let Some(left) = self.refresh(vm).await? {
            if left.status != "removing" {
                requested.clone()?;
            }
            poller.wait("the VM has not been removed").await?;
        }
        Ok(())
    }

    /// The lowest port that no VM has. Stopped VMs and VMs that are not Umbra's count too.
    async fn free_port(&self) -> Result<u16, Cause> {
        let vms = self.vmm.list("").await?;
        let taken =
            Vec::from_iter(vms.iter().flat_map(|vm| &vm.configuration).flat_map(|it| &it.ports));
        let is_free = |port: &u16| taken.iter().all(|it| it.host_port != *port);
        let free = self.settings.ports.0.clone().find(is_free);
        free.ok_or_else(|| "all of `ports` are taken; widen it, or terminate a CVM".into())
    }

    async fn refresh(&self, vm: &Vm) -> Result<Option<Vm>, Cause> {
        Ok(self.vms_with_name().await?.into_iter().find(|it| it.id == vm.id))
    }

    async fn vms_with_name(&self) -> Result<Vec<Vm>, Cause> {
        let name = self.name.to_string();
        Ok(self.vmm.list(&name).await?.into_iter().filter(|vm| vm.name == name).collect())
    }
}
