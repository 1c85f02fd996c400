//! Bringing one machine to the state that is asked for, from whatever state it is found in.

use std::time::Duration;

use serde_json::json;

use super::DstackSettings;
use super::app::App;
use super::vmm::{Configuration, Vm, Vmm};
use crate::api::{ATTEMPTS, Cause, Patience, tame};
use crate::{MachineName, Order};

/// How long a guest has to shut down before its power is cut.
const GRACE: Duration = Duration::from_secs(60);
/// How long the server has to make, stop or remove a machine.
const SLOW: Duration = Duration::from_secs(5 * 60);

pub(super) struct Machine {
    pub(super) settings: DstackSettings,
    pub(super) vmm: Vmm,
    pub(super) name: MachineName,
}

impl Machine {
    /// Gives the multiaddr that leads to its node.
    pub(super) async fn turn_on(&self, order: &Order<'_>) -> Result<String, Cause> {
        let app = App::new(&self.settings, order)?;
        let mut vm = self.only(&app).await?;
        let held = vm.configuration.take().unwrap_or_default();
        let port = match held.port() {
            Some(port) => port,
            None => self.free_port().await?,
        };
        let is_current = app.is_in(&held) && held.port().is_some();
        if !is_current || vm.status == "stopping" {
            self.shut_down(&vm).await?;
        }
        if !is_current {
            self.vmm.call("UpdateVm", &app.update(&vm.id, &held, port)).await?;
            let now = self.look(&vm).await?.and_then(|vm| vm.configuration);
            if !now.is_some_and(|now| app.is_in(&now)) {
                return Err(
                    "the server does not keep the compose file as it is given, so no quote \
                            would match; check that `endpoint` is dstack-vmm itself"
                        .into(),
                );
            }
        } else if held.user_config != *app.user_config(port) {
            let update = json!({"id": vm.id, "user_config": app.user_config(port).as_str()});
            self.vmm.call("UpdateVm", &update).await?;
        }
        self.vmm.call("StartVm", &json!({"id": vm.id})).await?;
        Ok(app.address(port))
    }

    pub(super) async fn turn_off(&self) -> Result<(), Cause> {
        for vm in self.namesakes().await? {
            self.shut_down(&vm).await?;
        }
        Ok(())
    }

    pub(super) async fn erase(&self) -> Result<(), Cause> {
        for vm in self.namesakes().await? {
            self.remove(&vm).await?;
        }
        Ok(())
    }

    pub(super) async fn why_ended(&self) -> Result<Option<Cause>, Cause> {
        Ok(match self.namesakes().await?.first() {
            None => Some("its machine has been removed".into()),
            Some(vm) if !vm.boot_error.is_empty() => {
                Some(format!("its boot failed: {}", tame(&vm.boot_error)))
            }
            Some(vm) if vm.status == "running" => None,
            Some(vm) => Some(format!("its machine is {}; see its log in dstack", tame(&vm.status))),
        })
    }

    /// The one machine of its name, which is made if there is none. Of several, every device keeps
    /// the oldest.
    async fn only(&self, app: &App<'_>) -> Result<Vm, Cause> {
        let mut patience = Patience::of(SLOW);
        let mut asked = 0;
        let mut outcome = Ok(());
        loop {
            let mut vms = self.namesakes().await?.into_iter();
            match vms.next() {
                Some(vm) if vm.status == "removing" => {}
                Some(vm) => return self.remove_twins(vms.as_slice()).await.map(|()| vm),
                None if asked == ATTEMPTS => {
                    let unlisted = "the server does not list what it has made; see its log";
                    return Err(outcome.err().unwrap_or(unlisted.into()));
                }
                None => {
                    let creation = app.creation(&self.name, self.free_port().await?);
                    (asked, outcome) = (asked + 1, self.vmm.create(&creation).await?);
                    if outcome.is_ok() {
                        continue;
                    }
                }
            }
            patience.wait("it has not been made").await?;
        }
    }

    async fn remove_twins(&self, twins: &[Vm]) -> Result<(), Cause> {
        for twin in twins {
            if twin.has_booted() && twin.status != "removing" {
                return Err(format!(
                    "a second machine, {}, has its name and a disk that has been used; remove one \
                     of them in dstack",
                    tame(&twin.id)
                ));
            }
            self.remove(twin).await?;
        }
        Ok(())
    }

    async fn shut_down(&self, vm: &Vm) -> Result<(), Cause> {
        // A guest that is still booting has no agent to ask.
        if vm.status == "running"
            && self.vmm.call("ShutdownVm", &json!({"id": vm.id})).await.is_ok()
        {
            let mut patience = Patience::of(GRACE);
            while self
                .look(vm)
                .await?
                .is_some_and(|it| ["running", "stopping"].contains(&&*it.status))
                && patience.wait("it is on").await.is_ok()
            {}
        }
        self.cut_power(vm).await
    }

    /// Without this, the server would start a machine that has exited again.
    async fn cut_power(&self, vm: &Vm) -> Result<(), Cause> {
        let is_off = |vm: &Vm| ["stopped", "removing"].contains(&vm.status.as_str());
        if is_off(vm) {
            return Ok(());
        }
        let asked = self.vmm.call("StopVm", &json!({"id": vm.id})).await.map(drop);
        let mut patience = Patience::of(SLOW);
        while self.look(vm).await?.is_some_and(|it| !is_off(&it)) {
            asked.clone()?;
            patience.wait("it has not stopped").await?;
        }
        Ok(())
    }

    async fn remove(&self, vm: &Vm) -> Result<(), Cause> {
        self.cut_power(vm).await?;
        // A repeated request is refused though the first has worked, so the list decides.
        let asked = self.vmm.call("RemoveVm", &json!({"id": vm.id})).await.map(drop);
        let mut patience = Patience::of(SLOW);
        while let Some(left) = self.look(vm).await? {
            if left.status != "removing" {
                asked.clone()?;
            }
            patience.wait("it has not been removed").await?;
        }
        Ok(())
    }

    /// Stopped machines keep their ports, and so do those that are not Umbra's.
    async fn free_port(&self) -> Result<u16, Cause> {
        let vms = self.vmm.list("").await?;
        let held: Vec<&Configuration> = vms.iter().flat_map(|vm| &vm.configuration).collect();
        let is_free =
            |port: &u16| held.iter().flat_map(|it| &it.ports).all(|it| it.host_port != *port);
        let free = self.settings.ports.0.clone().find(is_free);
        free.ok_or_else(|| "all of `ports` are taken; widen it, or terminate a CVM".into())
    }

    async fn look(&self, vm: &Vm) -> Result<Option<Vm>, Cause> {
        Ok(self.namesakes().await?.into_iter().find(|it| it.id == vm.id))
    }

    async fn namesakes(&self) -> Result<Vec<Vm>, Cause> {
        let name = self.name.to_string();
        Ok(self.vmm.list(&name).await?.into_iter().filter(|vm| vm.name == name).collect())
    }
}
