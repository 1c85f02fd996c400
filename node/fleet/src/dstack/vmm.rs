//! A client for dstack-vmm's API, which has JSON calls, numbered pages, and non-unique VM names.

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use super::settings::DstackSettings;
use crate::GUEST_PORT;
use crate::api::{self, Api, Cause, Response, Secret, sanitize};

/// Each listed VM includes its whole compose file, so pages are small.
const PAGE_SIZE: usize = if cfg!(test) { 2 } else { 20 };
const MAX_PAGES: usize = 200;

pub(super) struct Vmm {
    api: Api,
    token: Option<Secret>,
}

#[derive(Deserialize)]
pub(super) struct Vm {
    pub(super) id: String,
    pub(super) name: String,
    /// `running`, `exited`, `stopping`, `stopped` or `removing`.
    pub(super) status: String,
    #[serde(default)]
    pub(super) app_id: String,
    #[serde(default)]
    pub(super) boot_error: String,
    instance_id: Option<String>,
    pub(super) configuration: Option<Configuration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Configuration {
    pub(super) compose_file: String,
    pub(super) user_config: String,
    pub(super) disk_size: u64,
    pub(super) ports: Vec<Mapping>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Mapping {
    pub(super) host_port: u16,
    vm_port: u16,
}

impl Vm {
    /// An `exited` VM counts as running, because the server restarts it within seconds.
    pub(super) fn is_running(&self) -> bool {
        matches!(self.status.as_str(), "running" | "exited")
    }

    /// Whether the key service has refused the guest, which then reboots and asks again.
    pub(super) fn is_unregistered(&self) -> bool {
        ["app not registered", "compose hash not allowed"]
            .iter()
            .any(|it| self.boot_error.contains(it))
    }

    /// A guest reports its instance id when it first boots.
    pub(super) fn has_booted(&self) -> bool {
        self.instance_id.as_ref().is_some_and(|id| !id.is_empty())
    }
}

impl Configuration {
    /// The server's port that is forwarded to the node.
    pub(super) fn port(&self) -> Option<u16> {
        self.ports.iter().find(|it| it.vm_port == GUEST_PORT).map(|it| it.host_port)
    }
}

impl Vmm {
    pub(super) fn new(settings: &DstackSettings) -> Result<Self, Cause> {
        Ok(Self { api: Api::new(&settings.endpoint)?, token: settings.token.clone() })
    }

    /// Lists the VMs that match `keyword` in any field, oldest first.
    pub(super) async fn list(&self, keyword: &str) -> Result<Vec<Vm>, Cause> {
        #[derive(Deserialize)]
        struct Page {
            vms: Vec<Vm>,
            total: usize,
        }
        let mut vms = Vec::new();
        let mut page = 1;
        let mut total = 0;
        for _ in 0..MAX_PAGES {
            let request = json!({"keyword": keyword, "page": page, "page_size": PAGE_SIZE});
            let response: Page = self.call("Status", &request).await?.json()?;
            // A VM that is removed between two pages shifts the rest and hides one, so start again.
            if page > 1 && response.total != total {
                vms.clear();
                page = 1;
                continue;
            }
            vms.extend(response.vms);
            page += 1;
            total = response.total;
            if vms.len() >= total {
                return Ok(vms);
            }
        }
        Err(format!("the list of VMs has not ended after {MAX_PAGES} pages; try again later"))
    }

    /// Makes an idempotent call, with retries.
    pub(super) async fn call(&self, method: &str, body: &Value) -> Result<Response, Cause> {
        let request = self.request(method, body);
        accepted(api::send(&request, self.token.as_ref(), Response::is_busy).await?)
    }

    /// Sends `CreateVm` without retries, because each call creates another VM. An inner error may
    /// be transient, and the caller must then check the list to see whether the VM was created.
    pub(super) async fn create(&self, body: &Value) -> Result<Result<(), Cause>, Cause> {
        // A port conflict means that another launch has just taken the port.
        let is_transient =
            |it: &Response| it.is_busy() || it.body.contains("port mapping conflicts");
        match api::send_once(self.request("CreateVm", body), self.token.as_ref()).await {
            Ok(response) if !is_transient(&response) => accepted(response).map(|_| Ok(())),
            outcome => Ok(outcome.and_then(accepted).map(drop)),
        }
    }

    fn request(&self, method: &str, body: &Value) -> RequestBuilder {
        self.api.request(Method::POST, &format!("prpc/{method}"), &[("json", "")]).json(body)
    }
}

/// Turns a failure into an error with advice. dstack-vmm's methods fail with 400 and a message.
fn accepted(response: Response) -> Result<Response, Cause> {
    if response.is_success() {
        return Ok(response);
    }
    let body = response.json::<Value>().unwrap_or_default();
    let message = sanitize(body["error"].as_str().unwrap_or(&response.body));
    let advice = match response.status {
        401 | 403 => "set `token` to one of the server's auth.tokens",
        _ if response.is_busy() => "try again later",
        _ if message.contains("ort mapping") => {
            "enable cvm.port_mapping on the server, with a range that holds `ports`"
        }
        _ if message.contains("image") => "set `os-image` to one that the server has",
        400 => "see dstack-vmm's log",
        _ => "check `endpoint`, and that dstack-vmm is recent",
    };
    Err(format!("{message} (HTTP {}); {advice}", response.status))
}
