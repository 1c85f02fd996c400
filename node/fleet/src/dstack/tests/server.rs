//! A mock dstack-vmm. Time is counted in requests.

use data_encoding::HEXLOWER;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::mock::{Reply, Request, Service, reply};

/// How long a guest takes to shut down, and the server to stop or remove one.
const DELAY: usize = 2;

#[derive(Clone, Default)]
pub(super) struct Server {
    pub(super) vms: Vec<Vm>,
    pub(super) calls: Vec<String>,
    /// The file in which the key service finds each app's compose hashes.
    pub(super) allowlist: Value,
    pub(super) forbids_ports: bool,
    /// Whether the server reformats compose files, as a service in front of dstack-vmm may.
    pub(super) reformats: bool,
    /// Whether the first VM disappears when the second page is requested.
    pub(super) shifts: bool,
}

#[derive(Clone, Default)]
pub(super) struct Vm {
    pub(super) id: String,
    pub(super) configuration: Value,
    pub(super) boots: usize,
    pub(super) power_cuts: usize,
    pub(super) boot_error: String,
    pub(super) ignores_shutdown: bool,
    pub(super) is_on: bool,
    is_started: bool,
    off_at: Option<usize>,
    gone_at: Option<usize>,
}

impl Vm {
    /// Why the key service would give the guest no keys.
    pub(super) fn refusal(&self, allowlist: &Value) -> Option<&'static str> {
        let text = |field: &str| self.configuration[field].as_str().unwrap_or_default();
        let hash = HEXLOWER.encode(&Sha256::digest(text("compose_file")));
        match allowlist["apps"][text("app_id")]["composeHashes"].as_array() {
            None => Some("App not allowed: Boot denied: app not registered"),
            Some(all) if all.contains(&hash.into()) => None,
            Some(_) => Some("App not allowed: Boot denied: compose hash not allowed"),
        }
    }

    pub(super) fn status(&self) -> &str {
        match (self.is_started, self.is_on) {
            _ if self.gone_at.is_some() => "removing",
            (true, true) => "running",
            (true, false) => "exited",
            (false, true) => "stopping",
            (false, false) => "stopped",
        }
    }
}

impl Service for Server {
    fn respond(&mut self, request: &Request) -> Reply {
        let method = request.path.strip_prefix("/prpc/").filter(|_| request.method == "POST");
        let Some(method) = method.filter(|_| request.query.contains_key("json")) else {
            return reply(404, &json!("Not Found"));
        };
        if request.header("authorization") != "Bearer right-token" {
            return reply(401, &json!(request.header("authorization")));
        }
        self.calls.push(method.into());
        let now = self.calls.len();
        self.vms.retain(|vm| vm.gone_at.is_none_or(|at| at > now));
        for vm in &mut self.vms {
            vm.is_on &= vm.off_at.take_if(|at| *at <= now).is_none();
        }
        let outcome = match method {
            "Status" => Ok(self.status(&request.json())),
            "CreateVm" => self.create(request.json()),
            _ => self.change(method, &request.json()).map(|()| Value::Null),
        };
        outcome.map_or_else(|why| reply(400, &json!({"error": why})), |body| reply(200, &body))
    }
}

impl Server {
    /// Adds a VM that another client has created.
    pub(super) fn add(&mut self, name: &str, port: u16) -> &mut Vm {
        let ports = [json!({"host_port": port, "vm_port": 4001})];
        let configuration = json!({"name": name, "ports": ports});
        self.vms.push(Vm { id: format!("other-{port}"), configuration, ..Vm::default() });
        self.vms.last_mut().unwrap()
    }

    fn status(&mut self, request: &Value) -> Value {
        let [page, size] = ["page", "page_size"].map(|it| request[it].as_u64().unwrap() as usize);
        if page == 2 && std::mem::take(&mut self.shifts) {
            self.vms.remove(0);
        }
        let keyword = request["keyword"].as_str().unwrap();
        let matches = |vm: &&Vm| vm.configuration["name"].as_str().unwrap().contains(keyword);
        let all = self.vms.iter().filter(matches);
        let vms = all.clone().skip((page - 1) * size).take(size).map(|vm| {
            json!({
                "id": vm.id,
                "name": vm.configuration["name"],
                "status": vm.status(),
                "app_id": vm.configuration["app_id"].as_str().unwrap_or_default(),
                "boot_error": vm.refusal(&self.allowlist).filter(|_| vm.is_on && vm.boot_error.is_empty()).unwrap_or(&vm.boot_error),
                "instance_id": (vm.boots > 0).then_some("1d"),
                "configuration": vm.configuration,
            })
        });
        json!({"vms": Vec::from_iter(vms), "total": all.count()})
    }

    fn create(&mut self, mut configuration: Value) -> Result<Value, &'static str> {
        let port = &configuration["ports"][0]["host_port"];
        if ["vcpu", "memory", "disk_size"].iter().any(|it| configuration[it].as_u64() < Some(1)) {
            return Err("vcpu, memory and disk_size must be greater than zero");
        } else if self.forbids_ports || port.as_u64() > Some(20000) {
            return Err("Port mapping is disabled");
        } else if self.vms.iter().any(|vm| vm.configuration["ports"][0]["host_port"] == *port) {
            return Err("host port mapping conflicts with another VM");
        } else if configuration["image"] != "dstack-os" {
            return Err("Failed to load VM\n\nCaused by:\n    Failed to load image");
        }
        configuration["compose_file"] = self.stored_compose(&configuration["compose_file"])?;
        let id = format!("vm-{}", self.calls.len());
        let is_on = configuration["stopped"] != true;
        let boots = is_on.into();
        let vm = Vm { id: id.clone(), configuration, boots, is_on, ..Vm::default() };
        self.vms.push(Vm { is_started: is_on, ..vm });
        Ok(json!({"id": id}))
    }

    fn change(&mut self, method: &str, request: &Value) -> Result<(), &'static str> {
        let compose = request.get("compose_file").map(|it| self.stored_compose(it)).transpose()?;
        let later = Some(self.calls.len() + DELAY);
        let vm = self.vms.iter_mut().find(|vm| request["id"] == vm.id).ok_or("VM not found")?;
        match method {
            "RemoveVm" if vm.is_on => return Err("VM is running, stop it first"),
            "RemoveVm" => vm.gone_at = vm.gone_at.or(later),
            _ if vm.gone_at.is_some() => return Err("VM is being removed"),
            "StartVm" => {
                vm.boots += usize::from(!vm.is_on);
                vm.is_started = true;
                vm.is_on = true;
            }
            "ShutdownVm" if !vm.is_on || !vm.boot_error.is_empty() => return Err("no agent"),
            "ShutdownVm" if vm.ignores_shutdown => {}
            "ShutdownVm" => {
                vm.is_started = false;
                vm.off_at = later;
            }
            "StopVm" => {
                vm.power_cuts += usize::from(vm.is_on && vm.is_started);
                vm.is_started = false;
                vm.off_at = later.filter(|_| vm.is_on);
            }
            "UpdateVm" => update(vm, request, compose)?,
            _ => return Err("Service not found"),
        }
        Ok(())
    }

    fn stored_compose(&self, compose: &Value) -> Result<Value, &'static str> {
        let read = serde_json::from_str::<Value>(compose.as_str().unwrap_or_default());
        let read = read.ok().filter(|it| it["runner"].is_string()).ok_or("Invalid compose file")?;
        Ok(if self.reformats { read.to_string().into() } else { compose.clone() })
    }
}

fn update(vm: &mut Vm, request: &Value, compose: Option<Value>) -> Result<(), &'static str> {
    let resources = ["vcpu", "memory", "disk_size", "image"];
    let current = &mut vm.configuration;
    let is_smaller = |size| Some(size) < current["disk_size"].as_u64();
    if vm.is_on && resources.iter().any(|it| request.get(it).is_some()) {
        return Err("vm should be stopped before resize");
    } else if request["disk_size"].as_u64().is_some_and(is_smaller) {
        return Err("Cannot shrink disk size");
    }
    let ports = (request["update_ports"] == true).then_some("ports");
    for field in resources.into_iter().chain(["user_config"]).chain(ports) {
        if let Some(value) = request.get(field) {
            current[field] = value.clone();
        }
    }
    if let Some(compose) = compose {
        current["compose_file"] = compose;
    }
    Ok(())
}
