//! A client for Phala Cloud's API.

use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::settings::PhalaSettings;
use crate::api::{self, Api, Cause, Response, Secret, sanitize};
use crate::provider::Resources;

const ENDPOINT: &str = "https://cloud-api.phala.com/api/v1";
/// The version of the API whose shapes this module has.
const VERSION: &str = "2026-01-21";
const PAGE_SIZE: usize = if cfg!(test) { 2 } else { 100 };
const MAX_PAGES: usize = 200;

pub(super) struct Cloud {
    api: Api,
    key: Secret,
}

/// What Phala calls a CVM.
#[derive(Deserialize)]
pub(super) struct Vm {
    pub(super) name: String,
    pub(super) status: String,
    /// The other fields, of which any may be missing or null.
    #[serde(flatten)]
    details: Value,
}

impl Vm {
    /// Whether Phala is changing it, and would refuse another change.
    pub(super) fn is_changing(&self) -> bool {
        !["running", "stopped", "exited", "error"].contains(&self.status.as_str())
            || !self.details["progress"]["target"].is_null()
    }

    /// The text at a JSON pointer.
    pub(super) fn detail(&self, pointer: &str) -> Result<&str, Cause> {
        let text = self.details.pointer(pointer).and_then(Value::as_str);
        text.ok_or_else(|| format!("Phala does not give its {}; check `endpoint`", &pointer[1..]))
    }

    pub(super) fn disk_gib(&self) -> u64 {
        self.details["resource"]["disk_in_gb"].as_u64().unwrap_or_default()
    }

    /// The path of one of its methods.
    pub(super) fn path(&self, method: &str) -> Result<String, Cause> {
        let id = url::form_urlencoded::byte_serialize(self.detail("/id")?.as_bytes());
        Ok(format!("cvms/{}{method}", String::from_iter(id)))
    }
}

impl Cloud {
    pub(super) fn new(settings: &PhalaSettings) -> Result<Self, Cause> {
        let default = ENDPOINT.to_owned().try_into()?;
        let api = Api::new(settings.endpoint.as_ref().unwrap_or(&default))?;
        Ok(Self { api, key: settings.api_key.clone() })
    }

    /// Every machine of the workspace.
    pub(super) async fn list(&self) -> Result<Vec<Vm>, Cause> {
        #[derive(Deserialize)]
        struct Page {
            items: Vec<Vm>,
            total: usize,
        }
        let mut vms = Vec::new();
        let mut total = None;
        for _ in 0..MAX_PAGES {
            let page = (vms.len() / PAGE_SIZE + 1).to_string();
            let size = PAGE_SIZE.to_string();
            let listed: Page =
                self.get("cvms/paginated", &[("page", &page), ("page_size", &size)]).await?;
            // A machine that is deleted between two pages shifts the rest and hides one, so start again.
            if total.replace(listed.total).is_some_and(|it| it != listed.total) && !vms.is_empty() {
                vms.clear();
                continue;
            }
            vms.extend(listed.items);
            if vms.len() >= listed.total {
                return Ok(vms);
            }
        }
        Err(format!("the list of machines has not ended after {MAX_PAGES} pages; try again later"))
    }

    /// The smallest instance type that has `resources`, and no GPU.
    pub(super) async fn smallest_type(&self, resources: Resources) -> Result<String, Cause> {
        #[derive(Deserialize)]
        struct Families {
            result: Vec<Family>,
        }
        #[derive(Deserialize)]
        struct Family {
            items: Vec<InstanceType>,
        }
        #[derive(Deserialize)]
        struct InstanceType {
            id: String,
            vcpu: u32,
            memory_mb: u64,
            requires_gpu: bool,
        }
        let Resources { cpus, memory_gib, .. } = resources;
        let Families { result } = self.get("instance-types", &[]).await?;
        let all = result.into_iter().flat_map(|family| family.items);
        let fitting = all
            .filter(|it| !it.requires_gpu && it.vcpu >= cpus && it.memory_mb >= memory_gib * 1024);
        fitting.min_by_key(|it| (it.vcpu, it.memory_mb)).map(|it| it.id).ok_or_else(|| {
            format!("no instance type has {cpus} processors and {memory_gib} GiB; ask for less")
        })
    }

    pub(super) async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<T, Cause> {
        self.send(self.api.request(Method::GET, path, query)).await?.json()
    }

    /// Makes a change, with retries.
    pub(super) async fn change(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Response, Cause> {
        self.send(self.api.request(method, path, &[]).json(body)).await
    }

    /// Asks for a change to a machine. A retry is refused while the first attempt is still being
    /// carried out, so that refusal is no error, and the caller checks the outcome.
    pub(super) async fn begin_change(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<(), Cause> {
        let response = self.exchange(self.api.request(method, path, &[]).json(body)).await?;
        if response.status == 409 { Ok(()) } else { self.checked(response).map(drop) }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Cause> {
        self.checked(self.exchange(request).await?)
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<Response, Cause> {
        let key = HeaderValue::try_from(self.key.expose());
        let mut key = key.map_err(|_| "`api-key` has a character that HTTP cannot carry")?;
        key.set_sensitive(true);
        let request = request.header("x-api-key", key).header("x-phala-version", VERSION);
        api::send(&request, None, Response::is_busy).await
    }

    fn checked(&self, response: Response) -> Result<Response, Cause> {
        if response.is_success() {
            return Ok(response);
        }
        let body = response.json::<Value>().unwrap_or_default();
        let message =
            body["detail"].as_str().or(body["message"].as_str()).unwrap_or(&response.body);
        let advice = match response.status {
            401 | 403 => "set `api-key` to a key of the workspace",
            _ if response.is_busy() => "try again later",
            _ => "check the settings, and the workspace's credit and quota",
        };
        let message = sanitize(&message.replace(self.key.expose(), "[key]"));
        Err(format!("{message} (HTTP {}); {advice}", response.status))
    }
}
