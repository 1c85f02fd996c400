//! The rules of dstack-vmm's API: JSON calls, numbered pages, and names that need not be unique.

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use super::DstackSettings;
use crate::GUEST_PORT;
use crate::api::{self, Answer, Api, Cause, Secret, tame};

/// A machine comes with its whole compose file, so pages are small.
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
    /// One that has `exited` is started again by the server, within seconds.
    pub(super) fn is_running(&self) -> bool {
        matches!(self.status.as_str(), "running" | "exited")
    }

    /// A guest reports its id at its first boot.
    pub(super) fn has_booted(&self) -> bool {
        self.instance_id.as_ref().is_some_and(|id| !id.is_empty())
    }
}

impl Configuration {
    /// The server's port that leads to the node.
    pub(super) fn port(&self) -> Option<u16> {
        self.ports.iter().find(|it| it.vm_port == GUEST_PORT).map(|it| it.host_port)
    }
}

impl Vmm {
    pub(super) fn new(settings: &DstackSettings) -> Result<Self, Cause> {
        Ok(Self { api: Api::new(&settings.endpoint)?, token: settings.token.clone() })
    }

    /// The machines that match `keyword` in any way, the oldest first.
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
            let answer: Page = self.call("Status", &request).await?.json()?;
            // Pages are counted from the start, so a machine that went meanwhile hides another.
            if page > 1 && answer.total != total {
                (vms, page) = (Vec::new(), 1);
                continue;
            }
            vms.extend(answer.vms);
            (page, total) = (page + 1, answer.total);
            if vms.len() >= total {
                return Ok(vms);
            }
        }
        Err(format!("its list has not ended after {MAX_PAGES} pages; try again later"))
    }

    /// Makes a call that is safe to repeat.
    pub(super) async fn call(&self, method: &str, body: &Value) -> Result<Answer, Cause> {
        let request = self.request(method, body);
        accepted(api::send(&request, self.token.as_ref(), Answer::is_busy).await?)
    }

    /// Asks for a machine, once: each `CreateVm` makes another. An inner error may pass, and the
    /// list then shows whether the machine was made.
    pub(super) async fn create(&self, body: &Value) -> Result<Result<(), Cause>, Cause> {
        match api::send_once(self.request("CreateVm", body), self.token.as_ref()).await {
            // Another launch has just taken the port.
            Ok(answer) if answer.is_busy() || answer.body.contains("port mapping conflicts") => {
                Ok(accepted(answer).map(drop))
            }
            Ok(answer) => accepted(answer).map(|_| Ok(())),
            Err(why) => Ok(Err(why)),
        }
    }

    fn request(&self, method: &str, body: &Value) -> RequestBuilder {
        self.api.request(Method::POST, &format!("prpc/{method}"), &[("json", "")]).json(body)
    }
}

/// The answer, if it is a success. Whatever a method refuses, it refuses with 400 and a text.
fn accepted(answer: Answer) -> Result<Answer, Cause> {
    if answer.is_success() {
        return Ok(answer);
    }
    let body = answer.json::<Value>().unwrap_or_default();
    let said = tame(body["error"].as_str().unwrap_or(&answer.body));
    let advice = match answer.status {
        401 | 403 => "set `token` to one of the server's auth.tokens",
        _ if answer.is_busy() => "try again later",
        _ if said.contains("ort mapping") => {
            "enable cvm.port_mapping on the server, with a range that holds `ports`"
        }
        _ if said.contains("image") => "set `os-image` to one that the server has",
        400 => "see dstack-vmm's log",
        _ => "check `endpoint`, and that dstack-vmm is recent",
    };
    Err(format!("{said} (HTTP {}); {advice}", answer.status))
}
